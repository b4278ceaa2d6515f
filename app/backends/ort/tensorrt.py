"""TensorRT's options and its engine folders.

ONNX Runtime's own cache ignores weights and shapes and is not written atomically. So each folder is named after
everything that went into it, appears whole or not at all, and is checked against its manifest before use.
"""

import hashlib
import logging
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...core.inputs import feed_inputs, trial_inputs
from ...errors import ConfigError
from ...system.cache import cached_folder, read_note, write_note
from ..plan import Plan

if TYPE_CHECKING:
    from ..check_process import Report

logger = logging.getLogger(__name__)

_MANIFEST = "manifest.json"
_TABLE_OPTION = "trt_int8_calibration_table_name"


class _BuildFailedError(Exception):
    """Keeps a failed build's folder out of the cache."""


def provider_options(plan: Plan) -> dict[str, Any]:
    options = {
        **plan.options,
        "trt_fp16_enable": plan.half or plan.spec.precision == "fp16",
        "trt_engine_cache_enable": True,
        "trt_engine_cache_path": str(plan.engine_dir),
        "trt_timing_cache_enable": True,
        "trt_timing_cache_path": str(plan.engine_dir),
    }
    if _TABLE_OPTION in options:
        options[_TABLE_OPTION] = Path(options[_TABLE_OPTION]).name
    # Without profiles it builds again, inside a request, whenever a shape is new.
    smallest = plan.spec.fixed_batch_size or 1
    for bound, size in (("min", smallest), ("opt", plan.max_batch_size), ("max", plan.max_batch_size)):
        if shapes := _dynamic_shapes(plan, size):
            options[f"trt_profile_{bound}_shapes"] = shapes
    return options


def build(plan: Plan, trial: Callable[[Plan], "Report"]) -> "Report":
    """Run the plan's trial, and keep the engine that it builds if it passes."""
    folder = plan.engine_dir
    assert folder is not None
    if folder.is_dir() and not is_whole(folder):
        logger.warning("the TensorRT engine in %s is damaged; building it again", folder)
        shutil.rmtree(folder, ignore_errors=True)
    reports = []

    def fill(draft: Path) -> None:
        logger.info("building the TensorRT engine for %s, which takes minutes and is needed only once", plan.spec.name)
        if table := plan.options.get(_TABLE_OPTION):
            if not Path(table).is_file():
                raise ConfigError(f"provider_options.tensorrt.{_TABLE_OPTION}: there is no file {table}")
            shutil.copy(table, draft)  # it is looked up in the engine's folder
        reports.append(trial(plan.but(engine_dir=draft)))
        if reports[0].outcome != "passed":
            raise _BuildFailedError
        write_note(draft / _MANIFEST, _digests(draft))

    try:
        cached_folder(folder, fill)
    except _BuildFailedError:
        return reports[0]
    return reports[0] if reports else trial(plan)


def is_whole(folder: Path) -> bool:
    return bool(read_note(folder / _MANIFEST) == _digests(folder))


def with_remedy(reason: str) -> str:
    if "setHardwareCompatibilityLevel" in reason:
        return (
            f"{reason}; this TensorRT (8.5, as in JetPack 5) is too old for this ONNX Runtime, and a newer CUDA "
            "does not help: install the ONNX Runtime built for your JetPack, or move to JetPack 6"
        )
    return reason


def _digests(folder: Path) -> dict[str, str]:
    digests = {}
    for file in folder.glob("*"):
        if file.is_file() and file.name != _MANIFEST:
            with file.open("rb") as handle:
                digests[file.name] = hashlib.file_digest(handle, "sha256").hexdigest()
    return digests


def _dynamic_shapes(plan: Plan, batch_size: int) -> str:
    spec, recipe = plan.spec, plan.spec.recipe
    channels = 1 if recipe.channels == "gray" else 3
    image = (channels, *recipe.size) if recipe.layout == "nchw" else (*recipe.size, channels)
    further = feed_inputs(spec, trial_inputs(spec, plan.settings.inputs), batch_size)
    shapes = {spec.image_input.name: (batch_size, *image), **{name: array.shape for name, array in further.items()}}
    return ",".join(
        f"{tensor.name}:{'x'.join(map(str, shapes[tensor.name]))}"
        for tensor in (spec.image_input, *spec.further_inputs)
        if not all(isinstance(size, int) for size in tensor.shape)
    )
