"""The bounded loop of model calls and tool calls that one question takes."""

import itertools
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec.structs import replace

from guildry.core.codec import to_json
from guildry.core.ids import derive_id
from guildry.llm.backends import Backends
from guildry.llm.errors import InvalidModelOutput, MaxIterationsExceeded
from guildry.llm.exchange import OnText, Request, Turn
from guildry.llm.journal import Journal
from guildry.llm.json_output import InvalidJson, JsonFormat
from guildry.llm.model_calls import ModelCall
from guildry.llm.tool_calls import ToolCaller
from guildry.llm.usage import Usage

_JSON_TRIES = 3


@dataclass(frozen=True)
class Completion:
    text: str
    data: Any  # the answer as JSON, if that was asked for
    usage: Usage
    finish_reason: str | None


class Opening(msgspec.Struct):
    """How a loop that has called a tool began. Its later turns follow from the journal."""

    loop_id: str
    turns: list[Turn]
    finished: bool = False


@dataclass
class Conversation:
    journal: Journal
    backends: Backends
    caller: ToolCaller
    request: Request
    json: JsonFormat | None
    max_iterations: int
    overridden: bool  # the model is the run's choice, not the agent's
    listeners: list[OnText]
    streams: bool
    # Where the loop stands among its handler's, if that is the same in every execution.
    place: str | None
    # The question may follow from state, which another message may have changed since.
    depends_on_state: bool

    async def run(self) -> Completion:
        journal = self.journal
        opening, recorded = Opening(journal.next_id("chat", self.request), self.request.turns), False
        if self.place is not None and (entry := await journal.get(self.place)):
            earlier = msgspec.convert(entry.value, Opening)
            if earlier.loop_id == opening.loop_id or not (earlier.finished and self.depends_on_state):
                opening, recorded = earlier, True

        turns, usage, rounds, invalid = list(opening.turns), Usage(), 0, 0
        correction: list[Turn] = []
        for number in itertools.count():
            call_id = derive_id(opening.loop_id, str(number))
            request = self._request_for(turns + correction, rounds)
            call = ModelCall(journal, self.backends, call_id, request, self.overridden)
            paid = await call.run(self.listeners, self.streams)
            usage, said = usage + paid.usage, paid.answer.turn
            if said.tool_calls:
                if (rounds := rounds + 1) >= self.max_iterations:
                    wanted = ", ".join(each.name for each in said.tool_calls)
                    raise MaxIterationsExceeded(
                        f"the model still wants {wanted} at max_iterations, which is {self.max_iterations}"
                    )
                if self.place is not None and not recorded:
                    await journal.put(self.place, msgspec.to_builtins(opening))
                    recorded = True
                turns.append(said)
                for each in said.tool_calls:
                    turns.append(Turn("tool", await self.caller.answer(each), answers=each))
                correction = []
                continue
            try:
                data = self.json.parse(said.content) if self.json else None
            except InvalidJson as error:
                if (invalid := invalid + 1) % _JSON_TRIES == 0:
                    await self._give_up_once(call_id, error, paid.answer.finish_reason)
                correction = [
                    said,
                    Turn("user", f"That answer is invalid: {error}\nAnswer again with only the JSON."),
                ]
                continue
            break
        if self.place is not None and recorded and self.depends_on_state and not opening.finished:
            await journal.put(self.place, msgspec.to_builtins(replace(opening, finished=True)))
        text = to_json(data).decode() if self.json else said.content
        return Completion(text, data, usage, paid.answer.finish_reason)

    def _request_for(self, turns: list[Turn], rounds: int) -> Request:
        settings = self.request.settings
        if rounds and settings.get("tool_choice") != "none":
            # A tool that was forced in every round would leave the model no way to answer.
            settings = {name: value for name, value in settings.items() if name != "tool_choice"}
        return replace(self.request, turns=turns, settings=settings)

    async def _give_up_once(self, call_id: str, error: InvalidJson, finish_reason: str | None) -> None:
        """A retry passes this point and asks further, instead of failing on the same recorded answers."""
        mark = derive_id(call_id, "gave up")
        if await self.journal.get(mark) is None:
            await self.journal.put(mark, True)
            hint = "; it was cut off at max_tokens" if finish_reason == "length" else ""
            raise InvalidModelOutput(f"{_JSON_TRIES} answers in a row were invalid. The last: {error}{hint}")
