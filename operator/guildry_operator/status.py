"""Conditions from a health, and the one step that writes a status and its Event."""

from datetime import UTC, datetime

from guildry_operator.health import Health, State
from guildry_operator.kube.kinds import AGENT, Object, kind_of
from guildry_operator.writer import Writer

_LONGEST_MESSAGE = 2000


def _conditions_of(body: Object) -> dict[str, Object]:
    return {condition["type"]: condition for condition in body.get("status", {}).get("conditions") or []}


def status_of(body: Object, health: Health, fields: Object, now: datetime) -> Object:
    """Equal to the object's present status unless something changed."""
    generation, before = body["metadata"]["generation"], _conditions_of(body)

    def condition(state: State) -> Object:
        holds = health.state is state
        earlier = before.get(state.value, {})
        changed = earlier.get("status") != str(holds)
        return {
            "type": state.value,
            "status": str(holds),
            "reason": health.reason,
            "message": health.message[:_LONGEST_MESSAGE] if holds or state is State.READY else "",
            "observedGeneration": generation,
            "lastTransitionTime": now.strftime("%Y-%m-%dT%H:%M:%SZ")
            if changed
            else earlier["lastTransitionTime"],
        }

    conditions = [condition(state) for state in (State.READY, State.RECONCILING, State.STALLED)]
    known = {key: value for key, value in fields.items() if value is not None}
    return {"observedGeneration": generation, "conditions": conditions, **known}


def is_news(body: Object, health: Health) -> bool:
    before = _conditions_of(body).get(State.READY.value)
    if before is None:
        return health.state is State.STALLED or kind_of(body) is not AGENT
    edited = before.get("observedGeneration") != body["metadata"]["generation"]
    return before["reason"] != health.reason or (edited and health.state is State.STALLED)


async def report(writer: Writer, body: Object, health: Health, fields: Object) -> None:
    await writer.set_status(body, status_of(body, health, fields, datetime.now(UTC)))
    if is_news(body, health):
        warning = health.state is State.STALLED or health.reason == "NatsUnavailable"
        await writer.event(body, health.reason, health.message, warning)
