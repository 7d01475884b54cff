"""Cut each step of a program into chains of kernel calls, sized for a core's cache."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from vitforge.engines.fused.cpu.chains import Chain, Codes, PackedKeys
from vitforge.engines.fused.cpu.kernels.interpreter import WORKSPACE
from vitforge.engines.fused.cpu.kernels.simd import LANES, TILE_ROWS
from vitforge.engines.fused.cpu.memory import Region, Rows, round_up
from vitforge.engines.fused.cpu.packing import Packer
from vitforge.engines.fused.cpu.schedule import Schedule
from vitforge.engines.fused.program import (
    PAD,
    Array,
    Convolution,
    CosineBlock,
    Head,
    MapOutput,
    Merge,
    Norm,
    PooledBlock,
    Pooling,
    PostNormMerge,
    Program,
    Shape,
    WindowBlock,
    Windowed,
)

# A chain takes at least this many tokens. With fewer, it would wait for its weights to arrive from
# the L3 cache; with many more, its own values would leave the L2.
CHAIN_TOKENS = 49
# A thread's band of the MLP repeats the rows that border it, so bands are no thinner than this.
_BAND_ROWS = 7
# An MLP whose layers each have no more weights than this keeps them in the L2 cache.
_NARROW_WEIGHTS = 128 * 512


class Plan:
    """How `threads` threads run one image. Its results do not depend on their number.

    The image goes to `input`, channels last: as bytes if `takes_bytes`, and else normalised.
    `outputs` has each output's rows of tokens. All of these lie in the workspace.
    """

    def __init__(self, program: Program, packer: Packer, threads: int, takes_bytes: bool) -> None:
        self.schedule, self.workspace = Schedule(threads), Region(WORKSPACE)
        self.outputs: list[Rows] = []
        self._packer, self._maps = packer, defaultdict[Shape, list[Rows]](list)
        x = self._stem(program, takes_bytes)
        for step, shape in program.steps_with_shapes():
            match step:
                case Convolution():
                    x = self._convolve(step, x, shape)
                case Merge():
                    x = self._merge(step, x, shape)
                case PostNormMerge():
                    x = self._project_patches(step, x, step.order, step.shape_after(shape), x)
                case WindowBlock() | CosineBlock():
                    self._window_block(step, x)
                case PooledBlock():
                    x = self._pooled_block(step, x, shape)
                case Norm():
                    self._normalise(step, x, x)
                case Head():
                    self._head(step, x, shape)
                case MapOutput():
                    self._map_output(step, x)

    def _stem(self, program: Program, takes_bytes: bool) -> Rows:
        (height, width), stem, padded = program.size, program.stem, program.padded_image
        # The image lies on a canvas whose margins stay zero, so that a row of a patch is one run.
        columns = round_up(padded.columns + 2 * stem.padding + LANES, LANES)
        rows = padded.rows + 2 * stem.padding
        canvas = self.workspace.reserve(12 * rows * columns)
        corner = canvas + 12 * stem.padding * (columns + 1)
        self.input = Rows(corner, 12 * columns, height, 3 * width)
        if takes_bytes:
            pixels = Rows(self.workspace.reserve(3 * height * width), 3 * width, height, 3 * width)
            offset, gain = np.tile(program.colours, width)
            chain, affine = Chain(self._packer), np.stack([gain, -offset * gain])
            chain.widen_pixels(pixels, self._packer.by_vectors(affine), self.input)
            self.schedule.add([chain])
            self.input = pixels

        shape = stem.shape_after(padded)
        tops, lefts = (stem.stride * np.arange(count) for count in shape[:2])
        starts = (tops[:, None] * columns + lefts).reshape(-1, 1)
        runs = Rows(canvas, 12, rows * columns, 3 * stem.side)
        return self._project_patches(stem, runs, starts + columns * np.arange(stem.side), shape)

    def _convolve(self, step: Convolution, x: Rows, shape: Shape) -> Rows:
        tokens = np.arange(shape.tokens).reshape(shape[:2])
        tokens = np.pad(tokens, step.padding, constant_values=PAD)
        patches = np.lib.stride_tricks.sliding_window_view(tokens, (step.side, step.side))
        table = patches[:: step.stride, :: step.stride].reshape(-1, step.side**2)
        return self._project_patches(step, x, table, step.shape_after(shape), x)

    def _project_patches(
        self,
        step: Convolution | PostNormMerge,
        source: Rows,
        table: Array,
        shape: Shape,
        *in_use: Rows,
    ) -> Rows:
        out, chains = self._map(shape, *in_use), []
        for chain, span in self._spans(shape.tokens):
            projected = chain.product(chain.quantise(chain.gather(source, table[span]), step.layer))
            chain.normalise(projected, step.norm, out[span])
            chains.append(chain)
        self.schedule.add(chains)
        return out

    def _merge(self, step: Merge, x: Rows, shape: Shape) -> Rows:
        out, chains = self._map(step.shape_after(shape), x), []
        for chain, span in self._spans(out.count):
            joined = chain.gather(x, step.order[span])
            chain.product(chain.quantise(joined, step.layer, step.eps), out[span])
            chains.append(chain)
        self.schedule.add(chains)
        return out

    def _normalise(self, norm: Norm, x: Rows, out: Rows) -> None:
        chain = Chain(self._packer)
        chain.normalise(x, norm, out)
        self.schedule.add([chain])

    def _window_block(self, block: WindowBlock | CosineBlock, x: Rows) -> None:
        """In place. Padding takes part in attention, but is left out of the products."""
        bias = self._packer.scores(block.bias)
        masks = [self._packer.scores(mask[None]) for mask in block.masks]
        fill = self._packer.by_vectors(block.fill[None])
        area, chains = block.windows.shape[1], []
        if isinstance(block, CosineBlock):
            eps, scales, norms = 0.0, block.scales, (block.attention_norm, block.mlp_norm)
        else:
            eps, scales, norms = block.eps, None, None
        for group in _window_groups(block.windows):
            chain, members = Chain(self._packer), block.windows[group].ravel()
            (places,) = np.nonzero(members != PAD)
            tokens = members[places]
            codes = chain.quantise(x, block.qkv, eps, tokens)
            qkv = chain.slab.rows(len(members), 3 * x.width)
            if len(places) < len(members):
                chain.fill(fill, qkv)
            chain.product(codes, qkv, places)
            for number, kind in enumerate(block.kinds[group]):
                queries, keys, values = qkv[number * area : (number + 1) * area].split(3)
                packed = chain.pack_keys(keys, values, block.heads, chain.slab, scales)
                chain.attend(queries, packed, queries, (bias, masks[kind]))
            codes = chain.quantise(qkv.split(3)[0], block.proj, order=places)
            # The queries' rows are in the cache, and no longer needed.
            _add_product(chain, codes, x, tokens, norms and norms[0], qkv.split(3)[0])
            _add_mlp(chain, block, x, tokens, eps, norms and norms[1])
            chains.append(chain)
        self.schedule.add(chains)

    def _pooled_block(self, block: PooledBlock, x: Rows, shape: Shape) -> Rows:
        if block.lpm:
            out, chains = self._map(shape, x), []
            for chain, strip, span in self._strips(shape):
                chain.add_local_branch(x, shape, strip, block.lpm, x[span], out[span])
                chains.append(chain)
            self.schedule.add(chains)
            x = out
        return self._convolutional_mlp(block, self._add_attention(block, x, shape), shape)

    def _add_attention(self, block: PooledBlock, x: Rows, shape: Shape) -> Rows:
        source = x
        if block.norm_first:
            self._normalise(block.norm, x, source := self._map(shape, x))
        keys = self._pooled_keys(block, source, shape)
        # A strip reads only its own tokens, unless it is filtered, so it can be replaced in place.
        out, chains = self._map(shape, x, source) if block.sif else x, []
        for chain, strip, span in self._strips(shape):
            queries = chain.product(chain.quantise(source[span], block.q))
            chain.attend(queries, keys, queries)
            codes = chain.quantise(queries, block.proj)
            if block.norm_first:
                chain.product(codes, out[span], residual=x[span])
            else:
                chain.normalise(
                    chain.product(codes, queries), block.norm, out[span], addend=x[span]
                )
            if block.sif:
                chain.add_local_branch(x, shape, strip, block.sif, out[span], out[span])
            chains.append(chain)
        self.schedule.add(chains)
        return out

    def _pooled_keys(self, block: PooledBlock, x: Rows, shape: Shape) -> PackedKeys:
        chain, reduce = Chain(self._packer), block.reduce
        if isinstance(reduce, Convolution):
            x = self._convolve(reduce, x, shape)
        elif isinstance(reduce, Pooling):
            pooled = chain.pool(x, shape, reduce.side)
            x = chain.product(chain.quantise(pooled, reduce.layer))
            chain.normalise(x, reduce.norm, x, "gelu")
        keys, values = chain.product(chain.quantise(x, block.kv)).split(2)
        packed = chain.pack_keys(keys, values, block.heads, self.workspace)
        self.schedule.add([chain])
        return packed

    def _convolutional_mlp(self, block: PooledBlock, x: Rows, shape: Shape) -> Rows:
        """The hidden map is many times the cache, so only a few of its rows exist at a time."""
        out, chains, columns = self._map(shape, x), [], shape.columns
        threads, reach = self.schedule.threads, block.filter.side // 2
        bands = max(1, min(threads, shape.rows // _BAND_ROWS))
        before = "relu" if block.relu_before_filter else None
        for top, bottom in pairwise(shape.rows * n // bands for n in range(bands + 1)):
            chain, strips = Chain(self._packer), _cut(top, bottom, columns, threads // bands)
            held = min(max(map(len, strips)) + 2 * reach, shape.rows)
            made = max(0, top - reach)
            for strip in strips:
                chain.slab.reset()
                hidden = chain.slab.rows(held * columns, block.fc1.bias.size)
                needed = min(strip.stop + reach, shape.rows)
                if needed > made:
                    tokens = np.arange(made * columns, needed * columns)
                    codes = chain.quantise(x[tokens[0] : tokens[-1] + 1], block.fc1, block.norm.eps)
                    chain.product(codes, hidden, tokens % hidden.count, before)
                    made = needed
                codes = chain.filter_and_quantise(
                    hidden, shape, strip, block.filter, block.activation, block.fc2
                )
                span = slice(strip.start * columns, strip.stop * columns)
                chain.product(codes, out[span], residual=x[span])
            chains.append(chain)
        self.schedule.add(chains)
        return out

    def _head(self, head: Head, x: Rows, shape: Shape) -> None:
        chain, (width,) = Chain(self._packer), head.output_shape(shape)
        out = self.workspace.rows(1, round_up(width, LANES))
        mean = chain.pool(x, shape, 1)
        if head.layer:
            chain.product(chain.quantise(mean, head.layer), out)
        else:
            chain.gather(mean, np.zeros((1, 1), np.int32), out)
        self.schedule.add([chain])
        self.outputs.append(Rows(out.address, out.stride, 1, width))

    def _map_output(self, output: MapOutput, x: Rows) -> None:
        chain, out = Chain(self._packer), self.workspace.rows(x.count, x.width)
        if output.norm:
            chain.normalise(x, output.norm, out)
        else:
            chain.gather(x, np.arange(x.count)[:, None], out)
        self.schedule.add([chain])
        self.outputs.append(out)

    def _map(self, shape: Shape, *in_use: Rows) -> Rows:
        """Room for a map. Maps of one shape take turns in the same few places."""
        if all(each in in_use for each in self._maps[shape]):
            self._maps[shape].append(self.workspace.rows(shape.tokens, shape.width))
        return next(each for each in self._maps[shape] if each not in in_use)

    def _spans(self, tokens: int) -> Iterator[tuple[Chain, slice]]:
        for strip in _cut(0, tokens, 1):
            yield Chain(self._packer), slice(strip.start, strip.stop)

    def _strips(self, shape: Shape) -> Iterator[tuple[Chain, range, slice]]:
        """For each strip of a map: a new chain, the strip's rows, and its tokens."""
        for strip in _cut(0, shape.rows, shape.columns):
            span = slice(strip.start * shape.columns, strip.stop * shape.columns)
            yield Chain(self._packer), strip, span


def _add_mlp(
    chain: Chain, block: Windowed, x: Rows, tokens: Array, eps: float, after: Norm | None
) -> None:
    """A narrow one takes two tiles of tokens at a time, so that its hidden values fit the L1."""
    is_narrow = x.width * block.fc1.bias.size <= _NARROW_WEIGHTS
    step = 2 * TILE_ROWS if is_narrow else len(tokens)
    for start in range(0, len(tokens), step):
        some = tokens[start : start + step]
        chain.slab.reset()
        hidden = chain.product(chain.quantise(x, block.fc1, eps, some), activation="gelu")
        _add_product(chain, chain.quantise(hidden, block.fc2), x, some, after, hidden)


def _add_product(
    chain: Chain, codes: Codes, x: Rows, tokens: Array, after: Norm | None, spare: Rows
) -> None:
    """x[tokens] += the product of `codes`, through the norm `after` if there is one.

    A norm needs whole rows, so the product then waits in `spare`, which it overwrites.
    """
    if after is None:
        chain.product(codes, x, tokens, residual=x)
        return
    fits = spare.width >= x.width
    rows = Rows(spare.address, spare.stride, len(tokens), x.width) if fits else None
    chain.normalise(chain.product(codes, rows), after, x, addend=x, order=tokens)


def _cut(top: int, bottom: int, columns: int, threads: int = 1) -> list[range]:
    """Rows `top` to `bottom` in strips, each with enough tokens for `threads` to share."""
    fewest = -(-CHAIN_TOKENS * threads // columns)

    def strips(height: int) -> list[range]:
        starts = [top + height * n for n in range(max(1, round((bottom - top) / height)))]
        return [range(*ends) for ends in pairwise([*starts, bottom])]

    def tiles(some: list[range]) -> float:
        """A part-filled tile costs a whole one, and a strip costs a little besides."""
        return sum(-(-len(strip) * columns // TILE_ROWS) + 0.3 for strip in some)

    return min((strips(height) for height in range(fewest, fewest * 3 // 2 + 1)), key=tiles)


def _window_groups(windows: Array) -> list[slice]:
    """Runs of windows, each with enough tokens for a chain. Windows at an edge may have few."""
    starts, tokens = [0], 0
    for number, count in enumerate((windows != PAD).sum(1).tolist()):
        if tokens >= CHAIN_TOKENS:
            starts, tokens = [*starts, number], 0
        tokens += count
    if len(starts) > 1 and tokens < CHAIN_TOKENS // 2:
        starts.pop()
    return [slice(*ends) for ends in pairwise([*starts, len(windows)])]
