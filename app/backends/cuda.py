"""ONNX Runtime's CUDA provider, and the faster forms in which a model may run on it."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, ClassVar

from ..gpu.launching import Queue
from ..gpu.libraries import load_cuda
from .backend import Runner
from .ort.fp16_copy import REWRITTEN, half_precision_model, input_layout
from .ort.nvidia import NvidiaBackend, cuda_provider
from .ort.providers import Kind
from .ort.runner import OrtRunner
from .ort.session import Session, open_session
from .plan import AS_SAVED, FUSED, Plan

if TYPE_CHECKING:
    from .device_runner import DeviceModel

UNCAPTURED = "uncaptured"
"""This is the saved form without CUDA graphs, so that a graph that cannot be captured keeps the tuned path."""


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
        if not plan.tuned:
            return [AS_SAVED]
        fused = [] if self.why_not_fused(plan) else [FUSED]
        return [*fused, *[REWRITTEN] * plan.half, AS_SAVED, *[UNCAPTURED] * (not _why_no_graphs(plan))]

    def why_not_fused(self, plan: Plan) -> str | None:
        from .fused.fused_model import translation

        if plan.settings.precision == "fp32":
            return "--precision fp32 runs the file as it was saved"
        if not plan.options.get("prefer_nhwc", True):
            return "prefer_nhwc is false"
        if plan.spec.precision == "int8" or plan.settings.session.custom_op_libraries:
            return "we have no kernels for int8 or for custom operators"
        if (plan.spec.fixed_batch_size or 1) > 1:
            return f"its graph takes only batches of {plan.spec.fixed_batch_size}"
        try:
            obstacle = translation(plan).obstacle
        except Exception:
            return None  # Its check then fails in the same way, and reports the cause.
        return obstacle.read_text("utf-8") if obstacle.exists() else None

    def open(self, plan: Plan) -> Runner:
        load_cuda()
        if not plan.tuned:
            return _PaddingRunner(plan, self.open_session)
        from .device_runner import DeviceRunner

        return DeviceRunner(plan, partial(self.open_device_model, plan))

    def open_device_model(self, plan: Plan, queue: Queue) -> "DeviceModel":
        from .fused.fused_model import FusedModel, WithOrtTail, translation
        from .ort.device_model import OrtDeviceModel

        why_not = _why_no_graphs(plan)
        if plan.form != FUSED:
            open_whole = partial(self.open_session, plan)
            return OrtDeviceModel(plan, open_whole, queue, layout=input_layout(plan), why_no_cuda_graphs=why_not)
        model, tail = FusedModel(plan, queue, why_no_cuda_graphs=why_not), translation(plan).tail
        if not tail.exists():
            return model

        def open_tail(stream: int, graphs: bool = False) -> Session:
            return open_session(plan, tail, cuda_provider(plan, stream, graphs=graphs))

        return WithOrtTail(plan, model, open_tail, queue)

    def open_session(self, plan: Plan, stream: int | None = None, graphs: bool = False) -> Session:
        tuning = {"prefer_nhwc": True, "cudnn_conv_algo_search": "HEURISTIC"} if plan.tuned else {}
        model = half_precision_model(plan) if plan.half else plan.spec.path
        return open_session(plan, model, cuda_provider(plan, stream, graphs=graphs, **tuning))


def _why_no_graphs(plan: Plan) -> str | None:
    if plan.form == UNCAPTURED:
        return "the model failed its check with them"
    return None if plan.options.get("enable_cuda_graph", True) else "enable_cuda_graph is false"


class _PaddingRunner(OrtRunner):
    def warm_up_sizes(self) -> list[int]:
        """Return powers of two, since cuDNN stalls for half a second on every batch size that is new to it."""
        powers = [] if self.plan.spec.fixed_batch_size else range((self.max_batch_size - 1).bit_length())
        return [self.max_batch_size, *(1 << power for power in reversed(powers))]
