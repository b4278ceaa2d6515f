"""What the CUDA and TensorRT back ends share."""

import importlib.util
from typing import Any

import onnxruntime

from ...errors import ProviderError, install_command
from ...gpu.driver import driver
from ...gpu.libraries import installation, require_cuda, runtime_cuda_major
from ..base import Traits
from ..plan import MODEL_SHARE, Plan
from .backend import OrtBackend
from .providers import as_provider_options

_FIRST_DRIVER = {12: 525, 13: 580}


class NvidiaBackend(OrtBackend):
    traits = Traits(on_gpu=True, takes_device_pictures=True, needs_child_check=True)
    package = "onnxruntime-gpu"

    def device_count(self) -> int:
        return len(driver().gpus)

    def is_expected(self) -> bool:
        return bool(driver().gpus or driver().gpu_unreachable)

    def prepare(self, plan: Plan) -> Plan:
        host, cuda, tables = driver(), runtime_cuda_major(), plan.settings.provider_options
        if host.problem:
            raise ProviderError(host.problem)
        super().prepare(plan)
        # A GPU chosen for one of the two rungs holds for the other too.
        chosen = {**tables.get("cuda", {}), **tables.get("tensorrt", {}), **plan.options}
        device_id = plan.device_id or int(chosen.get("device_id", 0))
        if device_id >= len(host.gpus):
            last = len(host.gpus) - 1
            raise ProviderError(f"device_id is {device_id}, but this host's GPUs are numbered 0 to {last}")
        if cuda and host.cuda_version and host.cuda_version[0] < cuda:
            raise ProviderError(
                f"ONNX Runtime {onnxruntime.__version__} needs CUDA {cuda}, but the driver stops at CUDA "
                f"{host.cuda_version[0]}; install driver {_FIRST_DRIVER.get(cuda, 'version')} or later, "
                "or move to CUDA 12, again after each install of onnx-classify: `pip uninstall cupy-cuda13x` and "
                "`pip install 'onnxruntime-gpu[cuda,cudnn]<1.27' cupy-cuda12x`"
            )
        require_cuda()
        return plan.but(device_id=device_id, memory_limit=chosen.get("gpu_mem_limit") or None)

    def fingerprint(self, plan: Plan) -> Any:
        host = driver()
        return host.version, host.cuda_version, host.gpus[plan.device_id], onnxruntime.__version__, installation()

    def why_not_tuned(self, plan: Plan) -> str | None:
        if importlib.util.find_spec("cupy") is None:
            return f"that needs CuPy; run {install_command('cuda')}"
        return "that takes colour input only" if plan.spec.recipe.channels == "gray" else None


def cuda_provider(
    plan: Plan, stream: int | None, *, graphs: bool = False, **defaults: Any
) -> dict[str, dict[str, str]]:
    """The CUDA provider with its options. The user's override the `defaults`."""
    options = {
        "arena_extend_strategy": "kSameAsRequested",
        **defaults,
        **plan.settings.provider_options.get("cuda", {}),
    }
    options.update(device_id=plan.device_id, enable_cuda_graph=graphs)
    if plan.tuned and plan.memory_limit:
        options["gpu_mem_limit"] = int(plan.memory_limit * MODEL_SHARE)
    if stream is not None:
        options.update(has_user_compute_stream=True, user_compute_stream=stream)
    return {"CUDAExecutionProvider": as_provider_options("cuda", options)}
