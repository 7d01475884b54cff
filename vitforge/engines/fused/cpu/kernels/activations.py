"""ReLU and GELU."""

from vitforge.engines.fused.cpu.kernels.intrinsics import each_row, inline
from vitforge.engines.fused.cpu.kernels.simd import Tile, Vector, absolute, fma, maximum, minimum

NONE, RELU, GELU = range(3)


@each_row
def _gelu(row: int, x: Vector) -> Vector:
    """GELU(x) = ReLU(x) - |x| * P(-|x|), where P is the normal distribution function.

    P is taken as the square of a polynomial, which gives it a flat tail with few multiplications.
    The coefficients minimise the largest error, which is 2.4e-4.
    """
    t = minimum(absolute(x), 3.7)
    root = fma(fma(fma(t, -0.00590637, 0.0473949), t, -0.06948144), t, -0.28221547)
    root = fma(root, t, 0.70836298)
    return fma(root * t, root * -1.0, maximum(x, 0.0))


@each_row
def _relu(row: int, x: Vector) -> Vector:
    return maximum(x, 0.0)


@inline
def activate(tile: Tile, activation: int) -> Tile:
    if activation == GELU:
        return _gelu(tile)
    return _relu(tile) if activation == RELU else tile
