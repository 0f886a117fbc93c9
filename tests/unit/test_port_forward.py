import asyncio
import socket

import uvloop

from guildry.connecting.port_forward import _copy


def test_bytes_for_a_closed_connection_end_the_relay_quietly():
    async def main():
        ours, theirs = socket.socketpair()
        with theirs:
            _, writer = await asyncio.open_connection(sock=ours)
            writer.close()
            await writer.wait_closed()
            (late := asyncio.StreamReader()).feed_data(b"late")
            await _copy(late, writer)
            assert theirs.recv(4) == b""

    uvloop.run(main())
