"""Scale samples of more than 8 bits down to 8. Pillow's own conversion would clip them at 255."""

import re
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL.ExifTags import Base as Tag

from vitforge.data.image_readers import WHITE_IS_ZERO

BIT_DEPTHS = range(8, 17)
# Cameras and scanners store up to this many bits, unscaled, in a 16-bit file.
_MOST_UNSCALED_BITS = 14
_PLANES = 2
# Pillow's names for the layouts of 16-bit colour, which end in their byte order.
_DEEP_COLOUR = re.compile(r"(RGB[AX]?|LA);16([BLN])")


def load_eight_bit(
    image: Image.Image, bit_depth: int | None, reopen: Callable[[], Any] | None
) -> Image.Image:
    """Decode `image`. `bit_depth` is how many bits a 16-bit file uses; `reopen` opens it again."""
    tags = getattr(image, "tag_v2", {})
    layout = _layout(image)
    # Pillow garbles 16-bit planes unless they are compressed, and never gives their low bytes.
    if (
        image.mode in ("RGB", "RGBA", "CMYK")
        and tags.get(Tag.PlanarConfiguration) == _PLANES
        and 16 in tags.get(Tag.BitsPerSample, ())
        and (image.info.get("compression") == "raw" or bit_depth not in (None, 16))
    ):
        raise ValueError("its 16-bit colours are in separate planes. Save it interleaved.")
    if reopen and image.format == "PPM" and layout == ("RGB", 65535):
        return Image.fromarray(_scaled(_ppm_samples(reopen()), bit_depth))
    if reopen and (deep := _DEEP_COLOUR.fullmatch(str(layout[0]))):
        pixels = np.array(image)
        samples = pixels[..., :3].astype(np.uint16) << 8 | _low_bytes(reopen(), *deep.groups())
        pixels[..., :3] = _scaled(samples, bit_depth)
        return Image.fromarray(pixels)
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        if image.format == "PPM" and layout[-1] not in ("I;16B", 65535):
            bit_depth = 16  # the file declares its own maximum, which Pillow scales to 65535
        elif tags.get(Tag.BitsPerSample) == (12,):
            bit_depth = 12
        pixels = _scaled(np.asarray(image), bit_depth)
        is_inverted = tags.get(Tag.PhotometricInterpretation) == WHITE_IS_ZERO
        return Image.fromarray(255 - pixels if is_inverted else pixels)
    if image.mode in ("I", "F"):
        raise ValueError(
            "its signed or 32-bit samples have no fixed range. Save it with 8 or 16 unsigned bits."
        )
    image.load()
    return image


def _scaled(samples: NDArray[Any], bit_depth: int | None) -> NDArray[np.uint8]:
    peak = int(samples.max())
    if bit_depth is None and 0 < peak.bit_length() <= _MOST_UNSCALED_BITS:
        raise ValueError(
            f"its 16-bit samples reach only {peak:,} of 65,535, so it either uses fewer bits or is "
            "nearly black. Export the bundle with --bit-depth N, such as 12, or 16 if it is dark."
        )
    if peak.bit_length() > (bits := bit_depth or 16):
        raise ValueError(
            f"its samples reach {peak:,}, which {bits} bits cannot hold. "
            "Export the bundle with a larger --bit-depth."
        )
    return (samples >> (bits - 8)).astype(np.uint8)


def _layout(image: Image.Image) -> tuple[Any, ...]:
    """The arguments of Pillow's decoder, which start with its name for the layout of a pixel."""
    tiles = getattr(image, "tile", None)
    arguments = tiles[0][3] if tiles else None
    return arguments if isinstance(arguments, tuple) and arguments else (arguments,)


def _low_bytes(image: Any, bands: str, byte_order: str) -> NDArray[np.uint8]:
    """Pillow keeps the high byte of 16-bit colour. In the other byte order, it keeps the low."""
    is_big_endian = byte_order == "B" or (byte_order == "N" and sys.byteorder == "big")
    # Grey with alpha has no other order, but read as RGBA its low byte is the green one.
    layout = "RGBA" if bands == "LA" else f"{bands};16{'L' if is_big_endian else 'B'}"
    image.tile = [
        tile._replace(args=layout if isinstance(tile.args, str) else (layout, *tile.args[1:]))
        for tile in image.tile
    ]
    return np.asarray(image)[..., slice(1, 2) if bands == "LA" else slice(3)]


def _ppm_samples(image: Any) -> NDArray[np.uint16]:
    """A 16-bit colour PPM's samples, which Pillow would round to 8 bits."""
    decoder, _, start, _ = image.tile[0]
    image.fp.seek(start)
    data, count = image.fp.read(), image.height * image.width * 3
    if decoder == "ppm_plain":
        samples = np.array(re.sub(rb"#.*", b"", data).split()[:count], np.uint16)
    else:
        samples = np.frombuffer(data, ">u2", count)
    return samples.reshape(image.height, image.width, 3)
