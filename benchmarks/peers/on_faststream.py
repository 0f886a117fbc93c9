"""One hop on FastStream: a typed pull subscriber that acknowledges after its output is stored."""

import asyncio
import sys

from faststream import AckPolicy
from faststream.nats import JStream, NatsBroker, PullSub
from pydantic import BaseModel


class Item(BaseModel):
    n: int
    text: str


async def main(url: str, hop: int, batch_size: int) -> None:
    broker = NatsBroker(url, logger=None)

    @broker.subscriber(
        f"faststream.{hop}",
        stream=JStream("faststream", declare=False),
        durable=f"hop{hop}",
        pull_sub=PullSub(batch_size=batch_size),
        ack_policy=AckPolicy.NACK_ON_ERROR,
        no_reply=True,
    )
    async def relay(item: Item) -> None:
        await broker.publish(Item(n=item.n, text=item.text), f"faststream.{hop + 1}", stream="faststream")

    await broker.start()
    print("ready", flush=True)
    await asyncio.Future()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3])))
