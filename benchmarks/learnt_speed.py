"""A learnt model's speed as a multiple of its base's. The two take turns, so that other load slows both alike.

Without --base it makes a DINOv2-small of random weights, and so needs no network. On `cuda` each model runs on the
tuned path in its fastest form, from a tensor in the GPU's memory to its outputs there.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from onnx_classify.backends.backend import Batch
from onnx_classify.backends.cpu.cpu_backend import Cpu
from onnx_classify.backends.cuda import Cuda
from onnx_classify.backends.plan import Plan
from onnx_classify.config.settings_loader import load_settings
from onnx_classify.gpu.device import import_cupy
from onnx_classify.gpu.launching import Queue
from onnx_classify.gpu.libraries import load_cuda
from onnx_classify.models.derived.backbones import with_broad_embedding
from onnx_classify.models.derived.new_head import Boundary, LinearHead, write_with_new_head
from onnx_classify.models.derived.open_graph import OpenGraph
from onnx_classify.models.derived.patch_bank import PatchBank, with_patches_as_embedding, write_with_bank
from onnx_classify.models.model_loader import load_model
from onnx_classify.tools.training.anomaly import BANK_PATCHES

CLASSES, PHOTOS = 21, 210
_IN_A_ROW = 5
Runs = dict[int, Callable[[], object]]


def write_random_dinov2(folder: Path, width: int = 384, depth: int = 12) -> None:
    shapes: dict[str, tuple[int, ...]] = {
        "embeddings.cls_token": (1, 1, width),
        "embeddings.position_embeddings": (1, 257, width),
    }
    layers: dict[str, tuple[int, ...]] = {
        "embeddings.patch_embeddings.projection": (width, 3, 14, 14),
        "layernorm": (width,),
    }
    for name in (f"encoder.layer.{layer}" for layer in range(depth)):
        parts = ("attention.query", "attention.key", "attention.value", "output.dense")
        layers |= {f"{name}.attention.{part}": (width, width) for part in parts}
        layers |= {f"{name}.mlp.fc1": (4 * width, width), f"{name}.mlp.fc2": (width, 4 * width)}
        layers |= {f"{name}.norm{number}": (width,) for number in (1, 2)}
        shapes |= {f"{name}.layer_scale{number}.lambda1": (width,) for number in (1, 2)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    chance = np.random.default_rng(0)
    weights = {name: chance.standard_normal(shape, np.float32) / 50 for name, shape in shapes.items()}
    weights |= {name: values + 1 for name, values in weights.items() if "norm" in name and name.endswith("weight")}
    folder.mkdir()
    save_file(weights, folder / "model.safetensors")
    config = {"model_type": "dinov2", "architectures": ["Dinov2Model"], "hidden_size": width, "num_attention_heads": 6}
    (folder / "config.json").write_text(json.dumps({**config, "num_hidden_layers": depth}))
    (folder / "preprocessor_config.json").write_text("{}")


def on_cpu(plan: Plan) -> Runs:
    runner = Cpu("cpu").open(plan)
    picture = np.random.default_rng(0).integers(0, 256, (*plan.spec.recipe.size, 3), np.uint8)
    return {size: runner.launch(Batch([picture] * size)) for size in (4, 1)}


def on_cuda(plan: Plan) -> Runs:
    backend = Cuda("cuda")
    plan = backend.prepare(plan.but(on_gpu=True)).but(tuned=True, half=True)
    load_cuda()
    cupy, form = import_cupy(plan.cache_dir), backend.forms(plan)[0]
    print(f"{plan.spec.name} runs in the form: {form}")
    queue = Queue(cupy)
    model = backend.open_device_model(plan.but(form=form), queue)
    noise = np.random.default_rng(0).standard_normal((128, 3, *plan.spec.recipe.size), np.float32)
    tensor = cupy.asarray(noise.astype(model.input_type))
    cupy.cuda.runtime.deviceSynchronize()

    def run(size: int, buffers: object) -> None:
        for _ in range(_IN_A_ROW):
            model.enqueue(size, ())
        queue.wait()

    return {size: partial(run, size, (tensor, model.prepare(size, tensor.data.ptr, ()))) for size in (128, 32, 1)}


def seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--provider", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--base", help="a model that takes any batch size, and no further input")
    parser.add_argument("--anomaly", action="store_true", help="measure a model that is learnt from normal photos")
    parser.add_argument("--rounds", type=int, default=30)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)

        def plan_for(model: str | Path) -> Plan:
            settings = load_settings(model=model, cache_dir=None if arguments.base else scratch / "cache")
            spec = load_model(settings.models[0], settings.cache_dir, needs_head=False)
            return Plan(spec=spec, settings=settings.models[0], cache_dir=scratch / "cache", rung=arguments.provider)

        if not arguments.base:
            write_random_dinov2(scratch / "base")
        base = plan_for(arguments.base or scratch / "base")
        # Speed does not depend on the head's values.
        draw = np.random.default_rng(0).standard_normal
        if arguments.anomaly:
            width = with_patches_as_embedding(base.spec, scratch / "cache")[1]
            bank = PatchBank("good", draw((width, width)) / 20, draw((BANK_PATCHES, width)) / 20, 0.5)
            write_with_bank(base.spec, bank, scratch / "learnt")
        else:
            backbone = with_broad_embedding(base.spec, scratch / "cache")
            span = draw((PHOTOS, OpenGraph(backbone).embedding()[1] or 0)) / 50
            rows = span[:CLASSES]
            head = LinearHead(tuple(map(str, range(CLASSES))), rows, np.zeros(CLASSES), Boundary(rows, span, 0.5))
            write_with_new_head(backbone, head, scratch / "learnt")
        open_runs = on_cuda if arguments.provider == "cuda" else on_cpu
        sides = [open_runs(plan) for plan in (base, plan_for(scratch / "learnt"))]

        print("batch   base/s  learnt/s  learnt / base")
        for size in sides[0]:
            rounds = [[seconds(side[size]) for side in sides] for _ in range(arguments.rounds + 2)][2:]
            images = size * (_IN_A_ROW if arguments.provider == "cuda" else 1)
            rates = (f"{images / statistics.median(times):9,.1f}" for times in zip(*rounds, strict=True))
            print(f"{size:4}", *rates, f"{statistics.median(first / second for first, second in rounds):10.3f}")


if __name__ == "__main__":
    main()
