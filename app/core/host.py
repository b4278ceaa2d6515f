"""What this process may really use of the machine, and what it shares with its children."""

import functools
import math
import mmap
import os
import sys
import tempfile
from pathlib import Path

_CPUS_TO_SPIN = 8


def available_cpus() -> int:
    """Count the CPUs left by the affinity mask and a container's quota, both of which `os.cpu_count` ignores."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = cpu_quota()
    return cpus if quota is None else max(1, min(cpus, math.ceil(quota)))


def has_cores_to_spin() -> bool:
    """Tell whether a waiting thread may spin, which answers sooner than sleeping but takes a core."""
    return available_cpus() >= _CPUS_TO_SPIN


def cpu_quota(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> float | None:
    """Return the tightest quota, in CPUs, on this process's control group or any above it."""
    quotas = []
    for group in _control_groups(membership):
        version_1 = root / "cpu" / group
        words = _words(root / group / "cpu.max") or (
            _words(version_1 / "cpu.cfs_quota_us") + _words(version_1 / "cpu.cfs_period_us")
        )
        if len(words) == 2 and all(word.isdigit() for word in words):
            quotas.append(int(words[0]) / int(words[1]))
    return min(quotas, default=None)


def available_memory(root: Path = Path("/sys/fs/cgroup"), process: Path = Path("/proc")) -> float:
    """Return the bytes left on the host and in the container, or infinity if unknown. Cached files count as free."""
    left = [1024 * _number_after("MemAvailable:", _words(process / "meminfo"), math.inf)]
    for group in _control_groups(process / "self/cgroup"):
        words = _words(root / group / "memory.max") + _words(root / group / "memory.current")
        if len(words) == 2 and words[0].isdigit():
            usage = _words(root / group / "memory.stat")
            cached = sum(_number_after(name, usage, 0) for name in ("active_file", "inactive_file"))
            left.append(int(words[0]) - int(words[1]) + cached)
    return min(left)


@functools.cache
def total_memory(root: Path = Path("/sys/fs/cgroup"), process: Path = Path("/proc")) -> int:
    """Return the host's bytes of memory or the container's limit, whichever is less, or 0 if that is unknown."""
    limits = [str(1024 * _number_after("MemTotal:", _words(process / "meminfo"), 0))]
    for group in _control_groups(process / "self/cgroup"):
        limits += _words(root / group / "memory.max") + _words(root / "memory" / group / "memory.limit_in_bytes")
    return min(int(limit) for limit in limits if limit.isdigit())


class SharedFiles(mmap.mmap):
    """Another process fills this lasting memory with files. A GPU's decoder pins it, and reads them in place."""

    @property
    def shared_files(self) -> "SharedFiles":
        """Return this memory. An object that stands for a part of it has the same property."""
        return self


def create_shared_memory(size: int) -> int:
    """Return a descriptor for `size` zero bytes. They have no name, so they cannot outlive the processes."""
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("classify")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, size)
    return descriptor


def child_environment() -> dict[str, str]:
    """Return the variables with which a `python -P` child imports what we do, and nothing from the current folder."""
    return {**os.environ, "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])}


def _control_groups(membership: Path) -> set[Path]:
    groups = {Path()}
    for line in _words(membership):
        group = Path(line.split(":", 2)[-1].lstrip("/"))
        groups.update((group, *group.parents))
    return groups


def _number_after(name: str, words: list[str], default: float) -> float:
    return int(words[words.index(name) + 1]) if name in words else default


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
