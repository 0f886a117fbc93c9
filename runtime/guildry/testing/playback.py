"""Answers the steps and waits of a replayed run from its recording.

Each handling of a message is paired with a recorded one, and takes that one's journal id. So `once`, `now`
and waits get their recorded ids. Model calls, tool calls and questions are found by what they ask.
"""

import asyncio
import copy
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, NoReturn, TypeVar

from guildry.core.ids import derive_id
from guildry.core.message import JsonDict
from guildry.core.records import APPROVAL, HUMAN, SIGNAL, Origin, Reads, StepRecord, Wait
from guildry.core.signals import GuardrailExceeded, Park, Pause
from guildry.durable import clock
from guildry.durable.journal import current_host
from guildry.durable.people import TIMEOUT
from guildry.durable.signals import address_of
from guildry.durable.usage import Usage
from guildry.durable.wait_records import TIME
from guildry.llm.backends import stand_ins
from guildry.llm.errors import ModelUnavailable
from guildry.llm.exchange import CUT
from guildry.llm.tool_calls import REJECTED
from guildry.runs.recordings import Question, Recording, is_answer
from guildry.spec import AgentSpec
from guildry.spec.agent import slug
from guildry.testing.purse import Purse, Spent

T = TypeVar("T")

# A call that lost a race has no record. This lets the winner's answer cancel it again.
_RACE_S = 0.1
_LONGEST_BACKOFF_S = 60.0
_HEAD_START_S = 60.0  # of a branch that won a race, which may now have to ask a model


class PlayedRun:
    """What is left of a recording, and what its replay has come to."""

    def __init__(self, recording: Recording, purse: Purse, has_ended: Callable[[], bool]) -> None:
        self.recording = recording
        self.purse = purse
        self.reason: str | None = None  # why it diverged
        self.guess: str | None = None  # what it had to assume, which may explain a difference
        self.spent = Usage()
        self.began_at = clock.now()
        self.steps = dict(recording.steps)  # those that nothing has taken
        self.questions = list(recording.questions)
        self.signals = {
            wait.name.partition("#")[0]: wait for wait in recording.waits if wait.kind in (SIGNAL, "")
        }
        self.matched: dict[str, Wait | Question] = {}  # by the replay's question, which may be put again
        self.reads = {step.origin: step.reads for step in self.steps.values() if step.origin and step.reads}
        self.times = {wait.name: wait.answer for wait in recording.waits if wait.kind == TIME}
        self.times |= {name: at for each in self.reads.values() for name, at in each.times.items()}
        made: list[StepRecord | Wait] = [*self.steps.values(), *recording.waits]
        self.origins = {each.origin.journal_id: each.origin for each in made if each.origin}
        self._unpaired = dict(self.origins)
        self._pairs: dict[str, Origin | None] = {}
        self._has_ended = has_ended

    def first_id(self, agent: AgentSpec) -> str | None:
        """In the recorded guild. None for an agent that is new."""
        ids, earlier = self.recording.first_ids, agent.renamed_from
        return ids.get(agent.id) or (ids.get(earlier) or ids.get(slug(earlier)) if earlier else None)

    def pair(self, own: Origin, agent: str | None) -> Origin | None:
        def likeness(other: Origin) -> tuple[bool, ...]:
            return other.input == own.input, other.place == own.place, other.journal_id == own.journal_id

        if own.journal_id not in self._pairs:
            alike = (each for each in self._unpaired.values() if each.agent == agent and any(likeness(each)))
            best = max(alike, key=likeness, default=None)
            self._pairs[own.journal_id] = best and self._unpaired.pop(best.journal_id)
        return self._pairs[own.journal_id]

    def reads_of(self, origin: Origin | None) -> Reads | None:
        found = (
            reads for each, reads in self.reads.items() if origin and each.journal_id == origin.journal_id
        )
        return next(found, None)

    @property
    def is_past_the_record(self) -> bool:
        """An ended run may have left a long sleep, after which the live guild has yet to go on."""
        recorded_s = self.recording.read_at - self.recording.started_at
        return self._has_ended() and clock.now() - self.began_at > recorded_s

    @property
    def losers_due(self) -> float:
        """Until then, a branch that lost a race waits for the one that won it."""
        return max(clock.now(), self.began_at + self.recording.took_s) + _HEAD_START_S

    @property
    def has_unmarked_answers(self) -> bool:
        """An older release recorded no digest of a model's request."""
        return any(step.origin is None and is_answer(step) for step in self.steps.values())

    @property
    def usage(self) -> Usage:
        """What the run would use now. Calls within a recorded tool count as they did."""
        total = Usage.from_dict(self.recording.usage) + self.spent
        for step in self.steps.values():
            if is_answer(step) and (step.request or step.origin is None):
                unused = Usage.from_dict(step.value["usage"])
                total += Usage(
                    -unused.calls, -unused.input_tokens, -unused.output_tokens, unused.cost and -unused.cost
                )
        return total


class PlayedHandling:
    """A `Playback`."""

    def __init__(self, run: PlayedRun, agent: AgentSpec, own: Origin | None, run_id: str) -> None:
        self.run, self._name, self._run_id = run, agent.name, run_id
        self.agent = run.first_id(agent)
        self.origin = own and run.pair(own, self.agent)
        self.journal_id = self.origin.journal_id if self.origin else None
        if self.origin is None and own is not None and own.journal_id in run.origins:
            self.journal_id = derive_id(own.journal_id, "unpaired")  # its own is another's by now

    def diverge(self, reason: str) -> NoReturn:
        if not self.run.is_past_the_record:
            self.run.reason = self.run.reason or f"{self._name}: {reason}"
        raise GuardrailExceeded("Diverged", reason)  # which no `except`, retry or fallback gets past

    async def step(self, step_id: str, request: str | None, what: str) -> Any:
        found = self.run.steps.pop(step_id, None)
        if found is None and request is not None:
            found = self._take(lambda step: step.request == request)
        if found is None:
            await _let_rivals_win()
            self.diverge(f"{what} has no record")
        return found.value

    async def tool(self, name: str, arguments: Any) -> JsonDict:
        def is_this_call(step: StepRecord) -> bool:
            made = step.value
            if not (isinstance(made, dict) and "started_at" in made):
                return False
            told = made["result"].get("text") if isinstance(made.get("result"), dict) else made.get("error")
            is_same = (made.get("tool"), made.get("arguments")) == (name, arguments)
            return is_same and not str(told).startswith(REJECTED)

        if (found := self._take(is_this_call)) is None:
            await _let_rivals_win()
            self.diverge(f"the call of {name} with {str(arguments)[:500]} has no record")
        return dict(copy.deepcopy(found.value))

    async def answer(self, request: str) -> Any:
        def is_its_answer(step: StepRecord) -> bool:
            return step.request == request and is_answer(step)

        found = self._take(is_its_answer)
        # After an answer that was cut off, someone may have retried the run and got a whole one.
        while found and found.value["answer"].get("finish_reason") in CUT and self._has_own(is_its_answer):
            found = self._take(is_its_answer)
        if found is None:
            await _let_rivals_win()
        return found and copy.deepcopy(found.value)

    async def pay(self, model: str, price: Callable[[], Usage], ask: Callable[[], Awaitable[T]]) -> T:
        run = self.run
        if run.reason is not None or run.is_past_the_record:
            self.diverge("the replay has ended")
        if stand_ins:
            return await ask()
        try:
            async with run.purse.reserving(most := price()):
                return await ask()
        except Spent:
            assumed = ", counting a high price for a model that has none" * (most.cost is None)
            cap = f"the replay has reached its max cost of ${run.purse.max_cost:g}{assumed}"
            self.diverge(f"the request to {model} has no record, and {cap}")
        except Pause as pause:  # the live guild would wait for someone to fix the key
            self.diverge(pause.message)
        except ModelUnavailable as error:  # the wait before a retry is skipped, and the provider needs it
            await asyncio.sleep(min(error.retry_after_s or 1, _LONGEST_BACKOFF_S))
            raise

    def spend(self, usage: Usage) -> None:
        self.run.spent += usage
        self.run.purse.spend(usage)

    def time(self, name: str) -> float:
        run = self.run
        if name not in run.times and not run.origins:
            run.guess = f"{self._name}: the time that `now` gave is not in the record"
        return float(run.times.get(name, run.recording.started_at + clock.now() - run.began_at))

    def park(self, park: Park) -> Park:
        """Sleeps pass in virtual time, and so does the time that an answer took. Races then end alike."""
        question, matched = park.question or "", self.run.matched
        if park.kind not in (SIGNAL, APPROVAL, HUMAN):
            return park
        if question not in matched:
            matched[question] = self._signal(park) if park.kind == SIGNAL else self._question(park.detail)
        if isinstance(found := matched[question], Wait):
            answer, is_open = found.answer if found.state == "answered" else None, found.state == "open"
            park.address = derive_id(question)  # out of the reach of other replayed runs
        else:
            is_ruled = found.ruling is not None and found.ruling["by"] != TIMEOUT
            answer = {"id": park.answer_when_due["id"], **(found.ruling or {})} if is_ruled else None
            is_open = found.ruling is None
        due = clock.now() + found.waited_s
        if is_open:
            park.kind, park.due = SIGNAL, None  # for which the test kit doesn't wait
        elif answer is not None and (park.due is None or due <= park.due + _RACE_S):
            park.due, park.answer_when_due = due, answer
        return park

    def _signal(self, park: Park) -> Wait:
        signals, name, key = self.run.signals, park.detail["name"], park.detail["key"]
        if park.question in signals:
            return signals.pop(park.question)
        # The key is the run's id unless one is given, and a child run may have another id here.
        is_childs = key == self._run_id != self.run.recording.run_id
        addresses = {address_of(name, each) for each in [key, *self.run.recording.child_run_ids * is_childs]}
        if (found := next((each for each in signals if signals[each].address in addresses), None)) is None:
            self.diverge(f"the wait for the signal {name!r} with the key {key!r} has no record")
        return signals.pop(found)

    def _question(self, detail: JsonDict) -> Question:
        run = self.run
        own = [each for each in run.questions if run.recording.first_ids.get(each.agent) == self.agent]
        found = [
            each for each in own if all(detail.get(name) == value for name, value in each.detail.items())
        ]
        if not found and "tool" not in detail:
            # Approving hands the new payload on. A written answer to another question would hide the change.
            found = [
                each
                for each in own
                if "tool" not in each.detail and each.ruling and each.ruling["verdict"] != "answer"
            ]
            found = found if len(found) == 1 else []
        if not found:
            about = f"{detail['tool']} with {detail['arguments']}" if "tool" in detail else detail["question"]
            self.diverge(f"the record has no person's answer about {str(about)[:500]}")
        run.questions.remove(found[0])
        return found[0]

    def _has_own(self, fits: Callable[[StepRecord], bool]) -> bool:
        return any(step.origin == self.origin and fits(step) for step in self.run.steps.values())

    def _take(self, fits: Callable[[StepRecord], bool]) -> StepRecord | None:
        """The oldest that fits: of this handling, or else of this agent, or else of any."""
        if self.run.reason is not None:
            self.diverge("the replay has ended")

        def nearness(step_id: str) -> tuple[bool, bool]:
            origin = steps[step_id].origin
            return (
                (origin.journal_id == self.journal_id, origin.agent == self.agent)
                if origin
                else (False, False)
            )

        steps = self.run.steps
        fitting: Iterable[str] = (step_id for step_id, step in steps.items() if fits(step))
        return steps.pop(best) if (best := max(fitting, key=nearness, default=None)) else None


async def _let_rivals_win() -> None:
    if (host := current_host.get()) is not None and asyncio.current_task() is not host.task:
        await asyncio.sleep(_RACE_S)
