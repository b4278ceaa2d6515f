"""What the peer servers share: libjpeg-turbo and OpenCV at their quickest, and our own tuned model.

That is not the publisher's preprocessing, so they are let off a few wrong answers for their speed.
"""

import os
from typing import Any

import cv2
import numpy as np
import simplejpeg
from numpy.typing import NDArray

from app.backends.base import Batch
from app.config.loader import load_settings
from app.core.recipe import plan_geometry
from app.heads.top_k import to_scores, top_classes
from app.models.loader import load_model

SETTINGS = load_settings()
SPEC = load_model(SETTINGS.models[0], SETTINGS.cache_dir)
PORT = int(os.environ.get("PEER_PORT", "8000"))

cv2.setNumThreads(1)


def knob(name: str) -> int:
    return int(os.environ[f"PEER_{name.upper()}"])


def prepare(data: bytes) -> NDArray[Any]:
    """Decode at the smallest scale that covers the resize, crop, then resize only what is kept."""
    height, width, *_ = simplejpeg.decode_jpeg_header(data)
    room = width // plan_geometry(SPEC.recipe, width, height).width
    reduction = next((factor for factor in (8, 4, 2) if factor <= room), 1)
    least = {"min_height": -(-height // reduction), "min_width": -(-width // reduction)}
    pixels = simplejpeg.decode_jpeg(data, fastdct=True, fastupsample=True, strict=False, **least)
    geometry = plan_geometry(SPEC.recipe, pixels.shape[1], pixels.shape[0])
    (height, width), down, across = SPEC.recipe.size, len(pixels) / geometry.height, pixels.shape[1] / geometry.width
    rows = slice(round(geometry.top * down), round((geometry.top + height) * down))
    columns = slice(round(geometry.left * across), round((geometry.left + width) * across))
    return np.asarray(cv2.resize(pixels[rows, columns], (width, height), interpolation=cv2.INTER_LINEAR))


def replies(outputs: NDArray[Any]) -> list[dict[str, Any]]:
    indices, scores = top_classes(to_scores(outputs, SPEC.activation), 5)
    labels = SPEC.labels or ()
    return [
        {"predictions": [{"index": i, "label": labels[i], "score": s} for i, s in zip(*row, strict=True)]}
        for row in zip(indices.tolist(), scores.tolist(), strict=True)
    ]


class TunedModel:
    """fp16, NHWC and CUDA graphs, exactly as onnx-classify runs it."""

    def __init__(self, max_batch_size: int) -> None:
        from app.runtime import Options, Runtime

        settings = SETTINGS.models[0].model_copy(update={"max_batch_size": max_batch_size})
        self._runtime = Runtime(SPEC, settings, SETTINGS.cache_dir, Options())
        plan = self._runtime.runner.plan
        assert plan.rung == "cpu" or (plan.tuned and plan.half)

    def __call__(self, pictures: list[NDArray[Any]]) -> list[dict[str, Any]]:
        return replies(self._runtime.wait(self._runtime.launch(Batch(pictures)))[SPEC.output.name])
