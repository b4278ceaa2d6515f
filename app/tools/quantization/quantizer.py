"""Calibrates an int8 model on some of the user's photos, and judges it on the others."""

import hashlib
import random
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...backends.rungs import REFERENCE
from ...classifier import Classifier
from ...config.settings import Settings
from ...core.inputs import bind_inputs, feed_inputs
from ...core.spec import ModelSpec
from ...errors import ConfigError, ImageError, ModelError
from ...heads.top_k import to_scores
from ...models.graph.inspection import external_files, inspect_onnx
from ...preprocess import to_tensor
from ...sources.walk import walk
from ..evaluation.evaluate import UNKNOWN
from ..evaluation.seen_photos import failures_to_json, outputs_for, readable_pictures
from ..evaluation.statistics import Share, share
from .int8 import Feed, write_int8

Progress = Callable[[int, str], AbstractContextManager[Callable[[int], None]]]

CALIBRATION_PHOTOS = 64
HELD_OUT_PHOTOS = 1000
BATCH_SIZE = 8


class Split(NamedTuple):
    calibration: list[str]
    held_out: list[str]
    duplicates: int
    failed: dict[str, ImageError]


class Cost(NamedTuple):
    bytes: int
    images_per_second: float


@dataclass(frozen=True)
class Comparison:
    split: Split
    agreement: Share
    original: Cost
    int8: Cost

    @property
    def speedup(self) -> float:
        return self.int8.images_per_second / self.original.images_per_second

    def to_dict(self) -> dict[str, Any]:
        return {
            "agreement": self.agreement.value,
            "agreement_interval": [self.agreement.low, self.agreement.high],
            "speedup": self.speedup,
            "original": self.original._asdict(),
            "int8": self.int8._asdict(),
            "calibration_images": len(self.split.calibration),
            "held_out_images": len(self.split.held_out),
            "duplicates": self.split.duplicates,
            "failed": failures_to_json(self.split.failed),
        }


class Quantizer:
    def __init__(self, spec: ModelSpec, settings: Settings, progress: Progress) -> None:
        self._spec, self._settings, self._progress = spec, settings, progress
        self._inputs = bind_inputs(spec, settings.models[0].inputs)
        self._original = self._open(spec)

    def close(self) -> None:
        self._original.close()

    def split(self, folder: Path) -> Split:
        """Draw a repeatable random sample of different pictures. At most half of it calibrates."""
        paths = list(walk([str(folder)]))
        random.Random(0).shuffle(paths)
        distinct: dict[bytes, str] = {}
        duplicates, failed = 0, dict[str, ImageError]()
        wanted = min(len(paths), CALIBRATION_PHOTOS + HELD_OUT_PHOTOS)
        with self._progress(wanted, "Reading photos") as report:
            for path, picture in readable_pictures(self._original, paths, failed):
                # Pixels are compared, since a copy often differs in its metadata.
                duplicates += distinct.setdefault(hashlib.sha256(picture.data).digest(), path) != path
                report(len(distinct))
                if len(distinct) == wanted:
                    break
        if len(distinct) < 2:
            raise ConfigError(
                f"{folder} needs different photos to calibrate on and to check with, but has {len(distinct)}; "
                "give a few hundred like those that the model will see"
            )
        sample, count = list(distinct.values()), min(CALIBRATION_PHOTOS, len(distinct) // 2)
        return Split(sample[:count], sample[count:], duplicates, failed)

    def calibrate(self, split: Split, scratch: Path) -> ModelSpec:
        """Write the int8 model into the folder `scratch`, and return its spec."""
        path = scratch / "int8.onnx"
        with self._progress(len(split.calibration), "Calibrating") as report:
            write_int8(self._spec, self._feeds(split, report), path)
        changes = {"path": path, "content_hash": inspect_onnx(path).content_hash, "converted": False}
        return self._spec.model_copy(update=changes)

    def compare(self, int8: ModelSpec, split: Split) -> Comparison:
        """Both models take turns on each batch, so that whatever else the CPU does slows both alike."""
        specs, recipe = (self._spec, int8), self._spec.recipe
        rates: tuple[list[float], ...] = ([], [])
        unchanged = done = 0
        with self._open(int8) as quantized, self._progress(len(split.held_out), "Comparing") as report:
            size = self._spec.fixed_batch_size or BATCH_SIZE
            for start in range(0, len(split.held_out), size):
                # One batch is read at a time, or decoding the next photos would be timed with the model.
                paths = split.held_out[start : start + size]
                if not (batch := [picture for _, picture in readable_pictures(self._original, paths, split.failed)]):
                    continue
                outputs = []
                for classifier, measured in zip((self._original, quantized), rates, strict=True):
                    if not done:
                        outputs_for(classifier, batch, recipe, self._inputs)  # The first run allocates.
                    began = time.perf_counter()
                    outputs.append(outputs_for(classifier, batch, recipe, self._inputs))
                    measured.append(len(batch) / (time.perf_counter() - began))
                before, after = (self._answers(*each) for each in outputs)
                if np.isnan(before).any():
                    raise ModelError(f"model {self._spec.name} gives NaN or infinity for some photos; check its recipe")
                unchanged += int(np.sum(before == after))
                report(done := done + len(batch))
        costs = [Cost(_size(spec.path), statistics.median(rate)) for spec, rate in zip(specs, rates, strict=True)]
        return Comparison(split, share(unchanged, done), *costs)

    def _open(self, spec: ModelSpec) -> Classifier:
        on_the_cpu = self._settings.with_model(self._settings.models[0], providers=(REFERENCE,))
        return Classifier.from_settings(on_the_cpu, "many", spec, varies_recipe=True)

    def _answers(self, outputs: NDArray[Any], unknown: NDArray[np.bool]) -> NDArray[np.float64]:
        """Return each photo's top class, or `UNKNOWN`, or NaN for an overflow."""
        # A single output always ranks first, so its answer is yes or no.
        yes = to_scores(outputs, self._spec.activation)[:, 0] > 0.5
        answers = np.where(unknown, UNKNOWN, yes if outputs.shape[1] == 1 else outputs.argmax(axis=1))
        return np.where(np.isfinite(outputs).all(axis=1), answers, np.nan)

    def _feeds(self, split: Split, report: Callable[[int], None]) -> Iterator[Feed]:
        spec, batch_size = self._spec, self._spec.fixed_batch_size or 1
        further = feed_inputs(spec, self._inputs, batch_size)
        for done, (_, picture) in enumerate(readable_pictures(self._original, split.calibration, split.failed), 1):
            # Ranges are averaged over feeds, so each holds one photo, repeated if the batch size is fixed.
            tensor = to_tensor([picture] * batch_size, spec.recipe, spec.image_input.dtype)
            yield {spec.image_input.name: tensor, **further}
            report(done)


def _size(model: Path) -> int:
    return sum(file.stat().st_size for file in (model, *(model.parent / name for name in external_files(model))))
