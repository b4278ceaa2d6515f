"""ONNX Runtime's CUDA provider, and the faster forms in which a model may run on it."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, ClassVar

from ...gpu.launching import Queue
from ...gpu.libraries import load_cuda
from ..base import Runner
from ..plan import AS_SAVED, Plan
from .fp16 import FUSED_ATTENTION, REWRITTEN, half_precision_model, has_attention, input_layout
from .nvidia import NvidiaBackend, cuda_provider
from .providers import Kind
from .runner import OrtRunner
from .session import Session, open_session

if TYPE_CHECKING:
    from ..device_runner import DeviceModel

CUDNN = "cudnn"
"""The form in which we call cuDNN ourselves."""


class Cuda(NvidiaBackend):
    known_options: ClassVar[Mapping[str, Kind]] = {
        "device_id": int,
        "gpu_mem_limit": int,
        "arena_extend_strategy": ("kNextPowerOfTwo", "kSameAsRequested"),
        "cudnn_conv_algo_search": ("EXHAUSTIVE", "HEURISTIC", "DEFAULT"),
        "cudnn_conv_use_max_workspace": bool,
        "cudnn_conv1d_pad_to_nc1d": bool,
        "do_copy_in_default_stream": bool,
        "enable_cuda_graph": bool,
        "fuse_conv_bias": bool,
        "prefer_nhwc": bool,
        "sdpa_kernel": int,
        "tunable_op_enable": bool,
        "tunable_op_tuning_enable": bool,
        "use_tf32": bool,
    }

    def forms(self, plan: Plan) -> Sequence[str]:
        if not (plan.half and plan.tuned):
            return [AS_SAVED]
        fastest = [FUSED_ATTENTION] if has_attention(plan) else [CUDNN] if _suits_cudnn(plan) else []
        return [*fastest, REWRITTEN, AS_SAVED]

    def open(self, plan: Plan) -> Runner:
        load_cuda()
        if not plan.tuned:
            return _PaddingRunner(plan, self.open_session)
        from ..device_runner import DeviceRunner

        runner = DeviceRunner(plan, partial(self.open_device_model, plan))
        if plan.spec.further_inputs and plan.form != CUDNN:
            runner.notes.append("it runs without CUDA graphs, since it has further inputs")
        return runner

    def open_device_model(self, plan: Plan, queue: Queue) -> "DeviceModel":
        from ..cudnn.model import CudnnModel, translation
        from .device_model import OrtDeviceModel, WithOrtTail

        # A graph would bake in any further input that ONNX Runtime reads on the CPU.
        graphs = not plan.spec.further_inputs and plan.options.get("enable_cuda_graph", True)
        if plan.form != CUDNN:
            open_whole = partial(self.open_session, plan, graphs=graphs)
            return OrtDeviceModel(plan, open_whole, queue, layout=input_layout(plan), graphs=graphs)
        model, tail = CudnnModel(plan, queue), translation(plan).tail
        if not tail.exists():
            return model
        session = open_session(plan, tail, cuda_provider(plan, queue.stream.ptr, graphs=graphs))
        return WithOrtTail(plan, model, session, graphs=graphs)

    def open_session(self, plan: Plan, stream: int | None = None, graphs: bool = False) -> Session:
        tuning = {"prefer_nhwc": True, "cudnn_conv_algo_search": "HEURISTIC"} if plan.tuned else {}
        model = half_precision_model(plan) if plan.half else plan.spec.path
        return open_session(plan, model, cuda_provider(plan, stream, graphs=graphs, **tuning))


def _suits_cudnn(plan: Plan) -> bool:
    from ..cudnn.model import translation

    if not (plan.options.get("enable_cuda_graph", True) and plan.options.get("prefer_nhwc", True)):
        return False
    if plan.spec.image_input.dtype != "float32" or plan.settings.session.custom_op_libraries:
        return False
    try:
        return translation(plan).program.exists()
    except Exception:
        return True  # its check then fails in the same way, and reports the cause


class _PaddingRunner(OrtRunner):
    def warm_up_sizes(self) -> list[int]:
        """cuDNN stalls for half a second on every batch size that is new to it."""
        powers = [] if self.plan.spec.fixed_batch_size else range((self.max_batch_size - 1).bit_length())
        return [self.max_batch_size, *(1 << power for power in reversed(powers))]
