"""12-megapixel JPEGs with real detail in every pixel, made from small photos. An upscaled photo would have none."""

import io
import random
from pathlib import Path

from PIL import Image

WIDTH, HEIGHT = 4000, 3000
TILE_WIDTH, TILE_HEIGHT = 400, 300


def make_mosaics(photos: list[Path], count: int) -> list[bytes]:
    """`count` different 4000x3000 baseline 4:2:0 JPEGs, the same on every call.

    Each repeats crops of one main photo, so that a classifier has something to find, among crops of the others.
    """
    chance = random.Random(0)
    sources = [photo for photo in map(_read, photos) if photo.width >= TILE_WIDTH and photo.height >= TILE_HEIGHT]
    if not sources:
        raise ValueError(f"no photo is at least {TILE_WIDTH} x {TILE_HEIGHT}")
    chance.shuffle(sources)
    mosaics = []
    for index in range(count):
        canvas = Image.new("RGB", (WIDTH, HEIGHT))
        for top in range(0, HEIGHT, TILE_HEIGHT):
            for left in range(0, WIDTH, TILE_WIDTH):
                photo = sources[index % len(sources)] if chance.random() < 0.75 else chance.choice(sources)
                x, y = chance.randint(0, photo.width - TILE_WIDTH), chance.randint(0, photo.height - TILE_HEIGHT)
                canvas.paste(photo.crop((x, y, x + TILE_WIDTH, y + TILE_HEIGHT)), (left, top))
        buffer = io.BytesIO()
        canvas.save(buffer, "JPEG", quality=90, subsampling="4:2:0")
        mosaics.append(buffer.getvalue())
    return mosaics


def _read(path: Path) -> Image.Image:
    with Image.open(path) as image:
        return image.convert("RGB")
