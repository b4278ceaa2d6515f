"""What the two DALI peers share: the publisher's preprocessing in DALI, and ResNet-50 on cuDNN's fused calls."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from common import knob
from nvidia.dali import fn, math, types
from safetensors.torch import load_file

SIDE, SHORT_SIDE = 224, 256
_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_DEPTHS = (3, 4, 6, 3)


def preprocess(jpegs: Any) -> Any:
    """To fp16 and channels last, with a fourth channel of zeros, which suits the tensor cores."""
    decoding = {
        "device": "mixed",
        "hw_decoder_load": knob("hardware_percent") / 100,
        "hybrid_huffman_threshold": 0 if knob("gpu_huffman") else 1_000_000,
    }
    if knob("crop_first"):
        size = fn.peek_image_shape(jpegs, dtype=types.FLOAT)[:2]
        side = math.min(size[0], size[1]) * (SIDE / SHORT_SIDE)
        box = fn.stack(side, side)
        corner, box = fn.cast((size - box) / 2, dtype=types.INT32), fn.cast(box, dtype=types.INT32)
        images, sizing = fn.decoders.image_slice(jpegs, start=corner, shape=box, axes=(0, 1), **decoding), SIDE
    else:
        images, sizing = fn.decoders.image(jpegs, **decoding), SHORT_SIDE
    return fn.crop_mirror_normalize(
        fn.resize(images, resize_shorter=sizing, interp_type=types.INTERP_CUBIC),
        crop=(SIDE, SIDE),
        mean=[255 * value for value in _MEAN],
        std=[255 * value for value in _STD],
        dtype=types.FLOAT16,
        output_layout="HWC",
        pad_output=True,
    )


class _Convolution(NamedTuple):
    weight: Any
    bias: Any
    stride: int

    @property
    def geometry(self) -> tuple[Any, ...]:
        return (self.stride,) * 2, (self.weight.shape[2] // 2,) * 2, (1, 1), 1

    def relu(self, x: Any) -> Any:
        return torch.cudnn_convolution_relu(x, self.weight, self.bias, *self.geometry)


class FusedResNet:
    """With batch norm and each shortcut's bias folded in, and replayed as a CUDA graph for each batch size."""

    def __init__(self, repository: str, sizes: Sequence[int]) -> None:
        self._weights = load_file(f"{repository}/model.safetensors", device="cuda")
        stem = self._fold("resnet.embedder.embedder", 2)
        padded = torch.nn.functional.pad(stem.weight, (0, 0, 0, 0, 0, 1))
        self._stem = stem._replace(weight=padded.contiguous(memory_format=torch.channels_last))
        self._blocks = [self._block(stage, place) for stage, depth in enumerate(_DEPTHS) for place in range(depth)]
        self._head = [self._weights[f"classifier.1.{part}"].half() for part in ("weight", "bias")]
        self._images = torch.zeros((max(sizes), SIDE, SIDE, 4), dtype=torch.float16, device="cuda")
        self._graphs, pool = {}, torch.cuda.graph_pool_handle()
        for size in sorted(sizes, reverse=True):
            self._forward(self._images[:size])
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), pool):
                self._graphs[size] = graph, self._forward(self._images[:size])

    def __call__(self, batch: Any) -> Any:
        """From DALI's output to each image's five best indices and then their scores, still on the GPU."""
        images = torch.from_dlpack(batch.as_tensor())
        graph, best = self._graphs[min(size for size in self._graphs if size >= len(images))]
        self._images[: len(images)].copy_(images)
        graph.replay()
        return best[: len(images)]

    def _forward(self, images: Any) -> Any:
        x = torch.nn.functional.max_pool2d(self._stem.relu(images.permute(0, 3, 1, 2)), 3, 2, 1)
        for first, middle, last, shortcut in self._blocks:
            residual = x if shortcut is None else torch.conv2d(x, shortcut.weight, None, *shortcut.geometry)
            x = middle.relu(first.relu(x))
            x = torch.cudnn_convolution_add_relu(x, last.weight, residual, 1, last.bias, *last.geometry)
        scores, indices = torch.nn.functional.linear(x.mean((2, 3)), *self._head).float().softmax(1).topk(5)
        return torch.cat((indices.float(), scores), 1)

    def _block(self, stage: int, place: int) -> tuple[_Convolution, _Convolution, _Convolution, _Convolution | None]:
        name, stride = f"resnet.encoder.stages.{stage}.layers.{place}", 2 if stage and not place else 1
        first, middle, last = (self._fold(f"{name}.layer.{n}", step) for n, step in enumerate((1, stride, 1)))
        if place:
            return first, middle, last, None
        shortcut = self._fold(f"{name}.shortcut", stride)
        return first, middle, last._replace(bias=last.bias + shortcut.bias), shortcut

    def _fold(self, name: str, stride: int) -> _Convolution:
        parts = ("weight", "bias", "running_mean", "running_var")
        gain, bias, mean, variance = (self._weights[f"{name}.normalization.{part}"] for part in parts)
        scale = gain / (variance + 1e-5).sqrt()
        weight = (self._weights[f"{name}.convolution.weight"] * scale.view(-1, 1, 1, 1)).half()
        return _Convolution(weight.contiguous(memory_format=torch.channels_last), (bias - mean * scale).half(), stride)
