"""Attention with its scores in registers: inside Swin's windows, or against pooled keys.

Queries arrive already scaled, as folding leaves them.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from vitforge.engines.fused.gpu.launching import Launch, Launcher, tilings, upload
from vitforge.engines.fused.program import PAD, WindowBlock

BIAS_TILE = 64


@dataclass(frozen=True)
class Windows:
    """A block's windows, over tokens that stay in row-major order.

    `tokens` [windows, N] names each window's tokens, with -1 for padding, whose q, k and v are
    `fill` [3C]. Windows come in at most four `kinds`, by their mask. `bias` is
    [kinds, heads, S, S] with S a multiple of BIAS_TILE, and -inf for the keys past N.
    """

    tokens: Tensor
    kinds: Tensor
    bias: Tensor
    fill: Tensor | None

    @classmethod
    def of(cls, block: WindowBlock, device: torch.device) -> "Windows":
        area = block.windows.shape[1]
        spare = -area % BIAS_TILE
        bias = upload(block.bias + block.masks[:, None], device)
        padded = torch.nn.functional.pad(bias, (0, spare, 0, spare))
        padded[..., area:] = -torch.inf
        fill = upload(block.fill, device).half() if PAD in block.windows else None
        return cls(upload(block.windows, device), upload(block.kinds, device), padded.half(), fill)


@triton.jit
def _members(tokens, window, places, COUNT: tl.constexpr):
    """The token at each place of a window, or of the whole sequence; -1 where there is none."""
    if tokens is None:
        found = tl.where(places < COUNT, places, -1)
    else:
        found = tl.load(tokens + window * COUNT + places, places < COUNT, -1)
    return found


@triton.jit
def _load_head(source, members, fill, channels, in_head, STRIDE: tl.constexpr):
    is_real = (members >= 0)[:, None]
    values = tl.load(source + members[:, None] * STRIDE + channels, is_real & in_head[None, :], 0.0)
    if fill is not None:
        values = tl.where(is_real, values, tl.load(fill + channels, in_head, 0.0)[None, :])
    return values


@triton.jit
def _attention(
    queries,
    keys_values,
    tokens,
    kinds,
    bias,
    fill,
    out,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    PADDED_HEAD: tl.constexpr,
    WINDOWS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    QUERY_TOKENS: tl.constexpr,
    KEY_TOKENS: tl.constexpr,
    QUERY_STRIDE: tl.constexpr,
    KEY_STRIDE: tl.constexpr,
    BIAS_SIDE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    WIDTH: tl.constexpr = HEADS * HEAD
    KEY_START: tl.constexpr = KEY_STRIDE - 2 * WIDTH  # a row ends with its key and its value
    BLOCKS: tl.constexpr = (QUERIES + BLOCK_M - 1) // BLOCK_M
    # Heads vary fastest: programs that run together then read whole rows between them.
    head, block = tl.program_id(0) % HEADS, tl.program_id(0) // HEADS % BLOCKS
    window = tl.program_id(0) // (HEADS * BLOCKS) % WINDOWS
    image = (tl.program_id(0) // (HEADS * BLOCKS * WINDOWS)).to(tl.int64)
    keys_values += image * KEY_TOKENS * KEY_STRIDE

    in_head = tl.arange(0, PADDED_HEAD) < HEAD
    channels = head * HEAD + tl.arange(0, PADDED_HEAD)
    places = block * BLOCK_M + tl.arange(0, BLOCK_M)
    asking = _members(tokens, window, places, QUERIES)
    q = _load_head(
        queries + image * QUERY_TOKENS * QUERY_STRIDE, asking, None, channels, in_head, QUERY_STRIDE
    )

    # Softmax is kept running across blocks of keys. 49 keys are a single block.
    peak = tl.full((BLOCK_M,), -float("inf"), tl.float32)
    weight_sum = tl.zeros((BLOCK_M,), tl.float32)
    mixed = tl.zeros((BLOCK_M, PADDED_HEAD), tl.float32)
    for start in range(0, KEYS, BLOCK_N):
        key_places = start + tl.arange(0, BLOCK_N)
        members = _members(tokens, window, key_places, KEYS)
        k = _load_head(keys_values, members, fill, KEY_START + channels, in_head, KEY_STRIDE)
        v = _load_head(
            keys_values, members, fill, KEY_START + WIDTH + channels, in_head, KEY_STRIDE
        )
        scores = tl.dot(q, tl.trans(k))
        if bias is None:
            scores = tl.where(key_places[None, :] < KEYS, scores, -float("inf"))
        else:
            table = bias + (tl.load(kinds + window) * HEADS + head) * BIAS_SIDE * BIAS_SIDE
            scores += tl.load(table + places[:, None] * BIAS_SIDE + key_places).to(tl.float32)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        weight_sum = weight_sum * fade + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(tl.float16), v, mixed * fade[:, None])
        peak = new_peak

    offsets = (image * QUERY_TOKENS + asking)[:, None] * WIDTH + channels
    tl.store(out + offsets, mixed / weight_sum[:, None], (asking >= 0)[:, None] & in_head[None, :])


def window_attention(launch: Launcher, qkv: Tensor, windows: Windows, heads: int) -> Tensor:
    """[B, L, 3C] -> [B, L, C], reading and writing each token where it lies."""
    return _attend(launch, qkv, qkv, qkv.shape[-1] // 3, heads, windows)


def pooled_attention(launch: Launcher, queries: Tensor, keys_values: Tensor, heads: int) -> Tensor:
    """[B, H, W, C] against [B, h, w, 2C]."""
    return _attend(launch, queries, keys_values, queries.shape[-1], heads, None)


def _attend(
    launch: Launcher,
    queries: Tensor,
    keys_values: Tensor,
    width: int,
    heads: int,
    windows: Windows | None,
) -> Tensor:
    out = queries.new_empty((*queries.shape[:-1], width))
    query_tokens, key_tokens = (x[0].numel() // x.shape[-1] for x in (queries, keys_values))
    if windows is None:
        layout: tuple[Tensor | None, ...] = (None,) * 4
        count, asking, answering = 1, query_tokens, key_tokens
        choices = tilings("MN", (64, 64, 4, 2), (128, 64, 4, 2), (128, 64, 8, 2))
    else:
        layout = (windows.tokens, windows.kinds, windows.bias, windows.fill)
        count, asking = windows.tokens.shape
        answering = asking
        choices = tilings("MN", (64, 64, 4, 2), (64, 32, 4, 2), (32, 64, 2, 2), (16, 16, 1, 3))
    launch(
        Launch(
            _attention,
            (queries, keys_values, *layout, out),
            {
                "HEADS": heads,
                "HEAD": width // heads,
                "PADDED_HEAD": max(16, triton.next_power_of_2(width // heads)),
                "WINDOWS": count,
                "QUERIES": asking,
                "KEYS": answering,
                "QUERY_TOKENS": query_tokens,
                "KEY_TOKENS": key_tokens,
                "QUERY_STRIDE": queries.shape[-1],
                "KEY_STRIDE": keys_values.shape[-1],
                "BIAS_SIDE": windows and windows.bias.shape[-1],
            },
            len(out),
            lambda tiling: len(out) * count * triton.cdiv(asking, tiling["BLOCK_M"]) * heads,
            choices,
            outputs=(out,),
            flops=4 * len(out) * count * asking * answering * width,
        )
    )
    return out
