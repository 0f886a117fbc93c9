"""The last known state of every watched object, so that reconciling reads nothing from the API server."""

import hashlib
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Generic, TypeVar

from guildry.spec import AgentResourceSpec, GuildSpec
from guildry.spec.applied import with_applied_nulls
from guildry.spec.schema import structural_schema
from guildry_operator.kube.client import Client
from guildry_operator.kube.kinds import (
    AGENT,
    CACHED,
    CONFIG_MAP,
    DEPLOYMENT,
    GUILD,
    MANIFEST,
    POD,
    SECRET,
    WATCHED,
    Kind,
    Object,
    annotations_of,
    name_of,
    namespace_of,
)

G = TypeVar("G", bound=Hashable)
Address = tuple[str, str]  # namespace and name

HAND_EDITED = "handEdited"  # set on a cached Deployment whose pod template holds fields that kubectl wrote
_BULKY = "kubectl.kubernetes.io/last-applied-configuration"


def version_of(body: Object) -> int:
    return int(body["metadata"]["resourceVersion"])


def slim(kind: Kind, body: Object) -> Object:
    """What is worth keeping. Values of Secrets and ConfigMaps become digests, so memory holds no secret."""
    metadata = dict(body["metadata"])
    managers = metadata.pop("managedFields", None) or []
    if _BULKY in (metadata.get("annotations") or {}):
        metadata["annotations"] = {
            key: text for key, text in metadata["annotations"].items() if key != _BULKY
        }
    kept = {**body, "apiVersion": kind.api_version, "kind": kind.name, "metadata": metadata}
    if kind in (CONFIG_MAP, SECRET):
        # Digests reach pod annotations. The salt keeps their readers from testing guesses at a secret.
        salt = metadata.get("uid", "") if kind is SECRET else ""
        kept.pop("binaryData", None)
        kept["data"] = {
            key: hashlib.sha256((salt + value).encode()).hexdigest()[:32]
            for key, value in (body.get("data") or {}).items()
        }
    elif kind in (GUILD, AGENT) and "null" in (applied := annotations_of(body).get(_BULKY, "")):
        schema = structural_schema(GuildSpec if kind is GUILD else AgentResourceSpec)
        kept["spec"] = with_applied_nulls(body.get("spec", {}), applied, schema)
    elif kind is MANIFEST:
        kept.pop("data", None)
    elif kind is POD:
        kept.pop("spec", None)
    elif kind is DEPLOYMENT and any(map(_edited_template, managers)):
        kept[HAND_EDITED] = True
    shared: Object = _sharing_keys(kept)
    return shared


def _sharing_keys(value: Any) -> Any:
    """Each parsed object has its own copy of every field's name, and there are thousands of objects."""
    if type(value) is dict:
        return {sys.intern(key): _sharing_keys(each) for key, each in value.items()}
    return [_sharing_keys(each) for each in value] if type(value) is list else value


def _edited_template(entry: Object) -> bool:
    manager = entry.get("manager", "")
    by_hand = manager.startswith("kubectl") and manager != "kubectl-rollout"
    return by_hand and "f:template" in entry.get("fieldsV1", {}).get("f:spec", {})


class Cache(Generic[G]):
    """Watches, audits and the answers to our own writes all feed it; the newest version wins."""

    def __init__(self, group_of: Callable[[Kind, Object], G | None]) -> None:
        self._group_of = group_of
        self._objects: dict[Kind, dict[Address, Object]] = {kind: {} for kind in CACHED}
        self._groups: dict[G, dict[tuple[Kind, str], Object]] = defaultdict(dict)
        self._deleted_at: dict[tuple[Kind, Address], int] = {}
        self.on_change: Callable[[Kind, Object], None] = lambda kind, body: None

    def get(self, kind: Kind, namespace: str, name: str) -> Object | None:
        return self._objects[kind].get((namespace, name))

    def all(self, kind: Kind) -> list[Object]:
        return list(self._objects[kind].values())

    def groups(self) -> list[G]:
        return list(self._groups)

    def of(self, group: G, kind: Kind) -> list[Object]:
        return [body for (its_kind, _), body in self._groups.get(group, {}).items() if its_kind is kind]

    def put(self, kind: Kind, body: Object, notify: bool = True) -> Object:
        address = namespace_of(body), name_of(body)
        known = self._objects[kind].get(address)
        if known is not None and version_of(known) >= version_of(body):
            return known
        body = slim(kind, body)
        if self._deleted_at.get((kind, address), 0) >= version_of(body):
            return body
        if known is not None:
            self._remove(kind, known, notify)
        self._objects[kind][address] = body
        if (group := self._group_of(kind, body)) is not None:
            self._groups[group][kind, address[1]] = body
        if notify:
            self.on_change(kind, body)
        return body

    def drop(self, kind: Kind, address: Address, version: int) -> None:
        """The object was gone as of `version`."""
        self._deleted_at[kind, address] = max(version, self._deleted_at.get((kind, address), 0))
        known = self._objects[kind].get(address)
        if known is not None and version_of(known) <= version:
            self._remove(kind, known, notify=True)

    def forget(self, kind: Kind) -> None:
        """For a kind that the cluster no longer has."""
        for body in self.all(kind):
            self._remove(kind, body, notify=False)

    def _remove(self, kind: Kind, body: Object, notify: bool) -> None:
        del self._objects[kind][namespace_of(body), name_of(body)]
        if (group := self._group_of(kind, body)) is not None:
            del self._groups[group][kind, name_of(body)]
            if not self._groups[group]:
                del self._groups[group]
        if notify:
            self.on_change(kind, body)

    async def audit(self, client: Client, namespaces: Sequence[str], first: bool = False) -> None:
        """Lists everything. A watch that has to start over never reports what was deleted meanwhile."""
        self._deleted_at.clear()
        scopes: Iterable[str | None] = namespaces or [None]
        for namespace in scopes:
            for kind in WATCHED:
                await self.audit_kind(client, kind, namespace, whole=first)

    async def audit_kind(self, client: Client, kind: Kind, namespace: str | None, whole: bool) -> None:
        """Unless `whole`, it lists only metadata, and then fetches what has changed."""
        listed: dict[Address, int] = {}
        as_of = 0
        async for page in client.pages(kind, namespace, metadata_only=not whole):
            as_of = version_of(page)
            for item in page["items"] or []:
                listed[namespace_of(item), name_of(item)] = version_of(item)
                if whole:
                    self.put(kind, item)
        for address in [each for each in self._objects[kind] if namespace in (None, each[0])]:
            if address not in listed:
                self.drop(kind, address, as_of)
        for address, version in listed.items():
            known = self._objects[kind].get(address)
            if (known is None or version_of(known) < version) and (body := await client.get(kind, *address)):
                self.put(kind, body)
