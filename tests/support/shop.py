"""Typed agents with a dependency, written as a user would. Tests copy this file to where they need it."""

from pydantic import BaseModel

from guildry import Agent, BaseAgentProps, DependencyResolver, agent


class Order(BaseModel):
    item: str
    quantity: int


class Priced(BaseModel):
    total: int


class PriceList(DependencyResolver):
    def __init__(self, prices):
        self.prices = prices

    def resolve(self, guild_id, agent_id=None):
        return self.prices


class Pricer(Agent):
    subscribe = ["order.new"]
    publish = ["order.priced"]
    replicas_max = 3

    @agent.processor(Order, depends_on=["prices"])
    def price(self, ctx, prices):
        ctx.send(Priced(total=prices[ctx.payload.item] * ctx.payload.quantity))


class TillProps(BaseAgentProps):
    currency: str = "EUR"


class Till(Agent[TillProps]):
    subscribe = ["order.priced"]
    publish = ["order.done"]

    @agent.processor(Priced)
    async def ring_up(self, ctx):
        ctx.state["takings"] = ctx.state.get("takings", 0) + ctx.payload.total
        ctx.send_dict({"receipt": f"{ctx.payload.total} {self.get_spec().props.currency}"})
