"""Tiny graphs and checkpoints. A checkpoint's weights are drawn as a plain numpy forward pass asks for them."""

import json
import math

import numpy as np
import onnx
import onnxruntime
from numpy.lib.stride_tricks import sliding_window_view
from onnx import TensorProto, helper
from safetensors.numpy import save_file

from ..support import solid_image, write_model

FLOAT = TensorProto.FLOAT
SIZE = 32
IMAGES = np.random.default_rng(1).standard_normal((3, 3, SIZE, SIZE)).astype(np.float32)
NAMES = {"0": "ant", "1": "bee", "2": "wasp"}
COLOUR = np.array([200, 100, 50])
PHOTO = solid_image(tuple(COLOUR), format="PNG")
NHWC = ("n", 8, 8, 3)
STRETCHING = {"image_processor_type": "ViTImageProcessor", "size": SIZE}


def write_graph(path, shape=("n", 3, 8, 8), dtype=FLOAT, tail=(), outputs=(("y", ("n", 3)),), **weights):
    """Each channel's mean as `x`, and then the nodes of `tail`, each (operator, inputs, output, attributes)."""
    axes = [1, 2] if shape[3] in (1, 3) else [2, 3]
    steps = [("Cast", ["image"], "f", {"to": FLOAT}), ("ReduceMean", ["f"], "x", {"axes": axes, "keepdims": 0})]
    steps += tail or [("Identity", ["x"], "y", {})]
    nodes = [helper.make_node(operator, inputs, [output], **options) for operator, inputs, output, options in steps]
    return write_model(path, nodes, [("image", dtype, shape)], [(name, FLOAT, dims) for name, dims in outputs], weights)


def map_output(name):
    scores = helper.make_map_type_proto(TensorProto.STRING, helper.make_tensor_type_proto(FLOAT, []))
    return helper.make_value_info(name, helper.make_sequence_type_proto(scores))


def write_two_heads(path, kind, names):
    """The classes of `logits` are named in "maps" or in "metadata". With maps, those of `tone` are x, y and z."""
    outputs = {"logits": list(names), "tone": list("xyz")}
    if kind == "metadata":
        tail = [("Identity", ["x"], name, {}) for name in outputs]
        write_graph(path, tail=tail, outputs=[(name, ("n", 3)) for name in outputs])
        return declare(path, names=str(list(names)))
    keys = {name: {"domain": "ai.onnx.ml", "classlabels_strings": labels} for name, labels in outputs.items()}
    model = onnx.load(write_graph(path, tail=[("ZipMap", ["x"], name, keys[name]) for name in keys], outputs=()))
    model.graph.output.extend(map(map_output, keys))
    onnx.save(model, path)
    return path


def write_external(path, gain=1.0):
    """A model whose weights are in `weights.data` beside it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    write_graph(path, tail=[("MatMul", ["x", "matrix"], "y", {})], matrix=np.eye(3, dtype=np.float32) * gain)
    (path.parent / "weights.data").unlink(missing_ok=True)
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights.data", size_threshold=0)
    return path


def declare(path, producer="", **metadata):
    model = onnx.load(path)
    model.producer_name = producer
    helper.set_model_props(model, metadata)
    onnx.save(model, path)
    return path


def write_json(path, value):
    path.write_text(json.dumps(value))


def edit_json(path, **changes):
    write_json(path, json.loads(path.read_text()) | changes)


def run(spec, tensor):
    session = onnxruntime.InferenceSession(spec.path, providers=["CPUExecutionProvider"])
    return session.run([spec.output.name], {spec.image_input.name: tensor})[0]


class Network:
    def __init__(self, seed):
        self.weights = {}
        self._random = np.random.default_rng(seed)

    def draw(self, name, *shape, positive=False):
        spread = math.prod(shape[1:]) ** -0.5 if len(shape) > 1 else 0.3
        values = self._random.uniform(0.5, 1.5, shape) if positive else self._random.normal(0, spread, shape)
        self.weights[name] = values.astype(np.float32)
        return self.weights[name]

    def conv(self, x, conv, norm, width, side, stride=1):
        kernel = self.draw(f"{conv}.weight", width, x.shape[1], side, side)
        x = np.einsum("nchwij,ocij->nhwo", windows(x, side, stride), kernel)
        variance = self.draw(f"{norm}.running_var", width, positive=True)
        x = (x - self.draw(f"{norm}.running_mean", width)) / np.sqrt(variance + 1e-5)
        return self.affine(x, norm).transpose(0, 3, 1, 2)

    def affine(self, x, name):
        return x * self.draw(f"{name}.weight", x.shape[-1], positive=True) + self.draw(f"{name}.bias", x.shape[-1])

    def layer_norm(self, x, name):
        return self.affine((x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True), name)

    def linear(self, x, name, width):
        return x @ self.draw(f"{name}.weight", width, x.shape[-1]).T + self.draw(f"{name}.bias", width)

    def save(self, folder, config, processor=None):
        folder.mkdir(parents=True, exist_ok=True)
        save_file(self.weights, folder / "model.safetensors")
        write_json(folder / "config.json", config)
        if processor:
            write_json(folder / "preprocessor_config.json", processor)


def windows(x, side, stride):
    padded = np.pad(x, [(0, 0), (0, 0), *[(side // 2, side // 2)] * 2])
    return sliding_window_view(padded, (side, side), axis=(2, 3))[:, :, ::stride, ::stride]


def relu(x):
    return np.maximum(x, 0)


def write_resnet(folder, seed=0):
    """A bottleneck ResNet in the transformers layout. Like the others, returns its logits for IMAGES."""
    net = Network(seed)

    def conv(x, name, *shape):
        return net.conv(x, f"{name}.convolution", f"{name}.normalization", *shape)

    x = windows(relu(conv(IMAGES, "resnet.embedder.embedder", 4, 7, 2)), 3, 2).max((4, 5))
    for stage, layer, width, stride in [(0, 0, 8, 1), (1, 0, 16, 2), (1, 1, 16, 1)]:
        name = f"resnet.encoder.stages.{stage}.layers.{layer}"
        y = relu(conv(relu(conv(x, f"{name}.layer.0", width // 4, 1)), f"{name}.layer.1", width // 4, 3, stride))
        x = relu(conv(y, f"{name}.layer.2", width, 1) + (x if layer else conv(x, f"{name}.shortcut", width, 1, stride)))
    logits = net.linear(x.mean((2, 3)), "classifier.1", 3)
    config = {"model_type": "resnet", "embedding_size": 4, "hidden_sizes": [8, 16], "depths": [1, 2], "id2label": NAMES}
    net.save(folder, config, STRETCHING)
    return logits


def write_timm_resnet(folder, classes=3):
    net = Network(0)
    x = windows(relu(net.conv(IMAGES, "conv1", "bn1", 4, 7, 2)), 3, 2).max((4, 5))
    for stage in range(1, 5):
        name, width, stride = f"layer{stage}.0", 4 * stage, min(stage, 2)
        y = relu(net.conv(x, f"{name}.conv1", f"{name}.bn1", width, 3, stride))
        shortcut = net.conv(x, f"{name}.downsample.0", f"{name}.downsample.1", width, 1, 2) if stage > 1 else x
        x = relu(net.conv(y, f"{name}.conv2", f"{name}.bn2", width, 3) + shortcut)
    logits = net.linear(x.mean((2, 3)), "fc", classes)
    pretrained = {"input_size": [3, SIZE, SIZE], "crop_pct": 0.95}
    net.save(folder, {"architecture": "resnet18", "num_classes": classes, "pretrained_cfg": pretrained})
    return logits


def write_vit(folder):
    net, width, heads, patch = Network(0), 12, 3, 16
    kernel = net.draw("vit.embeddings.patch_embeddings.projection.weight", width, 3, patch, patch)
    x = np.einsum("nchiwj,ocij->nhwo", IMAGES.reshape(3, 3, 2, patch, 2, patch), kernel).reshape(3, 4, width)
    x = x + net.draw("vit.embeddings.patch_embeddings.projection.bias", width)
    x = np.concatenate([net.draw("vit.embeddings.cls_token", 1, 1, width).repeat(3, 0), x], 1)
    x = x + net.draw("vit.embeddings.position_embeddings", 1, 5, width)
    for name in ("vit.encoder.layer.0", "vit.encoder.layer.1"):
        normed = net.layer_norm(x, f"{name}.layernorm_before")
        query, key, value = (
            net.linear(normed, f"{name}.attention.attention.{part}", width).reshape(3, 5, heads, -1)
            for part in ("query", "key", "value")
        )
        attention = np.exp(np.einsum("nqhd,nkhd->nhqk", query, key) / math.sqrt(width / heads))
        mixed = np.einsum("nhqk,nkhd->nqhd", attention / attention.sum(-1, keepdims=True), value)
        x = x + net.linear(mixed.reshape(3, 5, width), f"{name}.attention.output.dense", width)
        hidden = net.linear(net.layer_norm(x, f"{name}.layernorm_after"), f"{name}.intermediate.dense", 20)
        x = x + net.linear(hidden * (1 + np.vectorize(math.erf)(hidden / 2**0.5)) / 2, f"{name}.output.dense", width)
    logits = net.linear(net.layer_norm(x, "vit.layernorm")[:, 0], "classifier", 3)
    config = {"model_type": "vit", "hidden_size": width, "num_attention_heads": heads, "num_hidden_layers": 2}
    net.save(folder, {**config, "image_size": SIZE, "patch_size": patch, "id2label": NAMES}, STRETCHING)
    return logits
