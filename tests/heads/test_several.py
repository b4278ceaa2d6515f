"""Yes-or-no models, and models with several heads."""

import json
import logging
import math

import numpy as np
import pytest
from onnx import TensorProto, helper

from onnx_classify import Classifier, ClassifyError
from onnx_classify.heads.head import NOT_FINITE, RunningModel
from onnx_classify.heads.registry import open_heads

from ..jobs.collection import SUFFIXES, read_table
from ..support import solid_image, write_model
from .surfaces import classify, client_of

RED, BLUE = (solid_image(colour, format="PNG") for colour in [(255, 0, 0), (0, 0, 255)])
WARM = 1 / (1 + math.exp(-2))
BOTH = ["--output-name", "colour,warm", "--labels", "colour=colours.txt", "--labels", "warm=warmth.txt"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """`colour` has each channel's mean as a logit. `warm` is one logit: 2 for red, and -2 for blue."""
    nodes = [
        helper.make_node("ReduceMean", ["input"], ["colour"], axes=[2, 3], keepdims=0),
        helper.make_node("MatMul", ["colour", "weights"], ["warm"]),
    ]
    outputs = [("colour", TensorProto.FLOAT, ["n", 3]), ("warm", TensorProto.FLOAT, ["n", 1])]
    inputs = [("input", TensorProto.FLOAT, ["n", 3, 2, 2])]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CLASSIFY_PROVIDERS", "cpu")
    write_model("two.onnx", nodes, inputs, outputs, {"weights": np.float32([[2], [0], [-2]])})
    (tmp_path / "colours.txt").write_text("red\ngreen\nblue\n")
    (tmp_path / "warmth.txt").write_text("cold\nwarm\n")
    for name, photo in {"warm/a.png": RED, "cold/b.png": BLUE}.items():
        (tmp_path / "photos" / name).parent.mkdir(parents=True)
        (tmp_path / "photos" / name).write_bytes(photo)
    return tmp_path


def best(result):
    return {name: predictions[0]["label"] for name, predictions in result["heads"].items()}


def test_two_names_for_one_output_give_p_and_its_complement():
    with Classifier("two.onnx", output_name="warm", labels="warmth.txt") as classifier:
        red, blue = classifier.classify_many([RED, BLUE], logits=True)
        head = open_heads(RunningModel(classifier.spec))["predictions"]
    assert [(p.index, p.label) for p in red.predictions] == [(1, "warm"), (0, "cold")]
    assert [(p.index, p.label) for p in blue.predictions] == [(0, "cold"), (1, "warm")]
    assert [p.score for p in red.predictions + blue.predictions] == pytest.approx([WARM, 1 - WARM] * 2)
    assert (red.logits, red.heads) == ([2], None)
    assert head.read({"warm": np.float32([[0], [np.inf]])}, [1, 1]) == [([0], [0.5]), NOT_FINITE]


def test_one_name_for_one_output_is_pointed_out(folder, caplog):
    (folder / "one.txt").write_text("warm\n")
    with caplog.at_level(logging.INFO), Classifier("two.onnx", output_name="warm", labels="one.txt") as classifier:
        assert [(p.label, p.score) for p in classifier.classify(BLUE).predictions] == [
            ("warm", pytest.approx(1 - WARM))
        ]
    assert "give --labels two names" in caplog.text


def test_the_command_reads_both_heads_and_a_pulled_folder_keeps_them(capfd):
    assert classify("pull", "two.onnx", *BOTH, "--activation", "colour=sigmoid", "--output", "pulled") == 0
    capfd.readouterr()
    assert classify("photos", "-m", "pulled", "--json") == 0
    blue, red = map(json.loads, capfd.readouterr().out.splitlines())
    assert (best(blue), best(red)) == ({"colour": "blue", "warm": "cold"}, {"colour": "red", "warm": "warm"})
    assert red["predictions"] == red["heads"]["colour"]
    assert [each["score"] for each in red["predictions"]] == pytest.approx([1 / (1 + math.exp(-1)), 0.5, 0.5])
    assert classify("photos/warm", "-m", "pulled", "--output-name", "warm,colour", "-k", 1) == 0
    assert capfd.readouterr().out.split()[4:] == ["warm", "88.08%", "warm", "colour", "73.11%", "red"]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_each_head_has_its_columns_and_resumes_only_with_its_labels(folder, suffix):
    arguments = ["-m", "two.onnx", *BOTH, "-o", f"out.{suffix}", "--resume", "--min-score", 0.2]
    assert classify("photos/cold", *arguments) == 0
    assert classify("photos", *arguments) == 0
    blue, red = read_table(folder / f"out.{suffix}")
    if suffix == "jsonl":
        assert best(red) == {"colour": "red", "warm": "warm"}
    else:
        cells = [blue[name] or None for name in ("label_1", "colour_label_3", "warm_label_1", "warm_label_2", "error")]
        assert cells == ["blue", "green", "cold", None, None]
        assert float(red["warm_score_1"]) == pytest.approx(WARM)
    (folder / "warmth.txt").write_text("cool\nhot\n")
    with pytest.raises(ClassifyError, match="further outputs changed"):
        classify("photos", *arguments)


def test_a_config_and_variables_name_the_heads_for_the_server(folder, monkeypatch):
    (folder / "configs").mkdir()
    (folder / "configs" / "two.toml").write_text(
        'model = "../two.onnx"\nlabels = { warm = "../warmth.txt" }\n[outputs.colour]\nlabels = "../colours.txt"\n'
    )
    with client_of(config="configs/two.toml") as client:
        [result] = client.post("/predict?top_k=1", content=RED).json()["results"]
        assert best(result) == {"colour": "red", "warm": "warm"}
        assert [len(each) for each in result["heads"].values()] == [1, 1]
        assert len(client.get("/models").json()["models"][0]["outputs"]) == 2
    monkeypatch.setenv("CLASSIFY_LABELS", "warm=warmth.txt;colour=colours.txt")
    with Classifier("two.onnx") as classifier:
        assert list(best(classifier.classify(BLUE).to_dict()).items()) == [("warm", "cold"), ("colour", "blue")]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "--output-name colour,warm"),
        (["--output-name", "colour,warm", "--labels", "colours.txt"], "--labels colour=FILE"),
        (["--output-name", "colour", "--labels", "color=colours.txt"], "did you mean 'colour'"),
        (["--labels", "colour=colours.txt", "--labels", "warmth.txt"], "OUTPUT=VALUE"),
        (["--labels", "colour=colours.txt", "--labels", "warm=colours.txt"], "3 labels, but output 'warm'"),
        ([*BOTH, "--activation", "softmax"], "'warm'.*softmax would always score 1"),
    ],
)
def test_heads_and_labels_that_do_not_pair_up_are_refused(arguments, cause):
    with pytest.raises(ClassifyError, match=cause):
        classify("photos", "-m", "two.onnx", *arguments)
