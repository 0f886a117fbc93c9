"""The CustomResourceDefinitions, made from the models."""

from pydantic import BaseModel

from guildry.spec.agent import AgentResourceSpec
from guildry.spec.base import GROUP, VERSION, JsonObject, cel
from guildry.spec.guild import GuildSpec
from guildry.spec.schema import structural_schema
from guildry.spec.status import AGENT_COLUMNS, GUILD_COLUMNS, AgentStatus, GuildStatus

MAX_GUILD_NAME_LENGTH = 63


def guild_crd() -> JsonObject:
    schema = _resource("A team of agents that exchange messages over topics.", GuildSpec, GuildStatus)
    schema["properties"]["metadata"]["properties"] = {
        "name": {"type": "string", "maxLength": MAX_GUILD_NAME_LENGTH}
    }
    spec = schema["properties"]["spec"]
    agents = spec["properties"]["agents"]
    named = _with_rule(agents["items"], "has(self.name) || has(self.id)", "an agent needs a name or an id")
    spec["properties"] = {**spec["properties"], "agents": {**agents, "items": named}}
    return _crd("Guild", "gd", schema, GUILD_COLUMNS)


def agent_crd() -> JsonObject:
    schema = _resource("One agent of a guild.", AgentResourceSpec, AgentStatus)
    return _crd("Agent", "gag", schema, AGENT_COLUMNS)


def _with_rule(schema: JsonObject, rule: str, message: str) -> JsonObject:
    ((key, rules),) = cel(rule, message).items()
    return {**schema, key: [*schema.get(key, []), *rules]}


def _resource(description: str, spec: type[BaseModel], status: type[BaseModel]) -> JsonObject:
    return {
        "description": description,
        "type": "object",
        "required": ["spec"],
        "properties": {
            "apiVersion": {"description": "The API group and version.", "type": "string"},
            "kind": {"description": "The kind of resource.", "type": "string"},
            "metadata": {"type": "object"},
            "spec": {**structural_schema(spec), "description": "What is wanted."},
            "status": {**structural_schema(status), "description": "What the operator last saw."},
        },
    }


def _crd(kind: str, short_name: str, schema: JsonObject, columns: list[JsonObject]) -> JsonObject:
    singular = kind.lower()
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{singular}s.{GROUP}"},
        "spec": {
            "group": GROUP,
            "scope": "Namespaced",
            "names": {
                "kind": kind,
                "listKind": f"{kind}List",
                "singular": singular,
                "plural": f"{singular}s",
                "shortNames": [short_name],
                "categories": ["guildry"],
            },
            "versions": [
                {
                    "name": VERSION,
                    "served": True,
                    "storage": True,
                    "subresources": {"status": {}},
                    "additionalPrinterColumns": columns,
                    "schema": {"openAPIV3Schema": schema},
                }
            ],
        },
    }
