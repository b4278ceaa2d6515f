import asyncio
import socket
import time
import tracemalloc

import uvicorn
from starlette.responses import Response
from uvicorn.server import ServerState

from onnx_classify.serving.http.connection import Connection
from onnx_classify.serving.http.shortcuts import SCOPE_KEY

KEEP_ALIVE_SECONDS = 0.2


async def connect(app, **options):
    config = uvicorn.Config(app, log_config=None, proxy_headers=False, **options)
    connection, (ours, theirs) = Connection(config, ServerState(), {}, max_header_bytes=1024), socket.socketpair()
    await asyncio.get_running_loop().connect_accepted_socket(lambda: connection, theirs)
    return await asyncio.open_connection(sock=ours)


def test_a_connection_is_closed_only_once_it_has_been_idle_for_the_whole_timeout():
    async def app(scope, receive, send):
        await asyncio.sleep(float(scope["query_string"]))
        await Response(b"done")(scope, receive, send)

    async def ask(*delays):
        reader, writer = await connect(app, timeout_keep_alive=KEEP_ALIVE_SECONDS)
        for delay in delays:
            asked = time.monotonic()
            writer.write(b"GET /?%f HTTP/1.1\r\n\r\n" % delay)
            await reader.readuntil(b"done")
        assert await asyncio.wait_for(reader.read(), 30) == b""
        writer.close()
        return time.monotonic() - asked - delays[-1]

    # The first timer ends while a request is being answered, and the second soon after one has been.
    assert asyncio.run(ask(0, 1.5 * KEEP_ALIVE_SECONDS, KEEP_ALIVE_SECONDS / 2)) > 0.99 * KEEP_ALIVE_SECONDS


def test_an_open_connection_keeps_nothing_of_a_form_that_was_refused_unread():
    async def refuse(scope, receive, send):
        del scope[SCOPE_KEY]
        await Response(b"refused", 503)(scope, receive, send)

    async def bytes_kept():
        reader, writer = await connect(refuse, timeout_keep_alive=60)
        request = b"POST / HTTP/1.1\r\ncontent-length: 100000\r\n\r\n" + b"-" * 100_000
        tracemalloc.start()
        try:
            writer.write(request)
            await reader.readuntil(b"refused")
            return tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()
            writer.close()

    assert asyncio.run(bytes_kept()) < 50_000
