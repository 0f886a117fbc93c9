"""The least that a durable hop can do on nats-py: a standing pull, a typed payload, publish, then ack."""

import asyncio
import itertools
import sys

import nats
from nats.aio.msg import Msg
from pydantic import BaseModel

CREDIT = 256


class Item(BaseModel):
    n: int
    text: str


async def main(url: str, hop: int) -> None:
    client = await nats.connect(url, skip_subject_validation=True)
    await client.jetstream().pull_subscribe(f"floor.{hop}", f"hop{hop}", stream="floor")
    next_batch, inbox = f"$JS.API.CONSUMER.MSG.NEXT.floor.hop{hop}", client.new_inbox()
    numbers, unconfirmed, done = itertools.count(), {}, 0

    async def on_input(message: Msg) -> None:
        item = Item.model_validate_json(message.data)
        reply = f"{inbox}.stored.{next(numbers)}"
        unconfirmed[reply] = message.reply
        await client.publish(
            f"floor.{hop + 1}", Item(n=item.n, text=item.text).model_dump_json().encode(), reply
        )

    async def on_stored(answer: Msg) -> None:
        nonlocal done
        await client.publish(unconfirmed.pop(answer.subject), b"+ACK")
        done += 1
        if done % (CREDIT // 2) == 0:
            await client.publish(next_batch, b"%d" % (CREDIT // 2), f"{inbox}.input")

    await client.subscribe(f"{inbox}.input", cb=on_input)
    await client.subscribe(f"{inbox}.stored.*", cb=on_stored)
    await client.publish(next_batch, b"%d" % CREDIT, f"{inbox}.input")
    print("ready", flush=True)
    await asyncio.Future()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], int(sys.argv[2])))
