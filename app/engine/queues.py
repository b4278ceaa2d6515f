"""The engine's queues: images wait to be decoded, then to be batched."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from msgspec import Struct

from ..config.settings import MIB
from .future import Future
from .items import Item

# The most that a decoder takes at once. Every handover of the GIL costs about as much as an image's Python does,
# so the threads work in batches wherever the queue is deep enough.
HARDWARE_THREADS = 3
HARDWARE_IMAGES = 96
HARDWARE_BYTES = 14 * MIB
CPU_IMAGES = 16
CPU_BYTES = 2 * MIB
_ENCODED = (bytes, memoryview)


class Job(Struct, eq=False):
    item: Item
    future: Future
    size: int
    submitted_at: float
    picture: Any = None
    """Resized and cropped: an array, or a `DevicePicture`."""
    decode_seconds: float = 0.0
    batch_limit: int = 1 << 30
    """Lowered when a batch fails, to corner the image at fault."""


class Backlog:
    """Every decoder takes from one queue when it is free, so the split between them follows the load.

    The hardware has first call. The CPU joins in while the hardware is behind and the model waits for it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._for_cpu = threading.Condition(self._lock)
        self._for_hardware = threading.Condition(self._lock)
        self._for_model = threading.Condition(self._lock)
        self._encoded: deque[Job] = deque()
        self._encoded_bytes = 0
        self._cpu_only: deque[Job] = deque()
        self._decoded: deque[Job] = deque()
        self._decoding = 0
        self._idle_hardware = 0
        self._model_waits = False
        self._closed = False
        self._capacity = 1
        self._hardware = False

    def __len__(self) -> int:
        return len(self._encoded) + len(self._cpu_only) + self._decoding + len(self._decoded)

    def configure(self, capacity: int, hardware: bool) -> None:
        """`capacity` bounds the pictures that are being decoded or wait for the model."""
        with self._lock:
            self._capacity, self._hardware = capacity, hardware
            self._for_cpu.notify_all()
            self._for_hardware.notify_all()

    def add(self, items: Sequence[Item]) -> list[Future]:
        now, lock = time.perf_counter(), threading.Lock()
        jobs = [Job(item, Future(lock), len(item.image) if type(item.image) in _ENCODED else 0, now) for item in items]
        with self._lock:
            if self._closed:
                raise RuntimeError("the classifier is closed")
            self._encoded += jobs
            self._encoded_bytes += sum(job.size for job in jobs)
            self._wake_a_decoder()
        return [job.future for job in jobs]

    def close(self) -> None:
        """Takers get None once everything has been taken."""
        with self._lock:
            self._closed = True
            self._for_model.notify()

    def take_for_hardware(self) -> list[Job] | None:
        with self._lock:
            self._idle_hardware += 1
            while self._hardware and not self._hardware_has_work():
                self._for_hardware.wait()
            self._idle_hardware -= 1
            return self._take_encoded(min(HARDWARE_IMAGES, self._room()), HARDWARE_BYTES) if self._hardware else None

    def take_for_cpu(self, at_most: int) -> list[Job] | None:
        with self._lock:
            while not self._cpu_has_work():
                if not self._capacity:
                    return None
                self._for_cpu.wait()
            if self._cpu_only:
                self._decoding += 1
                jobs = [self._cpu_only.popleft()]
                self._wake_a_decoder()
                return jobs
            count = max(1, min(at_most, len(self._encoded) // 4, self._room()))
            return self._take_encoded(count, CPU_BYTES)

    def finish_decoding(self, taken: int, decoded: Iterable[Job], for_cpu: Iterable[Job] = ()) -> None:
        with self._lock:
            self._decoding -= taken
            self._decoded += decoded
            self._cpu_only += for_cpu
            self._for_model.notify()
            if self._cpu_only or (self._encoded and self._idle_hardware):
                self._wake_a_decoder()

    def take_batch(self, best_count: Callable[[int], int], wait: bool) -> list[Job] | None:
        """Whatever is decoded now and shares the oldest image's further inputs: nothing waits for a batch to fill."""
        with self._lock:
            while not self._decoded:
                if not wait:
                    return []
                if self._closed and not len(self):
                    return None
                self._model_waits = True
                self._wake_a_decoder()
                self._for_model.wait()
                self._model_waits = False
            first = self._decoded[0]
            count = min(best_count(len(self._decoded)), first.batch_limit)
            batch: list[Job] = []
            others: list[Job] = []
            while self._decoded and len(batch) < count:
                job = self._decoded.popleft()
                (batch if job.item.inputs == first.item.inputs else others).append(job)
            self._decoded.extendleft(reversed(others))
            self._wake_a_decoder()
        return batch

    def wait_for_decoded(self, count: int, seconds: float) -> bool:
        """Whether `count` pictures are ready within `seconds`. It does not wait if they cannot be."""
        with self._lock:
            return len(self) >= count and self._for_model.wait_for(lambda: len(self._decoded) >= count, seconds)

    def put_back(self, jobs: Sequence[Job]) -> None:
        """To the front; those without a picture are decoded again."""
        with self._lock:
            for job in reversed(jobs):
                (self._cpu_only if job.picture is None else self._decoded).appendleft(job)
            self._wake_a_decoder()

    def _room(self) -> int:
        return self._capacity - self._decoding - len(self._decoded)

    def _hardware_has_work(self) -> bool:
        """Only with room for a good batch: the model has plenty to do until then."""
        return 0 < min(len(self._encoded), HARDWARE_IMAGES, self._capacity // 2 + 1) <= self._room()

    def _cpu_has_work(self) -> bool:
        if self._room() <= 0:
            return False
        if self._cpu_only or not self._hardware:
            return bool(self._cpu_only or self._encoded)
        behind = (
            len(self._encoded) > HARDWARE_THREADS * HARDWARE_IMAGES
            or self._encoded_bytes > HARDWARE_THREADS * HARDWARE_BYTES
        )
        return behind and self._model_waits and not self._decoded and not self._idle_hardware

    def _take_encoded(self, images: int, size: int) -> list[Job]:
        jobs: list[Job] = []
        while self._encoded and len(jobs) < images and (self._encoded[0].size <= size or not jobs):
            jobs.append(self._encoded.popleft())
            size -= jobs[-1].size
            self._encoded_bytes -= jobs[-1].size
        self._decoding += len(jobs)
        self._wake_a_decoder()
        return jobs

    def _wake_a_decoder(self) -> None:
        """One of each kind is enough: it wakes the next when it takes its share."""
        if self._idle_hardware and self._hardware_has_work():
            self._for_hardware.notify()
        if self._cpu_has_work():
            self._for_cpu.notify()
