"""Reads a job's paths from a list, and holds them so compactly that a million cost a few megabytes."""

import io
import itertools
import os
import zlib
from collections.abc import Callable, Iterable, Iterator

from ..core.safe_writing import explain_os_error
from ..core.user_text import encoding_of
from ..errors import ConfigError
from .names import has_picture_suffix, is_hidden
from .video.video_kinds import without_secrets

_CHUNK = 4096


class Listing:
    """A listing holds paths compressed. It can be counted, and gone through more than once."""

    def __init__(self, paths: Iterable[str], on_progress: Callable[[int], None] = lambda found: None) -> None:
        self._chunks = []
        self._length = 0
        for chunk in chunked(paths, _CHUNK):
            self._chunks.append(pack_paths(chunk))
            self._length += len(chunk)
            on_progress(self._length)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[str]:
        return itertools.chain.from_iterable(map(unpack_paths, self._chunks))


def chunked(paths: Iterable[str], size: int) -> Iterator[list[str]]:
    remaining = iter(paths)
    while chunk := list(itertools.islice(remaining, size)):
        yield chunk


def pack_paths(paths: list[str]) -> bytes:
    return zlib.compress("\0".join(paths).encode("utf-8", "surrogatepass"), level=1)


def unpack_paths(packed: bytes) -> list[str]:
    return zlib.decompress(packed).decode("utf-8", "surrogatepass").split("\0")


def read_path_list(name: str) -> Iterator[str]:
    """Give the paths in the file `name`, or on standard input for `-`, which has one on each line."""
    unlisted: dict[str, set[str]] = {}
    try:
        for path, following in itertools.pairwise(itertools.chain(_read_lines(name), [""])):
            if unlisted:
                _tick_off(path, unlisted)
            # `find` prints a folder and then its contents, and walking the folder too would double them.
            if not (following.startswith(path) and following.startswith(os.path.join(path, ""))):
                yield path
            elif contents := _pictures_and_folders_in(path):
                unlisted[os.path.normpath(path)] = contents
    except UnicodeError:
        raise ConfigError(f"the list {name} is neither UTF-8 nor whole UTF-16; save it as UTF-8") from None
    for folder, contents in unlisted.items():
        raise ConfigError(
            f"the list {name} names the folder {folder} and some of what it holds, but not {min(contents)}; to take "
            "all of a folder, list it alone, and to take only some files, leave the folders out, as `find -type f` does"
        )


def _pictures_and_folders_in(folder: str) -> set[str]:
    try:
        with os.scandir(folder) as entries:
            visible = (entry for entry in entries if not is_hidden(entry.name))
            return {entry.name for entry in visible if has_picture_suffix(entry.name) or entry.is_dir()}
    except OSError:
        return set()


def _tick_off(path: str, unlisted: dict[str, set[str]]) -> None:
    folder, name = os.path.split(os.path.normpath(path))
    if contents := unlisted.get(folder := folder or os.curdir):
        contents.discard(name)
        if not contents:
            del unlisted[folder]


def _read_lines(name: str) -> Iterator[str]:
    # The list is streamed, since it can be a pipe or huge. A path in it need not be valid UTF-8.
    with (
        explain_os_error(f"cannot read the list {without_secrets(name)}"),
        open(0 if name == "-" else name, "rb", closefd=name != "-") as file,
        io.TextIOWrapper(file, encoding_of(file.peek(2)), "surrogateescape") as lines,
    ):
        for number, line in enumerate(lines, 1):
            if "\0" in line:
                raise ConfigError(f"line {number} of the list {name} holds a NUL byte; give one path a line, in UTF-8")
            # Going back to the name's own bytes lets the file open under any locale.
            if path := _tidy(os.fsdecode(line.removesuffix("\n").encode("utf-8", "surrogateescape"))):
                yield "./-" if path == "-" else path


def _tidy(line: str) -> str:
    """Strip the spaces and quotes that editors and "Copy as path" add, unless a file really has that name."""
    path = line.strip()
    if path[:1] == path[-1:] == '"':
        path = path[1:-1]
    return line if path != line and os.path.lexists(line) else path
