"""The replica counts that the operator sets itself. Between one replica and the maximum, the HPA decides."""

from typing import NamedTuple

import msgspec

from guildry_operator.kube.kinds import Object, annotations_of
from guildry_operator.names import SCALING


class Bounds(msgspec.Struct, frozen=True, omit_defaults=True):
    """Kept on the Deployment, so that an agent still sleeps and wakes while its new spec is refused."""

    min: int
    max: int
    sleep_after_s: float
    finishes: bool = False  # a modular agent or an environment

    def to_annotation(self) -> dict[str, str]:
        return {SCALING: msgspec.json.encode(self).decode()}

    @classmethod
    def of(cls, deployment: Object) -> "Bounds | None":
        try:
            return msgspec.json.decode(annotations_of(deployment).get(SCALING, ""), type=cls)
        except msgspec.DecodeError:
            return None


class Load(NamedTuple):
    backlog: int
    idle_s: float
    completed: bool = False


def replicas_wanted(deployment: Object, load: Load | None, suspended: bool) -> int:
    """`load` is None when it can't be read, and then never moves the count."""
    current: int = deployment["spec"].get("replicas", 1)
    bounds = Bounds.of(deployment)
    if suspended:
        return 0
    if bounds is None:
        return current
    if bounds.finishes:
        return min(current, 1) if load is None else 0 if load.completed else 1
    if bounds.min == 0:
        if current == 0:
            return 1 if load is not None and load.backlog else 0
        if load is not None and not load.backlog and load.idle_s >= bounds.sleep_after_s:
            return 0
    return min(max(current, bounds.min), bounds.max)
