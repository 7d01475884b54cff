"""The vector primitives that every kernel is written over. Addresses are plain integers.

All are portable LLVM but the two integer dot products, which name each CPU's own instruction.
Vectors also take +, - and *, with each other or with numbers.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import zip_longest
from typing import Any, TypeAlias

from llvmlite import binding, ir
from numba.core import cgutils
from numba.extending import overload

from vitforge.engines.fused.cpu.isa import AVX2, NEON_DOT
from vitforge.engines.fused.cpu.kernels.intrinsics import (
    F32,
    FLOAT,
    FLOATS,
    I8,
    I16,
    I32,
    I64,
    INTEGER,
    ISA,
    NOTHING,
    REGISTER_BYTES,
    TILE,
    VECTOR,
    WORDS,
    broadcast,
    call_llvm,
    lanewise,
    pointer,
    primitive,
    shuffle,
)

Vector: TypeAlias = Any
Tile: TypeAlias = Any
Registers = list[Any]

LANES, TILE_ROWS = ISA.floats * ISA.registers, ISA.rows
VECTOR_BYTES = 4 * LANES
TRANSPOSE_SIDE = ISA.floats
# Adding this to a float of under 2**22 rounds it, and leaves the integer in the sum's low bits.
ROUNDER = 1.5 * 2**23
# x86 multiplies unsigned bytes by signed ones. Arm wants both signed.
LOWEST_CODE = -128 if ISA == NEON_DOT else 0

_SUFFIX = f"v{ISA.floats}f32"
_BYTES, _HALVES = ir.VectorType(I8, 4 * ISA.floats), ir.VectorType(I16, 2 * ISA.floats)
_OFFSETS = range(0, VECTOR_BYTES, REGISTER_BYTES)


# Memory


@primitive(VECTOR, INTEGER)
def load(b: Any, address: Any) -> Registers:
    return [b.load(pointer(b, address, FLOATS, offset), align=1) for offset in _OFFSETS]


@primitive(NOTHING, INTEGER, VECTOR)
def store(b: Any, address: Any, x: Registers) -> None:
    for offset, register in zip(_OFFSETS, x, strict=True):
        b.store(register, pointer(b, address, FLOATS, offset), align=1)


@primitive(NOTHING, INTEGER, VECTOR, INTEGER)
def store_first(b: Any, address: Any, x: Registers, count: Any) -> None:
    """Store the first `count` lanes, where that is a whole number of registers."""
    for offset, register in zip(_OFFSETS, x, strict=True):
        with b.if_then(b.icmp_signed(">", count, I64(offset // 4)), likely=True):
            b.store(register, pointer(b, address, FLOATS, offset), align=1)


@primitive(VECTOR, VECTOR, INTEGER)
def keep_first(b: Any, x: Registers, count: Any) -> Registers:
    """Set all but the first `count` lanes to zero."""
    limit = b.bitcast(broadcast(b, b.bitcast(b.trunc(count, I32), F32))[0], WORDS)
    lanes = (WORDS(list(range(offset // 4, offset // 4 + ISA.floats))) for offset in _OFFSETS)
    masks = (b.icmp_signed("<", numbers, limit) for numbers in lanes)
    return [b.select(mask, each, FLOATS(None)) for mask, each in zip(masks, x, strict=True)]


@primitive(VECTOR, INTEGER)
def load_pixels(b: Any, address: Any) -> Registers:
    """LANES unsigned bytes, as floats."""
    kind = ir.VectorType(I8, ISA.floats)
    parts = (b.load(pointer(b, address, kind, offset // 4), align=1) for offset in _OFFSETS)
    return [b.uitofp(part, FLOATS) for part in parts]


@primitive(VECTOR, INTEGER)
def load_fp16(b: Any, address: Any) -> Registers:
    kind = ir.VectorType(ir.HalfType(), ISA.floats)
    parts = (b.load(pointer(b, address, kind, offset // 2), align=1) for offset in _OFFSETS)
    return [b.fpext(part, FLOATS) for part in parts]


def _storing_low(element: Any) -> Any:
    @primitive(NOTHING, INTEGER, VECTOR)
    def store_low(b: Any, address: Any, x: Registers) -> None:
        while len(x) > 1:
            both = range(2 * x[0].type.count)
            x = [shuffle(b, first, second, both) for first, second in zip(x[::2], x[1::2])]  # noqa: B905
        narrow = b.trunc(b.bitcast(x[0], ir.VectorType(I32, LANES)), ir.VectorType(element, LANES))
        b.store(narrow, pointer(b, address, narrow.type), align=1)

    return store_low


# Each lane's low 8 or 16 bits, which hold its integer once ROUNDER has been added.
store_low_bytes, store_low_halves = _storing_low(I8), _storing_low(I16)

load_float = primitive(FLOAT, INTEGER)(lambda b, address: b.load(pointer(b, address, F32)))
load_integer = primitive(INTEGER, INTEGER)(lambda b, address: b.load(pointer(b, address, I64)))
load_index = primitive(INTEGER, INTEGER)(lambda b, at: b.sext(b.load(pointer(b, at, I32)), I64))
store_float = primitive(NOTHING, INTEGER, FLOAT)(lambda b, at, x: b.store(x, pointer(b, at, F32)))
store_integer = primitive(NOTHING, INTEGER, INTEGER)(
    lambda b, address, x: b.store(x, pointer(b, address, I64))
)


@primitive(NOTHING, INTEGER)
def prefetch(b: Any, address: Any) -> None:
    """Ask for a line to be brought to the L2 cache. No address can make this fault."""
    line = pointer(b, address, I8)
    call_llvm(b, "llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(2), I32(1))


@primitive(NOTHING, INTEGER, INTEGER, INTEGER, INTEGER, INTEGER)
def transpose(b: Any, source: Any, stride: Any, last: Any, target: Any, target_stride: Any) -> None:
    """A square of TRANSPOSE_SIDE floats. Row `last` is read in place of any row after it."""
    side, rows = ISA.floats, []
    for row in map(I64, range(side)):
        offset = b.mul(stride, b.select(b.icmp_signed("<", row, last), row, last))
        rows.append(b.load(pointer(b, b.add(source, offset), FLOATS), align=1))
    zips = [[start + n // 2 + side * (n % 2) for n in range(side)] for start in (0, side // 2)]
    for _ in range(side.bit_length() - 1):
        pairs = zip(rows[: side // 2], rows[side // 2 :], strict=True)
        rows = [shuffle(b, first, second, lanes) for first, second in pairs for lanes in zips]
    for row, values in enumerate(rows):
        address = b.add(target, b.mul(target_stride, I64(row)))
        b.store(values, pointer(b, address, FLOATS), align=1)


# Floats


def _extreme(comparison: str) -> Callable[[Any, Any, Any], Any]:
    return lambda b, x, y: b.select(b.fcmp_ordered(comparison, x, y), x, y)


_lower, _higher = _extreme("<"), _extreme(">")


@primitive(FLOAT, VECTOR)
def largest(b: Any, x: Registers) -> Any:
    whole = reduce(partial(_higher, b), x)
    while half := whole.type.count // 2:
        whole = _higher(b, *(shuffle(b, whole, whole, range(at, at + half)) for at in (0, half)))
    return b.extract_element(whole, I32(0))


splat = lanewise(1)(lambda b, x: x)
fma = lanewise(3)(lambda b, x, y, z: call_llvm(b, f"llvm.fma.{_SUFFIX}", FLOATS, x, y, z))
absolute = lanewise(1)(lambda b, x: call_llvm(b, f"llvm.fabs.{_SUFFIX}", FLOATS, x))
maximum, minimum = lanewise(2)(_higher), lanewise(2)(_lower)
square_root = lanewise(1)(lambda b, x: call_llvm(b, f"llvm.sqrt.{_SUFFIX}", FLOATS, x))
float_from_bits = primitive(FLOAT, INTEGER)(lambda b, bits: b.bitcast(b.trunc(bits, I32), F32))


@primitive(TILE, VECTOR)
def tile_of(b: Any, x: Registers) -> Any:
    return cgutils.pack_array(b, [cgutils.pack_array(b, x)] * TILE_ROWS)


def _define_operator(function: Any, emit: Any) -> None:
    apply = lanewise(2)(emit)
    overload(function, inline="always")(
        lambda x, y: (lambda x, y: apply(x, y)) if VECTOR in (x, y) else None
    )


_define_operator(operator.add, ir.IRBuilder.fadd)
_define_operator(operator.sub, ir.IRBuilder.fsub)
_define_operator(operator.mul, ir.IRBuilder.fmul)
_define_operator(operator.truediv, ir.IRBuilder.fdiv)


# Statistics of a row. They run in a vector's first registers, so that a whole tile of rows can keep
# theirs in registers. Then each is finished for all those rows at once.

# Sums run in 16 lanes on every CPU, so that floats are added in one order and give the same bits.
# Another last bit would change a few 8-bit codes, and each later layer would change more.
_SUM_REGISTERS = 16 // ISA.floats


@primitive(VECTOR, VECTOR, VECTOR)
def extend_range(b: Any, pair: Registers, x: Registers) -> Registers:
    return [
        reduce(partial(_lower, b), x, pair[0]),
        reduce(partial(_higher, b), x, pair[1]),
        *pair[2:],
    ]


def _accumulating(add: Callable[[Any, Any, Any], Any]) -> Any:
    @primitive(VECTOR, VECTOR, VECTOR)
    def accumulate(b: Any, sums: Registers, x: Registers) -> Registers:
        for number, register in enumerate(x):
            sums[number % _SUM_REGISTERS] = add(b, sums[number % _SUM_REGISTERS], register)
        return sums

    return accumulate


add_values = _accumulating(ir.IRBuilder.fadd)
add_squares = _accumulating(
    lambda b, sums, x: call_llvm(b, f"llvm.fma.{_SUFFIX}", FLOATS, x, x, sums)
)


def _finishing(registers: Sequence[int], join: Callable[[Any, Any, Any], Any]) -> Any:
    @primitive(VECTOR, TILE)
    def finish(b: Any, tile: Any) -> Registers:
        """Lane n gets row n's statistic. Each round joins neighbouring lanes."""
        rows = [
            b.extract_value(tile, [row, each]) for row in range(TILE_ROWS) for each in registers
        ]
        halves = [range(start, 2 * ISA.floats, 2) for start in (0, 1)]
        for _ in range((len(registers) * ISA.floats).bit_length() - 1):
            pairs = zip_longest(rows[::2], rows[1::2], fillvalue=rows[-1])
            rows = [join(b, *(shuffle(b, *pair, lanes) for lanes in halves)) for pair in pairs]
        return rows + [rows[-1]] * (ISA.registers - len(rows))

    return finish


row_minima, row_maxima = _finishing([0], _lower), _finishing([1], _higher)
row_sums = _finishing(range(_SUM_REGISTERS), ir.IRBuilder.fadd)


# Integers

to_float = lanewise(1, WORDS)(lambda b, x: b.sitofp(x, FLOATS))
add_integers = lanewise(2, WORDS)(ir.IRBuilder.add)


@lanewise(2, WORDS)
def scale_by_power_of_two(b: Any, x: Any, rounded: Any) -> Any:
    """x * 2**n, where `rounded` is n + ROUNDER and the result is a normal float."""
    return b.add(x, b.shl(rounded, WORDS(23)))


@lanewise(2, WORDS)
def pair_low_halves(b: Any, first: Any, second: Any) -> Any:
    """Each lane gets the low 16 bits of `first`, then those of `second`."""
    return b.or_(b.and_(first, WORDS(0xFFFF)), b.shl(second, WORDS(16)))


@lanewise(3, WORDS)
def dot_bytes(b: Any, sums: Any, codes: Any, weights: Any) -> Any:
    """Add to each lane's sum its four 8-bit codes times its four signed 8-bit weights."""
    as_bytes = b.bitcast(codes, _BYTES), b.bitcast(weights, _BYTES)
    if ISA == NEON_DOT:
        # LLVM's own sdot aborts the process on a CPU whose model it does not know, since it does
        # not ask Linux about this feature. In assembly, the feature can be switched on.
        binding.initialize_native_asmparser()
        kind = ir.FunctionType(WORDS, [WORDS, _BYTES, _BYTES])
        text = ".arch_extension dotprod; sdot $0.4s, $2.16b, $3.16b"
        return b.asm(kind, text, "=w,0,w,w", [sums, *as_bytes], side_effect=False)
    if ISA == AVX2:
        # This adds neighbouring products in 16 bits. Calibration rounds the weights so that such a
        # sum never saturates: see calibration/gptq.py.
        pairs = call_llvm(b, "llvm.x86.avx2.pmadd.ub.sw", _HALVES, *as_bytes)
        return b.add(sums, call_llvm(b, "llvm.x86.avx2.pmadd.wd", WORDS, pairs, _HALVES(1)))
    return call_llvm(b, f"llvm.x86.avx512.vpdpbusd.{32 * ISA.floats}", WORDS, sums, codes, weights)


@lanewise(3, WORDS)
def dot_halves(b: Any, sums: Any, left: Any, right: Any) -> Any:
    """Add to each lane's sum the products of its two pairs of signed 16-bit integers."""
    as_halves = b.bitcast(left, _HALVES), b.bitcast(right, _HALVES)
    if ISA == NEON_DOT:
        wide = ir.VectorType(I32, _HALVES.count)
        products = b.mul(*(b.sext(x, wide) for x in as_halves))
        even, odd = (shuffle(b, products, products, range(at, wide.count, 2)) for at in (0, 1))
        return b.add(sums, b.add(even, odd))
    if ISA == AVX2:
        return b.add(sums, call_llvm(b, "llvm.x86.avx2.pmadd.wd", WORDS, *as_halves))
    return call_llvm(b, f"llvm.x86.avx512.vpdpwssd.{32 * ISA.floats}", WORDS, sums, left, right)
