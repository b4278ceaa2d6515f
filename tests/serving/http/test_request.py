import gzip
import re
import socket
import time
import urllib.error
import urllib.request

import pytest

from ...support import GREEN, RED, solid_image
from ..servers import error_of, status_of, top_label, wait_for


def test_a_body_declared_too_large_is_refused_before_it_is_sent(server):
    assert status_of(server.open_request(b"", length=500_000_000)) == 413


def test_a_client_that_sends_everything_and_then_closes_still_hears_the_refusal(server):
    with pytest.raises(urllib.error.HTTPError) as caught:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{server.url}/predict", bytes(21_000_000))
    with caught.value as response:
        assert (response.status, b"too_large" in response.read()) == (413, True)


def test_a_chunked_body_is_refused_while_it_streams(server):
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as connection:
        connection.sendall(b"POST /predict HTTP/1.1\r\nHost: test\r\nTransfer-Encoding: chunked\r\n\r\n")
        for _ in range(21):
            connection.sendall(b"%x\r\n%s\r\n" % (1_000_000, bytes(1_000_000)))
        assert status_of(connection) == 413
    assert server.metric("queued_bytes") == 0


def test_the_limit_holds_after_inflating(server):
    body = gzip.compress(bytes(21_000_000), 1)
    assert error_of(server.client.post("/predict", content=body, headers={"content-encoding": "gzip"}))[0] == 413


def test_stalled_bodies_and_headers_time_out_but_a_slow_upload_does_not(server):
    image = solid_image(GREEN, (64, 64), "BMP")
    stalled, slow = server.open_request(b"start", length=1000), server.open_request(b"", length=len(image))
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as no_headers:
        no_headers.sendall(b"POST /predict HTTP/1.1\r\nHo")
        for start in range(0, len(image), 1300):
            slow.sendall(image[start : start + 1300])
            time.sleep(0.2)
        assert (status_of(stalled), status_of(slow)) == (408, 200)
        assert no_headers.recv(1) == b""


@pytest.mark.parametrize("image_format", ["JPEG", "PNG"])
def test_a_form_gives_its_file_wherever_the_reads_divide_it(server, image_format):
    head = b'--b\r\nContent-Disposition: form-data; name="f"; filename="%s"\r\n\r\n'
    # What follows the image's end looks like another form, without being one.
    file = solid_image(GREEN, (64, 64), image_format) + head % b"inner"
    body = head % b"outer" + file + b"\r\n--b--\r\n"

    def in_two(at):
        yield body[:at]
        time.sleep(0.02)
        yield body[at:]

    headers = {"content-type": "multipart/form-data; boundary=b", "content-length": str(len(body))}
    for at in (0, 2, 30, body.rindex(head % b"inner"), -9, -7, -5, -3):
        reply = server.client.post("/predict", content=in_two(at), headers=headers)
        assert (top_label(reply), b"outer" in reply.content) == ("green", True)


def test_queued_bytes_are_bounded_across_processes(server):
    with server.open_request(bytes(19_000_000), length=20_000_000):
        wait_for(lambda: server.metric("queued_bytes") == 19_000_000)
        assert [status_of(server.open_request(b"", length=12_000_000)) for _ in range(6)] == [503] * 6
    wait_for(lambda: server.metric("queued_bytes") == 0)


def test_a_full_queue_refuses_the_excess_and_drops_the_work_of_clients_that_left(server):
    def hold_all_there_is_room_for():
        connections = [server.open_request(solid_image(RED), path="/predict?model=slow") for _ in range(limit * 2)]
        wait_for(lambda: server.metric("requests_total", route="/predict", status="503") > refused)
        return connections

    limit = int(server.metric("queue_limit_images", model="slow"))
    inferred = server.metric("batch_size_sum", model="slow")
    refused = server.metric("requests_total", route="/predict", status="503")
    # Stopped, so that the queue is full however fast this machine is.
    engine = server.engine
    engine.suspend()
    try:
        connections = hold_all_there_is_room_for()
        excess = server.predict(solid_image(RED), model="slow")
        assert server.client.get("/health/ready").status_code == 200
        queued = server.metric("queued_images", model="slow")
        for connection in connections:
            connection.close()
    finally:
        engine.resume()
    assert (error_of(excess), excess.headers["retry-after"]) == ((503, "overloaded"), "1")
    assert limit <= queued <= limit + 1
    wait_for(lambda: server.metric("queued_images") == 0)
    assert server.metric("batch_size_sum", model="slow") - inferred < limit / 2
    assert server.metric("requests_total", status="499") > limit / 2
    assert top_label(server.predict(solid_image(RED), model="slow")) == "red"


def test_requests_that_had_to_wait_leave_no_memory_held(server):
    def resident():
        return sum(memory.rss - memory.shared for memory in (child.memory_info() for child in server.children("http")))

    before, engine, body = resident(), server.engine, bytes(19_000_000)
    for _ in range(4):
        engine.suspend()
        try:
            connection = server.open_request(body)
            time.sleep(0.4)
        finally:
            engine.resume()
        assert status_of(connection) == 415
    wait_for(lambda: resident() - before < len(body), seconds=3)


@pytest.mark.parametrize("offer", [b"", b"Connection: Upgrade\r\nUpgrade: h2c\r\n"])
def test_pipelined_requests_are_answered_in_order(server, offer):
    bodies = [solid_image(RED), b"text", solid_image(GREEN), solid_image(RED)]
    head = b"POST /predict?top_k=1 HTTP/1.1\r\nHost: test\r\n%sContent-Length: %d\r\n\r\n"
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as connection:
        connection.sendall(b"".join(head % (offer, len(body)) + body for body in bodies))
        connection.sendall(b"GET /health/live HTTP/1.1\r\nHost: test\r\nConnection: close\r\n\r\n")
        replies = b"".join(iter(lambda: connection.recv(65536), b""))
    assert re.findall(rb"HTTP/1.1 (\d+)", replies) == [b"200", b"415", b"200", b"200", b"200"]
    assert re.findall(rb'"label":"(\w+)', replies) == [b"red", b"green", b"red"]
