"""Finds the part of a JPEG that the recipe's crop needs, and the memory and work that decoding it takes."""

import math

from msgspec import Struct

from ...core.recipe import Recipe, plan_geometry, region_box
from ...images.formats.header import Header
from ..resizing import FILTER_REACH, TASK_FIELDS, Task, plan_task
from ..staging import aligned
from . import kernels as sizes
from .kernels import BANDED_BLOCK_BYTES, PATCH_SIDE, SCANS_BYTES, TILE_BLOCKS, WANTED

_CELL = 16
_RUN = 4
# Interpolation reads the next colour sample, which is two pixels wide.
_COLOUR_REACH = 2
_FIXED_BYTES = sizes.LAYOUT_BYTES + sizes.WHOLE_SEGMENT_BYTES + sizes.SLACK_BYTES


class DecodeWindow(Struct, frozen=True, gc=False):
    record: bytes
    """This is the kernels' `Wanted`."""
    scratch_bytes: int
    """A file needs this much, and a `WHOLE_SEGMENT_BYTES` more for each whole segment that it fills."""
    tiles: int
    patches: int
    progressive: bool


def crop_window(recipe: Recipe, header: Header, reduction: int) -> DecodeWindow | None:
    """Return the window that the recipe needs, or None if the GPU cannot resize this photo."""
    width, height = reduced_size(header, reduction)
    geometry, reach = plan_geometry(recipe, *header.upright_size), FILTER_REACH[recipe.filter]
    box = region_box(recipe, width, height)
    left, right = _source_span(geometry.left, recipe.size[1], geometry.width, box.width, reach)
    top, bottom = _source_span(geometry.top, recipe.size[0], geometry.height, box.height, reach)
    left, top, right, bottom = left + box.left, top + box.top, right + box.left, bottom + box.top
    columns = whole_runs(right - left)
    task = plan_task(recipe, width, height, 3 * columns, 1, header.upright_size)
    if task is None:
        return None
    task = (task[0] - 3 * (top * columns + left), *task[1:])
    return plan_window(header, reduction, left, top, columns, bottom - top, task)


def plan_window(
    header: Header, reduction: int, left: int, top: int, columns: int, rows: int, task: Task = (0,) * TASK_FIELDS
) -> DecodeWindow:
    """Plan the decoding of a rectangle of upright pixels at reduced scale. `columns` comes from `whole_runs`."""
    across, down = ((top, rows), (left, columns)) if header.orientation > 4 else ((left, columns), (top, rows))
    cell, turn = _CELL // reduction, header.orientation
    cell_left, cell_columns = _cells(*across, math.ceil(header.width / reduction), cell, turn in (2, 3, 7, 8))
    cell_top, cell_rows = _cells(*down, math.ceil(header.height / reduction), cell, turn in (3, 4, 6, 7))
    cells = (cell_left, cell_top, cell_columns, cell_rows)
    luma_bytes = cell_columns * cell_rows * cell * cell
    # At reduced scale, libjpeg enlarges 4:2:0 colour as it decodes.
    colour_bytes = luma_bytes if header.subsampling == 4 and reduction > 1 else luma_bytes // header.subsampling
    blocks = 4 * math.ceil(header.width / _CELL) * math.ceil(header.height / _CELL)
    marks = SCANS_BYTES if header.progressive else 4 * blocks
    block_bytes = (BANDED_BLOCK_BYTES if header.progressive else 8) * (blocks + 2 * blocks // header.subsampling)
    parts = list(map(aligned, (marks, block_bytes, luma_bytes + 2 * colour_bytes, 3 * columns * rows)))
    tiles = math.ceil(4 * cell_columns * cell_rows / TILE_BLOCKS)
    patches = math.ceil(columns / PATCH_SIDE) * math.ceil(rows / PATCH_SIDE)
    shape = (header.width, header.height, header.subsampling, 8 // reduction, turn, *cells, left, top, columns, rows)
    record = WANTED.pack(*shape, tiles, patches, *parts, *task)
    return DecodeWindow(record, _FIXED_BYTES + sum(parts), tiles, patches, header.progressive)


def reduced_size(header: Header, reduction: int) -> tuple[int, int]:
    width, height = header.upright_size
    return math.ceil(width / reduction), math.ceil(height / reduction)


def whole_runs(columns: int) -> int:
    return columns + -columns % _RUN


def _source_span(start: int, count: int, size: int, source_size: int, reach: float) -> tuple[int, int]:
    """Return where the source pixels behind `count` resized ones begin and end."""
    scale = source_size / size
    margin = reach * max(scale, 1) + 1
    return max(0, int((start + 0.5) * scale - margin)), min(source_size, int((start + count - 0.5) * scale + margin))


def _cells(start: int, count: int, size: int, cell: int, is_flipped: bool) -> tuple[int, int]:
    """Return the first stored cell behind some upright pixels, and how many there are."""
    if is_flipped:
        start = size - start - count
    first = max(start - _COLOUR_REACH, 0) // cell
    return first, math.ceil(min(start + count + _COLOUR_REACH, size) / cell) - first
