"""`classify learn` from normal photos alone, on tiny networks of random weights."""

import json

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper
from PIL import Image

from onnx_classify import Classifier
from onnx_classify.backends.fused.translation import Task, translate
from onnx_classify.errors import ConfigError
from onnx_classify.tools.training import anomaly
from onnx_classify.tools.training.unknown_threshold import unit

from ...heads.surfaces import classify
from ...support import write_colour_model, write_model
from ...video_files import write_video


def write_parts(folder, count, seed, spot=None):
    folder.mkdir(parents=True)
    chance = np.random.default_rng(seed)
    for number in range(count):
        pixels = chance.normal((170, 120, 60), 12, (32, 64, 3))
        if spot:
            pixels[4:12, 48:64] = spot
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"{number}.png")
    return folder


def write_network(path, kind):
    chance, node = np.random.default_rng(0), helper.make_node
    weights = {"kernel": chance.normal(0, 0.2, (16, 3, 8, 8)).astype(np.float32)}
    nodes = [node("Conv", ["input", "kernel"], ["map"], strides=[8, 8], kernel_shape=[8, 8])]
    if kind == "transformer":
        weights |= {"flat": np.array([0, 16, -1]), "mix": chance.normal(0, 0.2, (16, 16)).astype(np.float32)}
        nodes += [node("Reshape", ["map", "flat"], ["rows"]), node("Transpose", ["rows"], ["x0"], perm=[0, 2, 1])]
        for at in range(4):
            nodes += [node("MatMul", [f"x{at}", "mix"], [f"y{at}"]), node("Add", [f"x{at}", f"y{at}"], [f"x{at + 1}"])]
    last, axes = ("x4", [1]) if kind == "transformer" else ("map", [2, 3])
    nodes.append(node("ReduceMean", [last], ["pooler_output"], axes=axes, keepdims=0))
    ends = [("input", TensorProto.FLOAT, ["n", 3, "h", "w"])], [("pooler_output", TensorProto.FLOAT, ["n", 16])]
    return write_model(path, nodes, *ends, weights)


@pytest.fixture
def run(tmp_path, capfd, monkeypatch):
    monkeypatch.setenv("CLASSIFY_CACHE_DIR", str(tmp_path / "cache"))

    def run(*arguments):
        assert classify(*arguments, "--json") == 0
        return json.loads(capfd.readouterr().out)

    return run


@pytest.mark.parametrize("kind", ["transformer", "convolutions"])
def test_good_parts_alone_give_a_plain_model_that_finds_and_places_a_defect(run, tmp_path, kind):
    write_parts(tmp_path / "set/train/good", 20, 0)
    write_parts(tmp_path / "set/test/good", 20, 1)
    spots = write_parts(tmp_path / "set/test/0", 4, 2, (20, 40, 220))
    base, model = write_network(tmp_path / "base.onnx", kind), tmp_path / "model"
    learnt = run("learn", tmp_path / "set", "--base", base, "--recipe", "inception", "--size", 32, "-o", model)
    assert (learnt["labels"], learnt["roc_auc"], learnt["held_out"]) == (["good", "anomaly"], 1, 20)
    alarms = {each["label"]: each["share"] for each in learnt["alarms"]}
    assert alarms["0"] == 1
    assert alarms["good"] <= 0.15

    measured = run("eval", tmp_path / "set", "-m", model)
    assert (measured["images"], measured["roc_auc"], measured["top1"]) == (24, 1, learnt["top1"])
    with Classifier(model) as classifier:
        result = classifier.classify(spots / "0.png", heat_map=True)
    grid = np.array(result.heat_map["grid"])
    assert (result.predictions[0].label, grid.shape, result.heat_map["box"]) == ("anomaly", (4, 4), [0, 0, 1, 1])
    assert np.unravel_index(grid.argmax(), grid.shape) in ((0, 3), (1, 3))

    feed = {"input": np.zeros((1, 3, 32, 32), np.float32)}
    logits, distances = onnxruntime.InferenceSession(model / "model.onnx").run(["logits", "anomaly_map"], feed)
    assert logits[0, 1] - logits[0, 0] == pytest.approx(6 * (distances.max() / learnt["threshold"] - 1), rel=1e-3)
    task = Task("input", "nchw", ["logits", "anomaly_map"], (), "float16")
    assert translate(model / "model.onnx", task, feed).tail is None


def test_a_region_is_kept_in_the_model_and_followed_by_its_heat_map(run, tmp_path):
    good, spots = write_parts(tmp_path / "good", 12, 0), write_parts(tmp_path / "spot", 1, 1, (20, 40, 220))
    base = ["--base", write_network(tmp_path / "base.onnx", "convolutions"), "--recipe", "inception", "--size", 32]
    run("learn", good, "--normal", "good", *base, "--region", "0,0,0.5,1", "-o", tmp_path / "left")

    def answer(**options):
        with Classifier(tmp_path / "left", **options) as classifier:
            result = classifier.classify(spots / "0.png", heat_map=True)
        return {each.label: each.score for each in result.predictions}["anomaly"] > 0.9, result.heat_map["box"]

    assert answer() == (False, [0, 0, 0.5, 1])
    assert answer(region=(0.5, 0, 1, 1)) == (True, [0.5, 0, 1, 1])
    assert answer(region="0,0,1,1") == (True, [0, 0, 1, 1])
    with pytest.raises(ConfigError, match="fractions of the photo"):
        answer(region="10,10,200,200")


def test_the_normal_class_is_named_among_others_or_given_to_loose_photos(run, tmp_path):
    good = write_parts(tmp_path / "set/good", 6, 0)
    write_parts(tmp_path / "set/spot", 2, 1, (20, 40, 220))
    base = write_network(tmp_path / "base.onnx", "convolutions")
    options = ["--base", base, "--recipe", "inception", "--size", 32, "-o", tmp_path / "model", "--overwrite"]
    learnt = run("learn", tmp_path / "set", "--normal", "Good", *options, "--report", tmp_path / "report.html")
    assert (learnt["images"], learnt["alarms"][0]["share"], learnt["expected_false_alarms"]) == (6, 1, 1 / 7)
    assert "spot: 2 of 2" in (tmp_path / "report.html").read_text()
    assert run("learn", good, "--normal", "ok", *options)["labels"] == ["ok", "anomaly"]
    with pytest.raises(ConfigError, match="no class name matches"):
        run("eval", tmp_path / "set", "-m", tmp_path / "model")
    with pytest.raises(ConfigError, match="classes to learn from are good, spot"):
        run("learn", tmp_path / "set", "--normal", "god", *options)
    with pytest.raises(ConfigError, match="at least 3 different"):
        run("learn", tmp_path / "set", "--normal", "spot", *options)
    fixed = ["--base", write_colour_model(tmp_path / "plain.onnx"), "-o", tmp_path / "other"]
    with pytest.raises(ConfigError, match="no grid of patches"):
        run("learn", good, "--normal", "ok", *fixed)
    with pytest.raises(ConfigError, match="--size cannot change it"):
        run("learn", tmp_path / "set", "--size", 64, *fixed)


def alarms(bank, patches):
    return 1 - (unit(patches @ bank.whitening) @ bank.patches.T).max(axis=2).min(axis=1) > bank.threshold


def test_a_full_bank_keeps_rare_patches_and_about_five_percent_raise_an_alarm(monkeypatch):
    monkeypatch.setattr(anomaly, "BANK_PATCHES", 128)
    chance = np.random.default_rng(0)
    patches = unit(chance.normal(np.eye(12)[0] * 6, 1, (1300 * 8, 12))).astype(np.float32).reshape(-1, 8, 12)
    patches[7, 3] = patches[8, 5] = -np.eye(12)[0]
    bank, _ = anomaly.fit_bank("good", patches[:300], np.arange(300))
    assert len(bank.patches) == 128
    assert not alarms(bank, patches[7:8, 3:4]).any()
    assert 0.02 < alarms(bank, patches[300:]).mean() < 0.09


def test_a_small_change_is_found_beside_larger_ones_that_good_parts_have_too():
    chance = np.random.default_rng(0)
    spread = np.append(np.full(8, 0.1), np.full(56, 0.005))
    good, faulty = (chance.normal(np.eye(64)[-1], spread, (60, 8, 64)) for _ in range(2))
    faulty[:, 0, 20] += 0.2
    bank, _ = anomaly.fit_bank("good", unit(good).astype(np.float32), np.arange(60))
    assert alarms(bank, faulty).mean() > 0.9


def test_a_clip_of_a_defect_counts_as_one_case_in_its_interval(run, tmp_path):
    write_parts(tmp_path / "set/good", 20, 0)
    (tmp_path / "set/spot").mkdir()
    write_video(tmp_path / "set/spot/clip.mp4", [np.full((32, 64, 3), (20, 40, 220), np.uint8)] * 20, rate=1)
    base = "--base", write_network(tmp_path / "base.onnx", "convolutions"), "--recipe", "inception", "--size", 32
    [spot] = run("learn", tmp_path / "set", "--normal", "good", *base, "-o", tmp_path / "model")["alarms"]
    assert (spot["images"], spot["share"], spot["interval"]) == (20, 1, pytest.approx([0.2065, 1], abs=1e-4))
