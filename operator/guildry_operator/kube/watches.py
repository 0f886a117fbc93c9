"""kopf's part: it keeps the watches alive, and its handlers only feed the cache.

Event handlers make kopf store nothing on an object, however large the object is.
"""

from collections.abc import Callable
from typing import Any

import kopf

from guildry_operator.kube.cache import Cache, version_of
from guildry_operator.kube.client import log_in
from guildry_operator.kube.kinds import WATCHED, Kind, name_of, namespace_of

# The API server ends each watch after the first; one that outlives the second has gone silent.
WATCH_FOR_S = 45
GIVE_UP_AFTER_S = 55


def watch_settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.scanning.disabled = True  # it would need the right to list CRDs and namespaces
    settings.watching.server_timeout = WATCH_FOR_S
    settings.watching.client_timeout = GIVE_UP_AFTER_S
    settings.watching.connect_timeout = 10
    settings.watching.chunk_size = 200
    settings.queueing.idle_timeout = 0.5
    for kind in WATCHED:
        selector = kind.group, kind.version, kind.plural
        if kind.labels:
            settings.watching.label_selectors[selector] = kind.labels
        if kind.fields:
            settings.watching.field_selectors[selector] = kind.fields
    return settings


def watch_registry(cache: Cache[Any]) -> kopf.OperatorRegistry:
    registry = kopf.OperatorRegistry()

    @kopf.on.login(registry=registry)
    async def login(**_: Any) -> kopf.ConnectionInfo:
        return log_in()

    for kind in WATCHED:
        # Naming the group keeps discovery away from other, perhaps unavailable, APIs.
        kopf.on.event(kind.group, kind.version, kind.plural, id=kind.plural, registry=registry)(
            _feeder(cache, kind)
        )
    return registry


def _feeder(cache: Cache[Any], kind: Kind) -> Callable[..., Any]:
    async def feed(event: Any, **_: Any) -> None:
        body = event["object"]
        if event["type"] == "DELETED":
            cache.drop(kind, (namespace_of(body), name_of(body)), version_of(body))
        else:
            cache.put(kind, body)

    return feed
