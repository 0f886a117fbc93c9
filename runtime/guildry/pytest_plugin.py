"""The `launch_guild` fixture. pytest loads this at every start, so the rest of Guildry is imported on use."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from guildry.launchers.builder import GuildBuilder
    from guildry.launchers.running import LocalGuild


@pytest.fixture
def launch_guild() -> Iterator[Callable[..., LocalGuild]]:
    """`launch_guild(builder)` or `launch_guild(*manifest_paths)` runs a guild until the test ends."""
    from guildry.launchers.running import LocalGuild
    from guildry.spec.loading import load_manifests

    with contextlib.ExitStack() as running:

        def launch(
            source: GuildBuilder | str | os.PathLike[str], *more: str | os.PathLike[str], **options: Any
        ) -> LocalGuild:
            if isinstance(source, str | os.PathLike):
                guild = LocalGuild(load_manifests([Path(path) for path in (source, *more)]), **options)
            elif more:
                raise TypeError("launch_guild takes one GuildBuilder, or the paths of manifests")
            else:
                guild = source.launch(**{"add_probe": True, **options})
            return running.enter_context(guild)

        yield launch
