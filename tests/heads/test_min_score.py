"""`--min-score` and `-k all`, on every surface."""

import base64
import json

import numpy as np
import pytest
from onnx import TensorProto, helper

from onnx_classify import Classifier, ClassifyError
from onnx_classify.heads.head import RunningModel
from onnx_classify.heads.registry import open_heads

from ..jobs.collection import SUFFIXES, read_table
from ..support import as_flags, solid_image, write_model
from .surfaces import classify, client_of

BLACK, YELLOW, WHITE = (solid_image(colour, format="PNG") for colour in [(0, 0, 0), (255, 204, 0), (255, 255, 255)])


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    """Nine tags. Tag i scores the mean of channel i % 3, so yellow has three at 1, three at 0.8 and three at 0."""
    nodes = [
        helper.make_node("ReduceMean", ["input"], ["means"], axes=[2, 3], keepdims=0),
        helper.make_node("Concat", ["means"] * 3, ["tags"], axis=1),
    ]
    path = tmp_path_factory.mktemp("tagger") / "tagger.onnx"
    write_model(path, nodes, [("input", TensorProto.FLOAT, ["n", 3, 2, 2])], [("tags", TensorProto.FLOAT, ["n", 9])])
    return {"model": str(path), "activation": "none", "providers": "cpu"}


def indices(result):
    return [prediction["index"] for prediction in result["predictions"]]


def test_python_takes_both_for_a_classifier_and_for_a_call(tagger):
    with Classifier(**tagger, top_k="all", min_score=0.5) as classifier:
        assert indices(classifier.classify(YELLOW).to_dict()) == [0, 3, 6, 1, 4, 7]
        assert indices(classifier.classify(YELLOW, top_k=4).to_dict()) == [0, 3, 6, 1]
        assert indices(classifier.classify(YELLOW, min_score=1).to_dict()) == [0, 3, 6]
        assert len(classifier.classify(YELLOW, top_k="all", min_score=0).predictions) == 9
        nothing = classifier.classify(BLACK)
        assert (nothing.error, nothing.to_dict()["predictions"]) == (None, [])
        for wrong in ({"min_score": "high"}, {"min_score": float("nan")}, {"top_k": "every"}):
            with pytest.raises(ClassifyError, match=f"{next(iter(wrong))} must be"):
                classifier.classify(YELLOW, **wrong)

        head = open_heads(RunningModel(classifier.spec))["predictions"]
        read = head.read({"tags": np.array([[0.25, 0.5, 0.75]] * 4, np.float32)}, [1, (9, 0.5), None, [1, 0.9]])
        assert [best for best, _ in read] == [[2], [2, 1], [], []]


def test_a_percentage_is_refused_unless_scores_are_raw(colour_model):
    with pytest.raises(ClassifyError, match=r"run from 0 to 1.*give 0\.35"):
        Classifier(**colour_model, min_score=35)
    with client_of(**colour_model) as client:
        assert client.post("/predict?min_score=35", content=YELLOW).json()["error"]["code"] == "bad_request"
    with Classifier(**colour_model, min_score=5, activation="none") as classifier:
        assert len(classifier.classify(YELLOW).predictions) == 2


def test_the_command_takes_variables_and_says_when_no_label_is_left(tagger, tmp_path, monkeypatch, capfd):
    (tmp_path / "a.png").write_bytes(BLACK)
    (tmp_path / "b.png").write_bytes(WHITE)
    monkeypatch.setenv("CLASSIFY_TOP_K", "ALL")
    monkeypatch.setenv("CLASSIFY_MIN_SCORE", "0.5")
    assert classify(tmp_path, "--json", *as_flags(tagger)) == 0
    assert [len(indices(json.loads(line))) for line in capfd.readouterr().out.splitlines()] == [0, 9]
    assert classify(tmp_path / "a.png", *as_flags(tagger)) == 0
    assert "(no label)" in capfd.readouterr().out


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_short_rows_line_up_and_resume_only_with_the_same_threshold(tagger, tmp_path, suffix):
    photos, output = tmp_path / "photos", tmp_path / f"tags.{suffix}"
    photos.mkdir()
    (photos / "a.png").write_bytes(BLACK)
    arguments = [photos, "-o", output, "--resume", "-k", "all", "--logits", *as_flags(tagger)]
    assert classify(*arguments, "--min-score", 0.5) == 0
    (photos / "b.png").write_bytes(YELLOW)
    with pytest.raises(ClassifyError, match=r"min_score was 0\.5 and is now the default"):
        classify(*arguments)
    assert classify(*arguments, "--min-score", 0.5) == 0

    black, yellow = read_table(output)
    if suffix == "jsonl":
        assert (indices(black), indices(yellow)) == ([], [0, 3, 6, 1, 4, 7])
        return
    assert [yellow[f"label_{rank}"] or "-" for rank in range(1, 10)] == list("036147---")
    assert not any([black["label_1"], black["error"], yellow["error"]])
    assert json.loads(str(yellow["logits"])) == pytest.approx([1, 0.8, 0] * 3)


def test_each_protocol_follows_the_server_unless_the_request_says_otherwise(tagger):
    with client_of(**tagger, min_score=0.9) as client:

        def predict(query):
            return client.post(f"/predict?{query}", content=YELLOW)

        def hugging_face(**parameters):
            task = {"inputs": base64.b64encode(YELLOW).decode(), "parameters": parameters}
            return [entry["label"] for entry in client.post("/hf/tagger", json=task).json()]

        assert indices(predict("").json()["results"][0]) == [0, 3, 6]
        assert len(indices(predict("top_k=all&min_score=0").json()["results"][0])) == 9
        assert indices(predict("min_score=2").json()["results"][0]) == []
        for wrong in ("min_score=", "min_score=nan", "min_score=0,5", "top_k=every"):
            assert predict(wrong).json()["error"]["code"] == "bad_request"
        assert list(client.post("/predictions/tagger", content=YELLOW).json()) == hugging_face() == list("036")
        assert hugging_face(top_k="all", min_score=0.5) == list("036147")
        assert hugging_face(top_k="all", min_score=0.7, function_to_apply="sigmoid") == list("036")
