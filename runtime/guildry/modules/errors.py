class ModuleError(Exception):
    """A modular agent or an environment is wrongly put together, or has failed."""


class RouteError(ModuleError):
    """A message has no route to its recipient."""


class SerializationError(ModuleError):
    """A value can't be stored or sent."""


class SnapshotError(ModuleError):
    """A snapshot can't be loaded, or would be overwritten."""
