"""Pure functions from a spec to the Kubernetes objects that run it."""
