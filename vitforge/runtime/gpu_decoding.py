"""When JPEGs are decoded on the GPU: only where parity has passed through that decoder.

nvJPEG's pixels are near Pillow's but not equal, so the engine's own verdict does not cover them.
Its verdict is recorded under a target of its own, which names the decoder and its version.
"""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from importlib import metadata

from vitforge import host
from vitforge.bundle import Bundle, ModelSpec, ParityReport, Target
from vitforge.data import decoding
from vitforge.data.decoding import Encoded, ImageInput, read_header
from vitforge.data.preprocess import PICTURE_FILLS
from vitforge.engines.engine import Engine
from vitforge.engines.runner import Batch
from vitforge.errors import InputError, UnavailableError

log = logging.getLogger(__name__)

# Gives the engine's input for JPEGs that suit the GPU, or raises ImageError.
GpuDecoder = Callable[[Sequence[Encoded]], Batch]

SUFFIX = "+nvjpeg"
INTERPOLATIONS = ("bicubic", "bilinear")
# Larger pictures, and very long, thin ones, are left to Pillow.
MAX_PIXELS, MAX_ASPECT = 16_000_000, 4
_PURPOSE = "Decoding on the GPU"


def suits_gpu(source: ImageInput, max_pixels: int = decoding.MAX_PIXELS) -> bool:
    """Whether it is a whole, upright, grey or colour JPEG: the kind that both decoders agree on."""
    if not isinstance(source, Encoded) or not source.data.endswith(b"\xff\xd9"):
        return False
    image = read_header(source, max_pixels)
    return (
        (image.format, image.mode) in (("JPEG", "RGB"), ("JPEG", "L"))
        and image.width * image.height <= MAX_PIXELS
        and max(image.size) <= MAX_ASPECT * min(image.size)
        and decoding.orientation(image) == 1
    )


def decoder_versions() -> str:
    try:
        return ", ".join(f"{name} {metadata.version(name)}" for name in ("torchcodec", "torch"))
    except metadata.PackageNotFoundError as error:
        remedy = host.install_extra("nvjpeg")
        raise UnavailableError(f"{_PURPOSE} needs {error.name}. {remedy}") from error


def decoding_target(here: Target) -> Target:
    version = f"{here.version}; {decoder_versions()}"
    return replace(here, backend=here.backend + SUFFIX, version=version)


def is_gpu_decoded(report: ParityReport) -> bool:
    return report.target.backend.endswith(SUFFIX)


def open_decoder(model: ModelSpec, engine: Engine) -> GpuDecoder:
    recipe = model.preprocess
    if model.input != "uint8" or recipe.interpolation not in INTERPOLATIONS:
        raise InputError(f"{_PURPOSE} needs uint8 input, and bicubic or bilinear resizing.")
    # torchvision's antialiased filters are Pillow's, but for rounding.
    has_other_filters = recipe.resizer == "opencv" or recipe.antialias is False
    has_other_padding = recipe.pad_first or recipe.fill in PICTURE_FILLS
    if has_other_filters or has_other_padding or recipe.channels == "grey":
        raise InputError(
            f"{_PURPOSE} resizes as Pillow does, in colour, and then pads with a plain colour. "
            f"It cannot do this model's preprocessing: {recipe}."
        )
    host.require("torchcodec.decoders", _PURPOSE, host.install_extra("nvjpeg"))
    from vitforge.engines.cuda.jpeg import JpegDecoder  # imports torch

    return JpegDecoder(model.preprocess, f"cuda:{engine.gpu_index}")


def proven_decoder(bundle: Bundle, engine: Engine) -> GpuDecoder | None:
    """The GPU decoder, if `engine` has passed parity through it on this device and version."""
    manifest = bundle.manifest
    passes = (r for r in manifest.verdicts if is_gpu_decoded(r) and r.verdict == "pass")
    if not any(report.engine == engine.artifact.sha256 for report in passes):
        return None
    with suppress(UnavailableError):
        if manifest.verdict(engine.artifact, decoding_target(engine.here)) == "pass":
            log.info("Decoding JPEGs on cuda:%d.", engine.gpu_index)
            return open_decoder(bundle.model, engine)
    recheck = bundle.command("deploy", "--eval", "DIR", "--gpu-decode")
    log.warning(
        "Decoding on the CPU: the GPU's decoder has not passed as it is here. Run %s.", recheck
    )
    return None
