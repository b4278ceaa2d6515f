"""The stage after the model, where the heads that need an image's picture finish their fields on threads of its own."""

import copy
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from ..config.settings import Limits
from ..core.failures import describe
from ..core.host import available_cpus
from ..core.recipe import Recipe
from ..errors import ImageError
from ..heads.head import Head
from ..images.decoders.cpu_decoder import CpuDecoder
from ..images.formats.decode import read_header
from ..images.planes import Planes
from ..preprocess import Pixels
from .future import Future
from .items import Answer, Item
from .queues import PendingImage, Queues

_MOST_SLOW_THREADS = 8


class _Relay(Future, kw_only=True):
    """This is the future of an image that has more to come after the model's answer, which is `inner`."""

    inner: Future

    def cancel(self) -> None:
        super().cancel()
        self.inner.cancel()


@dataclass
class _AnsweredPhoto:
    """This is the engine's `heads.head.Photo`."""

    picture: Pixels
    infer: Callable[[Sequence[Pixels]], NDArray[Any]]
    item: Item
    limits: Limits
    bit_depth: int | None

    def upright_size(self) -> tuple[int, int]:
        if isinstance(image := self.item.image, np.ndarray | Planes):
            return image.shape[1], image.shape[0]
        return (self.item.header or read_header(image, self.limits)).upright_size

    def upright_pixels(self, longest_side: int) -> Pixels:
        width, height = self.upright_size()
        scale = min(1, longest_side / max(width, height))
        size = (max(1, round(height * scale)), max(1, round(width * scale)))
        whole = Recipe(size=size, scale=1, bit_depth=self.bit_depth)
        pixels = CpuDecoder(whole, self.limits, may_reduce=True).decode_one(self.item)
        if isinstance(pixels, ImageError):
            raise pixels
        return np.asarray(pixels)


class PictureStage:
    def __init__(self, queues: Queues, limits: Limits, bit_depth: int | None, batch_size: Callable[[], int]) -> None:
        self._queues, self._limits, self._bit_depth, self._batch_size = queues, limits, bit_depth, batch_size
        # A pool starts its threads with its first task.
        self._slow = ThreadPoolExecutor(min(available_cpus(), _MOST_SLOW_THREADS), "classify-slow-head")
        self._quick = ThreadPoolExecutor(1, "classify-quick-head")
        self._inferring = threading.Lock()

    def submit(self, items: Sequence[Item], heads: Mapping[str, Head[Any]]) -> list[Future]:
        """Queue items for the model. Those that ask for any of `heads` then pass through this stage."""
        asked = [{name: head for name, head in heads.items() if item.heads.get(name)} for item in items]
        pairs = list(zip(items, asked, strict=True))
        futures = self._queues.add(
            [msgspec.structs.replace(item, keep_picture=True) if own else item for item, own in pairs]
        )
        for at, (item, own) in enumerate(pairs):
            if own:
                futures[at] = relay = _Relay(threading.Lock(), inner=futures[at])
                pool = self._slow if any(head.is_slow for head in own.values()) else self._quick
                pool.submit(self._finish, item, own, relay)
        return futures

    def close(self) -> None:
        self._slow.shutdown()
        self._quick.shutdown()

    def _finish(self, item: Item, heads: Mapping[str, Head[Any]], relay: _Relay) -> None:
        outcome = relay.inner.result()
        if isinstance(answer := outcome, Answer) and relay.outcome is None:
            infer = partial(self._infer, item, relay, answer)
            photo = _AnsweredPhoto(answer.picture, infer, item, self._limits, self._bit_depth)
            try:
                for name, head in heads.items():
                    answer.values[name] = head.finish(answer.values[name], item.heads.get(name), photo)
            except ImageError as error:
                outcome = error.with_traceback(None)
            except Exception as error:
                outcome = ImageError("inference_failed", f"its {name.replace('_', ' ')} failed: {describe(error)}")
            if not item.keep_picture:
                answer.picture = None
        relay.resolve(outcome)

    def _infer(self, item: Item, relay: _Relay, answer: Answer, pictures: Sequence[Pixels]) -> NDArray[Any]:
        """Return the model's output for pictures. They run one batch at a time, which leaves room for other images."""
        rows: list[list[float]] = []
        start, like = time.perf_counter(), Item(b"", {"logits": True}, item.inputs)
        with self._inferring:
            while rest := pictures[len(rows) : len(rows) + self._batch_size()]:
                if isinstance(relay.outcome, ImageError):
                    raise ImageError("unavailable", relay.outcome.message)
                now, lock = time.perf_counter(), threading.Lock()
                batch = [PendingImage(like, Future(lock), 0, now, picture) for picture in rest]
                self._queues.add_decoded(batch)
                for outcome in [each.future.result() for each in batch]:
                    if isinstance(outcome, ImageError):
                        raise copy.copy(outcome)
                    rows.append(outcome.values["logits"].tolist())
        answer.inference_seconds += time.perf_counter() - start
        return np.array(rows)
