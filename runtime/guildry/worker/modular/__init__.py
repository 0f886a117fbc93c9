"""The worker of a modular agent or an environment: a host, and a process for each module."""
