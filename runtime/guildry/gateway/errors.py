"""Every refusal has the shape `{"error": {"type", "message"}}`, which OpenAI's clients read too."""

from typing import Any

from starlette.responses import Response

from guildry.core.codec import to_json
from guildry.core.message import JsonDict


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return to_json(content)


class Refusal(Exception):
    def __init__(self, status: int, type: str, message: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.type = type
        self.headers = headers

    def body(self) -> JsonDict:
        return {"error": {"type": self.type, "message": str(self).encode(errors="replace").decode()}}

    def response(self) -> Response:
        return JsonResponse(self.body(), self.status, self.headers)


def unavailable(cause: str) -> Refusal:
    return Refusal(503, "Unavailable", cause, {"Retry-After": "2"})
