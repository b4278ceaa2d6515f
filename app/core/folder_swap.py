"""Replacing several files of a folder in one step, while its other files stay.

The new files are written to a draft. A stand-in for the folder is then made of hard links, to them and to the files
that stay, and the two are exchanged. While the stand-in has the name, the files move into the real folder, which then
gets its name back. So a shell that is in the folder, or a container that has mounted it, sees the new files too.
"""

import contextlib
import ctypes
import errno
import os
import shutil
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Self

from ..errors import ConfigError
from .output_lock import OutputLock
from .safe_writing import explain_os_error

_DRAFT = ".classify-draft"
_FROM_HERE, _EXCHANGE = -100, 2


class FolderSwap(contextlib.ExitStack):
    """An open swap locks its folder, which need not exist yet, against other runs."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._given, self._folder = folder, Path(os.path.realpath(folder))
        self._aside = self._folder.parent / f".{self._folder.name}{_DRAFT}"
        self.draft = self._folder / _DRAFT
        """The new files are written to this empty folder."""

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as taken, explain_os_error(f"cannot write {self._given}"):
            for missing in reversed([each for each in (self._folder, *self._folder.parents) if not each.exists()]):
                missing.mkdir(exist_ok=True)
                taken.callback(_remove_if_empty, missing)
            if not (self._folder.is_dir() and os.access(self._folder, os.R_OK | os.W_OK | os.X_OK)):
                raise ConfigError(f"cannot write {self._given}: it is not a folder that you can write to")
            taken.enter_context(OutputLock(str(self._given))).hold_name(str(self._folder / _DRAFT))
            self._remove_drafts()  # A run that was killed leaves drafts behind.
            taken.callback(self._remove_drafts)
            self.draft.mkdir()
            self.push(taken.pop_all())
        return self

    def is_empty(self) -> bool:
        return {_DRAFT, f"{_DRAFT}.lock"}.issuperset(os.listdir(self._folder))

    def commit(self, outdated: Collection[str], last: str) -> None:
        """Put the draft's files in place, and remove the `outdated`. The folder is of no use without `last`."""
        with explain_os_error(f"cannot write {self._given}"):
            new = [os.path.relpath(path, self.draft) for path in self.draft.rglob("*") if path.is_file()]
            for name in new:
                if (self._folder / name).is_dir():
                    raise IsADirectoryError(errno.EISDIR, f"{name} in it is a folder; move that away")
                with (self.draft / name).open("r+b") as file:
                    os.fsync(file.fileno())
            new.sort(key=last.__eq__)
            try:
                self._make_stand_in(new, outdated)
                _exchange(self._aside, self._folder)
            except OSError:
                # This is a mount point, or a disk that cannot exchange folders. All that is left to do is renaming.
                _move_in(self._folder, new, [last, *outdated])
                return
            try:
                _move_in(self._aside, new, outdated)
            except BaseException:
                _adopt_newcomers(self._aside, self._folder, outdated)
                raise
            _exchange(self._aside, self._folder)
            _adopt_newcomers(self._aside, self._folder, outdated)

    def _make_stand_in(self, new: list[str], outdated: Collection[str]) -> None:
        def link_all(source: Path, leave_out: set[str]) -> None:
            def passed_over(folder: str, names: list[str]) -> list[str]:
                return [name for name in names if os.path.relpath(Path(folder, name), source) in leave_out]

            shutil.copytree(source, self._aside, True, passed_over, os.link, dirs_exist_ok=True)

        if os.path.ismount(self._folder):
            raise OSError(errno.EBUSY, "a mount point cannot be renamed")
        link_all(self.draft, set())
        link_all(self._folder, {_DRAFT, *new, *map(os.path.normpath, outdated)})

    def _remove_drafts(self) -> None:
        for draft in (self.draft, self._aside):
            shutil.rmtree(draft, ignore_errors=True)


def _move_in(folder: Path, new: list[str], outdated: Collection[str]) -> None:
    for name in outdated:
        (folder / name).unlink(missing_ok=True)
    for name in new:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / _DRAFT / name).replace(folder / name)


def _adopt_newcomers(aside: Path, folder: Path, outdated: Collection[str]) -> None:
    """Keep whatever another program has put in the folder that is about to be removed."""
    for name in set(os.listdir(aside)).difference(os.listdir(folder), outdated):
        (aside / name).rename(folder / name)


def _exchange(first: Path, second: Path) -> None:
    """Swap the names of two folders in one step, for which Python has no call."""
    library = ctypes.CDLL(None, use_errno=True) if sys.platform != "win32" else None
    paths = bytes(first), bytes(second)
    if exchange := getattr(library, "renameat2", None):
        status = exchange(_FROM_HERE, paths[0], _FROM_HERE, paths[1], _EXCHANGE)
    elif exchange := getattr(library, "renamex_np", None):
        status = exchange(*paths, _EXCHANGE)
    else:
        raise OSError(errno.ENOTSUP, "folders cannot be exchanged here")
    if status:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
