"""The server under bad files, floods, huge and stalled uploads, clients that leave, a killed engine and SIGTERM.

    python benchmarks/stress.py PHOTOS [-- SERVE_OPTION...]

Prints a table, and exits with 1 if any row fails. Everything stays on loopback.
"""

import argparse
import asyncio
import io
import itertools
import resource
import sys
import time
from collections import Counter
from collections.abc import Awaitable
from contextlib import closing
from pathlib import Path
from typing import TypeVar

from PIL import Image
from served import Reply, Server, read_jpegs, served

Verdict = tuple[bool, str]
Value = TypeVar("Value")

MOST_MB_ON_A_CPU = 1500
FEW = 12


class Stress:
    def __init__(self, server: Server, photos: list[bytes]) -> None:
        self.server = server
        self.photos = photos

    def take(self, count: int) -> list[bytes]:
        return list(itertools.islice(itertools.cycle(self.photos), count))

    async def at_once(self, images: list[bytes]) -> list[Reply]:
        return await asyncio.gather(*(self.server.ask("/predict", image) for image in images))

    async def watched(self, work: Awaitable[Value]) -> tuple[Value, float, float]:
        """`work`'s result, the peak memory meanwhile, and the slowest health probe."""
        task, peak, slowest = asyncio.ensure_future(work), 0.0, 0.0
        while not task.done():
            probe = await self.server.ask("/health/ready")
            slowest = max(slowest, probe.seconds if probe.status == 200 else float("inf"))
            peak = max(peak, self.server.megabytes())
            await asyncio.wait([task], timeout=0.1)
        return task.result(), peak, slowest

    async def hold_requests(self) -> asyncio.Task[list[Reply]]:
        """Requests that are accepted and unanswered, with the engine left stopped."""
        for engine in self.server.processes("engine"):
            engine.suspend()
        replies = asyncio.create_task(self.at_once(self.take(FEW)))
        while await self.server.metric("queued_images") < FEW:
            await asyncio.sleep(0.05)
        return replies

    async def bad_files(self) -> Verdict:
        """10% bad files among 200"""
        photos = self.take(200)
        alone = [(await self.server.ask("/predict", photo)).top_class() for photo in photos]
        mixed = [photo if n % 10 else photo[: len(photo) // 2] if n % 20 else b"text" for n, photo in enumerate(photos)]
        replies = [reply for n in range(0, 200, FEW) for reply in await self.at_once(mixed[n : n + FEW])]
        good = [(reply, alone[n]) for n, reply in enumerate(replies) if n % 10]
        lost = sum(reply.status != 200 for reply, _ in good)
        changed = sum(reply.status == 200 and reply.top_class() != expected for reply, expected in good)
        statuses = sorted({reply.status for reply in replies[::10]})
        # A GPU's two decoders may differ on a near tie.
        passed = not lost and changed <= 2 and statuses == [415, 422]
        return passed, f"{lost} of 180 good requests lost, {changed} answers changed; the bad get {statuses}"

    async def flood(self) -> Verdict:
        """1,000 photos at once"""
        replies, peak, slowest = await self.watched(self.at_once(self.take(1000)))
        statuses = Counter(reply.status for reply in replies)
        wait = max(reply.seconds for reply in replies if reply.status == 200)
        refusal = max((reply.seconds for reply in replies if reply.status == 503), default=0)
        on_a_cpu = b'"provider":"cpu"' in (await self.server.ask("/models")).body
        fits = peak < MOST_MB_ON_A_CPU if on_a_cpu else not statuses[503]
        return fits and slowest < 1 and statuses.keys() <= {200, 503}, (
            f"{statuses[200]} answered within {wait:.1f} s, {statuses[503]} refused within {refusal:.2f} s; "
            f"slowest health probe {slowest:.2f} s; {peak:.0f} MB at most"
        )

    async def huge_body(self) -> Verdict:
        """500 MB body"""
        reply = await self.server.ask("/predict", bytes(100_000), length=500_000_000)
        return reply.status == 413, f"{reply.status} in {reply.seconds * 1000:.0f} ms, unread"

    async def huge_picture(self) -> Verdict:
        """PNG of 400 megapixels"""
        Image.new("1", (20_000, 20_000)).save(buffer := io.BytesIO(), "PNG")
        before = self.server.megabytes()
        reply, peak, _ = await self.watched(self.server.ask("/predict", buffer.getvalue()))
        growth = max(peak, self.server.megabytes()) - before
        return (
            reply.status == 413 and growth < 100,
            f"{reply.status} in {reply.seconds * 1000:.0f} ms, {growth:+.0f} MB",
        )

    async def stalled_uploads(self) -> Verdict:
        """20 stalled uploads"""
        replies = await asyncio.gather(*(self.server.ask("/predict", b"start", length=100_000) for _ in range(20)))
        statuses, slowest = {reply.status for reply in replies}, max(reply.seconds for reply in replies)
        return statuses == {408} and slowest < 90, f"{sorted(statuses)} after {slowest:.0f} s"

    async def clients_leave(self) -> Verdict:
        """200 clients that leave after 0.5 s"""

        async def leave(photo: bytes) -> None:
            with closing(await self.server.connect()) as connection:
                connection.send("/predict", photo)
                await asyncio.sleep(0.5)

        before = await self.server.metric("batch_size_sum"), await self.server.metric("images_total")
        await asyncio.gather(*map(leave, self.take(200)))
        left = await self.server.metric("queued_images")
        while await self.server.metric("queued_images"):
            await asyncio.sleep(0.1)
        inferred = await self.server.metric("batch_size_sum") - before[0]
        accepted = await self.server.metric("images_total") - before[1]
        return inferred < accepted or not left, f"{inferred:.0f} inferred, of {accepted:.0f} accepted"

    async def killed_engine(self) -> Verdict:
        """`kill -9` of the engine"""
        held, start = await self.hold_requests(), time.monotonic()
        for engine in self.server.processes("engine"):
            engine.kill()
        await asyncio.sleep(0.2)
        ready = (await self.server.ask("/health/ready")).status
        answered = sum(reply.status == 200 for reply in await held)
        return (ready, answered) == (503, FEW), (
            f"ready is {ready} meanwhile; {answered} of {FEW} requests in flight answered, "
            f"{time.monotonic() - start:.1f} s later"
        )

    async def sigterm(self) -> Verdict:
        """SIGTERM"""
        held, processes = await self.hold_requests(), self.server.processes()
        self.server.process.terminate()
        for engine in self.server.processes("engine"):
            engine.resume()
        answered = sum(reply.status == 200 for reply in await held)
        status = self.server.process.wait(30)
        orphans = sum(process.is_running() for process in processes)
        passed = (answered, status, orphans) == (FEW, 0, 0)
        return passed, f"{answered} of {FEW} requests in flight answered; exit status {status}; {orphans} orphans"

    async def run(self) -> bool:
        print("| test | result | |\n| --- | --- | --- |")
        verdicts = []
        for test in (
            self.bad_files,
            self.flood,
            self.huge_body,
            self.huge_picture,
            self.stalled_uploads,
            self.clients_leave,
            self.killed_engine,
            self.sigterm,
        ):
            passed, result = await asyncio.wait_for(test(), 300)
            print(f"| {test.__doc__} | {result} | {'pass' if passed else 'FAIL'} |", flush=True)
            verdicts.append(passed)
        return all(verdicts)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", type=Path)
    parser.add_argument("serve_options", nargs="*")
    arguments = parser.parse_args()
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
    photos = read_jpegs(arguments.photos)
    with served(*arguments.serve_options) as server:
        return not asyncio.run(Stress(server, photos).run())


if __name__ == "__main__":
    sys.exit(main())
