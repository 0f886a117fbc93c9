"""The Secrets and ConfigMaps that a container reads."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from guildry_operator.kube.kinds import CONFIG_MAP, SECRET, Kind, Object
from guildry_operator.names import digest

# Finds an object in the guild's namespace. Its `data` holds a digest for each key.
Lookup = Callable[[Kind, str], Object | None]


class SourceMissing(Exception):
    def __init__(self, kind: Kind, message: str) -> None:
        super().__init__(message)
        self.reason = f"{kind.name}NotFound"


class _Reference(NamedTuple):
    kind: Kind
    name: str
    key: str | None
    optional: bool


def _references(container: Object) -> Iterator[_Reference]:
    fields = {
        "secretKeyRef": SECRET,
        "secretRef": SECRET,
        "configMapKeyRef": CONFIG_MAP,
        "configMapRef": CONFIG_MAP,
    }
    sources = [variable.get("valueFrom") or {} for variable in container.get("env", [])]
    for source in [*sources, *container.get("envFrom", [])]:
        for field, kind in fields.items():
            if selector := source.get(field):
                yield _Reference(kind, selector["name"], selector.get("key"), selector.get("optional", False))


def sources_digest(container: Object, lookup: Lookup) -> str:
    """Changes when, and only when, a value that the container reads does."""
    values: list[object] = []
    for kind, name, key, optional in _references(container):
        source = lookup(kind, name)
        data = (source or {}).get("data", {})
        if source is None and not optional:
            raise SourceMissing(kind, f"{kind.name} {name} doesn't exist. Create it, or mark it `optional`")
        if key is not None and key not in data and not optional:
            raise SourceMissing(kind, f"{kind.name} {name} has no key {key!r}. Add it, or mark it `optional`")
        values.append(data if key is None else data.get(key))
    return digest(values, 16)
