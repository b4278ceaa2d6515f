"""`--sort-into`: each photo under the folder of its label, once, however often the job is run."""

import contextlib
import hashlib
import os
from collections import Counter, defaultdict
from pathlib import Path

from ..core.files import explain_os_error, remove_quietly
from ..core.folder_names import UNSURE, safe_name
from ..core.text import count_of, path_of
from ..errors import ConfigError, ImageError
from ..sources.names import is_hidden
from ..sources.reader import AnyReader
from .output.lock import OutputLock
from .output.rows import Row

_LINKED, _COPIED, _MOVED, _KEPT, _GONE = "linked", "copied", f"moved out of {UNSURE}", "there already", "unreadable"


class _Earlier:
    """The files that were there before this run, wherever they have been moved by hand. Each stands for one photo."""

    def __init__(self, folder: str) -> None:
        self._by_identity: defaultdict[tuple[int, int], list[str]] = defaultdict(list)
        self.by_size: defaultdict[int, list[str]] = defaultdict(list)
        self._by_content: defaultdict[tuple[bytes, str | None], list[str]] = defaultdict(list)
        self._claimed: set[str] = set()
        for parent, folders, names in os.walk(folder):
            folders[:] = sorted(name for name in folders if not is_hidden(name))
            for path in (os.path.join(parent, name) for name in sorted(names) if not is_hidden(name)):
                if os.path.isfile(path):
                    found = os.stat(path)
                    self._by_identity[found.st_dev, found.st_ino].append(path)
                    self.by_size[found.st_size].append(path)

    def claim_link(self, original: os.stat_result) -> str | None:
        return self._claim(self._by_identity.get((original.st_dev, original.st_ino), []))

    def claim_copy(self, content: bytes, name: str) -> str | None:
        unread = self.by_size.get(len(content), [])
        while unread:
            with contextlib.suppress(OSError):
                digest = hashlib.sha256(Path(path := unread.pop()).read_bytes()).digest()
                self._by_content[digest, os.path.basename(path)].append(path)
                if os.stat(path).st_nlink == 1:  # under another name, a link stands for another photo
                    self._by_content[digest, None].append(path)
        digest = hashlib.sha256(content).digest()
        return self._claim(self._by_content.get((digest, name), [])) or self._claim(
            self._by_content.get((digest, None), [])
        )

    def _claim(self, paths: list[str]) -> str | None:
        while paths:
            if (path := paths.pop()) not in self._claimed:
                self._claimed.add(path)
                return path
        return None


class Sorter:
    def __init__(self, folder: str, max_bytes: int) -> None:
        self._folder, self._reader = folder, AnyReader(max_bytes)
        self._done: Counter[str] = Counter()
        self._namesakes: Counter[str] = Counter()
        self._seen: set[int] = set()
        self._unsure = 0
        with self._writing():
            os.makedirs(folder, exist_ok=True)
            self._lock = OutputLock(folder)
            self._lock.hold_name(os.path.join(folder, ".sorting"))
            self._earlier = _Earlier(folder)

    def add(self, row: Row) -> None:
        """A file with several frames goes by its first."""
        path = path_of(row.source)
        if row.error or row.frame or (key := hash(os.path.abspath(path))) in self._seen:
            return
        self._seen.add(key)
        is_unsure = row.label_1 is None or row.unknown
        with self._writing():
            self._done[self._place(path, UNSURE if is_unsure else safe_name(row.label_1 or ""))] += 1

    def finish(self) -> str:
        counts = ", ".join(f"{count:,} {done}" for done, count in sorted(self._done.items())) or "none"
        unsure = f" {self._unsure:,} of them {'is' if self._unsure == 1 else 'are'} in {UNSURE}." * bool(self._unsure)
        return f"Sorted {count_of(self._done.total(), 'photo')} into {self._folder} ({counts}).{unsure}"

    def close(self) -> None:
        self._reader.close()
        self._lock.close()

    def _place(self, path: str, label: str) -> str:
        name = safe_name(os.path.basename(path))
        original = os.stat(path) if os.path.isfile(path) else None
        earlier, content = original and self._earlier.claim_link(original), None
        if not earlier and (not original or original.st_size in self._earlier.by_size):
            if isinstance(content := self._reader.read(path), ImageError):
                return _GONE
            earlier = self._earlier.claim_copy(content, name)
        if earlier:
            return self._keep(earlier, path, label, name)
        self._unsure += label == UNSURE
        target = self._free_name(label, name)
        with contextlib.suppress(OSError):
            if original:
                os.link(os.path.realpath(path), target)
                return _LINKED
        if isinstance(content := content or self._reader.read(path), ImageError):
            return _GONE
        draft = os.path.join(self._folder, ".copying")
        try:
            Path(draft).write_bytes(content)
            if original:
                os.utime(draft, ns=(original.st_atime_ns, original.st_mtime_ns))
            os.rename(draft, target)
        finally:
            remove_quietly(draft)
        return _COPIED

    def _keep(self, earlier: str, path: str, label: str, name: str) -> str:
        """Under a label it stays, since someone may have put it there."""
        in_unsure = os.path.dirname(earlier) == os.path.join(self._folder, UNSURE)
        if not in_unsure or label == UNSURE or os.path.realpath(path) == os.path.realpath(earlier):
            self._unsure += in_unsure
            return _KEPT
        os.rename(earlier, self._free_name(label, name))
        return _MOVED

    def _free_name(self, label: str, name: str) -> str:
        if os.path.islink(folder := os.path.join(self._folder, label)):
            raise ConfigError(f"{folder} is a link, which could lead outside {self._folder}; make it a plain folder")
        os.makedirs(folder, exist_ok=True)
        target = first = os.path.join(folder, name)
        stem, suffix = os.path.splitext(first)
        while os.path.lexists(target):
            self._namesakes[first] += 1
            target = f"{stem} ({self._namesakes[first] + 1}){suffix}"
        return target

    def _writing(self) -> contextlib.AbstractContextManager[None]:
        return explain_os_error(f"--sort-into cannot write to {self._folder}")
