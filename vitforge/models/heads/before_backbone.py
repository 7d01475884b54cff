"""Follow what a module does to an image before its backbone sees it.

Normalising, swapping red and blue, and repeating a grey channel are all one matrix and one shift
for each pixel. That folds into the stem's weights. Anything else is refused.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from vitforge.errors import InputError
from vitforge.models.family import Tensors
from vitforge.models.heads.live import LiveModule
from vitforge.models.stem import STEM_WEIGHT, with_input_mix

_TOLERANCE = 1e-5
# A library may pad the image to whole patches before its stem.
_MOST_PADDING = 3


class _StemReached(BaseException):
    """Ends a forward pass early. It is no Exception, so that the module's code cannot catch it."""


def with_live_input(tensors: Tensors, live: LiveModule, example: Tensor) -> Tensors:
    """The backbone's `tensors`, changed to take what `live` takes."""
    seen, (height, width) = _stem_input(live, tensors[STEM_WEIGHT], example), example.shape[2:]
    padding = (seen.shape[2] - height, seen.shape[3] - width)
    if len(seen) != len(example) or not all(0 <= extra <= _MOST_PADDING for extra in padding):
        raise _refusal(f"turns images of shape {list(example.shape)} into {list(seen.shape)}")
    seen = seen[..., :height, :width]
    if torch.equal(seen, example):
        return tensors
    pixels, wanted = (x.movedim(1, -1).flatten(0, 2).double() for x in (example, seen))
    pixels = nn.functional.pad(pixels, (0, 1), value=1)
    solution = torch.linalg.solve(pixels.T @ pixels, pixels.T @ wanted)
    if not (pixels @ solution - wanted).norm() <= _TOLERANCE * wanted.norm():
        raise _refusal("changes the image by more than scaling and mixing its colours")
    return with_input_mix(tensors, solution[:3].T, solution[3])


def _stem_input(live: LiveModule, weight: Tensor, example: Tensor) -> Tensor:
    try:
        with _stopping_at(live, weight.to("cpu", torch.float32)):
            live(example.clone())
    except _StemReached as reached:
        return reached.args[0]
    raise InputError(
        f"The {type(live.module).__name__} holds a backbone that its forward does not call. If it "
        "holds several, as with an EMA copy, give a module with only the one that it uses."
    )


@contextmanager
def _stopping_at(live: LiveModule, weight: Tensor) -> Iterator[None]:
    def stop(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        raise _StemReached(inputs[0])

    with ExitStack() as hooks:
        for layer in live.modules():
            if isinstance(layer, nn.Conv2d) and torch.equal(layer.weight, weight):
                hooks.enter_context(layer.register_forward_pre_hook(stop))
        yield


def _refusal(what: str) -> InputError:
    return InputError(
        f"Before its backbone, the module {what}, which an engine cannot follow. Give the module "
        "without that step, and state the resizing with transform= or --preprocess."
    )
