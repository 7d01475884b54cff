"""Synthetic pictures that engines check themselves on. They contain no user data."""

import numpy as np
from PIL import Image, ImageDraw

from vitforge.data.preprocess import Pixels

PROBE_COUNT = 8


def make_probes(size: tuple[int, int], count: int = PROBE_COUNT, seed: int = 0) -> Pixels:
    """uint8 [count, H, W, 3]: shapes on clouded colour, with detail at every scale like a photo.

    White noise would not do: models answer it all alike, so mixed-up rows would go unseen.
    """
    random = np.random.default_rng(seed)
    return np.stack([_picture(size, random) for _ in range(count)])


def _picture(size: tuple[int, int], random: np.random.Generator) -> Pixels:
    def colour() -> tuple[int, ...]:
        return tuple(np.clip(tint + random.normal(0, 55, 3), 0, 255).astype(int).tolist())

    extent, tint = np.array(size[::-1]), random.uniform(50, 205, 3)
    canvas = Image.new("RGB", size[::-1], colour())
    draw = ImageDraw.Draw(canvas)
    shape = (draw.ellipse, draw.rectangle, draw.line)[random.integers(3)]
    for reach in np.geomspace(0.4, 0.03, random.integers(6, 60)):
        centre, radius = random.random(2) * extent, reach * random.uniform(0.3, 1, 2) * extent
        shape([*(centre - radius), *(centre + radius)], fill=colour())

    pixels = np.array(canvas, np.float32)
    for cells in (3, 9, 27, 81):
        grain = random.normal(0, 45 / cells**0.4, (cells, cells)).astype(np.float32)
        cloud = Image.fromarray(grain).resize(size[::-1], Image.Resampling.BICUBIC)
        pixels += np.asarray(cloud)[..., None] * random.uniform(0.5, 1, 3)
    return np.clip(pixels, 0, 255).astype(np.uint8)
