"""Compiles the JPEG kernels, and defines the sizes that they share with the host."""

import struct
from typing import Any, NamedTuple, TypeVar

from ..device import kernel_source
from ..resizing import TASK_FIELDS
from ..staging import ALIGNMENT

MAX_IMAGES = 128
"""A batch has no more images than any kernel has threads, since each thread tests one to find its CUDA block's."""
STRETCH_BYTES, STRETCHES, LEAD_IN = 124, 224, 32
STREAM_BYTES = STRETCHES * STRETCH_BYTES
"""One segment covers this much of a file's compressed data."""
CHUNK_THREADS = 256
CHUNK_BYTES = 16 * CHUNK_THREADS
CHUNKS = -(-STREAM_BYTES // CHUNK_BYTES)
TILE_BLOCKS, PATCH_SIDE = 128, 64
_SHAPE_FIELDS = 13
IMAGE = struct.Struct(f"9Q{4 + _SHAPE_FIELDS}i4x")
WANTED = struct.Struct(f"{_SHAPE_FIELDS + 2}i{4 + TASK_FIELDS}q")
ORDER_START = struct.Struct(f"2Q{MAX_IMAGES}x")
"""This is the kernels' `Order` up to its `sizes`, with no file doubted."""
ORDER_BYTES = ORDER_START.size + MAX_IMAGES * (4 + WANTED.size)
LAYOUT_BYTES, SEGMENT_BYTES = 15872, 16 * STRETCHES + 128
WHOLE_SEGMENT_BYTES = SEGMENT_BYTES + STREAM_BYTES
SLACK_BYTES = 272
"""A damaged progressive file may be read for one whole block past its end."""
MAX_SCANS, BANDED_BLOCK_BYTES = 16, 32
SCANS_BYTES = 3872 * MAX_SCANS + 256

_SHARED_STAGES = ("headers", "unstuffing", "inverse_dct")


class Kernels(NamedTuple):
    gather: Any
    place_images: Any
    read_headers: Any
    count_bytes: Any
    unstuff: Any
    guess_states: Any
    repair_segments: Any
    find_blocks: Any
    sum_dc: Any
    transform_blocks: Any
    convert_colours: Any


class ProgressiveKernels(NamedTuple):
    """These make the planes of progressive files. They are compiled apart, since most users never need them."""

    read_scans: Any
    walk_scans: Any
    transform_bands: Any


Stages = TypeVar("Stages", Kernels, ProgressiveKernels)
_OWN_STAGES = {
    Kernels: ("gather", "placing", "huffman", "transform", "colour"),
    ProgressiveKernels: ("scans", "scan_walk", "bands"),
}


def source(kind: type[Stages]) -> str:
    constants = {
        "MAX_IMAGES": MAX_IMAGES,
        "FILE_ALIGNMENT": ALIGNMENT,
        "SHAPE_FIELDS": _SHAPE_FIELDS,
        "TASK_FIELDS": TASK_FIELDS,
        "ORDER_BYTES": ORDER_BYTES,
        "SLACK_BYTES": SLACK_BYTES,
        "STREAM_BYTES": STREAM_BYTES,
        "STRETCH_BYTES": STRETCH_BYTES,
        "STRETCHES": STRETCHES,
        "LEAD_IN": LEAD_IN,
        "CHUNK_BYTES": CHUNK_BYTES,
        "CHUNKS": CHUNKS,
        "TILE_BLOCKS": TILE_BLOCKS,
        "PATCH_SIDE": PATCH_SIDE,
        "IMAGE_BYTES": IMAGE.size,
        "LAYOUT_BYTES": LAYOUT_BYTES,
        "SEGMENT_BYTES": SEGMENT_BYTES,
        "MAX_SCANS": MAX_SCANS,
        "SCANS_BYTES": SCANS_BYTES,
        "BANDED_BLOCK_BYTES": BANDED_BLOCK_BYTES,
    }
    stages = (kernel_source(f"jpeg/{file}", {}) for file in _SHARED_STAGES + _OWN_STAGES[kind])
    return kernel_source("jpeg/common", constants) + "".join(stages)


def compile_kernels(cupy: Any, kind: type[Stages]) -> Stages:
    module = cupy.RawModule(code=source(kind), options=("--std=c++17",))
    return kind(*(module.get_function(name).kernel for name in kind._fields))
