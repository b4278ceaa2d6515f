"""One way to run one model on one rung."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from ..config.settings import ModelSettings
from ..core.inputs import inputs_allow_batches
from ..core.spec import ModelSpec
from .ort.providers import GPU_RUNGS

_GPU_BATCH_SIZE = 128
_PLAIN_GPU_BATCH_SIZE = 32
_CPU_BATCH_SIZE = 8


class Plan(BaseModel):
    """Plain data, so that a child process can try it first."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    spec: ModelSpec
    settings: ModelSettings
    cache_dir: Path
    rung: str
    device_id: int = 0
    half: bool = False
    """Compute in fp16 where the file says fp32."""
    tuned: bool = False
    """Keep pictures and outputs in fixed buffers on the GPU."""
    may_rewrite: bool = True
    """Let the tuned path rearrange its fp16 copy for CUDA."""
    engine_dir: Path | None = None
    """Where TensorRT keeps its engine."""

    @property
    def options(self) -> dict[str, Any]:
        return self.settings.provider_options.get(self.rung, {})

    @property
    def max_batch_size(self) -> int:
        if self.spec.fixed_batch_size:
            return self.spec.fixed_batch_size
        if not inputs_allow_batches(self.spec):
            return 1
        on_gpu = _GPU_BATCH_SIZE if self.tuned else _PLAIN_GPU_BATCH_SIZE
        return self.settings.max_batch_size or (on_gpu if self.rung in GPU_RUNGS else _CPU_BATCH_SIZE)

    @property
    def is_rewritten(self) -> bool:
        return self.may_rewrite and self.rung == "cuda" and self.half and self.tuned

    @property
    def input_layout(self) -> str:
        return "nhwc" if self.is_rewritten else self.spec.recipe.layout

    @property
    def memory_limit(self) -> int | None:
        limit = self.settings.provider_options.get("cuda", {}).get("gpu_mem_limit")
        return int(limit) if limit else None

    @property
    def precision(self) -> str:
        if self.options.get("trt_int8_enable"):
            return "int8"
        return "fp16" if self.half else self.spec.precision

    def with_session(self, **changes: Any) -> "Plan":
        session = self.settings.session.model_copy(update=changes)
        return self.but(settings=self.settings.model_copy(update={"session": session}))

    def but(self, **changes: Any) -> "Plan":
        return self.model_copy(update=changes)
