"""Images wait in these queues to be decoded, and then to be batched."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from itertools import repeat
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from ..images.decoders.decoder import Decoder, Decoders, Picture
from .future import Future
from .items import Item

_ENCODED = (bytes, memoryview)
# A GPU takes as long for one progressive JPEG as for a hundred, and then longer than a core does.
_BULK_IMAGES = 8

Lane = Literal["usual", "bulk", "process"]
"""An image is decoded in the engine as usual, by an accelerator among many progressive JPEGs, or by a process."""


class PendingImage(Struct, eq=False):
    item: Item
    future: Future
    size: int
    submitted_at: float
    picture: Picture | None = None
    decode_seconds: float = 0.0
    batch_limit: int = 1 << 30
    """This is lowered when a batch fails, to single out the image at fault."""
    lane: Lane = "usual"
    """It only ever moves on to a later lane. If a process leaves it, the engine's own threads must decode it."""

    def withdraw(self) -> "PendingImage":
        """Return a copy that is still to be decoded. This one counts as cancelled, wherever it is by now."""
        copy = replace(self, picture=None)
        self.future = Future(threading.Lock())
        self.future.cancel()
        return copy


class Queues:
    """Every decoder takes from one queue when it is free, so the split between them follows the load.

    The accelerators take first. The CPU joins in while they are behind and the model waits for them. Handing the GIL
    over costs about as much as one image's Python, so each decoder takes as many images as the queue's depth allows.

    Files for the decoding processes move on to a queue of their own. They take no room from the others while they
    are decoded, so that slow files do not hold up the JPEGs. Progressive JPEGs have a third queue, which goes to the
    accelerators while it is long, and otherwise to the processes.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._for_cpu = threading.Condition(self._lock)
        self._for_accelerators = threading.Condition(self._lock)
        self._for_processes = threading.Condition(self._lock)
        self._for_model = threading.Condition(self._lock)
        self._for_borrower = threading.Condition(self._lock)
        self._encoded: deque[PendingImage] = deque()
        self._encoded_bytes = 0
        self._cpu_only: deque[PendingImage] = deque()
        self._other_formats: deque[PendingImage] = deque()
        self._progressive: deque[PendingImage] = deque()
        self._decoded: deque[PendingImage] = deque()
        self._decoding = self._decoding_aside = 0
        self._idle_accelerators = self._accelerators_in_bulk = 0
        self._model_waits = self._lent = self._closed = False
        self.configure(Decoders([]), 0)

    def __len__(self) -> int:
        waiting = len(self._encoded) + len(self._cpu_only) + len(self._other_formats) + len(self._progressive)
        return waiting + self._decoding + self._decoding_aside + len(self._decoded)

    def configure(self, decoders: Decoders, capacity: int) -> None:
        """Replace the decoders. `capacity` bounds the pictures that are being decoded or wait for the model."""
        accelerators = decoders.accelerators
        with self._lock:
            self._decoders, self._capacity = decoders, capacity
            self._good_batch = min([capacity // 2 + 1, *(decoder.max_images for decoder in accelerators)])
            self._accelerated_images = sum(decoder.max_images for decoder in accelerators)
            self._accelerated_bytes = sum(decoder.max_bytes for decoder in accelerators)
            self._decodes_in_bulk = any(decoder.takes_progressive for decoder in accelerators)
            for queue in (self._other_formats, self._progressive):
                self._cpu_only += queue
                queue.clear()
            self._for_processes.notify_all()
            self._for_cpu.notify_all()
            self._for_accelerators.notify_all()

    def add(self, items: Sequence[Item]) -> list[Future]:
        now, sizes = time.perf_counter(), [len(item.image) if type(item.image) in _ENCODED else 0 for item in items]
        futures = list(map(Future, repeat(threading.Lock(), len(items))))
        jobs = list(map(PendingImage, items, futures, sizes, repeat(now)))
        with self._lock:
            if self._closed:
                raise RuntimeError("the classifier is closed")
            self._encoded += jobs
            self._encoded_bytes += sum(sizes)
            self._wake_a_decoder()
        return futures

    def add_decoded(self, jobs: Sequence[PendingImage]) -> None:
        self.finish_decoding("usual", 0, jobs, (), ())

    def close(self) -> None:
        """Refuse new images. `take_batch` returns None once all the others have been taken."""
        with self._lock:
            self._closed = True
            self._for_model.notify()

    def take_for_accelerator(self, decoder: Decoder) -> list[PendingImage] | None:
        with self._lock:
            while decoder in self._decoders.accelerators:
                if decoder.takes_progressive and self._bulk_is_due():
                    self._accelerators_in_bulk += 1
                    self._for_borrower.notify()
                    count = min(decoder.max_images, max(self._capacity, _BULK_IMAGES))
                    return self._take_aside(self._progressive, "bulk", count, decoder.max_bytes)
                if self._accelerators_have_work():
                    return self._take_encoded(min(decoder.max_images, self._room()), decoder.max_bytes)
                self._idle_accelerators += 1
                self._for_borrower.notify()
                self._for_accelerators.wait()
                self._idle_accelerators -= 1
            return None

    def take_for_cpu(self, decoder: Decoder) -> list[PendingImage] | None:
        with self._lock:
            while decoder in self._decoders.cpu:
                if not self._cpu_has_work():
                    self._for_cpu.wait()
                elif self._cpu_only:
                    count = min(decoder.max_images, self._room()) if decoder.groups(self._cpu_only[0].item) else 1
                    jobs = _take_first(self._cpu_only, count, decoder.max_bytes)[0]
                    self._decoding += len(jobs)
                    self._wake_a_decoder()
                    return jobs
                else:
                    count = max(1, min(decoder.max_images, len(self._encoded) // 4, self._room()))
                    return self._take_encoded(count, decoder.max_bytes)
            return None

    def take_for_process(self, decoder: Decoder) -> list[PendingImage] | None:
        """Take no more than an equal share, so that every process has work before any has several files."""
        with self._lock:
            while decoder in (processes := self._decoders.processes):
                if queue := self._queue_for_processes():
                    share = -(-min(len(queue), self._capacity) // len(processes))
                    return self._take_aside(queue, "process", min(share, decoder.max_images), decoder.max_bytes)
                self._for_processes.wait()
            return None

    def finish_decoding(
        self,
        lane: Lane,
        taken: int,
        decoded: Sequence[PendingImage],
        for_cpu: Iterable[PendingImage],
        set_aside: Sequence[PendingImage],
    ) -> None:
        with self._lock:
            if lane == "usual":
                self._decoding -= taken
            else:
                self._decoding_aside -= taken
                self._accelerators_in_bulk -= lane == "bulk"
            self._decoded += decoded
            self._cpu_only += for_cpu
            for job in set_aside:
                if not self._decoders.processes:
                    self._cpu_only.append(job)
                elif job.item.header and job.lane == "usual" and self._decodes_in_bulk:
                    self._progressive.append(job)
                else:
                    self._other_formats.append(job)
            waits_aside = self._other_formats or self._progressive
            # Setting files aside is no news to the model, and waking it costs a handover of the GIL.
            if not self._lent and (decoded or not waits_aside):
                self._for_model.notify()
            if self._cpu_only or waits_aside or (self._encoded and self._idle_accelerators):
                self._wake_a_decoder()

    def start_loan(self, seconds: float) -> Decoder | None:
        """Stop the threads of the accelerators and the model until `end_loan`, so that the caller can do their work.

        Return an accelerator, or None if they have not come to rest within `seconds`. Other lanes and the CPU go on.
        """
        with self._lock:
            self._lent = True
            if not self._closed and self._for_borrower.wait_for(self._is_at_rest, seconds):
                return self._decoders.accelerators[0]
        self.end_loan()
        return None

    def take_on_loan(self, decoder: Decoder) -> list[PendingImage] | None:
        """Take what waits for the lent accelerator, without blocking. Return None once the loan should end."""
        with self._lock:
            if self._closed or decoder not in self._decoders.accelerators:
                return None
            return self._take_encoded(min(decoder.max_images, self._room()), decoder.max_bytes)

    def end_loan(self) -> None:
        with self._lock:
            self._lent = False
            if self._decoded or self._closed:
                self._for_model.notify()
            self._wake_a_decoder()

    def take_batch(
        self, best_count: Callable[[int], int], wait: bool, *, on_loan: bool = False
    ) -> list[PendingImage] | None:
        """Take whatever is decoded now and can share the oldest image's batch. Nothing waits for a batch to fill."""
        with self._lock:
            while self._lent != on_loan or not self._decoded:
                if not wait:
                    return []
                if self._closed and not (len(self) or self._lent):
                    return None
                self._model_waits = True
                self._for_borrower.notify()
                self._wake_a_decoder()
                self._for_model.wait()
                self._model_waits = False
            first = self._decoded[0]
            count = min(best_count(len(self._decoded)), first.batch_limit)
            inputs, recipe = first.item.inputs, first.item.recipe
            batch: list[PendingImage] = []
            others: list[PendingImage] = []
            while self._decoded and len(batch) < count:
                job = self._decoded.popleft()
                (batch if job.item.inputs == inputs and job.item.recipe is recipe else others).append(job)
            self._decoded.extendleft(reversed(others))
            self._wake_a_decoder()
        return batch

    def wait_for_decoded(self, count: int, seconds: float) -> bool:
        """Return whether `count` pictures are ready within `seconds`, without waiting if fewer are queued."""
        with self._lock:
            return len(self) >= count and self._for_model.wait_for(lambda: len(self._decoded) >= count, seconds)

    def put_back(self, jobs: Sequence[PendingImage]) -> None:
        """Return images to the front of the queues. Those without a picture are decoded again."""
        with self._lock:
            for job in reversed(jobs):
                (self._cpu_only if job.picture is None else self._decoded).appendleft(job)
            self._wake_a_decoder()

    def _room(self) -> int:
        return self._capacity - self._decoding - len(self._decoded)

    def _is_at_rest(self) -> bool:
        resting = self._idle_accelerators + self._accelerators_in_bulk
        return self._model_waits and 0 < len(self._decoders.accelerators) <= resting

    def _accelerators_have_work(self) -> bool:
        """Return whether there is room for a good batch. Until there is, the model has plenty to do."""
        return not self._lent and 0 < min(len(self._encoded), self._good_batch) <= self._room()

    def _bulk_is_due(self) -> bool:
        return len(self._progressive) >= _BULK_IMAGES and len(self._decoded) < self._capacity

    def _queue_for_processes(self) -> deque[PendingImage] | None:
        """Return a queue with work for the processes. They leave the progressive JPEGs to gather during a flood."""
        if len(self._decoded) >= self._capacity:
            return None
        if 0 < len(self._progressive) < _BULK_IMAGES and not self._accelerators_in_bulk:
            others = self._other_formats
            return (
                others if others and others[0].submitted_at < self._progressive[0].submitted_at else self._progressive
            )
        return self._other_formats

    def _cpu_has_work(self) -> bool:
        if self._room() <= 0:
            return False
        if not self._decoders.accelerators:
            # While the model has plenty, a few decoders keep up. More would only hold each other up at the GIL.
            enough = 2 * len(self._decoded) >= self._capacity and self._decoding >= max(2, len(self._decoders.cpu) // 3)
            return bool(self._cpu_only or self._encoded) and not enough
        if self._cpu_only:
            return True
        behind = len(self._encoded) > self._accelerated_images or self._encoded_bytes > self._accelerated_bytes
        return behind and self._model_waits and not self._decoded and not self._idle_accelerators

    def _take_encoded(self, images: int, size: int) -> list[PendingImage]:
        jobs, total = _take_first(self._encoded, images, size)
        self._encoded_bytes -= total
        self._decoding += len(jobs)
        self._wake_a_decoder()
        return jobs

    def _take_aside(self, queue: deque[PendingImage], lane: Lane, images: int, size: int) -> list[PendingImage]:
        jobs = _take_first(queue, images, size)[0]
        for job in jobs:
            job.lane = lane
        self._decoding_aside += len(jobs)
        self._wake_a_decoder()
        return jobs

    def _wake_a_decoder(self) -> None:
        """Wake one decoder of each kind that has work. It wakes the next when it takes its share."""
        if self._idle_accelerators and self._accelerators_have_work():
            self._for_accelerators.notify()
        if self._cpu_has_work():
            self._for_cpu.notify()
        if self._other_formats or self._progressive:
            if self._bulk_is_due():
                self._for_accelerators.notify_all()  # Not all of them take these.
            if self._queue_for_processes():
                self._for_processes.notify()


def _take_first(queue: deque[PendingImage], images: int, size: int) -> tuple[list[PendingImage], int]:
    """Take up to `images` that have up to `size` bytes in all, or one larger file. Return their bytes too."""
    jobs: list[PendingImage] = []
    total = 0
    for _ in range(min(images, len(queue))):
        if jobs and total + queue[0].size > size:
            break
        jobs.append(job := queue.popleft())
        total += job.size
    return jobs, total
