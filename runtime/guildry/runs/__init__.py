"""Starting runs and waiting for their results."""
