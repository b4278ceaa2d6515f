"""The model that `with_triton.py` serves. The wheel has no DALI or TensorRT back end, so Python calls both steps."""

import os
from typing import Any

import triton_python_backend_utils as triton
from common import knob
from dali_resnet import FusedResNet, preprocess
from nvidia.dali import Pipeline, fn


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        batch = knob("batch")
        sizes = [size for size in (1, 4, 8, 16, 32, 64, 128) if size <= batch]
        self._model = FusedResNet(os.environ["CLASSIFY_MODEL"], sizes)
        with Pipeline(batch, knob("threads"), device_id=0, prefetch_queue_depth=1) as self._pipeline:
            self._pipeline.set_outputs(preprocess(fn.external_source(name="jpegs")))
        self._pipeline.build()

    def execute(self, requests: list[Any]) -> list[Any]:
        [images] = self._pipeline.run(jpegs=[request.inputs()[0].as_numpy()[0] for request in requests])
        rows = self._model(images).cpu().numpy()[:, None]
        return [triton.InferenceResponse([triton.Tensor("best", row)]) for row in rows]
