"""The tuned CUDA path against a default fp32 `session.run`: batches of 128, from host pixels to host logits."""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import onnxruntime

from app.backends.base import Batch
from app.config.loader import load_settings
from app.gpu.libraries import load_cuda
from app.models.loader import load_model
from app.preprocess import to_tensor
from app.runtime import Options, Runtime

BATCH = 128


def images_per_second(run: Callable[[], object]) -> float:
    seconds = []
    for _ in range(45):
        start = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - start)
    return BATCH / statistics.median(seconds[5:])


def run(runtime: Runtime, batch: Batch) -> None:
    runtime.wait(runtime.launch(batch))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model")
    model = parser.parse_args().model
    settings = load_settings(model=model, providers="cuda", max_batch_size=BATCH)
    spec = load_model(settings.models[0], settings.cache_dir)
    pictures = list(np.random.default_rng(0).integers(0, 256, (BATCH, *spec.recipe.size, 3), np.uint8))

    load_cuda()
    session = onnxruntime.InferenceSession(spec.path, providers=["CUDAExecutionProvider"], enable_fallback=False)
    assert "CUDAExecutionProvider" in session.get_providers()
    # The baseline is given its float tensor ready-made.
    feed = {spec.image_input.name: to_tensor(pictures, spec.recipe, spec.image_input.dtype)}
    baseline = images_per_second(lambda: session.run(None, feed))
    print(f"fp32 session.run, defaults: {baseline:,.0f} images/s")

    for name, options in (("tuned", {}), ("tuned with fuse_conv_bias", {"cuda": {"fuse_conv_bias": True}})):
        runtime = Runtime(
            spec,
            settings.models[0].model_copy(update={"provider_options": options}),
            settings.cache_dir,
            Options("few"),
        )
        assert runtime.runner.plan.tuned and runtime.runner.plan.half
        rate = images_per_second(partial(run, runtime, Batch(pictures)))
        print(f"{name}: {rate:,.0f} images/s, {rate / baseline:.2f}x")


if __name__ == "__main__":
    main()
