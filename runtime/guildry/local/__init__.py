"""Runs a guild on this machine."""
