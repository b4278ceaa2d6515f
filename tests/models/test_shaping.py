import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper
from packaging.version import Version

from onnx_classify.config.settings import ModelSettings
from onnx_classify.core.inputs import bind_inputs, feed_inputs
from onnx_classify.core.recipe import Recipe
from onnx_classify.core.spec import ModelSpec, TensorSpec
from onnx_classify.errors import RequestError
from onnx_classify.models.graph.summary_cache import graph_facts
from onnx_classify.models.shaping import attempts
from onnx_classify.models.shaping.shaped import in_one_shape, why_not_shaped

from ..support import ROOT

SIDE = 8


class Sketch:
    """A graph under construction, whose `x` is four planes of 4x4 made from the image."""

    def __init__(self, batch=1, opset=17, side=SIDE):
        self.nodes, self.weights, self.opset, self.random = [], [], opset, np.random.default_rng(0)
        self.inputs = [helper.make_tensor_value_info("input", TensorProto.FLOAT, [batch, 3, side, side])]
        self.x = self("Conv", "input", self.noise(4, 3, 2, 2), strides=[2, 2])

    def __call__(self, operator, *inputs, outputs=1, **attributes):
        names = [each if isinstance(each, str) else self._weight(each) for each in inputs]
        made = [f"t{len(self.nodes)}_{number}" for number in range(outputs)]
        self.nodes.append(helper.make_node(operator, names, made, **attributes))
        return made if outputs > 1 else made[0]

    def noise(self, *shape):
        return self.random.normal(size=shape).astype(np.float32)

    def further(self, name, kind, shape):
        self.inputs.append(helper.make_tensor_value_info(name, kind, shape))
        return name

    def spec(self, folder, *results):
        outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in results]
        graph = helper.make_graph(self.nodes, "sketch", self.inputs, outputs, self.weights)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=8)
        onnx.save(model, path := folder / "sketch.onnx")
        facts = graph_facts(path, folder / "cache")
        return ModelSpec(
            name="sketch",
            path=path,
            content_hash=facts.content_hash,
            image_input=facts.inputs[0],
            further_inputs=facts.inputs[1:],
            output=TensorSpec(name=results[0], dtype="float32", shape=()),
            optional_outputs=results[1:],
            recipe=Recipe(size=SIDE),
        )

    def _weight(self, values):
        self.weights.append(numpy_helper.from_array(np.asarray(values), f"w{len(self.weights)}"))
        return self.weights[-1].name


def shaped(spec):
    return in_one_shape(spec, ModelSettings(), spec.path.parent / "cache")


def reason(spec):
    return why_not_shaped(spec, spec.path.parent / "cache")


def run(spec, images, values):
    session = onnxruntime.InferenceSession(spec.path, providers=["CPUExecutionProvider"])
    size, names = spec.fixed_batch_size or len(images), [*spec.output_names, *spec.optional_outputs]
    batches = [np.resize(images[at : at + size], (size, *images.shape[1:])) for at in range(0, len(images), size)]
    runs = [session.run(names, {"input": batch, **feed_inputs(spec, values, size)}) for batch in batches]
    return np.vstack([np.hstack([np.reshape(rows, (size, -1)) for rows in outputs]) for outputs in runs])[: len(images)]


def assert_takes_any_batch(spec, **inputs):
    copy, values = shaped(spec), bind_inputs(spec, inputs)
    assert copy.image_input.shape == ("batch", 3, SIDE, SIDE), reason(spec)
    assert copy.output.shape[0] == "batch"
    assert copy.content_hash != spec.content_hash
    onnx.checker.check_model(copy.path, full_check=True)
    operators = {node.op_type for node in onnx.load(copy.path).graph.node}
    assert not operators & {"Shape", "Size", "Mod", "ConstantOfShape", "If", "Constant"}
    images = np.random.default_rng(1).random((7, 3, SIDE, SIDE), np.float32)
    np.testing.assert_allclose(run(copy, images, values), run(spec, images, values), rtol=1e-3, atol=1e-3)


def tokens(g, n):
    return g("Transpose", g("Reshape", g.x, [n, 4, 16]), perm=[0, 2, 1])


def flat_head(g, n):
    return g("Gemm", g("Reshape", g.x, [n, 64]), g.noise(64, 5), g.noise(5))


def class_token(g, n):
    joined = g("Concat", g("Expand", g.noise(1, 1, 4), [n, 1, 4]), tokens(g, n), axis=1)
    mixed = g("MatMul", g("Softmax", g("MatMul", joined, g("Transpose", joined, perm=[0, 2, 1])), axis=2), joined)
    return g("Gather", mixed, 0, axis=1)


def windows_with_a_mask(g, n):
    cut = g("Transpose", g("Reshape", tokens(g, n), [n, 2, 2, 2, 2, 4]), perm=[0, 1, 3, 2, 4, 5])
    windows = g("Reshape", cut, [n * 4, 4, 4])
    masked = g("Add", windows, np.tile(g.noise(4, 4, 4), (n, 1, 1)))
    return g("Reshape", g("MatMul", g("Softmax", masked, axis=2), windows), [n, 64])


def three_projections_in_one(g, n):
    stacked = g("Reshape", g("MatMul", tokens(g, n), g.noise(4, 12)), [n, 16, 3, 2, 2])
    query, key, value = (g("Gather", g("Transpose", stacked, perm=[2, 0, 3, 1, 4]), part) for part in range(3))
    return g("MatMul", g("Softmax", g("MatMul", query, g("Transpose", key, perm=[0, 1, 3, 2])), axis=3), value)


def sequence_first(g, n):
    rows = g("Reshape", g("Transpose", tokens(g, n), perm=[1, 0, 2]), [16 * n, 4])
    back = g("Reshape", g("Gemm", rows, g.noise(4, 4), g.noise(4)), [16, n, 4])
    return g("Add", g("Transpose", back, perm=[1, 0, 2]), tokens(g, n))


def sliced_by_its_batch(g, n):
    if g.opset < 10:
        return g("Slice", g.x, starts=[0, 1], ends=[n, 3])
    return g("Slice", g.x, [0, 1], [n, 3])


@pytest.mark.parametrize(("batch", "opset"), [(1, 17), (3, 17), (1, 9), (2, 9)])
@pytest.mark.parametrize(
    "build",
    [flat_head, class_token, windows_with_a_mask, three_projections_in_one, sequence_first, sliced_by_its_batch],
)
def test_a_fixed_batch_is_freed(tmp_path, build, batch, opset):
    g = Sketch(batch, opset)
    assert_takes_any_batch(g.spec(tmp_path, build(g, batch)))


ODD_HABITS = {
    "squeezed": lambda g: g("Softmax", g("Add", g("MatMul", g("Reshape", g.x, [64]), g.noise(64, 5) / 9), g.noise(5))),
    "one number": lambda g: g("Sigmoid", g("ReduceMean", g.x, keepdims=0)),
    "standardised": lambda g: g("Div", g("Sub", g.x, g("ReduceMean", g.x)), g("ReduceL2", g.x, keepdims=0)),
    "mirrored twin": lambda g: g(
        "ReduceMax", g("Concat", g.x, g("Slice", g.x, [3], [-9], [3], [-1]), axis=0), axes=[0]
    ),
    "resized": lambda g: g("Resize", g.x, "", "", [1, 4, 7, 13], mode="linear"),
    "background class": lambda g: g("Concat", g.noise(1), g("Reshape", g.x, [-1]), axis=0),
    "table": lambda g: g("Gather", g.noise(64, 3), g("ArgMax", g("Reshape", g.x, [-1]), keepdims=0)),
    "einsum": lambda g: g("Einsum", g("Squeeze", g.x), g.noise(4, 2), equation="c...,ck->...k"),
    "halves": lambda g: g("Mul", *g("Split", g("Reshape", g.x, [64]), outputs=2)),
}


@pytest.mark.parametrize("habit", ODD_HABITS)
def test_a_graph_that_uses_its_batch_axis_for_other_things_takes_a_batch_too(tmp_path, habit):
    g = Sketch()
    assert_takes_any_batch(g.spec(tmp_path, ODD_HABITS[habit](g)))


@pytest.mark.parametrize("seed", range(25))
def test_any_chain_of_rearrangements_takes_a_batch(tmp_path, seed):
    g, random = Sketch(), np.random.default_rng(seed)
    x, shape = g.x, [1, 4, 4, 4]
    for step in random.integers(6, size=10):
        axis = int(random.integers(len(shape)))
        if step < 2:
            cuts = np.sort(random.integers(7, size=random.integers(5)))
            shape = (2 ** np.diff([0, *cuts, 6])).tolist()
            x = g("Reshape", x, shape)
        elif step == 2:
            order = random.permutation(len(shape)).tolist()
            x, shape = g("Transpose", x, perm=order), [shape[each] for each in order]
        elif step == 3:
            x = g("Add", x, g.noise(*shape[axis:]))
        elif step == 4:
            x = g("Add", x, g("Softmax", x, axis=axis))
        else:
            x = g("Sub", g("MatMul", x, g.noise(shape[-1], shape[-1]) / 4), g("ReduceMean", x, axes=[axis]))
    assert_takes_any_batch(g.spec(tmp_path, x))


@pytest.mark.skipif(Version(onnxruntime.__version__) < Version("1.24"), reason="this runtime lacks the operator")
def test_the_attention_operator_takes_a_batch(tmp_path):
    g = Sketch(opset=23)
    assert_takes_any_batch(g.spec(tmp_path, g("Attention", g.x, g("Neg", g.x), g.x, g.noise(1, 4, 4, 4))))


def test_arithmetic_on_shapes_is_folded_and_the_sides_are_fixed(tmp_path):
    g = Sketch("n", side="side")
    sizes = g("Shape", g.x)
    batch, width = g("Slice", sizes, [0], [1]), g("Slice", sizes, [3], [4])
    is_even = g("Equal", g("Mod", width, [2]), [0])
    branches = {
        name: helper.make_graph(
            [helper.make_node(operator, [g.x], [name])], name, [], [helper.make_tensor_value_info(name, 1, None)]
        )
        for name, operator in (("then_branch", "Relu"), ("else_branch", "Neg"))
    }
    rows = g("Reshape", g("If", is_even, **branches), g("Concat", batch, [-1], axis=0))
    token = g("Expand", g.noise(1, 2), g("Concat", batch, [2], axis=0))
    assert_takes_any_batch(g.spec(tmp_path, g("Concat", token, rows, axis=1), g("Relu", g.x)))


@pytest.mark.parametrize("batch", [1, 2, "n"])
@pytest.mark.parametrize("use", ["unused", "added", "joined", "chooses a head"])
def test_a_further_input_works_in_a_batch(tmp_path, use, batch):
    g = Sketch(batch)
    s_id, rows = g.further("s_id", TensorProto.INT32, [batch]), g("Flatten", g.x)
    if use == "added":
        rows = g("Add", rows, g("Gather", g.noise(9, 64), s_id))
    elif use == "joined":
        rows = g("Concat", rows, g("Unsqueeze", g("Cast", s_id, to=TensorProto.FLOAT), [1]), axis=1)
    elif use == "chooses a head":
        rows = g("MatMul", g("Unsqueeze", rows, [1]), g("Gather", g.noise(9, 64, 5), s_id))
    assert_takes_any_batch(g.spec(tmp_path, g("Reshape", rows, g("Shape", rows))), s_id=7)


def test_a_wrong_further_input_is_the_users_error_and_is_not_remembered(tmp_path):
    g = Sketch()
    g.further("s_id", TensorProto.INT32, [1])
    spec = g.spec(tmp_path, g.x)
    with pytest.raises(RequestError, match="s_id"):
        in_one_shape(spec, ModelSettings(inputs={"s_id": 0.5}), tmp_path / "cache")
    assert_takes_any_batch(spec, s_id=0)


def test_shapes_that_follow_from_values_are_never_folded(tmp_path):
    g = Sketch()
    # The proof's values, 0 and 1, give the same shape here, and 5 gives another.
    end = g("Max", g.further("s_id", TensorProto.INT64, [1]), [2])
    spec = g.spec(tmp_path, g("ReduceSum", g("Slice", g("Flatten", g.x), [0], end, [1])))
    assert shaped(spec) is spec
    assert "Slice" in reason(spec)


def test_a_graph_that_cannot_take_a_batch_still_has_its_shapes_folded(tmp_path):
    g = Sketch()
    scaled = g("DequantizeLinear", *g("DynamicQuantizeLinear", g("Reshape", g.x, g("Shape", g.x)), outputs=3))
    spec = g.spec(tmp_path, scaled)
    copy, images = shaped(spec), np.random.default_rng(1).random((2, 3, SIDE, SIDE), np.float32)
    assert copy.fixed_batch_size == 1
    assert "DynamicQuantizeLinear" in reason(spec)
    assert "Shape" not in {node.op_type for node in onnx.load(copy.path).graph.node}
    np.testing.assert_array_equal(run(copy, images, ()), run(spec, images, ()))


def test_a_graph_with_nothing_to_gain_is_not_copied(tmp_path):
    g = Sketch("n")
    spec = g.spec(tmp_path, g("Flatten", g.x))
    assert shaped(spec) is spec
    assert reason(spec) is None


def test_a_copy_that_is_wrong_in_an_optional_output_is_not_used_or_tried_again(tmp_path, monkeypatch):
    g, free_batch = Sketch(), attempts.free_batch
    spec = g.spec(tmp_path, g("Flatten", g.x), extra := g("Softmax", g.x, axis=1))

    def spoil(graph, image):
        free_batch(graph, image)
        next(node for node in graph.nodes if node.op_type == "Softmax").attribute[0].i = 0

    with monkeypatch.context() as patch:
        patch.setattr(attempts, "free_batch", spoil)
        assert shaped(spec) is spec
    assert shaped(spec) is spec
    assert reason(spec) == f"its copy gives other values for {extra!r}"
    assert not list(tmp_path.glob("cache/shaped/*/*.onnx*"))


@pytest.mark.parametrize("name", ["shaping.json", "model.onnx", "model.onnx.data"])
def test_a_damaged_copy_is_made_again(tmp_path, name):
    g = Sketch()
    spec = g.spec(tmp_path, flat_head(g, 1))
    damaged = shaped(spec).path.with_name(name)
    damaged.write_bytes(damaged.read_bytes()[:20])
    assert_takes_any_batch(spec)


def test_the_original_runs_where_the_cache_cannot_be_written(tmp_path):
    g = Sketch()
    spec = g.spec(tmp_path, g.x)
    (tmp_path / "cache").mkdir(exist_ok=True)
    (tmp_path / "cache" / "shaped").touch()
    assert shaped(spec) is spec
    assert "no copy" in reason(spec)


def test_a_warm_start_does_not_import_onnx(tmp_path):
    g = Sketch()
    spec = g.spec(tmp_path, g.x)
    program = (
        "import sys; from onnx_classify.models.shaping.shaped import *;"
        "spec = ModelSpec.model_validate_json(sys.argv[1]);"
        "print(in_one_shape(spec, ModelSettings(), Path(sys.argv[2])).path, 'onnx' in sys.modules)"
    )
    command, copy = [sys.executable, "-c", program, spec.model_dump_json(), tmp_path / "cache"], shaped(spec)
    assert subprocess.check_output(command, cwd=ROOT, text=True) == f"{copy.path} False\n"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("batch", "dynamo"), [(1, False), (2, False), ("n", False), (1, True)])
@pytest.mark.parametrize("family", ["vit", "swin"])
def test_pytorchs_exports_take_any_batch_and_answer_as_pytorch_does(tmp_path, load, family, batch, dynamo):
    import torch
    from torchvision.models import SwinTransformer, VisionTransformer

    torch.manual_seed(0)
    if family == "vit":
        network = VisionTransformer(64, 16, 2, 2, 16, 32, num_classes=7).eval()
        torch.nn.init.normal_(network.heads.head.weight)
    else:
        network = SwinTransformer([4, 4], 16, [2, 2], [2, 2], [5, 5], num_classes=7).eval()
    images, path = torch.rand(5, 3, 64, 64), tmp_path / "model.onnx"
    example, axes = (images[:2], {"input": {0: "n"}}) if batch == "n" else (images[:batch], None)
    torch.onnx.export(network, (example,), path, input_names=["input"], dynamic_axes=axes, dynamo=dynamo)
    copy = shaped(load(path, recipe="basic"))
    assert copy.image_input.shape == ("batch", 3, 64, 64)
    np.testing.assert_allclose(run(copy, images.numpy(), ()), network(images).detach(), atol=1e-4)
