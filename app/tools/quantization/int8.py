"""Turns an fp32 ONNX graph into an int8 one, through ONNX Runtime's static quantiser."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import onnx
from numpy.typing import NDArray
from onnxruntime import GraphOptimizationLevel, InferenceSession, SessionOptions
from onnxruntime.quantization import QuantFormat, QuantType, quantize_static

from ...core.spec import ModelSpec
from ...errors import ClassifyError, ModelError
from ...models.graph.nodes import load_inlined, opset_of

Feed = dict[str, NDArray[Any]]

_PER_CHANNEL_OPSET = 13
_MATRIX_PRODUCTS = ["Gemm", "MatMul"]
# With these in 8 bits too, a convolutional network never returns to floats between layers.
_BETWEEN_CONVOLUTIONS = ["Add", "AveragePool", "Clip", "Concat", "GlobalAveragePool", "MaxPool", "Relu"]
_QUANTISED = {"ConvInteger", "DequantizeLinear", "MatMulInteger", "MatMulNBits", "QLinearConv", "QLinearMatMul"}


def write_int8(spec: ModelSpec, feeds: Iterator[Feed], target: Path) -> None:
    """Calibrate on `feeds`, of which only one is held at a time. Scratch files go beside `target`."""
    try:
        with _root_logger_silenced():
            model = _prepare(spec, target.with_name("folded.onnx"))
            operators, excluded = _choose_nodes(model, spec.name)
            quantize_static(
                model,
                target,
                SimpleNamespace(get_next=lambda: next(feeds, None)),
                quant_format=QuantFormat.QDQ,
                op_types_to_quantize=operators,
                nodes_to_exclude=excluded,
                per_channel=True,
                # With all 8 bits, sums of products saturate on CPUs that lack VNNI.
                reduce_range=True,
                activation_type=QuantType.QUInt8,
                weight_type=QuantType.QInt8,
                extra_options={
                    # Each photo's extremes are averaged, so that one odd photo cannot coarsen every range.
                    "CalibMovingAverage": True,
                    # Logits rounded to 256 steps would tie.
                    "OpTypesToExcludeOutputQuantization": _MATRIX_PRODUCTS,
                },
            )
    except (ClassifyError, OSError):
        raise
    except Exception as error:  # The quantiser raises everything from AssertionError to its own native types.
        raise ModelError(f"ONNX Runtime cannot quantise model {spec.name}: {error or type(error).__name__}") from None


def _prepare(spec: ModelSpec, scratch: Path) -> onnx.ModelProto:
    """Return the graph with constants and batch norms folded, in an opset that has scales for each channel."""
    model = load_inlined(spec.path, with_weights=True)
    if any(node.op_type in _QUANTISED for node in model.graph.node):
        raise ModelError(f"model {spec.name} is quantised already; give -m the fp32 original")
    if any(weight.data_type == onnx.TensorProto.FLOAT16 for weight in model.graph.initializer):
        raise ModelError(f"model {spec.name} has fp16 weights; give -m the fp32 original")
    model.ir_version = max(model.ir_version, 7)
    if 0 < opset_of(model) < _PER_CHANNEL_OPSET:
        model = onnx.version_converter.convert_version(model, _PER_CHANNEL_OPSET)

    options = SessionOptions()
    options.graph_optimization_level = GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(scratch)
    options.log_severity_level = 4
    InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    model = onnx.load(scratch)
    for number, node in enumerate(model.graph.node):
        node.name = f"{node.op_type}_{number}"  # Nodes are left out by name, and ONNX lets them lack one.
    return model


def _choose_nodes(model: onnx.ModelProto, name: str) -> tuple[list[str], list[str]]:
    """Return the operators to quantise, and the nodes among them to leave in fp32."""
    weights = {weight.name for weight in model.graph.initializer}
    layers = [node for node in model.graph.node if node.op_type in ("Conv", *_MATRIX_PRODUCTS)]
    if not any(node.input[1] in weights for node in layers):
        raise ModelError(f"model {name} has no Conv, Gemm or MatMul weights, so int8 has nothing to speed up")
    attention = [node.name for node in layers if node.input[1] not in weights]
    if attention:
        # A transformer's residual stream has outliers that 8 bits cannot hold.
        return _MATRIX_PRODUCTS, attention
    # The logits stay in fp32, and so must a convolution that makes them, unless it is the only layer.
    names = [node.name for node in model.graph.node]
    head_stays = layers[-1].op_type == "Conv" and len(layers) > 1
    return ["Conv", *_MATRIX_PRODUCTS, *_BETWEEN_CONVOLUTIONS], names[names.index(layers[-1].name) + 1 - head_stays :]


@contextlib.contextmanager
def _root_logger_silenced() -> Iterator[None]:
    """Hide the quantiser's advice on the root logger, which names steps that `_prepare` has taken."""
    root, handler = logging.getLogger(), logging.NullHandler()
    root.addHandler(handler)
    try:
        yield
    finally:
        root.removeHandler(handler)
