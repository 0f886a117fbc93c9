"""A small asynchronous client for the API server: objects are plain dicts."""

import asyncio
import dataclasses
import os
import time
from collections.abc import AsyncIterator, Callable

import aiohttp
import kopf
import msgspec

from guildry_operator.kube.kinds import MANAGER, Kind, Object, name_of, namespace_of

# The API server abandons a write after this long, so none can land once the lease has passed on.
WRITE_TIMEOUT_S = 7
_READ_TIMEOUT_S = 30
_TOKEN_LIFE_S = 60
_METADATA_ONLY = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"

APPLY = "application/apply-patch+yaml"
MERGE = "application/merge-patch+json"
JSON_PATCH = "application/json-patch+json"


class ApiError(Exception):
    """`status` is 0 when no answer came."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class NotLeader(Exception):
    pass


def log_in() -> kopf.ConnectionInfo:
    settings = kopf.OperatorSettings()
    if login := kopf.login_with_service_account(settings=settings):
        # By address, so that the operator doesn't depend on the cluster's DNS.
        host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ["KUBERNETES_SERVICE_PORT"]
        return dataclasses.replace(login, server=f"https://{f'[{host}]' if ':' in host else host}:{port}")
    if login := kopf.login_with_kubeconfig(settings=settings):
        return login
    raise kopf.LoginError("found neither a service account nor a kubeconfig")


class Client:
    def __init__(self) -> None:
        self._login, self._logged_in_at = log_in(), time.monotonic()
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=self._login.as_ssl_context())
        )
        self.may_write: Callable[[], bool] = lambda: False
        self.writes = 0
        self._writing = 0

    async def close(self) -> None:
        await self._session.close()

    async def request(
        self,
        method: str,
        path: str,
        body: object = None,
        params: dict[str, str] | None = None,
        headers: dict[str, str] | None = None,
        timeout_s: float = _READ_TIMEOUT_S,
    ) -> Object:
        if time.monotonic() - self._logged_in_at > _TOKEN_LIFE_S:  # the kubelet rotates the token
            self._login, self._logged_in_at = log_in(), time.monotonic()
        try:
            async with self._session.request(
                method,
                self._login.server.rstrip("/") + path,
                data=None if body is None else msgspec.json.encode(body),
                params=params,
                headers={"Content-Type": "application/json", "User-Agent": MANAGER}
                | self._login.as_http_headers()
                | (headers or {}),
                timeout=aiohttp.ClientTimeout(total=timeout_s),
            ) as response:
                text = await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ApiError(0, f"the API server did not answer: {error or 'timed out'}") from error
        try:
            answer: Object = msgspec.json.decode(text)
        except msgspec.DecodeError:
            raise ApiError(response.status, text[:200].decode(errors="replace")) from None
        if response.status >= 400:
            raise ApiError(response.status, answer.get("message", str(response.reason)))
        return answer

    async def get(self, kind: Kind, namespace: str, name: str) -> Object | None:
        try:
            return await self.request("GET", kind.path(namespace, name))
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    async def pages(self, kind: Kind, namespace: str | None, metadata_only: bool) -> AsyncIterator[Object]:
        params = {"limit": "200", "labelSelector": kind.labels, "fieldSelector": kind.fields}
        headers = {"Accept": _METADATA_ONLY} if metadata_only else {}
        while True:
            page = await self.request("GET", kind.path(namespace), params=params, headers=headers)
            yield page
            if not page["metadata"].get("continue"):
                return
            params["continue"] = page["metadata"]["continue"]

    async def write(
        self, method: str, path: str, body: object, content_type: str = "application/json", **params: str
    ) -> Object:
        """Every change goes through here, and only while this pod holds the lease."""
        if not self.may_write():
            raise NotLeader
        self.writes += 1
        params = {"timeout": f"{WRITE_TIMEOUT_S}s", **params}
        if method != "DELETE":
            params.setdefault("fieldManager", MANAGER)
        self._writing += 1
        try:
            return await self.request(
                method, path, body, params, {"Content-Type": content_type}, WRITE_TIMEOUT_S + 1
            )
        finally:
            self._writing -= 1

    async def finish_writes(self) -> None:
        """Refuses new writes and waits for those under way."""
        self.may_write = lambda: False
        while self._writing:
            await asyncio.sleep(0.02)

    async def apply(self, kind: Kind, body: Object, force: bool, manager: str = MANAGER) -> Object:
        path = kind.path(namespace_of(body), name_of(body))
        return await self.write("PATCH", path, body, APPLY, force=str(force).lower(), fieldManager=manager)
