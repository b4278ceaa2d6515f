"""What an ONNX file declares, read once and then remembered for as long as the file is unchanged."""

import time
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from ..cache import cache_key, read_note, write_note
from ..errors import ModelError
from ..spec import TensorSpec

FACTS_VERSION = 1
_SECOND = 1_000_000_000


class GraphFacts(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    content_hash: str
    file_sizes: dict[str, int]
    """The ONNX file and then its external data, relative to its folder."""
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    probabilities: tuple[str, ...]
    """The outputs that have been through a softmax or sigmoid already."""
    rankings: tuple[str, ...] = ()
    """The outputs that hold the best classes or their scores, where a position is no longer a class."""
    finds_boxes: bool
    precision: Literal["fp32", "fp16", "int8"]
    metadata: dict[str, str]


def graph_facts(path: Path, cache_dir: Path) -> GraphFacts:
    """The facts of a user's file, which may change or be replaced at any time."""
    note_path = cache_dir / "graphs" / f"{cache_key(FACTS_VERSION, path)}.json"
    note = read_note(note_path)
    try:
        facts = GraphFacts.model_validate(note["facts"])
        if note["stamps"] == file_stamps(path.parent / name for name in facts.file_sizes):
            return facts
    except (TypeError, KeyError, ValidationError, ModelError):
        pass
    from .inspection import inspect_onnx

    began = time.time_ns()
    facts = inspect_onnx(path)
    stamps = file_stamps(path.parent / name for name in facts.file_sizes)
    if all(_settled(max(modified, changed), began) for _, modified, changed, _ in stamps):
        write_note(note_path, {"stamps": stamps, "facts": facts.model_dump()})
    return facts


def file_stamps(paths: Iterable[Path]) -> list[list[int]]:
    """Numbers that change whenever one of the files does. Unlike mtime, ctime cannot be set back."""
    try:
        return [[s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino] for s in map(Path.stat, paths)]
    except OSError as error:
        raise ModelError(f"cannot read {error.filename}: {error.strerror}") from None


def _settled(written: int, now: int) -> bool:
    # A second write within one tick of the file system's clock would leave the stamp as it is.
    tick = 2 * _SECOND if written % _SECOND == 0 else _SECOND // 50
    return now - written > tick
