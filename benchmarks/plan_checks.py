"""Faults that a plan's launches show, and that running its graph on a CPU does not."""

from collections.abc import Sequence
from itertools import pairwise

from benchmarks.plan_reader import Launch

# The largest magnitude that each type holds.
_CODES = {"int8": 128, "fp8_e4m3": 448}
_SUMS = {"half": 65504, "int32": 2**31 - 1, "float": 3.4e38}


def eight_bit_products(launches: Sequence[Launch]) -> list[Launch]:
    """The launches that multiply two 8-bit tensors."""
    return [each for each in launches if sum(x.dtype in _CODES for x in each.reads) >= 2]


def overflowing_products(launches: Sequence[Launch]) -> list[Launch]:
    """The 8-bit products whose largest possible sum, before any scaling, its output cannot hold."""

    def can_overflow(product: Launch) -> bool:
        rows = next(x for x in product.reads if x.dtype in _CODES)  # [tokens, inputs]
        largest = rows.shape[-1] * _CODES[rows.dtype] ** 2
        return any(largest > _SUMS.get(x.dtype, 0) for x in product.writes)

    return list(filter(can_overflow, eight_bit_products(launches)))


def fused_attentions(launches: Sequence[Launch]) -> list[Launch]:
    """The launches that do both products of an attention, and the softmax between them."""
    return [each for each in launches if each.name.startswith("_gemm_mha")]


def copies_before_attention(launches: Sequence[Launch]) -> list[Launch]:
    """The launches just before a fused attention that are no product, and so only rearrange."""
    attentions = fused_attentions(launches)
    return [
        before
        for before, after in pairwise(launches)
        if after in attentions and before.kind == "function"
    ]
