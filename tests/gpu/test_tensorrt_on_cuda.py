"""The whole TensorRT back end on a real GPU, with CUDA in place of its provider, which is then all that is untried."""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from ..serving.servers import serving, top_label
from ..support import COFFEE, ROOT, SAMPLE, run_classify

pytestmark = pytest.mark.gpu

PHOTOS = [(SAMPLE.read_bytes(), "Egyptian cat"), (COFFEE.read_bytes(), "espresso")]


@pytest.fixture
def env(tmp_path):
    path = os.pathsep.join([str(Path(__file__).with_name("on_cuda")), str(ROOT), os.environ.get("PYTHONPATH", "")])
    return {"PYTHONPATH": path, "CLASSIFY_CACHE_DIR": str(tmp_path / "cache")}


def engines(tmp_path):
    return [path.read_text() for path in (tmp_path / "cache" / "tensorrt").glob("*/model.engine")]


@pytest.mark.parametrize("form", ["profiled", "saved"])
def test_it_builds_once_and_then_serves_every_batch_size_from_the_gpus_decoder(default_model, env, tmp_path, form):
    env["TAKE_A_PART"] = "1" * (form == "saved")
    flags = ("-m", default_model, "--providers", "tensorrt")
    assert "not built yet" in run_classify(*flags, SAMPLE, env=env).stderr
    pull = run_classify("pull", *flags, env=env)
    assert (pull.returncode, "runs on tensorrt in fp16" in pull.stderr, "warning" in pull.stderr) == (0, True, False)
    [engine] = engines(tmp_path)
    assert list((tmp_path / "cache" / "tensorrt").glob("timings-*/sm.timing"))

    with serving(tmp_path, *flags, env=env) as server, ThreadPoolExecutor(32) as pool:
        [model] = server.client.get("/models").json()["models"]
        assert (model["provider"], model["tuned"], model["max_batch_size"]) == ("tensorrt", True, 128)
        assert model["decoder"] != "cpu", model["notes"]
        assert list(pool.map(lambda case: top_label(server.predict(case[0])), PHOTOS * 100)) == [
            label for _, label in PHOTOS * 100
        ]
        for count in (1, 3, 17, 128, 255):
            cases = (PHOTOS * count)[:count]
            results = server.client.post("/predict", files=[("file", data) for data, _ in cases]).json()["results"]
            found = [(result["provider"], result["predictions"][0]["label"]) for result in results]
            assert found == [("tensorrt", label) for _, label in cases]
    assert engines(tmp_path) == [engine]


def test_where_its_tuned_path_fails_cuda_wins_and_one_warning_has_the_cause_and_both_figures(default_model, env):
    env["REFUSE_THE_STREAM"] = "1"
    pull = run_classify("pull", "-m", default_model, env=env)
    assert "runs on cuda in fp16" in pull.stderr

    run = run_classify("-m", default_model, "--json", SAMPLE, env=env)
    [warning] = [line for line in run.stderr.splitlines() if line.startswith("warning")]
    assert (json.loads(run.stdout)["provider"], "timing" in run.stderr, "building" in run.stderr) == (
        "cuda",
        False,
        False,
    )
    assert re.search(r"labels [\d,]+ JPEGs a second here, and cuda labels [\d,]+.*Invalid TensorRT EP option", warning)
    print(warning)
