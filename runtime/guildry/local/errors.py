class LocalError(Exception):
    """A guild can't run on this machine. The text says why, and is meant for the user."""
