import asyncio

from hypothesis import given
from hypothesis import strategies as st

from guildry.stores.nats.wire import Received, Wire

SUBJECTS = st.sampled_from(["a", "a.b", "é.%20"])
BODIES = st.binary(max_size=40) | st.sampled_from([b"\r\n", b"MSG a 1 0\r\n\r\n", b"x" * 70_000])
MESSAGES = st.tuples(SUBJECTS, st.sampled_from(["", "reply.1"]), BODIES, st.booleans())
HEADERS = b"NATS/1.0\r\nKey: value\r\n\r\n"


def frame(subject, reply, body, has_headers):
    sizes = f"{len(HEADERS)} {len(HEADERS + body)}" if has_headers else f"{len(body)}"
    line = " ".join(filter(None, ["HMSG" if has_headers else "MSG", subject, "1", reply, sizes]))
    return line.encode() + b"\r\n" + HEADERS * has_headers + body + b"\r\n"


@given(st.lists(MESSAGES, max_size=6), st.lists(st.integers(1, 60), max_size=30))
def test_messages_are_the_same_wherever_the_reads_end(messages, sizes):
    async def read():
        wire, received, pongs = Wire(on_dropped=None), [], []
        wire._listeners["1"] = received.append

        async def count_pong():
            pongs.append(len(received))

        wire._process_pong = count_pong
        stream = b"".join(frame(*each) + b"PONG\r\n" for each in messages)
        while stream:
            size = sizes.pop() if sizes else 32_768
            await wire._ps.parse(stream[:size])
            stream = stream[size:]
        return received, pongs

    expected = [
        Received(subject, reply, body, {"Key": "value"} if has_headers and not reply else None)
        for subject, reply, body, has_headers in messages
    ]
    assert asyncio.run(read()) == (expected, list(range(1, len(messages) + 1)))
