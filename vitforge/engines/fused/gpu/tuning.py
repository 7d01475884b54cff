"""Choose each launch's tiling by timing them all, once, when the engine is built."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from vitforge.engines.fused.gpu.launching import Launch, Launcher, Tiling
from vitforge.engines.fused.gpu.network import Network
from vitforge.errors import EngineError
from vitforge.progress import track

Choices = dict[str, Tiling]
Clock = Callable[[Callable[[], None]], float]


def batch_buckets(max_batch: int) -> list[int]:
    """1, 2, 3, 4, 6, 8, 12, ...: a batch runs in the next one up, at most half as large again."""
    sizes = {size << power for size in (1, 3) for power in range(max_batch.bit_length())}
    return sorted({size for size in sizes if size < max_batch} | {max_batch})


def tune(network: Network, images: Tensor, seconds_for: Clock) -> Choices:
    """The fastest tiling of every launch, for each bucket up to the size of `images`."""
    choices: Choices = {}

    def cost(launch: Launch, tiling: Tiling) -> float:
        try:
            return seconds_for(partial(launch.run, tiling))
        except OutOfResources:
            return float("inf")

    def choose_and_run(launch: Launch) -> None:
        if launch.key not in choices:
            costs = [cost(launch, tiling) for tiling in launch.tilings]
            if min(costs) == float("inf"):
                raise EngineError(f"{launch.variant} does not fit this GPU. Use another backend.")
            choices[launch.key] = launch.tilings[costs.index(min(costs))]
        launch.run(choices[launch.key])

    buckets = batch_buckets(len(images))
    with torch.no_grad():
        for size in track(buckets, "Tuning kernels", len(buckets)):
            network(choose_and_run, images[:size])
    return choices


def replaying(choices: Choices) -> Launcher:
    def launch_as_tuned(launch: Launch) -> None:
        if choices.get(launch.key) not in launch.tilings:
            raise EngineError(f"The engine has no tuning for {launch.key}. Run `vitforge build`.")
        launch.run(choices[launch.key])

    return launch_as_tuned
