"""One image's prediction as lines for a terminal."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from vitforge.options import TOP_K
from vitforge.progress import printable
from vitforge.service.offline.rows import Row

_VALUES_SHOWN = 6


def describe(row: Row, top_k: int | None) -> Iterator[str]:
    if row.outputs is not None:
        yield from (f"{printable(name)} {_brief(values)}" for name, values in row.outputs.items())
    elif row.values is not None and row.labels:
        for value, name in zip(row.values, row.labels, strict=True):
            yield f"{value:12.7g}  {printable(name)}"
    elif row.values is not None:
        yield f"embedding {_brief(row.values)}"
    else:
        yield from _classes(row, top_k)


def _classes(row: Row, top_k: int | None) -> Iterator[str]:
    """A multi-label model's positives are marked, and all shown unless `top_k` was given."""
    shares = row.probabilities or row.shares or []
    classes = list(zip(shares, row.indices or [], row.labels or [], strict=True))
    if row.positives is not None and top_k is None:
        classes = sorted(classes, key=lambda each: -each[0])[: max(TOP_K, len(row.positives))]
    for rank, (share, index, label) in enumerate(classes):
        decision = (
            "" if row.positives is None else "yes  " if rank < len(row.positives) else "no   "
        )
        yield f"{share:6.1%}  {index:>5}  {decision}{printable(label)}"


def _brief(values: Any) -> str:
    flat = np.ravel(values)
    shown = " ".join(f"{value:.5g}" for value in flat[:_VALUES_SHOWN])
    more = " ... (--json has all)" if len(flat) > _VALUES_SHOWN else ""
    return f"{list(np.shape(values))}: {shown}{more}"
