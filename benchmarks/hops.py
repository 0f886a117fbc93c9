"""The benchmark's agents, as a user would write them."""

from pydantic import BaseModel

from guildry import Agent, ProcessContext, agent


class Item(BaseModel):
    n: int
    text: str


class Hop(Agent):
    @agent.processor(Item)
    async def relay(self, ctx: ProcessContext[Item]) -> None:
        ctx.send(Item(n=ctx.payload.n, text=ctx.payload.text))


class Counter(Agent):
    @agent.processor(Item)
    async def count(self, ctx: ProcessContext[Item]) -> None:
        ctx.state["n"] = ctx.state.get("n", 0) + 1
        ctx.send(Item(n=ctx.state["n"], text=ctx.payload.text))
