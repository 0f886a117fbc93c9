"""Passes a model's words on as they come, to a reader from whom nothing can be taken back."""

from guildry.llm.tokens import Token


class LiveText:
    """Whatever happens to the tokens, the text ends with the committed answer, whole."""

    def __init__(self, agent_id: str | None) -> None:
        self._agent_id = agent_id
        self._call_id: str | None = None
        self._expected: int | None = None
        self._passage = ""

    def add(self, token: Token) -> str:
        if token.agent != self._agent_id:
            return ""
        gap = ""
        if token.index == 0 and token.call_id != self._call_id:  # a further turn of a tool loop
            gap, self._call_id, self._expected, self._passage = self._gap(), token.call_id, 0, ""
        if token.call_id != self._call_id:
            return ""
        if token.index != self._expected:  # one was lost, or the call is being tried again
            self._expected = None
            return ""
        self._expected = token.index + 1
        self._passage += token.text
        return gap + token.text

    def finish(self, answer: str) -> str:
        if answer.startswith(self._passage):
            return answer.removeprefix(self._passage)
        return "" if answer.strip() == self._passage.strip() else self._gap() + answer

    def _gap(self) -> str:
        return "\n\n" if self._passage else ""
