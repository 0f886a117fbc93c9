"""What a type checker makes of a user's agent, with Guildry as an installed package."""

import subprocess
import sys

USER_CODE = """
from typing import assert_type

from pydantic import BaseModel

from guildry import Agent, AgentBuilder, AgentContext, AgentSpec, BaseAgentProps, Event, ProcessContext, agent


class Order(BaseModel):
    count: int


class ShopProps(BaseAgentProps):
    limit: float = 1


class Shop(Agent[ShopProps]):
    subscribe = ["orders"]

    def __init__(self, agent_spec: AgentSpec[ShopProps]) -> None:
        super().__init__(agent_spec)

    @agent.processor(Order)
    def sell(self, ctx: ProcessContext[Order]) -> None:
        assert_type(ctx.payload, Order)
        assert_type(self.get_spec().props, ShopProps)
        ctx.payload.cuont

    @agent.processor(str)
    async def ask(self, ctx: agent.ProcessContext[str]) -> None:
        assert_type(ctx.payload, str)
        await ctx.publish(Event("asked", {"by": self.name}))
        self.get_spec().props.limti


class Custom(Agent):
    async def handle(self, ctx: AgentContext, event: Event) -> list[Event]:
        return [Event("out", event.payload)]


@agent(subscribe=["in"])
def plain(ctx: AgentContext, event: Event) -> None: ...


assert_type(plain, Agent[BaseAgentProps])
assert_type(AgentBuilder(Shop).set_name("a").build_spec().props.limit, float)
"""

# The model clients' types would take a minute to read, and nothing here depends on them.
CONFIG = """
[mypy]
strict = True
cache_dir = /dev/null
follow_imports = skip
[mypy-guildry,guildry.agents.*,guildry.core.*,guildry.spec.*,pydantic.*]
follow_imports = silent
"""


def test_mypy_infers_payloads_and_props(tmp_path):
    (tmp_path / "shop.py").write_text(USER_CODE)
    (tmp_path / "mypy.ini").write_text(CONFIG)
    done = subprocess.run(
        [sys.executable, "-m", "mypy", "shop.py"], cwd=tmp_path, capture_output=True, text=True
    )
    errors = [line.partition(" error: ")[2] for line in done.stdout.splitlines() if " error: " in line]
    assert len(errors) == 2, done.stdout + done.stderr
    assert errors[0].startswith('"Order" has no attribute "cuont"')
    assert errors[1].startswith('"ShopProps" has no attribute "limti"')
