"""A remote engine, over a real channel to a real engine in this process."""

import asyncio
import os
import socket
import threading

import pytest
from msgspec import structs

from onnx_classify.config.settings_loader import load_settings
from onnx_classify.core.host import create_shared_memory
from onnx_classify.engine.future import Future
from onnx_classify.engine.items import Item
from onnx_classify.engine.protocol import Engine
from onnx_classify.errors import ImageError
from onnx_classify.heads.asking import ask_for
from onnx_classify.images.formats.jpeg import plain_header
from onnx_classify.serving.ipc import remote_engine
from onnx_classify.serving.ipc.arena import ARENA_BYTES, Arena
from onnx_classify.serving.ipc.engine_server import EngineServer
from onnx_classify.serving.ipc.remote_engine import EngineClient, RemoteEngine
from onnx_classify.serving.loading import LocalEngines, load_specs

from ...support import BLUE, GREEN, RED, solid_image

ITEMS = [Item(image, ask_for(1, logits=False)) for image in (solid_image(RED), b"text", solid_image(BLUE))]


@pytest.fixture(scope="module")
def local(colour_model):
    settings = load_settings(providers="cpu", **colour_model)
    (loaded := LocalEngines(settings)).load(*load_specs(settings))
    [engine] = loaded.engines
    yield engine
    engine.close()


@pytest.fixture
def run(local):
    def run(scenario):
        async def main():
            client, ends = EngineClient(lambda: None), []
            server = EngineServer([local], memoryview(bytearray(8)).cast("q"), lambda suspect: None)

            def connect(served=True):
                (ours, theirs), memory = socket.socketpair(), create_shared_memory(ARENA_BYTES)
                if served:
                    server.attach(theirs, Arena(os.dup(memory)))
                    ends.append(ours)
                client.attach(ours, Arena(memory), 0)
                return theirs

            client.set_state({0: [local.status()], 1: [local.status()]}, [])
            await scenario(RemoteEngine(client, 0), connect)
            for end in ends:
                end.shutdown(socket.SHUT_RDWR)
            await until(lambda: all(end.fileno() < 0 for end in ends))

        asyncio.run(main())

    return run


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


async def outcomes(futures):
    await until(lambda: all(future.outcome for future in futures))
    return [getattr(future.outcome, "code", None) or future.outcome.values["predictions"][0][0] for future in futures]


def test_it_answers_as_a_local_engine_does_and_lists_its_replicas(run, local):
    async def scenario(remote: Engine, connect):
        assert remote.status().provider is None
        assert await outcomes(remote.submit(ITEMS[:1])) == ["unavailable"]
        connect()
        assert (remote.status().provider, len(remote.replicas())) == ("cpu", 2)
        for engine in (local, remote):
            assert await outcomes(engine.submit(ITEMS)) == [0, "unsupported_format", 2]

    run(scenario)


@pytest.mark.parametrize(("slow_provider", "shares"), [("cuda", [10, 10]), ("cuda", [0, 1]), ("cpu", [0, 20])])
def test_a_replica_that_was_timed_as_slow_gets_its_share_unless_it_has_stepped_down(local, slow_provider, shares):
    speeds = {0: (slow_provider, 100.0), 1: ("cuda", 10_000.0)}
    statuses = {
        engine: [structs.replace(local.status(), provider=provider, images_per_second=speed)]
        for engine, (provider, speed) in speeds.items()
    }

    async def main():
        client, pairs = EngineClient(lambda: None), [socket.socketpair() for _ in statuses]
        for engine, (ours, _) in enumerate(pairs):
            client.attach(ours, Arena(create_shared_memory(ARENA_BYTES)), engine)
        client.set_state(statuses, [])
        client.submit(0, ITEMS[:1] * sum(shares))
        sent = [len(peer.pending) for peer in client.peers]
        for _, theirs in pairs:
            theirs.close()
        await until(lambda: all(ours.fileno() < 0 for ours, _ in pairs))
        return sent

    assert asyncio.run(main()) == shares


def test_cancelling_drops_one_image_and_closing_answers_the_others(run):
    async def scenario(remote, connect):
        connect()
        first, dropped, last = remote.submit(ITEMS)
        dropped.cancel()
        remote.close()
        assert dropped.cancelled()
        assert await outcomes([first, last, *remote.submit(ITEMS[:1])]) == [0, 2, "unavailable"]

    run(scenario)


def test_the_images_of_a_dead_engine_go_to_its_replacement_or_fail_in_time(run, monkeypatch):
    async def scenario(remote, connect):
        async def lose():
            with connect(served=False):
                futures = remote.submit(ITEMS)
            await until(lambda: remote.status().provider is None)
            return futures

        with monkeypatch.context() as patch:
            patch.setattr(remote_engine, "RESTART_WAIT_SECONDS", 0)
            assert await outcomes(await lose()) == ["unavailable"] * 3
        futures = await lose()
        connect()
        assert await outcomes(futures) == [0, "unsupported_format", 2]

    run(scenario)


@pytest.mark.parametrize(("on_device", "kind"), [(False, bytes), (True, memoryview)])
def test_more_than_the_arena_holds_is_answered_in_place_or_copied(run, local, monkeypatch, on_device, kind):
    status, submit, kinds = structs.replace(local.status(), decodes_on_device=on_device), local.submit, set()
    monkeypatch.setattr(local, "status", lambda: status)
    monkeypatch.setattr(
        local, "submit", lambda items: kinds.update(type(each.image) for each in items) or submit(items)
    )
    images = [
        solid_image(colour).ljust(ARENA_BYTES // parts, b"\0") for colour, parts in ((RED, 7), (GREEN, 30), (BLUE, 3))
    ]
    items = [Item(image, ask_for(1, logits=False), header=plain_header(image, 10**6)) for image in images]

    async def scenario(remote, connect):
        connect()
        assert await outcomes(remote.submit(items * 10)) == [0, 1, 2] * 10
        assert kinds == {kind}

    run(scenario)


def test_a_passing_shortage_of_memory_fails_one_image_and_leaves_the_channel_in_use(run, local, monkeypatch):
    async def scenario(remote, connect):
        connect()
        with monkeypatch.context() as patch:
            patch.setattr(local, "submit", lambda _: [Future.of(ImageError("unavailable", "memory keeps running out"))])
            assert await outcomes(remote.submit(ITEMS[:1])) == ["unavailable"]
        assert await outcomes(remote.submit(ITEMS[:1])) == [0]

    run(scenario)


@pytest.mark.parametrize("extra", ["heat_map", "preview"])
def test_an_image_that_may_wait_long_leaves_the_arena_to_others(run, local, monkeypatch, extra):
    status, submit, kinds = structs.replace(local.status(), decodes_on_device=True), local.submit, []
    monkeypatch.setattr(local, "status", lambda: status)
    monkeypatch.setattr(local, "submit", lambda items: kinds.extend(type(i.image) for i in items) or submit(items))
    image, plain = solid_image(RED), ask_for(1, logits=False)
    items = [Item(image, heads, header=plain_header(image, 10**6)) for heads in (plain, plain | {extra: True})]

    async def scenario(remote, connect):
        connect()
        assert await outcomes(remote.submit(items)) == [0, 0]

    run(scenario)
    assert kinds == [memoryview, bytes]


def test_a_flood_of_progressive_jpegs_leaves_room_in_the_arena_for_baseline_ones(run, local, monkeypatch):
    status, submit, held = structs.replace(local.status(), decodes_on_device=True), local.submit, []

    def hold_if_progressive(item):
        if not item.header.progressive:
            return submit([item])[0]
        held.append((item, future := Future(threading.Lock())))
        return future

    monkeypatch.setattr(local, "status", lambda: status)
    monkeypatch.setattr(local, "submit", lambda items: list(map(hold_if_progressive, items)))
    images = [solid_image(BLUE, progressive=True).ljust(ARENA_BYTES // 33, b"\0")] * 50 + [solid_image(RED)]
    items = [Item(image, ask_for(1, logits=False), header=plain_header(image, 10**6)) for image in images]

    async def scenario(remote, connect):
        connect()
        *flood, baseline = remote.submit(items)
        assert await outcomes([baseline]) == [0]
        assert type(held[0][0].image) is memoryview
        for item, future in held:
            future.resolve(submit([item])[0].result())
        assert await outcomes(flood) == [2] * 50

    run(scenario)
