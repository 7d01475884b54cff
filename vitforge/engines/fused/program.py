"""The fused program: a folded model as a list of steps, each with its arrays.

A model family writes its steps once, and the CPU and GPU kernels each run them, knowing no family.
Every step takes a map of tokens, [rows, columns, width] in row-major order, and gives the next one.

Kernels trust their addresses, so a step's `shape_after` also checks all that addresses are made
from: each array's shape and each index's range. A Program cannot be made without passing those.
"""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
from msgspec import Struct

from vitforge.errors import EngineError

Array = np.ndarray
Activation = Literal["relu", "gelu"]

# In a table of token indices, this stands for a token that is only padding.
PAD = -1


class Shape(NamedTuple):
    rows: int
    columns: int
    width: int

    @property
    def tokens(self) -> int:
        return self.rows * self.columns


class Part(Struct, eq=False, tag=True):
    """Parts compare and hash by identity, so they can key what a backend makes of them."""


class Quantised(Part):
    """A linear layer in 8 bits: (x * gain + offset) @ (codes * scales).T + bias.

    The input is rounded as it comes, with an activation scale for each token.
    """

    affine: Array  # [2, inputs]: the gain and the offset, from calibration
    codes: Array  # [outputs, inputs], int8 or FP8
    scales: Array  # [outputs]
    bias: Array  # [outputs]


class Linear(Part):
    """`name` is the layer's in the model, by which calibration's results are found.

    An engine that runs the layer in 8 bits may leave `weight` out.
    """

    name: str
    weight: Array | None  # [outputs, inputs]
    bias: Array  # [outputs]
    quantised: Quantised | None = None

    def outputs(self, inputs: int, wanted: int | None = None) -> int:
        count = self.bias.size if wanted is None else wanted
        _require(self.weight is not None or self.quantised is not None, "a layer has no weights")
        _require_floats(self.bias, count)
        if self.weight is not None:
            _require_floats(self.weight, count, inputs)
        if self.quantised:
            codes = self.quantised.codes
            _require(codes.shape == (count, inputs) and codes.itemsize == 1, "codes are misshapen")
            _require_floats(self.quantised.affine, 2, inputs)
            _require_floats(self.quantised.scales, count)
            _require_floats(self.quantised.bias, count)
        return count


class Norm(Part):
    """LayerNorm. `affine` is [2, width]: its scale and bias. A bare norm has none."""

    eps: float
    affine: Array | None

    def shape_after(self, shape: Shape) -> Shape:
        _require(0 < self.eps < 1, f"a norm's epsilon is {self.eps}")
        if self.affine is not None:
            _require_floats(self.affine, 2, shape.width)
        return shape


class Convolution(Part):
    """A dense convolution and a norm. `layer` takes a patch's rows, then columns, then channels."""

    layer: Linear
    side: int
    stride: int
    padding: int
    norm: Norm

    def shape_after(self, shape: Shape) -> Shape:
        is_sound = 0 <= 2 * self.padding < self.side and 0 < self.stride <= self.side
        _require(is_sound, "a convolution's side, stride and padding do not agree")
        rows, columns = ((n + 2 * self.padding - self.side) // self.stride + 1 for n in shape[:2])
        _require(rows > 0 and columns > 0, "a convolution is larger than its map")
        width = self.layer.outputs(self.side**2 * shape.width)
        return self.norm.shape_after(Shape(rows, columns, width))


class Merge(Part):
    """Each 2x2 tokens, named by a row of `order`, are joined, normalised and projected."""

    order: Array
    eps: float
    layer: Linear

    def shape_after(self, shape: Shape) -> Shape:
        return Norm(self.eps, None).shape_after(_merged(shape, self.order, self.layer))


class PostNormMerge(Part):
    """Each 2x2 tokens, named by a row of `order`, are joined, projected and then normalised."""

    order: Array
    layer: Linear
    norm: Norm

    def shape_after(self, shape: Shape) -> Shape:
        return self.norm.shape_after(_merged(shape, self.order, self.layer))


def _merged(shape: Shape, order: Array, layer: Linear) -> Shape:
    rows, columns = (-(-side // 2) for side in shape[:2])
    _require_indices(order, (rows * columns, 4), PAD, shape.tokens)
    return Shape(rows, columns, layer.outputs(4 * shape.width))


class Windowed(Part):
    """What the blocks with attention inside windows, and then an MLP, have in common.

    A window's scores get its heads' `bias`, and the mask that its entry in `kinds` names. A token
    that is padding has `fill` for its q, k and v.
    """

    windows: Array  # [windows, N]: the tokens of each, or PAD
    kinds: Array  # [windows]
    masks: Array  # [kinds, N, N]
    bias: Array  # [heads, N, N], by query and then key
    fill: Array  # [3 * width]
    heads: int
    qkv: Linear
    proj: Linear
    fc1: Linear
    fc2: Linear

    def shape_after(self, shape: Shape) -> Shape:
        width = shape.width
        _require_heads(self.heads, width)
        _require(self.windows.ndim == 2 and self.masks.ndim == 3, "its windows are misshapen")
        count, area = self.windows.shape
        _require_indices(self.windows, (count, area), PAD, shape.tokens)
        members = np.sort(self.windows[self.windows != PAD])
        _require(np.array_equal(members, np.arange(shape.tokens)), "windows miss or repeat a token")
        _require(bool((self.windows != PAD).any(1).all()), "a window is empty")
        _require_indices(self.kinds, (count,), 0, len(self.masks))
        _require_floats(self.masks, len(self.masks), area, area)
        _require_floats(self.bias, self.heads, area, area)
        _require_floats(self.fill, self.qkv.outputs(width, 3 * width))
        self.proj.outputs(width, width)
        self.fc2.outputs(self.fc1.outputs(width), width)
        return shape


class WindowBlock(Windowed):
    """Attention and the MLP each come after a bare norm, and are added to that norm's input.

    Queries come out of `qkv` already scaled.
    """

    eps: float

    def shape_after(self, shape: Shape) -> Shape:
        return Norm(self.eps, None).shape_after(super().shape_after(shape))


class CosineBlock(Windowed):
    """A score is the cosine between a query and a key, times its head's entry in `scales`.

    x += attention_norm(attention(x))
    x += mlp_norm(mlp(x))
    """

    scales: Array  # [heads]
    attention_norm: Norm
    mlp_norm: Norm

    def shape_after(self, shape: Shape) -> Shape:
        _require_floats(self.scales, self.heads)
        self.attention_norm.shape_after(super().shape_after(shape))
        return self.mlp_norm.shape_after(shape)


class Depthwise(Part):
    """A depth-wise convolution that keeps the map's size."""

    taps: Array  # [side * side + 1, width]; the last row is the bias
    side: int

    def check(self, width: int) -> None:
        _require(self.side in (1, 3, 5, 7), f"a depth-wise convolution's side is {self.side}")
        _require_floats(self.taps, self.side**2 + 1, width)


class LocalBranch(Part):
    """A depth-wise convolution and a norm."""

    filter: Depthwise
    norm: Norm


class Pooling(Part):
    """Adaptive average pooling to `side` x `side`, then a linear layer, a norm and GELU."""

    side: int
    layer: Linear
    norm: Norm

    def shape_after(self, shape: Shape) -> Shape:
        _require(0 < self.side <= 64, f"a map is pooled to a side of {self.side}")
        return self.norm.shape_after(Shape(self.side, self.side, self.layer.outputs(shape.width)))


class PooledBlock(Part):
    """Attention to a reduced map, then an MLP with a depth-wise convolution inside.

        x += lpm(x)
        x += (attention(norm(x)) if norm_first else norm(attention(x))) + sif(x)
        x += fc2(activation(filter(fc1(x))))

    `fc1` comes after a bare norm with the same epsilon, and is followed by ReLU if
    `relu_before_filter`. Queries come out of `q` already scaled.
    """

    lpm: LocalBranch | None
    sif: LocalBranch | None
    norm: Norm
    norm_first: bool
    reduce: Pooling | Convolution | None
    heads: int
    q: Linear
    kv: Linear
    proj: Linear
    fc1: Linear
    relu_before_filter: bool
    filter: Depthwise
    activation: Activation
    fc2: Linear

    def shape_after(self, shape: Shape) -> Shape:
        width = shape.width
        _require_heads(self.heads, width)
        for branch in filter(None, (self.lpm, self.sif)):
            branch.filter.check(width)
            branch.norm.shape_after(shape)
        self.kv.outputs(self.reduce.shape_after(shape).width if self.reduce else width, 2 * width)
        self.q.outputs(width, width)
        self.proj.outputs(width, width)
        self.filter.check(hidden := self.fc1.outputs(width))
        self.fc2.outputs(hidden, width)
        return self.norm.shape_after(shape)


class Head(Part):
    """An output: the mean of the tokens, through `layer` if there is one."""

    layer: Linear | None

    def output_shape(self, shape: Shape) -> tuple[int, ...]:
        return (self.layer.outputs(shape.width) if self.layer else shape.width,)


class MapOutput(Part):
    """An output: the map as it now is, channels first. Later steps do not see `norm`."""

    norm: Norm | None = None

    def output_shape(self, shape: Shape) -> tuple[int, ...]:
        shape = self.norm.shape_after(shape) if self.norm else shape
        return shape.width, shape.rows, shape.columns


Step = (
    Convolution
    | Merge
    | PostNormMerge
    | WindowBlock
    | CosineBlock
    | PooledBlock
    | Norm
    | Head
    | MapOutput
)


class Program(Part):
    """The `stem` reads the image, after `colours` and with `image_padding` below and to the right.

    `colours` is [2, 3]: what to subtract from a pixel, and what then to multiply it by.
    """

    size: tuple[int, int]
    colours: Array
    image_padding: tuple[int, int]
    stem: Convolution
    steps: tuple[Step, ...]

    def __post_init__(self) -> None:
        _require_floats(self.colours, 2, 3)
        _require(all(0 <= n < self.stem.side for n in self.image_padding), "its padding is wrong")
        self.output_shapes()

    @property
    def padded_image(self) -> Shape:
        return Shape(self.size[0] + self.image_padding[0], self.size[1] + self.image_padding[1], 3)

    def steps_with_shapes(self) -> Iterator[tuple[Step, Shape]]:
        """Each step after the stem, and the shape of the map that it takes."""
        shape = self.stem.shape_after(self.padded_image)
        for step in self.steps:
            yield step, shape
            if not isinstance(step, Head | MapOutput):
                shape = step.shape_after(shape)

    def output_shapes(self) -> list[tuple[int, ...]]:
        """For one image, in the order of the bundle's outputs."""
        steps = self.steps_with_shapes()
        return [s.output_shape(shape) for s, shape in steps if isinstance(s, Head | MapOutput)]


def malformed(why: Any) -> EngineError:
    return EngineError(
        f"The fused program is malformed: {why}. Restore the bundle, or export the model again."
    )


def _require(holds: bool, why: str) -> None:
    if not holds:
        raise malformed(why)


def _require_heads(heads: int, width: int) -> None:
    _require(heads > 0 and width % heads == 0, f"{heads} heads do not divide a width of {width}")


def _require_floats(array: Array, *shape: int) -> None:
    is_sound = array.dtype in (np.float16, np.float32) and array.shape == shape and array.size > 0
    _require(is_sound, f"{array.dtype} {list(array.shape)} stands for floats {list(shape)}")


def _require_indices(array: Array, shape: tuple[int, ...], lowest: int, count: int) -> None:
    is_sound = array.dtype == np.int32 and array.shape == shape and array.size > 0
    _require(is_sound, f"{array.dtype} {list(array.shape)} stands for int32 {list(shape)}")
    _require(lowest <= array.min() and array.max() < count, "an index is out of range")
