"""A model that OpenVINO has compiled for the CPU, with the `run` method of an ONNX Runtime session."""

import os
import sys
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from numpy.typing import NDArray

from ...core.host import available_cpus
from ..plan import Plan
from .openvino_library import core

# A thread that is pushed off its core while it holds the GIL stops every decoder, so the model's threads give way.
_NICENESS = 10


def _give_way() -> None:
    """Lower the priority of this thread and of those that it starts. Only Linux has a priority for each thread."""
    if sys.platform == "linux":
        with suppress(PermissionError):  # A service's sandbox may forbid it, which costs only a little speed.
            os.nice(_NICENESS)


class OpenVinoSession:
    """With one thread an image, it serves a caller for each core at once, from one copy of the weights."""

    def __init__(self, plan: Plan, images: int = 1) -> None:
        spec, threads, cores = plan.spec, plan.settings.session.intra_op_threads, available_cpus()
        model = core().read_model(spec.path)
        # OpenVINO picks its fastest kernels only for a shape that it knows beforehand.
        model.reshape({spec.image_input.name: [spec.fixed_batch_size or images, *spec.recipe.input_shape]})
        options = {
            "INFERENCE_PRECISION_HINT": "bf16" if plan.half else "f32",
            "PERFORMANCE_HINT": "THROUGHPUT" if threads == 1 else "LATENCY",
            "NUM_STREAMS": cores if threads == 1 else 1,
            "INFERENCE_NUM_THREADS": cores if threads == 1 else threads or cores,
            # The decoders share these cores, so the system must be free to move a thread to an idle one.
            "ENABLE_CPU_PINNING": False,
            "ENABLE_HYPER_THREADING": threads == 1,
            # Otherwise it may round an int8 model's activations more coarsely than the graph says.
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
        }
        with ThreadPoolExecutor(1, initializer=_give_way if threads == 1 else None) as thread:
            self._model = thread.submit(core().compile_model, model, "CPU", options).result()
        self._inputs = {name for tensor in self._model.inputs for name in tensor.names}
        self._of_thread = threading.local()

    def run(self, names: Sequence[str], feed: Mapping[str, NDArray[Any]]) -> list[NDArray[Any]]:
        if not hasattr(self._of_thread, "request"):
            self._of_thread.request = self._model.create_infer_request()
        request = self._of_thread.request
        # Unlike `infer`, this takes whichever stream is free. An input that nothing reads has been dropped.
        request.start_async({name: array for name, array in feed.items() if name in self._inputs})
        request.wait()
        return [request.get_tensor(name).data.copy() for name in names]
