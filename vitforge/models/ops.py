"""The coarse operations that every family is written over.

Their plain-torch form is what gets exported, so each reshape leaves the batch to a leading -1:
that keeps the graph's batch dynamic with no shape arithmetic.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def take_tokens(tokens: Tensor, index: Tensor, is_pad: Tensor | None, fill: Tensor) -> Tensor:
    """Gather [B, L, C] tokens by `index` [M]; rows marked in `is_pad` [M, 1] become `fill` [C]."""
    taken = tokens.index_select(1, index)
    return taken if is_pad is None else torch.where(is_pad, fill, taken)


def window_attention(qkv: Tensor, bias: Tensor, heads: int, scale: float) -> Tensor:
    """Attend inside consecutive runs of N tokens: [B, L, 3C] -> [B, L, C].

    `bias` is [1, heads, N, N] when all windows share it, else [1, windows * heads, N, N].
    """
    length, width = qkv.shape[1], qkv.shape[2] // 3
    groups, area, head_size = bias.shape[1], bias.shape[2], width // heads
    q, k, v = qkv.reshape(-1, area, 3 * heads, head_size).permute(0, 2, 1, 3).chunk(3, dim=1)
    # Windows join the head axis, where a constant bias can broadcast over any batch.
    q, k, v = (part.reshape(-1, groups, area, head_size) for part in (q, k, v))
    mixed = F.scaled_dot_product_attention(q, k, v, attn_mask=bias.to(q.dtype), scale=scale)
    return mixed.reshape(-1, heads, area, head_size).permute(0, 2, 1, 3).reshape(-1, length, width)


def pooled_attention(queries: Tensor, keys_values: Tensor, heads: int, scale: float) -> Tensor:
    """Attend from a map [B, H, W, C] to a smaller one [B, h, w, 2C]."""
    _, rows, columns, width = queries.shape
    key_count, head_size = keys_values.shape[1] * keys_values.shape[2], width // heads
    q = queries.reshape(-1, rows * columns, heads, head_size).permute(0, 2, 1, 3)
    k, v = keys_values.reshape(-1, key_count, 2 * heads, head_size).permute(0, 2, 1, 3).chunk(2, 1)
    mixed = F.scaled_dot_product_attention(q, k, v, scale=scale)
    return mixed.permute(0, 2, 1, 3).reshape(-1, rows, columns, width)


def convolve(conv: nn.Conv2d, feature_map: Tensor) -> Tensor:
    """Apply `conv` to a channels-last map [B, H, W, C]."""
    return conv(feature_map.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def adaptive_pool(feature_map: Tensor, bins: int) -> Tensor:
    """Exact adaptive average pooling, [B, H, W, C] -> [B, bins, bins, C]."""
    _, rows, columns, width = feature_map.shape
    if rows == columns == bins:
        return feature_map
    if rows % bins == 0 and columns % bins == 0:
        kernel = (rows // bins, columns // bins)
        return F.avg_pool2d(feature_map.permute(0, 3, 1, 2), kernel).permute(0, 2, 3, 1)
    # Bins overlap and differ in size, which ONNX's AveragePool cannot express.
    by_row = pooling_matrix(rows, bins, feature_map.device).to(feature_map.dtype)
    by_column = pooling_matrix(columns, bins, feature_map.device).to(feature_map.dtype)
    pooled = by_row.matmul(feature_map.reshape(-1, rows, columns * width))
    return by_column.matmul(pooled.reshape(-1, bins, columns, width))


def pooling_matrix(length: int, bins: int, device: torch.device) -> Tensor:
    """[bins, length]; bin i spans floor(i * length / bins) to ceil((i + 1) * length / bins)."""
    position, bin_ = torch.arange(length, device=device), torch.arange(bins, device=device)[:, None]
    inside = ((position + 1) * bins > bin_ * length) & (position * bins < (bin_ + 1) * length)
    return inside.double() / inside.sum(1, keepdim=True)


def drop_path(branch: Tensor, rate: float, training: bool) -> Tensor:
    """Stochastic depth: drop the residual branch of whole samples."""
    if not training or rate == 0:
        return branch
    keep = branch.new_ones(branch.shape[0], *[1] * (branch.ndim - 1))
    return branch * F.dropout(keep, rate)
