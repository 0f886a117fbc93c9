"""Lets anyone in the guild ask whether an agent is working."""

from pydantic import BaseModel, ConfigDict

from guildry.core.message import JsonDict


class Heartbeat(BaseModel):
    model_config = ConfigDict(defer_build=True)


class HeartbeatResponse(BaseModel):
    model_config = ConfigDict(defer_build=True)

    status: str = "OK"
    details: JsonDict = {}


class HealthMixin:
    def healthcheck(self) -> HeartbeatResponse:
        """The answer to a `Heartbeat`. An override may be async."""
        return HeartbeatResponse()
