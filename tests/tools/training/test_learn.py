"""`classify learn` from end to end, on a tiny base whose embedding is a photo's mean colour and more."""

import json
import re
import shutil
from unittest import mock

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper
from PIL import Image

from onnx_classify import Classifier
from onnx_classify.errors import ConfigError, ModelError
from onnx_classify.tools.quantization.quantizer import Quantizer
from onnx_classify.tools.training import trainer

from ...heads.surfaces import classify, client_of
from ...jobs.collection import read_table
from ...models.checkpoints import declare
from ...models.test_resized import converted_dinov2
from ...support import BLUE, GREEN, RED, solid_image, write_colour_model, write_model
from ...video_files import write_video
from ..evaluation.labelled import write_linear_model

CLASSES = {"=1+1": RED, "grün, hell": GREEN, "0": (200, 200, 20)}


def write_class(folder, colour, count, seed=0):
    folder.mkdir(parents=True, exist_ok=True)
    chance = np.random.default_rng([seed, *colour])
    for number in range(count):
        pixels = chance.normal(np.add(colour, chance.integers(-12, 13, 3)), 25, (8, 8, 3)).clip(0, 255)
        Image.fromarray(pixels.astype(np.uint8)).resize((64, 64)).save(folder / f"{seed}-{number}.png")


@pytest.fixture
def photos(tmp_path):
    for (name, colour), count in zip(CLASSES.items(), (12, 8, 4), strict=True):
        write_class(tmp_path / "photos" / name, colour, count)
    return tmp_path / "photos"


@pytest.fixture
def learn(tmp_path, capfd, monkeypatch):
    monkeypatch.setenv("CLASSIFY_CACHE_DIR", str(tmp_path / "cache"))
    nodes = [helper.make_node("ReduceMean", ["input"], ["pooler_output"], axes=[2, 3], keepdims=0)]
    ends = [("input", TensorProto.FLOAT, ["n", 3, 16, 16])], [("pooler_output", TensorProto.FLOAT, ["n", 3])]
    backbone = write_model(tmp_path / "base.onnx", nodes, *ends)

    def learn(source, *options, base=backbone, recipe="inception", status=0):
        arguments = ["--base", base, "--recipe", recipe, "-o", tmp_path / "model", "--overwrite", *options]
        assert classify("learn", source, *arguments) == status
        printed = capfd.readouterr().out
        return json.loads(printed) if "--json" in options else printed

    return learn


def test_a_head_is_not_put_on_a_base_that_was_replaced_meanwhile(learn, photos, tmp_path, monkeypatch):
    def replace_and_learn(*arguments, real=trainer.learn, **options):
        declare(tmp_path / "base.onnx", "another")
        return real(*arguments, **options)

    monkeypatch.setattr(trainer, "learn", replace_and_learn)
    with pytest.raises(ModelError, match="has changed since it was loaded"):
        learn(photos)
    assert not (tmp_path / "model").exists()


def test_embeddings_are_kept_apart_for_each_graph_that_is_made_from_one_base(learn, photos, tmp_path, capfd):
    converted_dinov2(base := tmp_path / "dinov2", 28, 2)
    example = next(photos.glob("0/*"))
    assert classify("search", photos, "--like", example, "-m", base, "--recipe", "inception") == 0
    assert "among 24 photos" in capfd.readouterr().err
    ways = [[], [], ["--size", 42], ["--region", "0,0,0.5,1"], ["--normal", "=1+1"]]
    assert [learn(photos, "--json", *way, base=base)["embedded"] for way in ways] == [24, 0, 24, 24, 12]


@pytest.mark.parametrize("way", [[], ["--normal", "=1+1"]])
def test_a_learnt_model_can_be_the_base_of_another(learn, photos, tmp_path, way):
    converted_dinov2(base := tmp_path / "dinov2", 28, 2)
    learn(photos, *way, base=base)
    learn(photos, base=(tmp_path / "model").rename(tmp_path / "first"))
    with Classifier(tmp_path / "model") as classifier:
        assert {each.label for each in classifier.classify(solid_image(RED)).predictions} == set(CLASSES)


def test_what_is_learnt_is_a_plain_model_for_every_surface(learn, photos, tmp_path):
    learnt, model = learn(photos, "--json", "--report", tmp_path / "report.html"), tmp_path / "model"
    assert (learnt["top1"], learnt["held_out"], learnt["labels"]) == (1, 24, sorted(CLASSES))
    assert (learnt["top1_interval"], learnt["estimate"]) == (None, "upper")
    page = (tmp_path / "report.html").read_text()
    assert "What model has learnt" in page
    assert set(re.findall(r", accuracy (.*?)</title>(<\w+)", page)) == {("100.0%", "<circle")}
    (tmp_path / "base.onnx").unlink()
    shutil.rmtree(tmp_path / "cache")

    session = onnxruntime.InferenceSession(model / "model.onnx", providers=["CPUExecutionProvider"])
    tensor = np.tile(np.float32(GREEN).reshape(1, 3, 1, 1) / 127.5 - 1, (1, 1, 16, 16))
    assert learnt["labels"][session.run(["logits"], {"input": tensor})[0].argmax()] == "grün, hell"
    with client_of(model=model) as client:
        known, strange = (
            client.post("/predict", content=solid_image(each)).json()["results"][0] for each in (RED, BLUE)
        )
    assert (known["predictions"][0]["label"], known["unknown"], strange["unknown"]) == ("=1+1", False, True)
    assert len(strange["predictions"]) == 3
    (tmp_path / "blue.jpg").write_bytes(solid_image(BLUE))
    assert classify(tmp_path / "blue.jpg", "-m", model, "-o", tmp_path / "out.parquet") == 0
    assert read_table(tmp_path / "out.parquet")[0]["unknown"] is True
    assert classify("eval", photos, "-m", model) == 0


def test_an_int8_copy_and_a_pulled_one_still_say_unknown(learn, photos, tmp_path):
    learn(photos)
    assert (
        classify("quantize", photos, "-m", tmp_path / "model", "--output", tmp_path / "int8", "--min-agreement", 0.5)
        == 0
    )
    assert classify("pull", tmp_path / "model", "--output", tmp_path / "pulled") == 0
    for copy in ("int8", "pulled"):
        with Classifier(tmp_path / copy) as classifier:
            assert [classifier.classify(solid_image(colour)).unknown for colour in (RED, BLUE)] == [False, True]


def test_an_int8_copy_that_calls_known_photos_unknown_is_not_written(learn, photos, tmp_path, monkeypatch):
    def with_no_room(*arguments, calibrate=Quantizer.calibrate):
        return calibrate(*arguments).model_copy(update={"unknown_above": -1})

    learn(photos)
    monkeypatch.setattr(Quantizer, "calibrate", with_no_room)
    with pytest.raises(ModelError, match=r"only 0\.0% of top-1 answers"):
        classify("quantize", photos, "-m", tmp_path / "model", "--output", tmp_path / "int8")


def test_a_classifier_can_be_the_base_and_so_can_a_learnt_model(learn, photos, tmp_path):
    base = write_linear_model(tmp_path / "one-class.onnx", np.zeros((3, 2)))
    assert learn(photos, "--json", base=base)["top1"] == 1
    assert learn(photos, "--json", base=shutil.copytree(tmp_path / "model", tmp_path / "first"))["top1"] == 1
    with pytest.raises(ConfigError, match="holds the original model"):
        learn(photos, base=tmp_path / "model")


def test_learning_again_embeds_only_new_content(learn, photos):
    assert learn(photos, "--json")["embedded"] == 24
    write_class(photos / "0", CLASSES["0"], 10, seed=1)
    (photos / "=1+1").rename(photos / "red")
    assert learn(photos, "--json")["embedded"] == 10
    assert learn(photos, "--json", recipe="basic")["embedded"] == 34


def test_wrong_labels_copies_and_unreadable_files_are_reported(learn, photos):
    write_class(photos / "=1+1", GREEN, 1, seed=2)
    Image.open(photos / "0" / "0-0.png").resize((50, 50)).save(photos / "0" / "smaller.jpg", quality=95, subsampling=0)
    (photos / "0" / "broken.jpg").write_bytes(b"\xff\xd8\xff")
    learnt = learn(photos, "--json", status=1)
    assert [(each["source"], each["predicted"]) for each in learnt["mislabelled"]] == [
        (str(photos / "=1+1" / "2-0.png"), "grün, hell")
    ]
    assert (learnt["images"], learnt["held_out"], learnt["copies"], len(learnt["failed"])) == (26, 25, 1, 1)
    shutil.copy(photos / "=1+1" / "0-3.png", photos / "0" / "twin.png")
    assert "twin.png (0) = " in learn(photos, status=1)


def test_one_photo_a_class_is_learnt_without_an_estimate(learn, tmp_path):
    for name, colour in CLASSES.items():
        write_class(tmp_path / "few" / name, colour, 1)
    assert "cannot be estimated" in learn(tmp_path / "few")
    assert learn(tmp_path / "few", "--json")["top1"] is None
    with Classifier(tmp_path / "model") as classifier:
        assert [classifier.classify(solid_image(each)).predictions[0].label for each in CLASSES.values()] == list(
            CLASSES
        )


def test_a_table_gives_the_classes_whatever_their_letter_case(learn, photos, tmp_path):
    rows = [f"photos/0/0-{n}.png;{name}" for n, name in enumerate(["Lemon", "\uff4cemon", "Lemon"])] + [
        "photos/=1+1/0-0.png;Rose"
    ]
    (table := tmp_path / "labels.csv").write_text("\n".join(rows))
    learnt = learn(table, "--json")
    assert (learnt["labels"], learnt["untested"]) == (["Lemon", "Rose"], ["Rose"])
    table.write_text("\n".join([*rows, "photos/0/0-0.png;Rose"]))
    with pytest.raises(ConfigError, match="keep one class for each photo"):
        learn(table)
    table.write_text("\n".join([*rows[:3], "photos/lost.png;Rose"]))
    with pytest.raises(ConfigError, match="at least two classes"):
        learn(table)


def test_a_name_is_one_class_whatever_kind_of_space_it_has(learn, photos):
    for seed, name in enumerate(["red apple", "red\u00a0apple", "red  apple\u200b"]):
        write_class(photos / name, BLUE, 1, seed)
    assert learn(photos, "--json")["labels"] == sorted([*CLASSES, "red apple"])


def test_a_test_split_gives_the_figure_without_the_photos_that_were_learnt(learn, tmp_path):
    for seed, split in enumerate(["train", "valid", "test"]):
        for name, colour in CLASSES.items():
            write_class(tmp_path / "set" / split / name, colour, 3, seed)
    write_class(tmp_path / "set/test/0", RED, 1, seed=5)
    shutil.copy(tmp_path / "set/train/0/0-0.png", tmp_path / "set/test/0")
    learnt = learn(tmp_path / "set", "--json")
    assert (learnt["labels"], learnt["estimate"], learnt["top1"]) == (sorted(CLASSES), "test_split", 0.9)
    assert [each["source"] for each in learnt["mistakes"]] == [str(tmp_path / "set/test/0/5-0.png")]


@pytest.mark.parametrize("shown_by", ["subfolders", "capture times"])
def test_whole_shoots_are_held_out(learn, tmp_path, shown_by):
    # The colour belongs to the shoot, and says nothing true of the class in the other shoot.
    for day, (name, colour) in enumerate([("a", RED), ("a", GREEN), ("b", GREEN), ("b", RED)]):
        write_class(folder := tmp_path / "set" / name / (f"day{day % 2}" * (shown_by == "subfolders")), colour, 6, day)
        for path in folder.glob(f"{day}-*") if shown_by == "capture times" else ():
            exif = Image.Exif()
            exif.get_ifd(0x8769)[0x9003] = f"2024:05:0{1 + day % 2} 10:00:0{path.stem[-1]}"
            Image.open(path).save(path.with_suffix(".jpg"), exif=exif)
            path.unlink()
    learnt = learn(tmp_path / "set", "--json")
    assert (learnt["estimate"], learnt["top1"]) == ("shoots", 0)
    assert learnt["top1_interval"][1] > 0.4


def test_small_shoots_add_little_certainty_beside_large_ones(learn, tmp_path):
    for name, colour in (("a", RED), ("b", GREEN)):
        for day, photos in enumerate([20, 1, 1, 1, 1, 1]):
            write_class(tmp_path / "set" / name / f"day{day}", colour, photos, day)
    learnt = learn(tmp_path / "set", "--json")
    assert (learnt["estimate"], learnt["held_out"], learnt["top1"]) == ("shoots", 50, 1)
    assert learnt["top1_interval"][0] < 0.5  # Twelve equal shoots would give over 0.75.


def test_a_new_model_sees_the_edges_unless_a_recipe_file_asks_for_a_crop(learn, tmp_path):
    for name, colour in (("left", RED), ("empty", (90, 90, 90))):
        (tmp_path / "frames" / name).mkdir(parents=True)
        for number in range(5):
            frame = Image.new("RGB", (64, 36), (90 + number,) * 3)
            frame.paste(colour, (0, 0, 12, 36))
            frame.save(tmp_path / "frames" / name / f"{number}.png")
    learnt = learn(tmp_path / "frames", "--json", recipe="imagenet")
    assert (learnt["top1"], learnt["copies"]) == (1, 0)
    (recipe := tmp_path / "crop.toml").write_text('resize = "short_side"')
    assert learn(tmp_path / "frames", "--json", recipe=recipe)["top1"] <= 0.5


def test_the_report_counts_what_was_left_out_and_lists_the_doubts(learn, photos, tmp_path):
    write_class(photos, RED, 2)
    write_class(photos / "=1+1", GREEN, 1, seed=2)
    shutil.copy(photos / "=1+1" / "0-3.png", photos / "0" / "twin.png")
    learn(photos, "--report", tmp_path / "report.html", status=1)
    page = (tmp_path / "report.html").read_text()
    assert "left out of every figure: 2<" in page
    assert "2-0.png: labelled =1+1, looks like" in page
    assert "twin.png (0) = " in page


def test_a_base_whose_logits_are_its_embedding_keeps_them_apart_from_the_new_ones(learn, photos, tmp_path):
    learn(photos, base=write_colour_model(tmp_path / "plain.onnx"))
    with Classifier(tmp_path / "model") as classifier:
        assert [classifier.classify(solid_image(colour)).unknown for colour in (RED, GREEN, BLUE)] == [
            False,
            False,
            True,
        ]


def test_eval_counts_a_photo_that_is_called_unknown_as_wrong(learn, photos, tmp_path, capfd):
    learn(photos)
    # Blue is filed under the class that it is nearest to, so only `unknown` makes it wrong.
    with Classifier(tmp_path / "model") as classifier:
        nearest = classifier.classify(solid_image(BLUE)).predictions[0].label
    for name, colour in ((nearest, BLUE), ("=1+1", RED)):
        (tmp_path / "test" / name).mkdir(parents=True, exist_ok=True)
        (tmp_path / "test" / name / f"{colour}.jpg").write_bytes(solid_image(colour))
    command = ["eval", tmp_path / "test", "-m", tmp_path / "model"]
    assert classify(*command, "--json") == 0
    scores = json.loads(capfd.readouterr().out)
    assert (scores["images"], scores["top1"], scores["top5"], scores["unknown"]) == (2, 0.5, 0.5, 1)
    assert scores["top1_ignoring_unknown"] == 1
    assert sum(each["predicted"] for each in scores["classes"]) == 1
    (tmp_path / "test" / "=1+1" / f"{RED}.jpg").unlink()
    assert classify(*command, "--report", tmp_path / "report.html") == 0
    printed = capfd.readouterr().out
    assert "where unknown is wrong\nnearest class      100.0%" in printed
    assert "unknown            100.0%" in printed
    assert '"predicted":-1,"score":null' in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("kept", [10, 5000])
def test_a_damaged_cache_of_embeddings_is_made_again(learn, photos, tmp_path, kept):
    learn(photos)
    [cache] = (tmp_path / "cache" / "embeddings").iterdir()
    cache.write_bytes(cache.read_bytes()[:kept])
    assert learn(photos, "--json")["embedded"] == 24


@pytest.mark.parametrize("name", ["CLASSES", "PROMPT", "LABELS"])
def test_classes_that_a_variable_gives_other_commands_are_passed_over(learn, photos, monkeypatch, name):
    monkeypatch.setenv(f"CLASSIFY_{name}", "a {},b")
    assert learn(photos, "--json")["labels"] == sorted(CLASSES)


def test_a_model_is_not_replaced_by_one_that_the_users_label_file_would_block(learn, photos, tmp_path):
    labels, model = learn(photos, "--json")["labels"], tmp_path / "model"
    (model / "labels.txt").write_text("\n".join(labels), "utf-8")
    learn(photos)
    before = {path: path.read_bytes() for path in model.iterdir()}
    write_class(photos / "blue", BLUE, 4)
    with pytest.raises(ConfigError, match=r"labels\.txt does not hold the new model's classes"):
        learn(photos)
    assert {path: path.read_bytes() for path in model.iterdir()} == before


def test_clips_are_learnt_from_and_each_is_held_out_whole(learn, tmp_path, capfd):
    for number in range(6):
        (folder := tmp_path / "clips" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        colour = np.roll([220, 30 + 190 * (number % 2), 30], number // 2)
        write_video(
            folder / f"{number}.mp4", [np.full((64, 64, 3), colour + 3 * n, np.uint8) for n in range(5)], rate=1
        )
    with mock.patch.object(trainer, "fit_head", wraps=trainer.fit_head) as fit:
        learnt = learn(tmp_path / "clips", "--json", "--report", tmp_path / "report.html")
    folds = fit.call_args.args[2].reshape(6, 5)
    assert (learnt["images"], learnt["held_out"]) == (30, 30)
    assert (folds == folds[:, :1]).all()
    assert len(np.unique(folds)) > 2

    (clip := tmp_path / "clips/a/0.mp4").with_name("cut.mp4").write_bytes(clip.read_bytes()[:100])
    assert classify("eval", tmp_path / "clips", "-m", tmp_path / "model", "--json") == 1
    measured = json.loads(capfd.readouterr().out)
    assert [each["error"]["code"] for each in measured["failed"]] == ["corrupt_image"]
    assert measured["top1"] > 0.9
    assert measured["top1_interval"][0] < 0.7  # Thirty photos would give over 0.8.

    (table := tmp_path / "frames.csv").write_text(f"path,frame,label,split\n{clip},0,a,train\n{clip},3,b,test\n")
    with pytest.raises(ConfigError, match="both the train and the test split"):
        learn(table)
