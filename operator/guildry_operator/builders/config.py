"""The ConfigMap that holds a worker's configuration and the guild's code."""

from collections.abc import Mapping

from guildry_operator.builders.identity import Identity
from guildry_operator.kube.kinds import CONFIG_MAP, Object, name_of
from guildry_operator.names import digest

MOUNT = "/etc/guildry"
CONFIG_FILE = "worker.json"
CODE_DIR = "code"


def _key(path: str) -> str:
    return digest(path) if "/" in path else path  # a key can't hold a slash


def config_map(identity: Identity, files: Mapping[str, str]) -> Object:
    """Named after its content, so that a pod of the previous version restarts with its own configuration."""
    data = {_key(path): text for path, text in files.items()}
    return identity.object(CONFIG_MAP, f"{identity.name}-{digest(data)}", immutable=True, data=data)


def config_volume(config: Object, files: Mapping[str, str]) -> Object:
    items = [{"key": _key(path), "path": path} for path in sorted(files)]
    return {"name": "config", "configMap": {"name": name_of(config), "items": items}}
