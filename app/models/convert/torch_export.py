"""Exports one checkpoint with PyTorch. `export.py` runs this module, with a job in JSON on its standard input.

On its standard output, the cause of a failure follows a null byte. The network is built by the installed timm or
transformers from the config, and filled from safetensors. Neither library is given a path, so neither can pick up code
or a pickle from the model's folder.
"""

import gc
import io
import json
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import onnx
import torch
from safetensors.torch import load_file

from ..side_session import open_side_session

_OPSET = 18
_TOLERANCE = 1e-3
"""The logits may differ from PyTorch's by this share of the largest logit."""
# Wherever these are installed they are imported, for text, sound, training or a GPU.
_UNNEEDED = ("accelerate", "kernels", "pandas", "scipy", "sklearn", "torchaudio", "triton")


class _Logits(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, network: torch.nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        output = self.network(images)
        return getattr(output, "logits", output)


class _NoCompiler(ModuleType):
    """This stands in for dynamo, from which the libraries take only decorators until something is compiled."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return lambda function=None, *_, **__: function or (lambda function: function)


def _leave_out_what_tracing_does_not_need(is_timm: bool) -> None:
    """Halve the imports, which take most of the time. If a network misses any, the next attempt has them all."""
    sys.modules.update(dict.fromkeys(_UNNEEDED + ("torchvision",) * (not is_timm)))  # type: ignore[arg-type]
    names = ("torch._dynamo", "torch._dynamo.utils", "torch._dynamo._trace_wrapped_higher_order_op")
    sys.modules.update({name: _NoCompiler(name) for name in names})
    torch.distributed.is_available = lambda: False


def _load_timm(config: dict[str, Any], weights: dict[str, torch.Tensor]) -> tuple[torch.nn.Module, int]:
    import timm

    architecture = config["architecture"]
    if ":" in architecture or not timm.is_model(architecture):
        raise ValueError(f"timm {timm.__version__} has no architecture {architecture!r}; upgrade timm")
    arguments = dict(config.get("model_args") or {})
    if loading := [key for key in arguments if key.startswith(("pretrained", "checkpoint"))]:
        raise ValueError(f"its model_args set {loading[0]}, which would load other weights; remove that key")
    pretrained = config.get("pretrained_cfg", config)
    channels = arguments.setdefault("in_chans", pretrained["input_size"][0])
    arguments.setdefault("num_classes", config.get("num_classes", pretrained.get("num_classes")))
    arguments.setdefault("global_pool", config.get("global_pool"))
    if pretrained.get("fixed_input_size"):
        arguments.setdefault("img_size", tuple(pretrained["input_size"][1:]))
    # The tag can decide the network: it may name another activation or padding.
    tagged = f"{architecture}.{pretrained.get('tag')}"
    network = timm.create_model(tagged if tagged in timm.list_pretrained() else architecture, **arguments)
    network.load_state_dict({name.removeprefix("timm_model."): tensor for name, tensor in weights.items()})
    return network, channels


def _load_transformers(config: dict[str, Any], weights: dict[str, torch.Tensor]) -> tuple[torch.nn.Module, int]:
    import transformers

    if config["model_type"] not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f"transformers {transformers.__version__} has no model type {config['model_type']!r}; upgrade transformers"
        )
    settings = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(config)
    choices = transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING.get(type(settings), ())
    saved_from = config.get("architectures")
    kinds = choices if isinstance(choices, tuple) else (choices,)
    kind = next((kind for kind in kinds if not saved_from or kind.__name__ in saved_from), None)
    if kind is None:
        raise ValueError(f"transformers has no image classifier {saved_from or config['model_type']}")
    network, report = kind.from_pretrained(
        None, config=settings, state_dict=weights, attn_implementation="eager", output_loading_info=True
    )
    if report["missing_keys"]:
        raise ValueError(f"its weights lack {min(report['missing_keys'])}, which would be filled at random")
    return network, getattr(getattr(settings, "vision_config", settings), "num_channels", 3)


def check_agreement(network: torch.nn.Module, path: str, shape: tuple[int, ...]) -> None:
    """Compare with PyTorch, on other images and batch sizes than the export saw."""
    session, images = open_side_session(Path(path), optimise=False), torch.randn(3, *shape)
    rows = network(images).numpy()
    if not np.isfinite(rows).all():
        raise ValueError("its logits are not finite in PyTorch either; its weights are damaged")
    for expected in (rows[:1], rows):
        (logits,) = session.run(None, {"input": images[: len(expected)].numpy()})
        if logits.shape != expected.shape or not np.abs(logits - expected).max() <= _TOLERANCE * np.abs(expected).max():
            raise ValueError("the exported graph does not give PyTorch's logits; export it to ONNX yourself")


def export(job: dict[str, Any]) -> None:
    if job["traces"]:
        _leave_out_what_tracing_does_not_need(job["timm"])
    weights = {name: tensor for path in job["weights"] for name, tensor in load_file(path).items()}
    weights = {name: tensor.float() if tensor.is_floating_point() else tensor for name, tensor in weights.items()}
    network, channels = (_load_timm if job["timm"] else _load_transformers)(job["config"], weights)
    network = _Logits(network).float().eval().requires_grad_(False)
    shape = (channels, *job["size"])
    torch.manual_seed(0)
    # A batch of one in the example would be taken for a constant.
    example, path = (torch.randn(2, *shape),), job["onnx"]
    names = {"input_names": ["input"], "output_names": ["logits"], "opset_version": _OPSET}
    if job["traces"]:
        axes = {name: {0: "batch"} for name in ("input", "logits")}
        torch.onnx.export(network, example, traced := io.BytesIO(), dynamic_axes=axes, dynamo=False, **names)
        model = onnx.load_from_string(traced.getvalue())
        onnx.save(model, path, save_as_external_data=True, location=f"{Path(path).name}.data")
    else:
        batch = ({0: torch.export.Dim("batch")},)
        torch.onnx.export(network, example, path, dynamic_shapes=batch, external_data=True, dynamo=True, **names)
    check_agreement(network, path, shape)


def main() -> None:
    # Tracing makes many small objects that stay alive, so collecting would take a tenth of the time and free little.
    gc.disable()
    try:
        export(json.load(sys.stdin))
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:  # The exporter wraps the real fault in pages of advice.
            cause = cause.__cause__
        sys.stdout.buffer.write(("\0" + (" ".join(str(cause).split())[:400] or type(cause).__name__)).encode())
        sys.stdout.flush()
        os._exit(1)
    os._exit(0)  # Unloading PyTorch takes a second or two.


if __name__ == "__main__":
    main()
