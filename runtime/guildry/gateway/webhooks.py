"""Paths at which another system's POST becomes input."""

import base64
import hmac
from collections.abc import Awaitable, Callable
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from guildry.gateway.access import Caller
from guildry.gateway.bodies import parse_json, read_body
from guildry.gateway.errors import JsonResponse, Refusal, unavailable
from guildry.gateway.routing import admit, as_refusals
from guildry.gateway.service import Gateway
from guildry.spec.gateway import Hmac, Webhook


def webhook_endpoint(gateway: Gateway, webhook: Webhook) -> Callable[[Request], Awaitable[Response]]:
    sender = Caller(f"webhook {webhook.path}", ("run",), [webhook.topic] if webhook.topic else [])

    async def receive(request: Request) -> Response:
        with as_refusals():
            caller = sender if webhook.hmac else admit(gateway, request, "run")
            body = await read_body(request, gateway.spec.limits)
            if webhook.hmac is not None:
                _verify(gateway, webhook.hmac, request, body)
                gateway.access.spend("webhook", webhook.path)
            payload = parse_json(body, gateway.spec.limits)
            if not isinstance(payload, dict):
                raise Refusal(422, "InvalidRequest", "the body must be a JSON object")
            key = webhook.id_field and f"{webhook.path}\0{_delivery_id(payload, webhook.id_field)}"
            run_id = gateway.run_id_for(caller, key)
            await gateway.submit(caller, run_id, payload, request.headers, webhook.topic)
        return JsonResponse({"run_id": run_id, "status": "accepted"}, 202)

    return receive


def _verify(gateway: Gateway, signing: Hmac, request: Request, body: bytes) -> None:
    if not (secret := (gateway.access.secret(signing.secretKeyRef) or "").strip()):
        raise unavailable("this webhook's Secret is missing or empty")
    digest = hmac.digest(secret.encode(), body, "sha256")
    given = request.headers.get(signing.header, "").removeprefix("sha256=").encode("latin-1")
    if not (
        hmac.compare_digest(given.lower(), digest.hex().encode())
        or hmac.compare_digest(given, base64.b64encode(digest))
    ):
        raise Refusal(401, "Unauthorized", f"the header {signing.header} doesn't hold the body's HMAC-SHA256")


def _delivery_id(payload: dict[str, Any], id_field: str) -> str:
    value: Any = payload
    for name in [id_field] if id_field in payload else id_field.split("."):
        value = value.get(name) if isinstance(value, dict) else None
    if isinstance(value, bool) or not isinstance(value, str | int | float) or value == "":
        raise Refusal(422, "InvalidRequest", f"the body has no text or number at {id_field!r}, its id_field")
    return str(value)
