"""The guild's state as it is stored."""

import hashlib
from functools import reduce

from guildry.core.codec import from_json
from guildry.core.updates import StateUpdate, apply_update
from guildry.core.values import state_json

_HASH = hashlib.blake2b(digest_size=16)


def state_after(state: bytes, changes: list[StateUpdate]) -> bytes:
    return state_json(reduce(apply_update, changes, from_json(state)), "the guild's state")


def digest_of(state: bytes) -> str:
    digest = _HASH.copy()  # quicker than a new one
    digest.update(state)
    return digest.hexdigest()
