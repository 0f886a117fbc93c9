"""One hop on Rustic AI with its NATS backend. It prints an input message for the driver to copy."""

import sys
import threading

from pydantic import BaseModel
from rustic_ai.core.guild import Agent, agent
from rustic_ai.core.guild.builders import AgentBuilder, GuildBuilder, RouteBuilder
from rustic_ai.core.messaging.core.message import AgentTag, Message, RoutingSlip
from rustic_ai.core.utils.gemstone_id import GemstoneGenerator
from rustic_ai.core.utils.priority import Priority


class Item(BaseModel):
    n: int
    text: str


class Hop(Agent):
    @agent.processor(Item)
    def relay(self, ctx: agent.ProcessContext[Item]) -> None:
        ctx.send(Item(n=ctx.payload.n, text=ctx.payload.text))


def main(url: str, hop: int) -> None:
    spec = (
        AgentBuilder(Hop)
        .set_id(f"hop{hop}")
        .set_name(f"hop{hop}")
        .set_description("A hop")
        .listen_to_default_topic(False)
        .add_additional_topic(f"t{hop}")
        .build_spec()
    )
    guild = (
        GuildBuilder("rustic", "rustic", "A pipeline")
        .set_messaging(
            "rustic_ai.nats.messaging.backend", "NATSMessagingBackend", {"nats_client": {"servers": [url]}}
        )
        .load("bench")
    )
    guild.last_machine_id = hop * 10
    guild.launch_agent(spec)
    steps = [
        RouteBuilder(AgentTag(id=f"hop{n}")).set_destination_topics(f"t{n + 1}").build() for n in range(3)
    ]
    template = Message(
        id_obj=GemstoneGenerator(99).get_id(Priority.NORMAL),
        sender=AgentTag(id="client", name="client"),
        topics="t0",
        topic_published_to="t0",
        payload={"n": 0, "text": ""},
        format="__main__.Item",
        routing_slip=RoutingSlip(steps=steps),
    )
    print(template.to_json(), flush=True)
    threading.Event().wait()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
