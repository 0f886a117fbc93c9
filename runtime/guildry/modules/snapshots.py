"""Snapshot files. A write never leaves half a file, and keeps the one before as a backup."""

import os
import warnings
from pathlib import Path
from typing import Any

import msgspec

from guildry.core.codec import from_json
from guildry.modules.errors import SerializationError, SnapshotError
from guildry.modules.packing import pack_json, unpack
from guildry.modules.pickling import dumps, load_dill

SUFFIXES = {"json": ".json", "dill": ".sav"}


def snapshot_path(save_dir: Path, agent_id: str, module_id: str, save_format: str) -> Path:
    stem = f"{agent_id}.{module_id}" if module_id else agent_id
    return save_dir / agent_id / "out" / (stem + SUFFIXES[save_format])


def backup_of(path: Path) -> Path:
    return path.with_name(path.name + ".backup")


def load_snapshot(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The fields in a snapshot, or in its backup if it can't be read. Reading a `.sav` file runs its code."""
    path, problems = Path(path), []
    for candidate in (path, backup_of(path)):
        try:
            fields = _read(candidate, path.suffix == SUFFIXES["dill"])
        except Exception as error:  # unpickling may raise anything
            problems.append(f"{candidate}: {getattr(error, 'strerror', None) or error}")
            continue
        if problems:
            warnings.warn(f"the older state in {candidate} is used, because of {problems[0]}", stacklevel=2)
        return fields
    raise SnapshotError(f"neither the snapshot nor its backup can be loaded ({'; '.join(problems)})")


def load_state(path: Path, what: str) -> bytes:
    """A snapshot as it is committed."""
    return pack_json(load_snapshot(path), what, dill=path.suffix == SUFFIXES["dill"])


def save_snapshot(path: Path, state: bytes) -> None:
    """`state` is as it was committed."""
    pickled = path.suffix == SUFFIXES["dill"]
    if pickled:
        data = dumps(unpack(from_json(state), dill=True))
    else:
        data = msgspec.json.format(state, indent=0) + b"\n"
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(path.name + ".tmp")
    with open(draft, "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    if path.exists():
        # A damaged file must not push out the backup that the run resumed from.
        path.replace(backup_of(path) if _is_whole(path, pickled) else path.with_name(path.name + ".damaged"))
    draft.replace(path)


def _read(path: Path, pickled: bool) -> dict[str, Any]:
    data = path.read_bytes()
    fields = load_dill().loads(data) if pickled else from_json(data)
    if not isinstance(fields, dict):
        raise ValueError("it doesn't hold an object")
    return fields if pickled else unpack(fields)


def _is_whole(path: Path, pickled: bool) -> bool:
    try:
        if pickled:
            import pickletools

            return sum(1 for _ in pickletools.genops(path.read_bytes())) > 0  # parses, and runs nothing
        _read(path, pickled)
    except (ValueError, msgspec.DecodeError, SerializationError):
        return False
    return True
