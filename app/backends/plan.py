"""A plan is one way to run one model on one rung."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from ..config.settings import ModelSettings
from ..core.host import available_cpus
from ..core.inputs import inputs_allow_batches
from ..core.spec import ModelSpec

AS_SAVED = "saved"
FUSED = "fused"
OPENVINO = "openvino"
MODEL_SHARE = 0.75
"""On the tuned path the model gets this share of a memory limit. Pictures and decoding each get half of the rest."""

_TUNED_BATCH_SIZE = 128
_GPU_BATCH_SIZE = 32
_CPU_BATCH_SIZE = 8
_IMAGES_A_CORE = 2


class Plan(BaseModel):
    """A plan is plain data, so that a child process can try it first."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    spec: ModelSpec
    settings: ModelSettings
    cache_dir: Path
    rung: str
    on_gpu: bool = False
    device_id: int = 0
    memory_limit: int | None = None
    """The plan may use this many bytes of the GPU's memory."""
    half: bool = False
    """Compute in `half_precision` where the file says fp32."""
    half_has_failed: bool = False
    """Real photos have shown that this model must run as it was saved."""
    int8: bool = False
    tuned: bool = False
    """Keep pictures and outputs in fixed buffers on the GPU."""
    form: str = AS_SAVED
    """This names which of the back end's rearrangements of the graph runs."""
    build_dir: Path | None = None
    """A back end that builds slowly keeps what it has built in this folder."""

    @property
    def options(self) -> dict[str, Any]:
        return self.settings.provider_options.get(self.rung, {})

    @property
    def max_batch_size(self) -> int:
        if self.spec.fixed_batch_size:
            return self.spec.fixed_batch_size
        if self.spec.one_at_a_time or not inputs_allow_batches(self.spec):
            return 1
        if self.settings.max_batch_size:
            return self.settings.max_batch_size
        if self.tuned or self.on_gpu:
            return _TUNED_BATCH_SIZE if self.tuned else _GPU_BATCH_SIZE
        # OpenVINO is so quick that the cores would run dry while the model's thread reads out a smaller batch.
        images_a_core = _IMAGES_A_CORE * (2 if self.form == OPENVINO else 1)
        return max(_CPU_BATCH_SIZE, images_a_core * available_cpus() * (self.rung == "cpu"))

    @property
    def spare_memory(self) -> int | None:
        """Return the bytes that the limit leaves for pictures. Decoding gets as many again."""
        return self.memory_limit and int(self.memory_limit * (1 - MODEL_SHARE) / 2)

    @property
    def half_precision(self) -> str:
        return "bf16" if self.rung == "cpu" else "fp16"

    @property
    def may_be_half(self) -> bool:
        allowed = self.settings.precision in (None, self.half_precision)
        return allowed and self.spec.precision == "fp32" and not self.half_has_failed

    @property
    def precision(self) -> str:
        return "int8" if self.int8 else self.half_precision if self.half else self.spec.precision

    def with_session(self, **changes: Any) -> "Plan":
        session = self.settings.session.model_copy(update=changes)
        return self.but(settings=self.settings.model_copy(update={"session": session}))

    def but(self, **changes: Any) -> "Plan":
        return self.model_copy(update=changes)


class Verdict(BaseModel, defer_build=True):
    """A verdict is what the search for a plan has found."""

    changes: dict[str, Any] = {}
    """The plan that passed differs in these fields from the one that was wanted."""
    notes: list[str] = []
    warnings: list[str] = []
    """These are the notes that cost much speed."""
    lost: dict[str, str] = {}
    """This says why `fp16`, the `fused` form or the `tuned` path was given up."""
    batch_limit: tuple[int, str] | None = None
    """This is the largest batch that passed, and what went wrong with larger ones."""
    failure: str | None = None
    """This says why no plan passed."""
    expected: dict[str, list[list[float]]] = {}
    libraries: dict[str, tuple[str, int, int] | None] = {}
    """This has the identity of each file that the check loaded."""
    interrupted: bool = False
    memory_shortage: str | None = None
