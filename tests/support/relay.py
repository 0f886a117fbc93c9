"""The one agent class of the routing cases."""

from guildry import Agent, BaseAgentProps, JsonDict, agent


class RelayProps(BaseAgentProps):
    format: str = "generic_json"


class Relay(Agent[RelayProps]):
    @agent.processor(JsonDict)
    def relay(self, ctx):
        path = [*ctx.payload.get("path", []), self.name]
        ctx.send_dict({**ctx.payload, "path": path}, format=self.get_spec().props.format)
