"""The model file and provider options for a session on a GPU rung."""

from pathlib import Path
from typing import Any

from ...gpu.libraries import load_for
from ..plan import Plan
from . import tensorrt
from .fp16 import half_precision_model

# Of gpu_mem_limit; the tuned path keeps the rest for its own buffers and for decoding.
MODEL_SHARE = 0.75


def gpu_model_and_options(plan: Plan, extra_options: dict[str, Any]) -> tuple[Path, dict[str, dict[str, Any]]]:
    """The options are by rung, in order of preference: CUDA takes the nodes that TensorRT cannot."""
    load_for(plan.rung)
    cuda: dict[str, Any] = {"arena_extend_strategy": "kSameAsRequested"}
    if plan.rung == "cuda" and plan.tuned:
        cuda.update(prefer_nhwc=True, cudnn_conv_algo_search="HEURISTIC")
    cuda.update(plan.settings.provider_options.get("cuda", {}), device_id=plan.device_id, enable_cuda_graph=False)
    if plan.tuned and plan.memory_limit:
        cuda["gpu_mem_limit"] = int(plan.memory_limit * MODEL_SHARE)
    cuda.update(extra_options)
    if plan.rung == "cuda":
        return half_precision_model(plan) if plan.half else plan.spec.path, {"cuda": cuda}
    stream = {name: value for name, value in extra_options.items() if "user_compute_stream" in name}
    return plan.spec.path, {
        "tensorrt": {**tensorrt.provider_options(plan), "device_id": plan.device_id, **stream},
        "cuda": cuda,
    }
