"""Reading, caching and writing Kubernetes objects. Nothing here knows what a guild does."""
