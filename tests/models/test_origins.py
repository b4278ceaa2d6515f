"""Files as other tools leave them. The right values are worked out by hand, for a photo of RGB (200, 100, 50)."""

import logging

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from PIL import Image

from onnx_classify.config.settings_loader import load_settings
from onnx_classify.errors import ConfigError, ModelError
from onnx_classify.models.model_loader import load_model

from ..support import SAMPLE, solid_image, write_model
from .checkpoints import COLOUR, FLOAT, NHWC, PHOTO, declare, map_output, write_graph, write_json, write_two_heads

IMAGENET = (COLOUR / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
node = helper.make_node


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [
        ("basic", COLOUR / 255),
        ("imagenet", IMAGENET),
        ("inception", COLOUR / 127.5 - 1),
        ("caffe", [50 - 103.939, 100 - 116.779, 200 - 123.68]),
        ("pixels", COLOUR),
        ("bgr", COLOUR[::-1]),
        ("clip", (COLOUR / 255 - [0.48145466, 0.4578275, 0.40821073]) / [0.26862954, 0.26130258, 0.27577711]),
        ({"invert": True}, 1 - COLOUR / 255),
    ],
    ids=str,
)
@pytest.mark.parametrize("shape", [("n", 3, 8, 8), NHWC])
def test_a_named_recipe_gives_its_values_in_either_layout(classify, path, recipe, expected, shape):
    assert classify(write_graph(path, shape), recipe=recipe).logits == pytest.approx(expected, abs=1e-3)


def test_a_file_of_a_recipes_name_is_written_with_its_folder(classify, path, monkeypatch):
    monkeypatch.chdir(write_graph(path).parent)
    for name in ("basic", "pixels"):
        path.with_name(name).write_text("scale = 0.5")
    assert classify(path, recipe="./pixels").logits == pytest.approx(COLOUR / 2)
    assert classify(path, recipe="pixels").logits == pytest.approx(COLOUR)
    assert classify(path, recipe="basic").logits == pytest.approx(COLOUR / 255)
    with pytest.raises(ConfigError, match="did you mean 'inception'"):
        classify(path, recipe="incepton")


@pytest.mark.parametrize(
    ("metadata", "expected"),
    [
        ({"Image.BitmapPixelFormat": "Bgr8", "Image.NominalPixelRange": "NominalRange_0_255"}, COLOUR[::-1]),
        ({"image.bitmappixelformat": "RGB8", "image.nominalpixelrange": "Normalized_1_1"}, COLOUR / 127.5 - 1),
        ({"Image.NominalPixelRange": "NominalRange_16_235"}, 16 + COLOUR * 219 / 255),
        ({"stride": "32", "names": "{0: 'red', 1: 'green', 2: 'blue'}"}, IMAGENET),
    ],
)
def test_the_files_own_metadata_is_followed(classify, path, caplog, metadata, expected):
    assert classify(declare(write_graph(path), **metadata)).logits == pytest.approx(expected, abs=1e-3)
    assert "recipe" not in caplog.text


def test_metadata_that_is_not_known_is_not_guessed_at(classify, path):
    with pytest.raises(ModelError, match=r"yuv8.*--recipe"):
        classify(declare(write_graph(path), **{"Image.BitmapPixelFormat": "Yuv8"}))
    assert classify(path, recipe="pixels").logits == pytest.approx(COLOUR)


TIMM = {"input_size": [3, 8, 8], "mean": [0.5] * 3, "std": [0.5] * 3, "crop_pct": 1.0, "interpolation": "bicubic"}


def test_a_taggers_folder_needs_no_options(classify, path, caplog):
    write_json(path.with_name("config.json"), {"architecture": "vit", "num_classes": 3, "pretrained_cfg": TIMM})
    path.with_name("selected_tags.csv").write_text("tag_id,name,category,count\n99,sky,9,7\n4,^_^,0,5\n7,fox,0,6\n")
    tail = [("Mul", ["x", "step"], "l", {}), ("Sigmoid", ["l"], "y", {})]
    [result] = classify(
        write_graph(path, NHWC, tail=tail, step=np.float32(0.01)).parent, solid_image((200, 100, 50), (8, 4), "PNG")
    )
    padded = (COLOUR + 255) / 2
    assert [each.label for each in result.predictions] == ["fox", "^_^", "sky"]
    assert [each.score for each in result.predictions] == pytest.approx(1 / (1 + np.exp(-padded / 100)), abs=1e-4)
    assert not warnings(caplog)


def test_the_image_settings_may_lie_in_the_processors_config(classify, path):
    settings = {"image_processor_type": "ViTImageProcessor", "size": 8, "image_mean": [0.25] * 3, "image_std": [2] * 3}
    write_json(path.with_name("processor_config.json"), {"image_processor": settings})
    assert classify(write_graph(path).parent).logits == pytest.approx((COLOUR / 255 - 0.25) / 2, abs=1e-5)


@pytest.mark.parametrize("classes", [11821, 21841, 21843])
def test_timms_larger_imagenets_have_names(load, path, classes):
    write_json(path.with_name("config.json"), {"architecture": "vit", "num_classes": classes, "pretrained_cfg": TIMM})
    tail, outputs = [("MatMul", ["x", "matrix"], "y", {})], [("y", ("n", classes))]
    spec = load(write_graph(path, tail=tail, outputs=outputs, matrix=np.ones((3, classes), np.float32)).parent)
    assert len(spec.labels) == classes
    assert spec.labels[spec.wordnet_ids.index("n02123045")] == "tabby, tabby cat"


NORM = node("BatchNormalization", ["image", "one", "zero", "zero", "one"], ["f", "mean", "var"], training_mode=1)
DROPOUT = node("Dropout", ["image", "half", "yes"], ["f"])
CENTRING = [node("ReduceMean", ["image"], ["centre"], axes=[0]), node("Sub", ["image", "centre"], ["f"])]
WEIGHTS = {"one": np.ones(3, np.float32), "zero": np.zeros(3, np.float32), "half": np.float32(0.5), "yes": True}


def write_with_start(path, nodes, batch="n"):
    nodes = [*nodes, node("ReduceMean", ["f"], ["y"], axes=[2, 3], keepdims=0)]
    return write_model(path, nodes, [("image", FLOAT, (batch, 3, 8, 8))], [("y", FLOAT, (batch, 3))], WEIGHTS)


@pytest.mark.parametrize("start", [NORM, DROPOUT], ids=["batch norm", "dropout"])
def test_a_model_in_training_mode_runs_as_after_eval(classify, path, caplog, start):
    saved = write_with_start(path, [start]).read_bytes()
    for result in classify(path, PHOTO, SAMPLE, PHOTO)[::2]:
        assert result.logits == pytest.approx(COLOUR / 255, abs=1e-4)
    assert "training mode" in caplog.text
    assert path.read_bytes() == saved


def test_no_answer_depends_on_the_other_photos_or_on_chance(classify, path, caplog):
    results = classify(write_with_start(path, CENTRING), *[PHOTO, SAMPLE] * 8, recipe="basic")
    assert {tuple(result.logits) for result in results} == {(0, 0, 0)}
    assert "one photo at a time" in caplog.text
    with pytest.raises(ModelError, match="depends on the other photos"):
        classify(write_with_start(path, CENTRING, batch=4))
    with pytest.raises(ModelError, match="draws random numbers"):
        classify(write_with_start(path, [node("RandomUniformLike", ["image"], ["f"])]))


@pytest.mark.parametrize(("dtype", "zero"), [(TensorProto.UINT8, np.uint8(0)), (TensorProto.INT8, np.int8(-128))])
def test_quantised_pixels_and_scores_are_read_as_their_real_values(classify, path, dtype, zero):
    nodes = [
        node("DequantizeLinear", ["image", "scale", "zero"], ["f"]),
        node("ReduceMean", ["f"], ["x"], axes=[1, 2], keepdims=0),
        node("Softmax", ["x"], ["p"]),
        node("QuantizeLinear", ["p", "step", "zero"], ["y"]),
    ]
    weights = {"scale": np.float32(0.02), "step": np.float32(1 / 256), "zero": zero}
    result = classify(write_model(path, nodes, [("image", dtype, (1, 8, 8, 3))], [("y", dtype, (1, 3))], weights))
    assert [each.score * 256 for each in result.predictions] == pytest.approx([216, 29, 11])


@pytest.mark.parametrize(
    ("tail", "declared"),
    [
        ([("Identity", ["x"], "y", {})], (1, 1000)),
        ([("Identity", ["x"], "y", {})], (1, 3, 7, 7)),
        ([("Unsqueeze", ["x", "second"], "y", {})], ("n", 1, 3)),
        ([("Squeeze", ["x"], "y", {})], (3,)),
    ],
)
def test_scores_are_read_in_the_shape_that_they_really_have(classify, path, tail, declared):
    write_graph(path, (1, 3, 8, 8), tail=tail, outputs=[("y", declared)], second=[1])
    assert [each.index for each in classify(path).predictions] == [0, 1, 2]


def test_scores_in_a_map_bring_their_names(classify, path):
    tail = [
        ("Softmax", ["x"], "p", {}),
        ("ZipMap", ["p"], "y", {"domain": "ai.onnx.ml", "classlabels_strings": list("rgb")}),
    ]
    model = onnx.load(write_graph(path, tail=tail))
    model.graph.output[0].CopyFrom(map_output("y"))
    onnx.save(model, path)
    best = classify(path).predictions[0]
    assert (best.label, best.score) == ("r", pytest.approx(0.4482, abs=1e-4))


def test_each_of_several_maps_brings_its_own_names(path, tmp_path):
    write_two_heads(path, "maps", "rgb")
    for outputs, labels in {"tone": ["xyz"], "tone,logits": ["xyz", "rgb"]}.items():
        spec = load_model(load_settings(model=path, output_name=outputs).models[0], tmp_path / "cache")
        assert ["".join(head.labels) for head in spec.heads] == labels


@pytest.mark.parametrize("shape", [("n", 28, 28), ("n", 784), ("n", 1, 784), (784,), (28, 28), (28, 28, 1)], ids=str)
def test_any_input_that_plainly_holds_an_image_gets_its_pixels_in_order(classify, path, shape):
    nodes, pixels = (
        [node("Reshape", ["image", "row"], ["y"])],
        np.random.default_rng(0).integers(0, 256, (28, 28), np.uint8),
    )
    write_model(path, nodes, [("image", FLOAT, shape)], [("y", FLOAT, ("n", 784))], {"row": [-1, 784]})
    Image.fromarray(pixels).save(photo := path.with_name("digit.png"))
    for result in classify(path, photo, photo, photo):
        assert result.logits == pytest.approx(pixels.ravel() / 255, abs=1e-6)


@pytest.mark.parametrize(
    "shape", [("n", "height", "width"), ("n", 8, "width"), (None, None, None), (1, "h", "w")], ids=str
)
def test_grey_pixels_with_free_sides_are_taken_once_a_recipe_gives_their_size(classify, path, shape):
    write_model(path, [node("Flatten", ["image"], ["y"])], [("image", FLOAT, shape)], [("y", FLOAT, (shape[0], 96))])
    pixels = np.random.default_rng(0).integers(0, 256, (8, 12), np.uint8)
    Image.fromarray(pixels).save(photo := path.with_name("word.png"))
    with pytest.raises(ModelError, match="If those are grey pictures, give their size"):
        classify(path, photo)
    for result in classify(path, photo, photo, photo, recipe={"size": [8, 12], "scale": 1}):
        assert result.logits == pytest.approx(pixels.ravel())


@pytest.mark.parametrize("operator", ["Identity", "Softmax"])
def test_scores_in_bfloat16_are_read(classify, path, operator):
    nodes = [
        node("ReduceMean", ["image"], ["means"], axes=[2, 3], keepdims=0),
        node(operator, ["means"], ["wide"]),
        node("Cast", ["wide"], ["y"], to=TensorProto.BFLOAT16),
    ]
    write_model(path, nodes, [("image", FLOAT, ("n", 3, 8, 8))], [("y", TensorProto.BFLOAT16, ("n", 3))])
    odds = np.exp(np.array(COLOUR) / 255)
    assert [each.score for each in classify(path).predictions] == pytest.approx(
        sorted(odds / odds.sum())[::-1], abs=0.004
    )


def test_a_branch_may_name_its_result_as_the_output_that_is_widened(classify, path):
    inside = [node("Neg", ["means"], ["y"]), node("Neg", ["y"], ["back"])]
    branch = helper.make_graph(inside, "branch", [], [helper.make_tensor_value_info("back", FLOAT, ("n", 3))])
    nodes = [
        node("ReduceMean", ["image"], ["means"], axes=[2, 3], keepdims=0),
        node("Constant", [], ["yes"], value=helper.make_tensor("yes", TensorProto.BOOL, [], [True])),
        node("If", ["yes"], ["wide"], then_branch=branch, else_branch=branch),
        node("Cast", ["wide"], ["y"], to=TensorProto.BFLOAT16),
    ]
    write_model(path, nodes, [("image", FLOAT, ("n", 3, 8, 8))], [("y", TensorProto.BFLOAT16, ("n", 3))])
    assert classify(path).logits == pytest.approx(np.array(COLOUR) / 255, abs=0.004)


def test_a_further_output_in_bfloat16_is_no_rival_to_the_scores(classify, path):
    nodes = [
        node("ReduceMean", ["image"], ["y"], axes=[2, 3], keepdims=0),
        node("Cast", ["y"], ["narrow"], to=TensorProto.BFLOAT16),
    ]
    outputs = [("narrow", TensorProto.BFLOAT16, ("n", 3)), ("y", FLOAT, ("n", 3))]
    write_model(path, nodes, [("image", FLOAT, ("n", 3, 8, 8))], outputs)
    assert classify(path).logits == pytest.approx(np.array(COLOUR) / 255, abs=1e-6)


def test_flat_colour_pixels_need_their_order_to_be_told(classify, path):
    write_model(path, [node("Identity", ["image"], ["y"])], [("image", FLOAT, ("n", 192))], [("y", FLOAT, ("n", 192))])
    with pytest.raises(ConfigError, match="plane by plane"):
        classify(path)
    assert classify(path, recipe={"layout": "nhwc", "scale": 1}).logits[:3] == pytest.approx(COLOUR)


def test_a_backbones_output_is_not_shown_as_classes(classify, path):
    write_graph(path, tail=[("Identity", ["x"], "pooler_output", {})], outputs=[("pooler_output", ("n", 3))])
    with pytest.raises(ModelError, match="a feature extractor"):
        classify(path)


def test_a_tensorflow_lite_file_is_named_with_the_way_to_convert_it(classify, path):
    (lite := path.with_suffix(".tflite")).write_bytes(b"\x1c\0\0\0TFL3" + bytes(64))
    for model in (lite, lite.parent):
        with pytest.raises(ModelError, match=r"TensorFlow Lite.*tf2onnx"):
            classify(model)


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("/r/red 0\n/g/green/dark 1\n/b/blue 2\n", ("/r/red", "/g/green/dark", "/b/blue")),
        ("deep blue 2\nred 0\ngreen 1\n", ("red", "green", "deep blue")),
        ("grade 0\ngrade 1\ngrade 2\n", ("grade 0", "grade 1", "grade 2")),
        ("iPhone 3\nPixel 2\nGalaxy 1\n", ("iPhone 3", "Pixel 2", "Galaxy 1")),
        ("route 66\nformula 1\ncatch 22\n", ("route 66", "formula 1", "catch 22")),
    ],
)
def test_a_number_after_a_name_is_its_index_only_if_the_name_does_not_need_it(load, path, text, names):
    path.with_name("labels.txt").write_text(text)
    assert load(write_graph(path).parent).labels == names


def test_the_graphs_metadata_wins_over_a_config_beside_it(classify, path):
    write_json(path.with_name("config.json"), {"architecture": "vit", "num_classes": 3, "pretrained_cfg": TIMM})
    declare(write_graph(path), **{"Image.BitmapPixelFormat": "Bgr8"})
    assert classify(path.parent).logits == pytest.approx(COLOUR[::-1])


def test_what_may_not_be_pixels_or_scores_is_refused_until_the_user_says(classify, path):
    nodes = [node("Cast", ["image"], ["y"], to=TensorProto.UINT8)]
    write_model(path, nodes, [("image", FLOAT, ("n", 1024))], [("y", TensorProto.UINT8, ("n", 1024))])
    with pytest.raises(ConfigError, match=r"may be features.*size = \[32, 32\]"):
        classify(path, recipe="pixels")
    with pytest.raises(ConfigError, match=r"no known scale.*--activation none"):
        classify(path, recipe={"size": 32, "scale": 1})
    assert classify(path, recipe={"size": 32, "scale": 1}, activation="none").predictions[0].score == 124


def test_only_an_old_opset_that_cannot_run_is_called_too_old(classify, path):
    def in_opset(version):
        model = onnx.load(path)
        model.opset_import[0].version = version
        onnx.save(model, path)
        return path

    write_with_start(path, [node("BatchNormalization", ["image", "one", "zero", "zero", "one"], ["f"], is_test=1)])
    with pytest.raises(ModelError, match=r"too old to run: it has ONNX opset 1,.*export it again"):
        classify(in_opset(1))
    write_with_start(path, [node("Relu", ["image"], ["f"])])
    assert classify(in_opset(6)).logits == pytest.approx(COLOUR / 255)


def test_outputs_that_are_not_read_do_not_stand_in_the_way(classify, path):
    nodes = [node("ReduceMean", ["image"], ["y"], axes=[2, 3], keepdims=0), node("RandomUniformLike", ["y"], ["noise"])]
    nodes.append(node("Cast", ["noise"], ["tags"], to=TensorProto.INT64))
    write_model(
        path, nodes, [("image", FLOAT, ("n", 3, 8, 8))], [("tags", TensorProto.INT64, ("n", 3)), ("y", FLOAT, ("n", 3))]
    )
    assert classify(path).logits == pytest.approx(COLOUR / 255)


def test_a_backbone_is_known_by_its_hidden_state_too(classify, path):
    tail = [("Identity", ["f"], "last_hidden_state", {}), ("Identity", ["x"], "1408", {})]
    write_graph(path, tail=tail, outputs=[("last_hidden_state", ("n", 3, 8, 8)), ("1408", ("n", 3))])
    with pytest.raises(ModelError, match=r"a feature extractor.*--output-name"):
        classify(path)
