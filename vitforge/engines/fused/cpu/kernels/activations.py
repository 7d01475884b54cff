"""ReLU and GELU."""

from vitforge.engines.fused.cpu.kernels.intrinsics import each_row, inline
from vitforge.engines.fused.cpu.kernels.simd import Tile, Vector, absolute, fma, maximum, minimum

NONE, RELU, GELU = range(3)


@inline
def _gelu(x: Vector) -> Vector:
    """GELU(x) = ReLU(x) - |x| * P(-|x|), where P is the normal distribution function.

    P is taken as the square of a polynomial, which gives it a flat tail with few multiplications.
    The coefficients minimise the largest error, which is 2.4e-4.
    """
    t = minimum(absolute(x), 3.7)
    root = fma(fma(fma(t, -0.00590637, 0.0473949), t, -0.06948144), t, -0.28221547)
    root = fma(root, t, 0.70836298)
    return fma(root * t, root * -1.0, maximum(x, 0.0))


@inline
def activate_row(x: Vector, activation: int) -> Vector:
    if activation == GELU:
        return _gelu(x)
    return maximum(x, 0.0) if activation == RELU else x


@each_row
def _activate_rows(row: int, x: Vector, activation: int) -> Vector:
    return activate_row(x, activation)


@inline
def activate(tile: Tile, activation: int) -> Tile:
    """Each call is given a constant, so that the choice is made once and not for every row."""
    if activation == GELU:
        return _activate_rows(tile, GELU)
    return _activate_rows(tile, RELU) if activation == RELU else tile
