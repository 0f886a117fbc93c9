"""The Guild and Agent models: the source of the CRDs."""

from guildry.spec.agent import AgentResourceSpec, AgentSpec
from guildry.spec.base import API_VERSION, GROUP, VERSION
from guildry.spec.delivery import Aggregate
from guildry.spec.guild import Guild, GuildSettings, GuildSpec, WorkerConfig

__all__ = [
    "API_VERSION",
    "GROUP",
    "VERSION",
    "AgentResourceSpec",
    "AgentSpec",
    "Aggregate",
    "Guild",
    "GuildSettings",
    "GuildSpec",
    "WorkerConfig",
]
