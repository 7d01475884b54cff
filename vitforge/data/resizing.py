"""Resize pictures, and make them grey, to the very pixels that each library gives.

torchvision's two ways to resize uint8 tensors are done in NumPy, since a bundle runs without torch.
"""

from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from vitforge import host

Pixels = NDArray[np.uint8]

# Each resizer's filters. The first is the one that its users get if they name none.
FILTERS = {
    "pillow": ("bilinear", "bicubic", "nearest", "lanczos", "box", "hamming"),
    "opencv": ("bilinear", "bicubic", "nearest", "lanczos", "area"),
    "torchvision-v2": ("bilinear", "bicubic"),
    "torchvision-v1": ("bilinear", "bicubic"),
}
TENSOR_RESIZERS = ("torchvision-v2", "torchvision-v1")


def opencv() -> ModuleType:
    return host.require("cv2", "This model's preprocessing", host.install_extra("opencv"))


def resize(
    image: Image.Image, rows: int, columns: int, resizer: str, filter: str, antialias: bool
) -> Pixels:
    """uint8 [rows, columns, 3], or [rows, columns] for a grey picture."""
    if resizer == "pillow":
        return np.asarray(image.resize((columns, rows), Image.Resampling[filter.upper()]))
    if resizer == "opencv":
        cv2 = opencv()
        flag = {
            "nearest": cv2.INTER_NEAREST,
            "bilinear": cv2.INTER_LINEAR,
            "bicubic": cv2.INTER_CUBIC,
            "lanczos": cv2.INTER_LANCZOS4,
            "area": cv2.INTER_AREA,
        }[filter]
        return np.asarray(cv2.resize(np.asarray(image), (columns, rows), interpolation=flag))
    # v2 works in integers and returns to 8 bits after each axis. v1 rounds once, at the end.
    in_integers = resizer == "torchvision-v2"
    across = np.asarray(image.transpose(Image.Transpose.TRANSPOSE))
    across = _resample_rows(across, columns, filter, antialias, in_integers)
    down = np.ascontiguousarray(across.swapaxes(0, 1))
    down = _resample_rows(down, rows, filter, antialias, in_integers)
    return down if in_integers else np.rint(down).clip(0, 255).astype(np.uint8)


def to_grey(image: Image.Image, library: str) -> Image.Image:
    """The libraries weigh the colours alike, but round differently."""
    if library == "pillow":
        return image.convert("L")
    pixels = np.asarray(image)
    if library == "opencv":
        cv2 = opencv()
        return Image.fromarray(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY))
    red, green, blue = (
        pixels[..., n] * np.float32(w) for n, w in enumerate((0.2989, 0.587, 0.114))
    )
    return Image.fromarray((red + green + blue).astype(np.uint8))


def _resample_rows(
    pixels: NDArray[Any], count: int, filter: str, antialias: bool, in_integers: bool
) -> NDArray[Any]:
    if count == len(pixels):
        return pixels
    real = np.float64 if in_integers else np.float32
    sources, weights = _taps(len(pixels), count, filter, antialias, real)
    total: NDArray[Any] = np.zeros(
        (count, *pixels.shape[1:]), np.int32 if in_integers else np.float32
    )
    if in_integers:
        # torch holds the weights in 16 bits, with as many after the point as the largest allows.
        bits = next((n for n in range(22) if int(0.5 + weights.max() * 2 ** (n + 1)) >= 2**15), 22)
        weights = np.trunc(weights * 2**bits + np.copysign(0.5, weights)).astype(np.int32)
        total += 1 << (bits - 1)
    for rows, factors in zip(sources.T, weights.T, strict=True):
        total += pixels[rows] * factors.reshape(-1, *[1] * (pixels.ndim - 1))
    return (total >> bits).clip(0, 255).astype(np.uint8) if in_integers else total


def _taps(
    length: int, count: int, filter: str, antialias: bool, real: Any
) -> tuple[NDArray[np.intp], NDArray[Any]]:
    """For each of `count` new rows, the old rows that it mixes and their weights: [count, taps]."""
    scale, radius = real(length) / real(count), 1 if filter == "bilinear" else 2
    centres = (np.arange(count) + 0.5)[:, None] * float(scale)
    if antialias:
        stretch, centres = max(scale, real(1)), centres.astype(real)
        reach = radius * stretch
        first = np.maximum((centres - reach + 0.5).astype(np.intp), 0)
        end = np.minimum((centres + reach + 0.5).astype(np.intp), length)
        sources = first + np.arange((end - first).max())
        distances = (sources.astype(real) - centres + 0.5) * (1 / stretch)
        weights = _filter(np.abs(distances), filter, -0.5) * (sources < end)
        return sources.clip(0, length - 1), weights / weights.sum(1, keepdims=True)
    centres = (centres - 0.5).astype(real)
    if filter == "bilinear":
        centres = np.maximum(centres, 0)
    sources = np.floor(centres).astype(np.intp) + np.arange(1 - radius, 1 + radius)
    weights = _filter(np.abs(sources.astype(real) - centres), filter, -0.75)
    sources = sources.clip(0, length - 1)
    if real is np.float64:
        # Taps past an edge land on its pixel. torch adds their weights before it rounds them.
        for tap in range(1, 2 * radius):
            repeats = sources[:, tap] == sources[:, tap - 1]
            weights[repeats, tap] += weights[repeats, tap - 1]
            weights[repeats, tap - 1] = 0
    return sources, weights


def _filter(x: NDArray[Any], filter: str, a: float) -> NDArray[Any]:
    """The weight at distance `x`. `a` is the parameter of Keys' cubic."""
    if filter == "bilinear":
        return np.maximum(1 - x, 0)
    near, far = ((a + 2) * x - (a + 3)) * x * x + 1, ((a * x - 5 * a) * x + 8 * a) * x - 4 * a
    return np.where(x < 1, near, far * (x < 2))
