"""A folder through a PyTorch DataLoader and an fp16, channels-last ResNet: `with_dataloader.py MODEL FOLDER OUTPUT`.

MODEL is the publisher's own repository. Workers hand over uint8 pictures, which are normalised on the GPU.
"""

import csv
import io
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import SPEC, knob, prepare
from numpy.typing import NDArray
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from transformers import AutoModelForImageClassification

from app.core.recipe import plan_geometry

BATCH = 128


def as_published(data: bytes) -> NDArray[Any]:
    """Pillow's decode and antialiased resize, as in torchvision's and timm's transforms."""
    image = Image.open(io.BytesIO(data)).convert("RGB")
    width, height, left, top = plan_geometry(SPEC.recipe, *image.size)
    resized = image.resize((width, height), Image.Resampling[SPEC.recipe.filter.upper()])
    return np.array(resized.crop((left, top, left + SPEC.recipe.size[1], top + SPEC.recipe.size[0])))


class Photos(Dataset[Any]):
    def __init__(self, folder: str) -> None:
        self.paths = sorted(os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[str, torch.Tensor]:
        data = Path(self.paths[index]).read_bytes()
        return self.paths[index], torch.from_numpy(as_published(data) if knob("pillow") else prepare(data))


@torch.inference_mode()
def main(repository: str, folder: str, output: str) -> None:
    torch.backends.cudnn.benchmark = True
    model = AutoModelForImageClassification.from_pretrained(repository).eval()
    model = model.to("cuda", torch.float16, memory_format=torch.channels_last)
    mean, std = (torch.tensor(values, device="cuda").view(3, 1, 1) for values in (SPEC.recipe.mean, SPEC.recipe.std))
    photos = Photos(folder)
    loader = DataLoader(photos, batch_size=BATCH, num_workers=knob("workers"), pin_memory=True, prefetch_factor=4)
    # cuDNN would otherwise tune itself for the last, smaller batch while the clock runs.
    last_batch = torch.zeros((len(photos) % BATCH or BATCH, *SPEC.recipe.size, 3), dtype=torch.float16, device="cuda")
    model(last_batch.permute(0, 3, 1, 2))
    with open(output, "w", newline="") as file:
        rows = csv.writer(file)
        rows.writerow(["source", *(f"{column}_{rank}" for column in ("index", "score") for rank in range(1, 6))])
        for paths, pictures in loader:
            pixels = pictures.to("cuda", non_blocking=True).permute(0, 3, 1, 2)
            scores, indices = (
                model(((pixels * SPEC.recipe.scale - mean) / std).half()).logits.float().softmax(1).topk(5)
            )
            rows.writerows([path, *i, *s] for path, i, s in zip(paths, indices.tolist(), scores.tolist(), strict=True))
            file.flush()


if __name__ == "__main__":
    main(*sys.argv[1:])
