"""The delivery loop: what a pod runs."""
