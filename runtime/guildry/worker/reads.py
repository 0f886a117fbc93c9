"""Adds to a run's commit what its handler read outside any step: state and the time. A replay needs both.

A large state is written as its changes since an earlier run's record, so that a conversation isn't stored
whole at every turn. docs/internals/storage.md has the reasoning.
"""

from msgspec.structs import replace

from guildry.agents.invocation import Invocation
from guildry.core.codec import to_json
from guildry.core.deltas import Piece, delta, size_of
from guildry.core.effects import Effect, EndRun, RecordStep, Trail, UpdateGuildState, transaction_in
from guildry.core.guild_state import digest_of
from guildry.core.message import Message
from guildry.core.records import LastStep, Reads, StepRecord, Version
from guildry.durable import clock
from guildry.durable.guild_store import GuildStore
from guildry.durable.ledger import Job, Step
from guildry.spec import WorkerConfig

_SMALL_BYTES = 1024
_LARGEST_CARRIED = 2**16  # by an outcome, which every listing of runs reads
_LINK_BYTES = 128  # counted for each link, so that a chain of tiny changes ends too
# A chain is lost with its oldest run, so it may span only this part of the time for which runs are kept.
_CHAINS_PER_RETENTION = 8
_COMMIT_S = 1.0  # after which a record that hasn't appeared is no longer waited for


class ReadRecorder:
    def __init__(self, store: GuildStore, config: WorkerConfig) -> None:
        self._store = store
        self._agent = config.agent
        self._chain_s = config.settings.retention.runs_s / _CHAINS_PER_RETENTION
        # Readers don't write the guild's state, so each process keeps a chain of its own for it.
        self._stored: tuple[Trail, str] | None = None
        self._offered: tuple[Trail, str, Version, float] | None = None

    def prepare(self, invocation: Invocation, state: bytes) -> None:
        """Where a replay puts the recorded states in place of the stored ones."""

    def loses_until(self, message: Message, race_id: str, arrival: list[str]) -> float | None:
        """Where a replay holds back an arrival that the recorded join went without."""
        return None

    async def add(self, invocation: Invocation, state: bytes, guild_state: bytes, step: Step) -> list[Effect]:
        """The step's effects, with the record. Each state is as the handler got it, or empty if unused."""
        (changed, effects), run = step, invocation.message.run
        waits = invocation.journal and invocation.journal.waits
        times = waits.stored.unsaved_times() if waits else {}
        if run.deadline is None or not (state or guild_state or times):
            return effects
        step_id, reads = f"{invocation.commit_id}-reads", Reads(times=times)
        if state:
            reads.state, reads.left = Version([state.decode()]), digest_of(changed)
            reads.state_version = self._agent.state_version
        if guild_state:
            reads.guild_state = await self._version_of(guild_state.decode(), (run.id, step_id))
            reads.updates = digest_of_updates(effects)
        record = LastStep(step_id, StepRecord(None, origin=invocation.origin, reads=reads))
        if not (effects and isinstance(ending := effects[-1], EndRun)):
            return [*effects, RecordStep(record, len(state) + len(guild_state) <= _SMALL_BYTES)]
        if ending.status == "completed" and ending.last_step is None and not _is_large(reads.guild_state):
            return [*effects[:-1], replace(ending, last_step=record)]
        return [*effects[:-1], RecordStep(record), ending]

    def shorten(self, job: Job, key: str | None, state: bytes, step: Step) -> None:
        """Puts a large state's changes in its place, and leaves the key's next trail in `job`."""
        changed, effects = step
        is_small = len(state) <= _SMALL_BYTES
        if (is_small and key is None and job.trail is None) or (found := _reads_in(effects)) is None:
            return
        step_id, reads, carrier = found
        reads.key = key
        if is_small:
            job.trail = None
            return
        text, trail = state.decode(), job.trail
        if trail and trail.digest == digest_of(state) and self._goes_on(trail, text):
            reads.state = Version(trail.pieces, trail.base)
        else:
            trail = None
        for index, ending in enumerate(carrier if _is_large(reads.state) else ()):
            if isinstance(ending, EndRun) and ending.last_step is not None:
                carrier[index : index + 1] = RecordStep(ending.last_step), replace(ending, last_step=None)
                break
        if trail and changed == state and len(trail.pieces) == 1:
            return
        pieces = delta(text, changed.decode())
        link = _link(trail, (job.run_id, step_id), pieces, reads.left or "")
        job.trail = link if size_of(pieces) < len(changed) // 2 else None

    async def _version_of(self, text: str, place: tuple[str, str]) -> Version:
        if len(text) <= _SMALL_BYTES:
            return Version([text])
        if offered := self._offered:
            # Its execution may have lost the commit to one that read another state.
            record = await self._store.history.step(*offered[0].base)
            if record and record.reads and record.reads.guild_state == offered[2]:
                self._stored = offered[:2]
            if record or clock.monotonic() > offered[3] + _COMMIT_S:
                self._offered = None
        trail, version = None, Version([text])
        if self._stored and self._goes_on(self._stored[0], text):
            trail, old = self._stored
            if old == text:
                return Version([(0, len(text))], trail.base)
            version = Version(delta(old, text), trail.base)
        link = _link(trail, place, version.pieces if trail else [], "")
        self._offered = self._offered or (link, text, version, clock.monotonic())
        return version

    def _goes_on(self, trail: Trail, text: str) -> bool:
        """A whole copy is due once the changes add up to its size, so it costs no more than they did."""
        return trail.size < len(text) and clock.now() < trail.began_at + self._chain_s


def digest_of_updates(effects: list[Effect]) -> str | None:
    updates = [each.update for each in effects if isinstance(each, UpdateGuildState)]
    return digest_of(to_json(updates)) if updates else None


def _is_large(version: Version | None) -> bool:
    return version is not None and size_of(version.pieces) > _LARGEST_CARRIED


def _link(trail: Trail | None, base: tuple[str, str], pieces: list[Piece], digest: str) -> Trail:
    size, began_at = (trail.size, trail.began_at) if trail else (0, clock.now())
    return Trail(base, pieces, digest, size + size_of(pieces) + _LINK_BYTES, began_at)


def _reads_in(effects: list[Effect]) -> tuple[str, Reads, list[Effect]] | None:
    """With the id of its step, and the list that holds it."""
    effects = transaction.effects if (transaction := transaction_in(effects)) else effects
    for effect in effects[:-4:-1]:  # a Release may follow
        step = effect.step if isinstance(effect, RecordStep) else getattr(effect, "last_step", None)
        if step is not None and step.record.reads is not None:
            return step.id, step.record.reads, effects
    return None
