"""Leader election on a Lease.

The holder stops writing `WRITE_FOR_S` after the start of its last renewal. A rival waits `LEASE_S` on its own
clock after it last saw the Lease change. The gap is longer than any write, so two pods never both write.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable, Coroutine
from datetime import UTC, datetime
from typing import Any

import structlog

from guildry_operator.kube.client import WRITE_TIMEOUT_S, ApiError, Client
from guildry_operator.kube.kinds import LEASE, MANAGER, Object

RENEW_EVERY_S = 2.0
WRITE_FOR_S = 12.0
LEASE_S = int(WRITE_FOR_S) + WRITE_TIMEOUT_S + 1

log = structlog.get_logger()


class Election:
    def __init__(
        self, client: Client, namespace: str, identity: str, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._client = client
        self._namespace = namespace
        self._identity = identity
        self._clock = clock
        self._lease: Object | None = None
        self._changed_at = 0.0
        self._held_until = float("-inf")

    def is_leader(self) -> bool:
        return self._clock() < self._held_until

    async def run(self, lead: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Runs `lead` for as long as this pod holds the lease, and again each time it wins it back."""
        while True:
            while not await self.try_to_hold():
                await asyncio.sleep(1)
            log.info("leading", pod=self._identity)
            async with asyncio.TaskGroup() as tasks:
                leading = tasks.create_task(lead())
                while self.is_leader():
                    await asyncio.sleep(RENEW_EVERY_S)
                    await self.try_to_hold()
                leading.cancel()
            log.warning("lost the lease", pod=self._identity)

    async def try_to_hold(self) -> bool:
        began = self._clock()
        try:
            async with asyncio.timeout(WRITE_FOR_S / 2):
                if not self.is_leader() or self._lease is None:
                    self._see(await self._client.get(LEASE, self._namespace, MANAGER))
                if self._holder() not in ("", self._identity):
                    self._held_until = float("-inf")
                    if self._clock() - self._changed_at < LEASE_S:
                        return False
                await self._store(self._identity)
        except (ApiError, TimeoutError) as error:
            log.warning("can't take or renew the lease", cause=str(error) or "timed out")
            self._lease = None
            return False
        self._held_until = began + WRITE_FOR_S
        return True

    async def resign(self) -> None:
        """Saves the next leader its wait. Call it once no write is under way."""
        if self.is_leader():
            self._held_until = float("-inf")
            with contextlib.suppress(ApiError, TimeoutError):
                async with asyncio.timeout(3):
                    self._see(await self._client.get(LEASE, self._namespace, MANAGER))
                    if self._holder() == self._identity:
                        await self._store("")

    def _holder(self) -> str:
        return (self._lease or {}).get("spec", {}).get("holderIdentity") or ""

    def _see(self, lease: Object | None) -> None:
        if lease is None and self._holder() not in ("", self._identity):
            # Deleted under a holder that may still write: it gets the rest of its time.
            if self._clock() - self._changed_at < LEASE_S:
                return
        elif lease != self._lease:
            self._changed_at = self._clock()
        self._lease = lease

    async def _store(self, holder: str) -> None:
        """The resource version in the metadata makes this a compare-and-set."""
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec = (self._lease or {}).get("spec", {})
        if holder and holder != self._holder():
            spec = {"acquireTime": now, "leaseTransitions": spec.get("leaseTransitions", -1) + 1}
        body = {
            "apiVersion": LEASE.api_version,
            "kind": LEASE.name,
            "metadata": self._lease["metadata"] if self._lease else {"name": MANAGER},
            "spec": spec | {"holderIdentity": holder, "renewTime": now, "leaseDurationSeconds": LEASE_S},
        }
        if self._lease:
            self._see(await self._client.request("PUT", LEASE.path(self._namespace, MANAGER), body))
        else:
            self._see(await self._client.request("POST", LEASE.path(self._namespace), body))
