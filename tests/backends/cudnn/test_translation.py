"""Programs made from ONNX graphs, run on the CPU and compared with ONNX Runtime."""

import shutil
import subprocess

import msgspec
import numpy as np
import pytest
from onnx import TensorProto

from app.backends.cudnn.cuda_device import HALF_PRECISION
from app.backends.cudnn.kernels import kernel_source
from app.backends.cudnn.network import Network
from app.backends.cudnn.program import Convolution, Pointwise, Program
from app.backends.cudnn.translation import translate
from app.core.failures import is_out_of_memory

from ..networks import Net, random_network, residual_network, run_on_cpu, transformer
from .host_device import HostDevice, run_program

pytestmark = pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    return tmp_path_factory.mktemp("kernels")


@pytest.fixture
def checked(tmp_path, compiled):
    """Translates a network, asserts that the answers stay the same, and gives the program and the tail."""

    def check(net, shape=("n", 3, 32, 32), size=(32, 32), layout="nchw", further=None):
        further = further or {}
        declared = [(name, TensorProto.FLOAT, values.shape) for name, values in further.items()]
        path = net.save(tmp_path / "model.onnx", shape, further=declared)
        program, tail = translate(path, "input", layout, size, ["logits"])
        program = msgspec.msgpack.decode(msgspec.msgpack.encode(program), type=Program)
        images = np.random.default_rng(1).normal(size=(3 if shape[0] == "n" else shape[0], *size, 3)).astype(np.float32)
        expected = run_on_cpu(path, {"input": images.transpose(0, 3, 1, 2) if layout == "nchw" else images, **further})
        results = run_program(program, images, compiled)
        logits = run_on_cpu(tail.SerializeToString(), results | further) if tail else results["logits"]
        np.testing.assert_allclose(logits, expected, atol=0.004 * np.abs(expected).max())
        return program, tail

    return check


def test_a_residual_network_needs_no_pass_for_batch_norm_sums_or_relus(checked):
    program, tail = checked(residual_network())
    assert tail is None
    assert not any(isinstance(step, Pointwise) for step in program.steps)
    fused = [(len(step.inputs), step.relu) for step in program.steps if isinstance(step, Convolution)]
    assert sorted(fused) == [(1, False)] * 2 + [(1, True)] * 3 + [(2, True)] * 2


@pytest.mark.parametrize("seed", [*range(16), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(16, 200))])
def test_a_random_network_keeps_its_answers(checked, seed):
    assert checked(random_network(seed), ("n", 3, "height", "width"), (29, 36))[1] is None


def test_a_chain_of_arithmetic_is_one_pass(checked):
    net = Net()
    x = net.batch_norm(net.add("Relu", net.conv("input", 3, 8)), 8)
    net.head(net.add("Clip", net.add("Sub", 1, net.add("Tanh", x)), "", 1.2), 8)
    assert sum(isinstance(step, Pointwise) for step in checked(net)[0].steps) == 1


def test_a_long_chain_of_arithmetic_is_cut_into_several_passes(checked):
    net = Net()
    x = net.conv("input", 3, 8)
    for _ in range(20):
        x = net.add("Add", net.add("Tanh", x), net.normal(8, 1, 1))
    net.head(x, 8)
    assert sum(isinstance(step, Pointwise) for step in checked(net)[0].steps) == 2


@pytest.mark.parametrize("batch", ["n", 1, 2])
def test_a_map_flattened_by_its_own_shape_meets_the_right_weights(checked, batch):
    net = Net()
    x = net.add("AveragePool", net.conv("input", 3, 5), kernel_shape=[5, 7], strides=[5, 7], ceil_mode=1)
    shape = net.add("Concat", net.add("Slice", net.add("Shape", x), [0], [1]), [-1], axis=0)
    hidden = net.add("Relu", net.linear(net.add("Reshape", x, shape), 5 * 7 * 5, 12))
    net.add("Gemm", hidden, net.normal(12, 10), net.normal(1, 10), alpha=0.5, beta=2.0)
    assert checked(net, (batch, 3, 32, 32))[1] is None


def test_a_network_from_keras_takes_its_channels_last(checked):
    net = Net()
    x = net.add("Transpose", net.add("Sub", "input", net.normal(3)), perm=[0, 3, 1, 2])
    x = net.add("Transpose", net.conv(x, 3, 8, strides=[2, 2], auto_pad="SAME_UPPER"), perm=[0, 2, 3, 1])
    net.linear(net.add("ReduceMean", net.add("Relu", x), axes=[1, 2], keepdims=0), 8, 10)
    assert checked(net, ("n", 32, 32, 3), layout="nhwc")[1] is None


def test_what_follows_the_pooling_and_has_no_steps_becomes_a_tail(checked):
    net = residual_network()
    logits = net.nodes[-1].output[0]
    net.add("Softmax", net.add("Mul", net.add("LpNormalization", logits), "warmth"))
    _, tail = checked(net, further={"warmth": np.float32([3])})
    assert [node.op_type for node in tail.graph.node] == ["LpNormalization", "Mul", "Softmax"]


@pytest.mark.parametrize(
    "middle",
    [
        lambda net, x: net.add("Softplus", x),
        lambda net, x: net.add("Add", x, net.normal(8)),
        lambda net, x: net.add("Mul", x, net.conv(x, 8, 1)),
        lambda net, x: net.add("Transpose", x, perm=[0, 2, 1, 3]),
        lambda net, x: net.add("Concat", x, x, axis=2),
        lambda net, x: net.add("Concat", net.conv(x, 8, 3), net.conv(x, 8, 5), axis=1),
        lambda net, x: net.add("Reshape", x, [0, 8, 4, 16]),
        lambda net, x: net.add("MaxPool", x, kernel_shape=[2, 2], dilations=[2, 2]),
        lambda net, x: net.add("ReduceMean", x, axes=[2]),
    ],
)
def test_a_network_with_anything_else_among_its_maps_is_left_alone(tmp_path, middle):
    net = Net()
    net.head(middle(net, net.conv("input", 3, 8)), 8)
    assert translate(net.save(tmp_path / "model.onnx", ("n", 3, 8, 8)), "input", "nchw", (8, 8), ["logits"]) is None


def test_a_batch_too_large_for_cudnn_counts_as_out_of_memory_so_that_it_is_halved(checked, compiled):
    network = Network(checked(residual_network())[0], HostDevice(compiled))
    with pytest.raises(MemoryError, match="too large for cuDNN") as raised:
        network.prepare(2**31 // (16 * 16 * 16), 0)
    assert is_out_of_memory(raised.value)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs the CUDA compiler")
def test_the_kernels_compile_for_a_t4(checked, tmp_path):
    (tmp_path / "kernels.cu").write_text(HALF_PRECISION + kernel_source(checked(random_network(3))[0]))
    run = subprocess.run(["nvcc", "-arch=sm_75", "-cubin", "kernels.cu"], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


def test_a_transformer_is_left_alone(tmp_path):
    assert translate(transformer().save(tmp_path / "model.onnx"), "input", "nchw", (32, 32), ["logits"]) is None
