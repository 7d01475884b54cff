"""Stream the statistics of each linear layer's input, in constant memory."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from vitforge.data.preprocess import Pixels

Layers = dict[str, nn.Linear]


class InputStatistics:
    """Each channel's range and mean, and the channels' covariance.

    `second_high` is what `high` would be without the one image that set it.
    """

    def __init__(self, width: int) -> None:
        self.images = self.tokens = 0
        self.low, self.high = torch.full([width], torch.inf), torch.full([width], -torch.inf)
        self.second_high = self.high.clone()
        self._origin, self._sum = torch.zeros(width), torch.zeros(width)
        self._products = torch.zeros(width, width)

    def add(self, tokens: Tensor) -> None:
        """Take in one image's [tokens, width]."""
        if not self.images:
            # Sums are taken about the first image's mean, or FP32 would lose the variance.
            self._origin = tokens.mean(0)
        self.images += 1
        self.tokens += len(tokens)
        peaks = tokens.amax(0)
        self.second_high = self.second_high.maximum(self.high.minimum(peaks))
        self.low, self.high = self.low.minimum(tokens.amin(0)), self.high.maximum(peaks)
        centred = tokens - self._origin
        self._sum += centred.sum(0)
        self._products.addmm_(centred.T, centred)

    @property
    def mean(self) -> Tensor:
        return self._origin + self._sum / self.tokens

    @property
    def covariance(self) -> Tensor:
        drift = self._sum / self.tokens
        return self._products / self.tokens - drift[:, None] * drift


@contextmanager
def watching(layers: Layers, see: Callable[[str, Tensor, Tensor], None]) -> Iterator[None]:
    """Call `see(name, input, output)` whenever one of `layers` runs."""

    def hook(name: str, _: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        see(name, inputs[0], output)

    with ExitStack() as hooks:
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_hook(partial(hook, name)))
        yield


def collect(
    model: nn.Module, layers: Layers, images: Iterable[Pixels]
) -> dict[str, InputStatistics]:
    """Images run one at a time, so the result cannot depend on how a caller batches them."""
    statistics = {name: InputStatistics(layer.in_features) for name, layer in layers.items()}
    with torch.no_grad(), watching(layers, lambda n, x, _: statistics[n].add(x.flatten(0, -2))):
        for image in images:
            model(torch.from_numpy(image)[None])
    return statistics
