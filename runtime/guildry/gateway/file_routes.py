"""Uploads and downloads. Neither holds a whole file in memory."""

import asyncio
import re
from collections.abc import AsyncIterator
from typing import Annotated
from urllib.parse import quote

from fastapi import Path, Query
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from guildry.core.message import JsonDict
from guildry.durable.files import UNKNOWN_TYPE, File, FileMissing, files_in, stream_file
from guildry.durable.store import DIGEST
from guildry.gateway.errors import JsonResponse, Refusal
from guildry.gateway.routing import TheCaller, TheGateway, api_router, needs
from guildry.gateway.service import Gateway
from guildry.gateway.uploads import too_large, upload

router = api_router("files")

Digest = Annotated[str, Path(pattern=f"^{DIGEST}$", description="As in the file's reference.")]

_UPLOAD_S = 600
_BYTES = {"content": {UNKNOWN_TYPE: {"schema": {"type": "string", "format": "binary"}}}}
_DOWNLOAD: dict[int | str, JsonDict] = {200: _BYTES}
_SAY_NOTHING = ("", UNKNOWN_TYPE, "application/x-www-form-urlencoded")  # the last is curl's default


@router.post(
    "/files",
    response_model=File,
    status_code=201,
    openapi_extra=needs("run") | {"x-files": "body", "requestBody": _BYTES},
)
async def upload_file(
    request: Request, gateway: TheGateway, caller: TheCaller, name: Annotated[str, Query(min_length=1)]
) -> Response:
    """The body is the file. The answer is its reference, to be put in a payload."""
    kind, limit = request.headers.get("content-type", ""), gateway.spec.limits.max_file_bytes
    if kind.startswith("multipart/form-data"):
        raise Refusal(422, "InvalidRequest", "send the file itself as the body, as `curl --data-binary` does")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large(limit)
    async with gateway.promptly():
        client = await gateway.client()
    try:
        async with asyncio.timeout(_UPLOAD_S):
            file = await upload(
                client, caller, request.stream(), name, None if kind in _SAY_NOTHING else kind, limit
            )
    except TimeoutError:
        raise Refusal(408, "Timeout", f"the file was not stored within {_UPLOAD_S} s") from None
    return JsonResponse(file, 201)


@router.get(
    "/files/{digest}", response_class=StreamingResponse, responses=_DOWNLOAD, openapi_extra=needs("read")
)
async def get_file(digest: Digest, gateway: TheGateway) -> Response:
    """Any of the guild's files."""
    return await _download(gateway, digest, digest.removeprefix("sha256:"))


@router.get(
    "/runs/{run_id}/files/{digest}",
    response_class=StreamingResponse,
    responses=_DOWNLOAD,
    openapi_extra=needs("run", "read"),
)
async def get_file_of_run(run_id: str, digest: Digest, gateway: TheGateway, caller: TheCaller) -> Response:
    """A file in the run's output or input. The scope `run` reaches only the runs that its token started."""
    await gateway.require_run(caller, run_id, "read")
    record, outcome = await gateway.store.runs.record(run_id), await gateway.store.runs.outcome(run_id)
    for file in files_in([outcome and outcome.output, record and record.input.payload]):
        if file.digest == digest:
            return await _download(gateway, digest, file.name)
    raise Refusal(404, "NotFound", "neither the run's output nor its input has that file")


async def _download(gateway: Gateway, digest: str, name: str) -> Response:
    pieces = stream_file(gateway.store.backend, digest, name)
    try:
        first = await anext(pieces, b"")  # before the status is sent
    except FileMissing as error:
        raise Refusal(404, "NotFound", str(error)) from None

    async def whole() -> AsyncIterator[bytes]:
        yield first
        async for piece in pieces:
            yield piece

    # Never under its own type: as a page or a script, it would run with the console's rights.
    encoded = quote(re.split(r"[/\\]", name)[-1][-200:], safe="")
    headers = {"Content-Disposition": f"attachment; filename*=UTF-8''{encoded}"}
    return StreamingResponse(whole(), media_type=UNKNOWN_TYPE, headers=headers)
