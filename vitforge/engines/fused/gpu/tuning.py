"""Choose each launch's tiling by checking and timing them all, once, when the engine is built."""

import logging
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from triton.errors import TritonError

from vitforge.engines.cuda.lanes import batch_buckets
from vitforge.engines.fused.gpu.launching import Launch, Launcher, Tiling
from vitforge.engines.fused.gpu.network import Network
from vitforge.errors import EngineError
from vitforge.progress import track

log = logging.getLogger(__name__)

Choices = dict[str, Tiling]
Clock = Callable[[Callable[[], None]], float]

# How far apart two tilings' rows may be, relative to their size. Tilings add in different orders,
# so a value may round to its neighbour, which is a coarse step in 8 bits.
TOLERANCES = {torch.float8_e4m3fn: 0.125, torch.int8: 0.03}
FLOAT_TOLERANCE = 0.01


def tune(network: Network, images: Tensor, seconds_for: Clock) -> Choices:
    """The fastest sound tiling of every launch, for each bucket up to the size of `images`."""
    choices: Choices = {}

    def choose_and_run(launch: Launch) -> None:
        if launch.key not in choices:
            sound = agreeing_tilings(launch)
            choices[launch.key] = min(sound, key=lambda t: seconds_for(partial(launch.run, t)))
            log.debug("Tuned %s.", launch.key)
        launch.run(choices[launch.key])

    buckets = batch_buckets(len(images))
    with torch.no_grad():
        for size in track(buckets, "Tuning kernels", len(buckets)):
            network(choose_and_run, images[:size])
    return choices


def agreeing_tilings(launch: Launch) -> list[Tiling]:
    """The largest set of tilings that give the same outputs: Triton miscompiles some silently.

    A tie goes to the earlier tiling. The self-check then compares the whole engine with its graph.
    """
    groups: list[tuple[list[Tensor], list[Tiling]]] = []
    ran, refusal = [], None
    for tiling in launch.tilings:
        for output in launch.outputs:
            # NaN in every float type. A tiling that skipped a row would otherwise inherit it.
            output.view(torch.uint8).fill_(0xFF)
        try:
            launch.run(tiling)
        except TritonError as error:  # it needs too much of this GPU, or does not compile for it
            refusal = error
            continue
        ran.append(tiling)
        for expected, members in groups:
            if all(map(_is_close, launch.outputs, expected)):
                members.append(tiling)
                break
        else:
            if all(output.float().isfinite().all() for output in launch.outputs):
                groups.append(([output.clone() for output in launch.outputs], [tiling]))
    if not groups:
        why = "gives values that are not finite" if ran else f"does not fit this GPU ({refusal})"
        raise EngineError(f"{launch.variant} {why}. Use another backend.")
    sound = max((members for _, members in groups), key=len)
    for tiling in ran:
        if tiling not in sound:
            log.warning("%s is wrong as %s, which is left out.", launch.key, tiling or "cuBLAS")
    return sound


def replaying(choices: Choices) -> Launcher:
    return lambda launch: launch.run(chosen_tiling(choices, launch))


def chosen_tiling(choices: Choices, launch: Launch) -> Tiling:
    if choices.get(launch.key) not in launch.tilings:
        raise EngineError(f"The engine has no tuning for {launch.key}. Run `vitforge build`.")
    return choices[launch.key]


def _is_close(found: Tensor, expected: Tensor) -> bool:
    """Row by row, so that one wrong token in a large batch is not averaged away."""
    width = expected.shape[-1] if expected.dim() > 1 else 1
    rows, expected_rows = (x.float().reshape(-1, width) for x in (found, expected))
    sizes = expected_rows.norm(dim=1)
    # The floor is for a row that is nearly zero, where rounding alone is a large part of it.
    limits = TOLERANCES.get(expected.dtype, FLOAT_TOLERANCE) * sizes.clamp(min=sizes.mean() / 10)
    return bool(((rows - expected_rows).norm(dim=1) <= limits).all())
