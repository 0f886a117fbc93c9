"""Commits arrivals to a join's bucket, and sends the joined message to the agent's own inbox."""

import msgspec
from msgspec.structs import replace

from guildry.core.codec import MAX_VALUE_BYTES, ValueTooLarge, to_json
from guildry.core.effects import DropHold, Effect, Hold, Publish, RecordStep
from guildry.core.ids import derive_id
from guildry.core.joins import CLOSING, Gather, JoinState, TopicJoin
from guildry.core.message import EMPTY_SPLIT_PREFIX, Message
from guildry.core.records import DELAY, JOIN_TIMEOUT, NOTHING_LEFT, Held, LastStep, StepRecord
from guildry.durable import clock
from guildry.durable.bucket import key_of
from guildry.durable.guild_store import GuildStore
from guildry.durable.ledger import Job, Step
from guildry.durable.pull import Delivery
from guildry.spec import AgentSpec
from guildry.spec.topics import INBOX_PREFIX
from guildry.worker.execution import Executor
from guildry.worker.failures import JoinTimeout, hold

_read_bucket = msgspec.json.Decoder(JoinState).decode


class Joiner:
    def __init__(self, store: GuildStore, agent: AgentSpec, executor: Executor) -> None:
        assert agent.aggregate is not None
        self._store = store
        self._agent = agent
        self._executor = executor
        self._timeout_s = agent.aggregate.timeout_s
        self.join: Gather | TopicJoin
        if agent.aggregate.gather:
            self.join = Gather(agent.first_id, store.roster.first_id(agent.aggregate.gather))
        else:
            patterns, heard = (
                agent.subscribe or agent.topics_heard,
                [*agent.topics_heard, *agent.essential_topics],
            )
            self.join = TopicJoin(
                agent.first_id, patterns, agent.aggregate.threshold, agent.aggregate.required, heard
            )

    async def arrive(self, delivery: Delivery, message: Message, commit_id: str, bucket_id: str) -> None:
        split = self.join.split_of(message) if isinstance(self.join, Gather) else None
        if split is not None and split.index != CLOSING:
            # Stored by itself, or each arrival would write all the earlier ones again.
            key = _part_key(message, bucket_id, split.index)
            is_first = await self._store.records.create(key, message, delivery.fence)
            if not is_first and delivery.count == 1 and message.resume is None:
                self._executor.invocation(message, commit_id).logger.warning(
                    "a second result for one item is dropped; join them before the gather", item=split.index
                )

        async def run(_: Job, state: bytes) -> Step:
            if (diverted := await self._executor.divert(delivery, message, commit_id)) is not None:
                return state, diverted
            bucket = _read_bucket(state)
            if bucket.fired:
                return state, []
            if message.resume is not None and message.resume.reason == JOIN_TIMEOUT:
                if message.resume.answers.get(NOTHING_LEFT):
                    cause = (
                        f"still waiting for {', '.join(bucket.missing)}, with nothing left to do in the run"
                    )
                    return state, await self._executor.fail(message, commit_id, JoinTimeout(cause))
                due = await self._store.runs.clock_restarted_at(message.run_id) + (self._timeout_s or 0)
                if clock.now() < due:
                    timer = self._timer(bucket, message, commit_id, due)
                    return to_json(bucket), timer
                cause = f"after {self._timeout_s or 0:g} s, still waiting for {', '.join(bucket.missing)}"
                return state, await self._executor.fail(message, commit_id, JoinTimeout(cause))
            if (waiting := self._wait_for_winners(message, commit_id)) is not None:
                return state, [waiting]
            try:
                return await self._add(bucket, message, commit_id, bucket_id)
            except ValueTooLarge as error:
                return state, await self._executor.fail(message, commit_id, error)

        job = Job(commit_id, message.run_id, delivery.sequence, delivery.count > 1, delivery.fence, run)
        await self._store.joins.submit(key_of("join", message.run_id, bucket_id), bucket_id, job)

    async def _add(self, bucket: JoinState, message: Message, commit_id: str, bucket_id: str) -> Step:
        effects: list[Effect] = []
        if isinstance(self.join, Gather) and message.payload is not None:
            # Known before the items are loaded, which could otherwise exhaust the worker's memory.
            bucket.gathered_bytes += len(to_json(message.payload))
            if bucket.gathered_bytes > MAX_VALUE_BYTES:
                raise ValueTooLarge(f"the gathered items are over the limit of {MAX_VALUE_BYTES >> 20} MiB")
        if self.join.add(bucket, message):
            joined = await self._joined(bucket, message, bucket_id)
            effects.append(Publish.of(joined, INBOX_PREFIX + self._agent.id))
            if bucket.timer is not None:
                effects.append(DropHold(bucket.timer))
            if (race_id := self._race_of(message)) is not None:
                winners = [self._arrival(each) for each in bucket.by_topic.values()]
                effects.append(RecordStep(LastStep(race_id, StepRecord(winners))))
            return to_json(JoinState(fired=True)), effects
        bucket.opened_at, bucket.agent = bucket.opened_at or clock.now(), self._agent.id
        # A message that comes back from a hold belongs to a retry, which gives the join its time again.
        starts_the_wait = bucket.timer is None or message.resume is not None
        is_whole = message.topic_published_to.startswith(EMPTY_SPLIT_PREFIX)  # it comes before any result
        if self._timeout_s is not None and starts_the_wait and not is_whole:
            effects += self._timer(bucket, message, commit_id, clock.now() + self._timeout_s)
        return to_json(bucket), effects

    def _race_of(self, message: Message) -> str | None:
        """Names the record of a join that takes the first to come, by what is the same in a replay."""
        join = self.join
        if not (isinstance(join, TopicJoin) and join.is_a_race) or message.run.deadline is None:
            return None
        place = [join.threshold, message.visits.get(join.agent), *(each.index for each in message.splits)]
        return derive_id(message.run_id, join.agent, str(place))

    def _arrival(self, message: Message) -> list[str]:
        return [message.topic_published_to, self._store.roster.first_id(message.sender.id or "")]

    def _wait_for_winners(self, message: Message, commit_id: str) -> Hold | None:
        if message.resume is not None or (race_id := self._race_of(message)) is None:
            return None
        if (due := self._executor.reads.loses_until(message, race_id, self._arrival(message))) is None:
            return None
        if self._timeout_s is not None:  # it is needed if a winner no longer comes
            due = min(due, clock.now() + self._timeout_s / 2)
        return hold(self._executor.invocation(message, commit_id), DELAY, due=due, pauses_deadline=True)

    def _timer(self, bucket: JoinState, message: Message, commit_id: str, due: float) -> list[Effect]:
        """Replaces the bucket's own."""
        dropped: list[Effect] = [] if bucket.timer is None else [DropHold(bucket.timer)]
        bucket.timer, agent, now = f"{commit_id}-t", self._agent.id, clock.now()
        timer = Held(id=bucket.timer, kind=JOIN_TIMEOUT, agent=agent, message=message, since=now, due=due)
        if self._agent.on_failure == "fail":
            timer.question = NOTHING_LEFT
        return [*dropped, Hold(timer)]

    async def _joined(self, bucket: JoinState, last: Message, bucket_id: str) -> Message:
        message_id = derive_id(last.run_id, bucket_id)
        if isinstance(self.join, TopicJoin):
            return replace(self.join.joined(bucket, message_id), run=last.run)
        split = self.join.split_of(last)
        assert split is not None
        indexes = [index for index, bit in enumerate(reversed(f"{int(bucket.gathered, 16):b}")) if bit == "1"]
        parts = await self._store.records.get_all([_part_key(last, bucket_id, i) for i in indexes], Message)
        return replace(self.join.joined(dict(zip(indexes, parts, strict=True)), message_id), run=last.run)


def _part_key(message: Message, bucket_id: str, index: int) -> str:
    return key_of("part", message.run_id, f"{bucket_id}-{index}")
