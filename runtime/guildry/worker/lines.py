"""Keeps a state key's messages in order while one of them is parked.

The key's record holds a line: the parked message, and the later ones that are held behind it. When the first
has been handled, its commit wakes the next. No worker waits meanwhile, so the agent can scale to zero.
An `ordered` agent without a state key has one such line, in the record of its single state.
"""

from msgspec.structs import replace

from guildry.core.effects import Effect, Hold, Place, Publish, Release, transaction_in
from guildry.core.message import HANDOVER_PREFIX, Message, Priority
from guildry.core.records import (
    APPROVAL,
    BUDGET,
    CALL,
    HANDOVER,
    HUMAN,
    LONG_WAITS,
    RATE_LIMIT,
    RETRY,
    TURN,
    WAITS,
)
from guildry.durable import clock
from guildry.durable.guild_store import GuildStore
from guildry.durable.ledger import Job, Step
from guildry.durable.pull import Input
from guildry.durable.revision_work import is_handed_over
from guildry.spec import WorkerConfig
from guildry.worker import failures
from guildry.worker.execution import Executor
from guildry.worker.key_order import Turn

# Nothing wakes a turn whose line or head was lost, as when the head went to a version that passed over it.
_LOOK_AGAIN_S = 900


class Lines:
    def __init__(self, store: GuildStore, config: WorkerConfig, executor: Executor) -> None:
        self._agent = agent = config.agent
        self._revision = config.revision
        self._store = store
        self._executor = executor
        # An agent with a single state and no memory holds no conversation, and one wait would stop it all.
        self._waits: set[str] = set()
        if agent.memory or agent.state_key is not None:
            self._waits = {APPROVAL, HUMAN, CALL, RATE_LIMIT, BUDGET, WAITS, *LONG_WAITS}
            if agent.memory or agent.llm is not None:
                self._waits.add(RETRY)

    async def step(self, job: Job, turn: Turn, source: Input, message: Message, state: bytes) -> Step:
        """Handles the message if it is its turn, and otherwise holds it. Leaves the new line in `job`."""
        line = job.line
        mine = _place_in(line, message)
        if line and mine is not line[0]:
            message.first_stored_at = message.first_stored_at or source.stored_at
            if mine is not None:  # woken before its turn: by a cancel, or to look again
                if (effects := await self._executor.divert(source, message, job.commit_id)) is not None:
                    job.line = [place for place in line if place is not mine]
                    return state, effects
            elif message.run.caller is not None and line[0].kind == CALL:
                # The parked message may be waiting for this very call.
                return await self._executor.step(source, message, job.commit_id, state)
            if await self._will_return(line[0], job, message):
                return state, [self._wait(job, line, mine, message)]
            if (line := line[1:]) and mine is not line[0]:
                return state, [self._wait(job, line, mine, message), Release(line[0].run_id, line[0].held_id)]
        # Its commit has lost to another revision's, as a slow handler's always would while that one is busy.
        has_lost = turn.last_try is not None and mine is None
        if has_lost and (handed := self._executor.handover.to_itself(message, job.commit_id)):
            effects = handed
        elif turn.is_handed:
            state, effects = await self._step_once(job, turn, source, message, state)
        else:
            state, effects = await self._executor.step(source, message, job.commit_id, state)
        job.line = line[1:]
        self.keep_or_pass(job, effects)
        return state, effects

    async def _step_once(self, job: Job, turn: Turn, source: Input, message: Message, state: bytes) -> Step:
        """The current revision adds to the line while another handles its first message. That fails the
        commit, but the result still holds. Otherwise a busy key's handler would run again without end."""
        last = turn.last_try
        if last is not None and last[0] == state and last[1] != job.line and last[1][:1] == job.line[:1]:
            changed, effects = last[2]
        else:
            changed, effects = await self._executor.step(source, message, job.commit_id, state)
        turn.last_try = state, job.line, (changed, effects)
        if transaction := transaction_in(effects):  # copies, since the caller adds to them
            return changed, [replace(transaction, effects=[*transaction.effects])]
        return changed, [*effects]

    def _wait(self, job: Job, line: list[Place], mine: Place | None, message: Message) -> Hold:
        new = Place(job.run_id, job.commit_id, TURN)
        job.line = [new if place is mine else place for place in line] if mine else [*line, new]
        invocation, due = self._executor.invocation(message, job.commit_id), clock.now() + _LOOK_AGAIN_S
        return failures.hold(invocation, TURN, due=due, pauses_deadline=True, in_line=True)

    def keep_or_pass(self, job: Job, effects: list[Effect]) -> None:
        if (
            effects
            and isinstance(first := effects[0], Hold)
            and (first.held.in_line or first.held.kind in self._waits)
        ):
            first.held.in_line = True
            job.line = [Place(job.run_id, first.held.id, first.held.kind), *job.line]
        elif effects and isinstance(sent := effects[0], Publish) and sent.topic.startswith(HANDOVER_PREFIX):
            job.line = [Place(job.run_id, job.commit_id, HANDOVER), *job.line]
        elif job.line:
            transaction = transaction_in(effects)
            (transaction.effects if transaction else effects).append(
                Release(job.line[0].run_id, job.line[0].held_id)
            )

    async def _will_return(self, place: Place, job: Job, message: Message) -> bool:
        """False if its wake-up was lost, as one is that comes while the agent is removed."""
        holds = self._store.holds
        if await holds.get(place.run_id, place.held_id) is not None:
            return True
        sequence = await holds.wake_up_sequence(place.run_id, place.held_id)
        if sequence is not None and (sequence > job.sequence or message.priority < Priority.NORMAL):
            return True
        return await is_handed_over(self._store, self._agent.first_id, self._revision, place)


def _place_in(line: list[Place], message: Message) -> Place | None:
    woken_from = message.resume and (message.resume.place or message.resume.held_id)
    return next((place for place in line if place.held_id == woken_from), None)
