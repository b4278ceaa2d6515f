"""Vision transformers in the transformers layout.

Every shape is a constant, so the whole graph runs on a GPU and can be replayed as a CUDA graph.
"""

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np

from ...config.loader import Table
from .builder import Array, Graph, Weights, require


def _gelu(graph: Graph, x: str) -> str:
    """Spelt in the order that ONNX Runtime recognises and fuses, as is the next."""
    return _gate(graph, x, graph.node("Erf", graph.node("Div", x, _scalar(math.sqrt(2)))))


def _gelu_by_tanh(graph: Graph, x: str) -> str:
    cubic = graph.node("Add", x, graph.node("Mul", graph.node("Pow", x, _scalar(3)), _scalar(0.044715)))
    return _gate(graph, x, graph.node("Tanh", graph.node("Mul", cubic, _scalar(math.sqrt(2 / math.pi)))))


def _gate(graph: Graph, x: str, step: str) -> str:
    return graph.node("Mul", graph.node("Mul", x, _scalar(0.5)), graph.node("Add", step, _scalar(1)))


_ACTIVATIONS: dict[str, Callable[[Graph, str], str]] = {
    "gelu": _gelu,
    "gelu_new": _gelu_by_tanh,
    "gelu_pytorch_tanh": _gelu_by_tanh,
    "relu": lambda graph, x: graph.node("Relu", x),
}


def check(config: Table) -> None:
    require(config.get("hidden_act", "gelu") in _ACTIVATIONS, f"its hidden_act is {config.get('hidden_act')!r}")


def build(config: Table, weights: Weights, path: Path, size: tuple[int, int] | None) -> None:
    """The position embeddings fix the image size, so `size` has no say."""
    vit = _ViT(config, weights)
    x = vit.embed()
    depth = config.get("num_hidden_layers", 12)
    for layer in range(depth):
        x = vit.encode(x, f"vit.encoder.layer.{layer}", class_token_only=layer == depth - 1)
    matrix = weights.take("classifier.weight", None, vit.width)
    features = vit.graph.node("Flatten", vit.norm(x, "vit.layernorm"))
    vit.graph.node("Gemm", features, matrix, weights.take("classifier.bias", len(matrix)), transB=1)
    weights.ignore("vit.pooler.")
    weights.check_all_used()
    vit.graph.save(path, vit.channels, vit.size, len(matrix))


class _ViT:
    def __init__(self, config: Table, weights: Weights) -> None:
        self.graph = Graph()
        self.weights = weights
        self.width: int = config.get("hidden_size", 768)
        self.heads: int = config.get("num_attention_heads", 12)
        self.channels: int = config.get("num_channels", 3)
        self.size = _pair(config.get("image_size", 224))
        self.patch = _pair(config.get("patch_size", 16))
        self.epsilon = float(config.get("layer_norm_eps", 1e-12))
        self.qkv_bias = bool(config.get("qkv_bias", True))
        self.activation = _ACTIVATIONS[config.get("hidden_act", "gelu")]
        require(self.width % self.heads == 0, "its hidden_size is not a multiple of num_attention_heads")

    def embed(self) -> str:
        node, take, name = self.graph.node, self.weights.take, "vit.embeddings"
        kernel = take(f"{name}.patch_embeddings.projection.weight", self.width, self.channels, *self.patch)
        bias = take(f"{name}.patch_embeddings.projection.bias", self.width)
        patches = (self.size[0] // self.patch[0]) * (self.size[1] // self.patch[1])
        x = node("Conv", "input", kernel, bias, kernel_shape=self.patch, strides=self.patch)
        x = node("Transpose", node("Reshape", x, _integers(0, self.width, patches)), perm=[0, 2, 1])
        # An empty row in front, filled by the addition: concatenating the class token would need the batch size.
        positions = take(f"{name}.position_embeddings", 1, patches + 1, self.width).copy()
        positions[:, :1] += take(f"{name}.cls_token", 1, 1, self.width)
        return node("Add", node("Pad", x, _integers(0, 1, 0, 0, 0, 0)), positions)

    def encode(self, x: str, name: str, class_token_only: bool) -> str:
        """One layer. The classifier reads only the class token, so the last layer works out no other."""
        node = self.graph.node
        normed = self.norm(x, f"{name}.layernorm_before")
        asking = normed
        if class_token_only:
            x, asking = (node("Slice", each, _integers(0), _integers(1), _integers(1)) for each in (x, normed))
        attended = self._attend(asking, normed, f"{name}.attention.attention")
        x = node("Add", self._linear(attended, f"{name}.attention.output.dense", self.width, self.width), x)
        hidden = self._linear(self.norm(x, f"{name}.layernorm_after"), f"{name}.intermediate.dense", None, self.width)
        hidden = self.activation(self.graph, hidden)
        return node("Add", self._linear(hidden, f"{name}.output.dense", self.width, None), x)

    def norm(self, x: str, name: str) -> str:
        gain, shift = (self.weights.take(f"{name}.{part}", self.width) for part in ("weight", "bias"))
        return self.graph.node("LayerNormalization", x, gain, shift, axis=-1, epsilon=self.epsilon)

    def _attend(self, asking: str, tokens: str, name: str) -> str:
        node, head_width = self.graph.node, self.width // self.heads

        def by_head(x: str, part: str, order: list[int], scale: float = 1) -> str:
            x = self._linear(x, f"{name}.{part}", self.width, self.width, self.qkv_bias, scale)
            return node("Transpose", node("Reshape", x, _integers(0, 0, self.heads, head_width)), perm=order)

        # Scaled in the weights: one operator fewer, and the products stay within fp16's range.
        query = by_head(asking, "query", [0, 2, 1, 3], head_width**-0.5)
        attention = node("Softmax", node("MatMul", query, by_head(tokens, "key", [0, 2, 3, 1])), axis=-1)
        mixed = node("MatMul", attention, by_head(tokens, "value", [0, 2, 1, 3]))
        return node("Reshape", node("Transpose", mixed, perm=[0, 2, 1, 3]), _integers(0, 0, self.width))

    def _linear(
        self, x: str, name: str, outputs: int | None, inputs: int | None, bias: bool = True, scale: float = 1
    ) -> str:
        matrix = self.weights.take(f"{name}.weight", outputs, inputs)
        x = self.graph.node("MatMul", x, matrix.T * scale)
        return self.graph.node("Add", x, self.weights.take(f"{name}.bias", len(matrix)) * scale) if bias else x


def _pair(value: int | list[int]) -> tuple[int, int]:
    height, width = value if isinstance(value, list) else (value, value)
    return height, width


def _integers(*values: int) -> Array:
    return np.array(values, np.int64)


def _scalar(value: float) -> Array:
    return np.array(value, np.float32)
