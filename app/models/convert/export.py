"""Converts any other timm or transformers classifier through PyTorch's exporter."""

import importlib.util
import json
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from ...core.host import available_cpus, child_environment
from ...errors import ModelError, install_command
from ..publishers.hub_config import Publisher

_PACKAGES = ("torch", "timm", "transformers", "onnxscript")


def check_installed(model: str, reason: str) -> None:
    if not all(map(importlib.util.find_spec, _PACKAGES)):
        raise ModelError(
            f"{model} cannot be converted without PyTorch, since {reason}; run {install_command('export')}, "
            "or use an ONNX export of it"
        )


def export(publisher: Publisher, get_weights: Callable[[], Sequence[Path]], path: Path) -> None:
    """Export in a child process, which takes PyTorch's gigabyte of memory, threads and chatter away with it."""
    size = publisher.input_size()
    if size is None:
        raise ModelError(
            f"{publisher.model} does not tell its image size; save its image processor beside it, "
            "or pass a local copy of it to -m with a --recipe file that has the size"
        )
    job = {"config": publisher.config, "timm": publisher.is_timm, "size": size, "weights": get_weights(), "onnx": path}
    # Left alone, PyTorch ignores a container's quota, and its threads spin on the cores that they wait for.
    threads = {"OMP_NUM_THREADS": str(available_cpus()), "OMP_WAIT_POLICY": "PASSIVE"}
    offline = {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0", "CUDA_VISIBLE_DEVICES": ""}
    # The tracer is several times as quick as dynamo, but it can bake in the batch's size, and is deprecated.
    for traces in (True, False):
        child = subprocess.run(
            [sys.executable, "-P", "-m", f"{__package__}.torch_export"],
            env=threads | child_environment() | offline,
            input=json.dumps(job | {"traces": traces}, default=str).encode(),
            capture_output=True,
        )
        if not child.returncode:
            return
        Path(f"{path}.data").unlink(missing_ok=True)
    _, said, cause = child.stdout.decode(errors="replace").rpartition("\0")
    cause = cause if said else f"PyTorch ended with status {child.returncode}"
    raise ModelError(f"cannot export {publisher.model}: {cause}")
