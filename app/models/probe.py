"""Finds out on the CPU what a graph really does with the check photos, once for each recipe."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError

from ..config.settings import Limits, ModelSettings
from ..core.cache import cache_key, read_note, write_note
from ..core.check_photo_paths import CHECK_PHOTOS
from ..core.inputs import feed_inputs, inputs_allow_batches, trial_inputs
from ..core.spec import ModelSpec
from .derived.store import check_unchanged
from .side_session import open_side_session

_PROBE_VERSION = 4
# These are shares of an output's range. Rounding differs between batch sizes, and far more below fp32.
_TOLERANCES = {"fp32": 1e-3, "fp16": 3e-2, "int8": 5e-2}
_CHANCE = 1e-4


class Seen(BaseModel):
    """This is what the check photos showed of one output."""

    shape: tuple[int, ...]
    """The shape is for a batch of the model's fixed size, or else of one."""
    depends_on_batch: bool
    depends_on_chance: bool
    ranks_classes: bool
    """The output's values are finite, and not all equal."""
    best: list[int]
    """This has the index of each photo's highest value."""
    extent: float
    """This is the distance from the lowest value to the highest."""
    spread: float
    """This says how much the photos' values differ, as a share of `extent`."""


def probe(spec: ModelSpec, names: list[str], settings: ModelSettings, cache_dir: Path) -> dict[str, Seen]:
    """Return what each output showed, or nothing if the CPU cannot run the model. Another provider still may."""
    key = cache_key(_PROBE_VERSION, spec.content_hash, spec.recipe.to_table(), settings.inputs, names)
    note = cache_dir / "graphs" / f"probe-{key}.json"
    with suppress(ValidationError, AttributeError):
        return {name: Seen.model_validate(stored) for name, stored in read_note(note).items()}
    try:
        seen = _watch(spec, names, settings)
    except Exception:
        return {}
    check_unchanged(spec, cache_dir)
    write_note(note, {name: each.model_dump() for name, each in seen.items()})
    return seen


def check_tensor(spec: ModelSpec) -> NDArray[Any]:
    """Return the check photos as one batch for the model."""
    from ..images.formats.decode import decode, read_header
    from ..preprocess import fit, to_tensor

    files = [path.read_bytes() for path in CHECK_PHOTOS]
    pictures = [fit(decode(data, read_header(data, Limits())), spec.recipe) for data in files]
    return to_tensor(pictures, spec.recipe, spec.image_input.dtype)


def _watch(spec: ModelSpec, names: list[str], settings: ModelSettings) -> dict[str, Seen]:
    session = open_side_session(spec.path, libraries=settings.session.custom_op_libraries)
    images, inputs = check_tensor(spec), trial_inputs(spec, settings.inputs)

    def run(photos: list[int]) -> list[NDArray[Any]]:
        outputs = session.run(names, {spec.image_input.name: images[photos], **feed_inputs(spec, inputs, len(photos))})
        return [np.asarray(output, np.float64) for output in outputs]

    size = spec.fixed_batch_size or 1
    alone, mixed = [run([photo] * size) for photo in range(len(images))], None
    again = run([0] * size)
    if spec.fixed_batch_size != 1 and inputs_allow_batches(spec):
        with suppress(Exception):  # The model may take one photo at a time, which the runtime finds out too.
            mixed = run([number % len(images) for number in range(max(size, 2))])
    seen = {}
    for place, name in enumerate(names):
        rows = np.nan_to_num([outputs[place].reshape(size, -1)[0] for outputs in alone], posinf=0, neginf=0)
        extent = max(float(np.ptp(rows)), 1e-3 * float(np.abs(rows).max()), 1e-30)
        differs = False
        if mixed and mixed[place].size == max(size, 2) * rows.shape[1]:
            among_others = mixed[place].reshape(-1, rows.shape[1])[:2]
            differs = bool(np.abs(among_others - rows[:2]).max() > _TOLERANCES[spec.precision] * extent)
        seen[name] = Seen(
            shape=alone[0][place].shape,
            depends_on_batch=differs,
            depends_on_chance=not np.allclose(again[place], alone[0][place], 0, _CHANCE * extent, equal_nan=True),
            ranks_classes=bool(np.ptp(rows)) and all(np.isfinite(outputs[place]).all() for outputs in alone),
            best=rows.argmax(axis=1).tolist(),
            extent=extent,
            spread=float(np.ptp(rows, axis=0).max()) / extent,
        )
    return seen
