"""Reloads on a real GPU."""

import subprocess

import pytest

from ..serving.servers import serving
from ..serving.volume import Volume, reload, swap_and_reload, under_load
from ..support import SAMPLE

pytestmark = pytest.mark.gpu


def gpu_megabytes():
    command = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(int, subprocess.run(command, capture_output=True, check=True, text=True).stdout.split()))


def test_twenty_reloads_under_load_leave_the_gpus_memory_flat(tmp_path):
    volume = Volume(tmp_path)
    with serving(tmp_path, *volume.flags, "--providers", "cuda", "--workers", 2) as server:
        used = swap_and_reload(server, volume, 20, gpu_megabytes)
    print("MiB of the GPU in use after each reload:", used)
    # One engine that stayed behind would hold several hundred.
    assert min(used[-3:]) <= min(used[:3]) + 64


def test_the_default_model_is_still_on_the_tuned_path_after_a_reload(default_model, tmp_path):
    with serving(tmp_path, "-m", default_model, "--providers", "cuda", "--workers", 2) as server:
        with under_load(server, SAMPLE.read_bytes(), clients=16, pause=0) as answers:
            assert reload(server)["error"] is None
        assert [label for label, _ in answers] == ["Egyptian cat"]
        assert server.client.get("/models").json()["models"][0]["tuned"]
