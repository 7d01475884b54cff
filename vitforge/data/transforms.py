"""Call a user's own validation transform, whichever library it is from."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from vitforge.errors import InputError

Transform = Callable[[Any], Any]


def apply_transform(transform: Transform, image: Image.Image) -> NDArray[np.float32]:
    """The model's input for an RGB picture, as [3, H, W]. One channel is given three times."""
    libraries = {kind.__module__.partition(".")[0] for kind in type(transform).__mro__}
    try:
        if "albumentations" in libraries:
            result = transform(image=np.array(image))  # type: ignore[call-arg]
        else:
            result = transform(image.copy())
    except Exception as error:  # this is the user's code, which may raise anything
        raise InputError(
            f"The transform cannot be called on a PIL image ({type(error).__name__}: {error}). "
            "Wrap it in a function that takes an RGB PIL image and returns the model's input."
        ) from error
    values = _array_in(result)
    if values.ndim == 4 and len(values) == 1:
        values = values[0]
    if values.ndim == 2:
        values = values[None]
    elif values.ndim == 3 and values.shape[2] in (1, 3):
        values = values.transpose(2, 0, 1)
    if values.ndim != 3 or len(values) not in (1, 3):
        raise InputError(
            f"The transform returns shape {list(values.shape)}, and a model's input for one "
            "picture is [3, H, W] or [1, H, W]. Give the transform that makes that."
        )
    return np.broadcast_to(values, (3, *values.shape[1:]))


def _array_in(result: Any) -> NDArray[np.float32]:
    if isinstance(result, Mapping):  # transformers' key, and albumentations'
        result = result.get("pixel_values", result.get("image"))
    if isinstance(result, list | tuple) and len(result) == 1:
        result = result[0]
    if hasattr(result, "detach"):
        result = result.detach().cpu().float().numpy()
    if not isinstance(result, np.ndarray):
        raise InputError(
            f"The transform returns a {type(result).__name__}, and not the model's input. "
            "Give all of it, with its ToTensor and Normalize."
        )
    return result.astype(np.float32)
