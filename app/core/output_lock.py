"""Lets only one run at a time write an output, under whatever name each run knows it."""

import contextlib
import os
import sys
import tempfile

from ..errors import ConfigError
from .safe_writing import remove_quietly


class OutputLock(contextlib.ExitStack):
    def __init__(self, name: str) -> None:
        super().__init__()
        self._busy = ConfigError(f"another run is writing {name}; wait for it, or name another output")
        self._held: set[tuple[int, int]] = set()

    def hold_name(self, path: str) -> None:
        """Lock a path through a file beside it, which works even if the path does not exist yet or is replaced."""
        from filelock import FileLock, Timeout

        lock = FileLock(f"{path}.lock")
        try:
            self.enter_context(lock.acquire(timeout=0))
        except Timeout:
            # filelock also times out in some unwritable folders, so this raises the real error for those.
            tempfile.TemporaryFile(dir=os.path.dirname(path) or ".").close()
            raise self._busy from None
        self.callback(remove_quietly, lock.lock_file)

    def hold_file(self, path: str) -> None:
        """Lock the file itself too, since another run may reach it through a hard link."""
        if sys.platform == "win32" or not os.path.isfile(path):
            return
        import fcntl

        if (identity := ((found := os.stat(path)).st_dev, found.st_ino)) not in self._held:
            self._held.add(identity)
            with contextlib.suppress(OSError):  # Some network disks have no locks.
                try:
                    fcntl.flock(self.enter_context(open(path, "rb")), fcntl.LOCK_EX | fcntl.LOCK_NB)  # noqa: SIM115
                except BlockingIOError:
                    raise self._busy from None
