"""Each layer's share of the INT8 logit error, and which layers therefore stay in float."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from vitforge.calibration.statistics import Layers, watching
from vitforge.data.preprocess import Pixels
from vitforge.models.pixels import PixelModel

# By name, what each layer computes in one of its 8-bit forms.
Simulated = Mapping[str, Callable[[Tensor], Tensor]]


def squared_errors(
    model: PixelModel,
    layers: Layers,
    forms: Sequence[Simulated],
    images: Iterable[Pixels],
) -> list[dict[str, float]]:
    """For each form, each layer's squared logit error alone, by one backward pass per image.

    The logits are projected on random signs, which keeps their squared length on average. A layer
    moves that projection by its output error times its gradient; tokens count as independent.
    """
    signs = torch.Generator().manual_seed(0)
    totals, reference = [dict.fromkeys(layers, 0.0) for _ in forms], 0.0
    seen: dict[str, tuple[Tensor, Tensor]] = {}
    with torch.enable_grad(), watching(layers, lambda name, *io: seen.update({name: io})):
        for image in images:
            logits = _flat(model(torch.from_numpy(image)[None].float().requires_grad_()))
            direction = torch.randint(2, logits.shape, generator=signs) * 2.0 - 1
            gradients = torch.autograd.grad(logits, [y for _, y in seen.values()], direction)
            reference += float(logits.detach().square().sum())
            for (name, (x, y)), gradient in zip(seen.items(), gradients, strict=True):
                for form, sums in zip(forms, totals, strict=True):
                    error = form[name](x.detach()) - y.detach()
                    sums[name] += float((error * gradient).sum(-1).square().sum())
    return [{name: sum_ / max(reference, 1e-30) for name, sum_ in x.items()} for x in totals]


def _flat(result: Tensor | tuple[Tensor, ...]) -> Tensor:
    """A pyramid's maps are each judged by their own relative error, so each weighs the same."""
    if isinstance(result, Tensor):
        return result
    return torch.cat([(part / part.detach().norm()).flatten() for part in result])


def float_layers(errors: dict[str, float], costs: dict[str, int], budget: float) -> set[str]:
    """The layers to leave in float to meet the budget, at a small cost in multiply-adds."""
    excess = sum(errors.values()) - budget**2
    chosen = []
    for name in sorted(errors, key=lambda name: errors[name] / costs[name], reverse=True):
        if excess <= 0:
            break
        chosen.append(name)
        excess -= errors[name]
    # The last one taken may have made some of the earlier ones unnecessary.
    for name in sorted(chosen, key=costs.__getitem__, reverse=True):
        if excess + errors[name] <= 0:
            chosen.remove(name)
            excess += errors[name]
    return set(chosen)
