import os
import subprocess
import sys

import pytest

from onnx_classify.config import settings
from onnx_classify.core.host import available_memory, cpu_quota, total_memory


@pytest.mark.parametrize(
    ("files", "quota"),
    [
        ({"cpu.max": "max 100000"}, None),
        ({"cpu.max": "150000 100000"}, 1.5),
        ({"pod/cpu.max": "200000 100000", "pod/app/cpu.max": "400000 100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
    ],
)
def test_the_tightest_quota_of_either_cgroup_version_counts(tmp_path, files, quota):
    for name, text in {**files, "membership": "0::/pod/app"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert cpu_quota(tmp_path, tmp_path / "membership") == quota


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_no_thread_leaves_the_affinity_mask(colour_model):
    cpu = min(os.sched_getaffinity(0))
    script = f"""
import os; os.sched_setaffinity(0, {{{cpu}}})
import onnx_classify; classifier = onnx_classify.Classifier({colour_model["model"]!r}, providers="cpu")
print(set().union(*(os.sched_getaffinity(int(task)) for task in os.listdir("/proc/self/task"))))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == str({cpu})


def test_the_memory_left_is_the_least_of_the_hosts_and_the_containers(tmp_path):
    (tmp_path / "self").mkdir()
    (tmp_path / "self/cgroup").write_text("0::/pod\n")
    (tmp_path / "meminfo").write_text("MemTotal: 100 kB\nMemAvailable: 8 kB\n")
    assert available_memory(tmp_path, tmp_path) == 8192
    (tmp_path / "pod").mkdir()
    for name, text in {
        "max": "5000",
        "current": "4900",
        "stat": "anon 4600\ninactive_file 200\nactive_file 100",
    }.items():
        (tmp_path / f"pod/memory.{name}").write_text(text)
    assert available_memory(tmp_path, tmp_path) == 400


@pytest.mark.parametrize(
    ("files", "host_mib"),
    [
        ({}, 512),
        ({"meminfo": f"MemTotal: {4 << 20} kB"}, 512),
        ({"meminfo": f"MemTotal: {64 << 20} kB", "pod/memory.max": "max"}, 4096),
        ({"meminfo": f"MemTotal: {64 << 20} kB", "pod/memory.max": 16 << 30}, 1024),
        ({"meminfo": f"MemTotal: {64 << 20} kB", "memory/memory.limit_in_bytes": 1 << 30}, 256),
    ],
)
def test_the_memory_for_decoding_follows_the_container_unless_it_is_set(tmp_path, monkeypatch, files, host_mib):
    for name, text in {**files, "self/cgroup": "0::/pod"}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(settings, "total_memory", lambda: total_memory(tmp_path, tmp_path))
    default, chosen = settings.Limits(), settings.Limits(decode_memory_bytes=1000)
    assert (default.host_decode_bytes, default.device_decode_bytes) == (host_mib << 20, 512 << 20)
    assert (chosen.host_decode_bytes, chosen.device_decode_bytes) == (1000, 1000)
