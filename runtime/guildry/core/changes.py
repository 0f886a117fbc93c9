"""Records which step last changed each field, and merges two branches by those records.

A join can't read its branches' common ancestor, which may have been trimmed, and carrying a copy would
double each message. So a message carries a small stamp for each field that was changed on its way.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw, Struct

from guildry.core.codec import from_json

INPUTS = "_inputs"  # each join sets it anew

_ABSENT: Any = object()
_BRACE, _QUOTE = b'{"'
_DEEPEST = 32  # an object below this level counts as one value
_members = msgspec.json.Decoder(dict[str, Raw]).decode


class Change(Struct, frozen=True, array_like=True, omit_defaults=True):
    """The step that last set or removed a value as a whole, and the later changes to fields inside it."""

    agent: str = ""
    visit: int = 0
    clock: int = 0  # rises along a message's ancestry
    inside: "dict[str, Change]" = {}

    @classmethod
    def by(cls, agent: str, visits: dict[str, int], rewriting: bool = False) -> "Change":
        """`visits` are the output's. A route or a modifier rewrites it after the handler has made it."""
        return cls(agent, visits[agent], 2 * sum(visits.values()) + rewriting)

    def holding(self, inside: "dict[str, Change]") -> "Change":
        return Change(self.agent, self.visit, self.clock, inside)

    def of(self, name: str) -> "Change":
        return self.inside.get(name) or self.holding({})

    def walk(self) -> "Iterator[Change]":
        yield self
        for change in self.inside.values():
            yield from change.walk()


UNCHANGED = Change()


def record(
    changes: Change, before: bytes, after: bytes, step: Change, left: Any, is_error: bool = False
) -> Change:
    """`changes`, with `step` stamped on each field that differs between two JSON values.

    `left` is the input as the step left it, perhaps with fields deleted in place.
    """
    if after[0] != _BRACE:
        return changes
    old, new = _members(before) if before[0] == _BRACE else {}, _members(after)
    old.pop(INPUTS, None)
    new.pop(INPUTS, None)
    # An error, or an output that shares no field with its input, is an answer: what it omits isn't removed.
    if is_error or old.keys().isdisjoint(new):
        old = {name: value for name, value in old.items() if name in new or name not in left}
    return _record_fields(changes, old, new, step, 1)


def _record_fields(
    changes: Change, old: dict[str, Raw], new: dict[str, Raw], step: Change, level: int
) -> Change:
    inside = changes.inside.copy()
    for name in old:
        if name not in new:
            inside[name] = step
    for name, value in new.items():
        if name not in old:
            inside[name] = step
        elif old[name] != value:
            before, after = bytes(old[name]), bytes(value)
            if before[0] == after[0] == _BRACE and level < _DEEPEST:
                inside[name] = _record_fields(
                    changes.of(name), _members(before), _members(after), step, level + 1
                )
            elif not _same(before, after):
                inside[name] = step
    return changes.holding(inside)


def _same(one: bytes, other: bytes) -> bool:
    """JSONata may reorder members or write 1.0 as 1. Python alone would also take `true` for 1."""
    if other[0] == _QUOTE or (one.isdigit() and other.isdigit()):
        return one == other  # the encoder has one spelling for these
    return from_json(one) == from_json(other) and all(
        one.count(word) == other.count(word) for word in (b"true", b"false")
    )


class Version(NamedTuple):
    """A value as one branch has it."""

    value: Any
    changes: Change
    visits: dict[str, int]

    def field(self, name: str) -> "Version":
        value = self.value.get(name, _ABSENT) if isinstance(self.value, dict) else _ABSENT
        return Version(value, self.changes.of(name), self.visits)

    def has_seen(self, change: Change) -> bool:
        return self.visits.get(change.agent, 0) >= change.visit

    def replaces(self, other: "Version") -> bool:
        """Whether this value was set after everything that was done to the other."""
        mine = self.changes
        # An agent that is on both branches makes each seem to have seen the other, and the clock decides.
        return all(
            self.has_seen(theirs) and (mine.clock > theirs.clock or not other.has_seen(mine))
            for theirs in other.changes.walk()
        )


def outdated(mine: Version, other: Version, level: int = 0) -> Iterator[list[str]]:
    """The paths of the values that one branch only passed on, and the other has changed or removed."""
    if mine.value == other.value:
        return
    if isinstance(mine.value, dict) and isinstance(other.value, dict) and level < _DEEPEST:
        for name in mine.value:
            yield from ([name, *path] for path in outdated(mine.field(name), other.field(name), level + 1))
    elif level and other.replaces(mine):
        yield []


def merge(earlier: Version, later: Version, level: int = 0) -> tuple[Any, Change]:
    """Where both changed a value, `later` wins, except that a removal never beats a change."""
    if later.replaces(earlier):
        winner = later
    elif earlier.replaces(later) or later.value is _ABSENT:
        winner = earlier
    else:
        winner = later
    untouched = earlier.changes == later.changes and earlier.value == later.value
    if untouched or not isinstance(winner.value, dict) or level >= _DEEPEST:
        return winner.value, winner.changes
    names: dict[str, Any] = {}
    for side in (earlier, later):
        names |= side.value if isinstance(side.value, dict) else {}
    merged, inside, whole = {}, {}, winner.changes.holding({})
    for name in names | earlier.changes.inside | later.changes.inside:
        value, change = merge(earlier.field(name), later.field(name), level + 1)
        if value is not _ABSENT:
            merged[name] = value
        if change != whole:
            inside[name] = change
    return merged, whole.holding(inside)
