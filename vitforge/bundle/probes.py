"""The probe images that a bundle stores for self-checks and timing."""

import numpy as np
import safetensors.numpy

from vitforge.bundle.reading import Bundle
from vitforge.data.preprocess import Pixels


def probe_images(bundle: Bundle, count: int | None = None) -> Pixels:
    """As the bundle's engines take them; repeated in turn to make `count`."""
    images = safetensors.numpy.load(bundle.read(bundle.require("probes")))["images"]
    return bundle.model.as_input(images[np.arange(count or len(images)) % len(images)])
