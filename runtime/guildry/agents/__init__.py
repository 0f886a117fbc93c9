"""Turns an agent's spec or class into a handler."""
