"""Guilds made in Python, and users' code on its way to a cluster."""
