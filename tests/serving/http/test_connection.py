import asyncio
import socket
import time

import uvicorn
from starlette.responses import Response
from uvicorn.server import ServerState

from onnx_classify.serving.http.connection import Connection

KEEP_ALIVE_SECONDS = 0.2


def test_a_connection_is_closed_only_once_it_has_been_idle_for_the_whole_timeout():
    async def app(scope, receive, send):
        await asyncio.sleep(float(scope["query_string"]))
        await Response(b"done")(scope, receive, send)

    async def ask(*delays):
        config = uvicorn.Config(app, timeout_keep_alive=KEEP_ALIVE_SECONDS, log_config=None, proxy_headers=False)
        connection, (ours, theirs) = Connection(config, ServerState(), {}, max_header_bytes=1024), socket.socketpair()
        await asyncio.get_running_loop().connect_accepted_socket(lambda: connection, theirs)
        reader, writer = await asyncio.open_connection(sock=ours)
        for delay in delays:
            asked = time.monotonic()
            writer.write(b"GET /?%f HTTP/1.1\r\n\r\n" % delay)
            await reader.readuntil(b"done")
        assert await asyncio.wait_for(reader.read(), 30) == b""
        writer.close()
        return time.monotonic() - asked - delays[-1]

    # The first timer ends while a request is being answered, and the second soon after one has been.
    assert asyncio.run(ask(0, 1.5 * KEEP_ALIVE_SECONDS, KEEP_ALIVE_SECONDS / 2)) > 0.99 * KEEP_ALIVE_SECONDS
