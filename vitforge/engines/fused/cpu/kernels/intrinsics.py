"""How a primitive is defined: as a Numba type or function that emits LLVM instructions."""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from vitforge.engines.fused.cpu.isa import instruction_set

ISA = instruction_set()
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32 = ir.FloatType()
# One hardware register, as floats and as 32-bit integers.
FLOATS, WORDS = ir.VectorType(F32, ISA.floats), ir.VectorType(I32, ISA.floats)
REGISTER_BYTES = 4 * ISA.floats

# Nothing here allocates, raises or is called from Python, so Numba's support for those is left out.
_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cpython_wrapper": True}
kernel = njit(no_cfunc_wrapper=True, **_OPTIONS)
inline = njit(no_cfunc_wrapper=True, forceinline=True, **_OPTIONS)


class VectorType(types.Type):
    """A few registers side by side. Its lanes are floats, or integers where a primitive says so."""


VECTOR = VectorType("vector")
TILE = types.UniTuple(VECTOR, ISA.rows)
INTEGER, FLOAT, NOTHING = types.int64, types.float32, types.none


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, ir.ArrayType(FLOATS, ISA.registers))


def primitive(returns: Any, *takes: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turn `emit(builder, *values)` into a function that kernels can call.

    `emit` gets and returns a vector as a list of its registers. A caller may give a number for a
    vector, and it is broadcast.
    """

    def decorate(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
            values = []
            given = zip(cgutils.unpack_tuple(builder, packed[0]), signature.args[0], strict=True)
            for (value, kind), wanted in zip(given, takes, strict=True):
                if kind == VECTOR:
                    values.append(cgutils.unpack_tuple(builder, value, ISA.registers))
                elif wanted == VECTOR:
                    values.append(broadcast(builder, context.cast(builder, value, kind, FLOAT)))
                else:
                    values.append(context.cast(builder, value, kind, wanted))
            result = emit(builder, *values)
            if returns == VECTOR:
                return cgutils.pack_array(builder, [builder.bitcast(x, FLOATS) for x in result])
            return context.get_dummy_value() if returns == NOTHING else result

        return intrinsic(lambda _, *args: (returns(types.StarArgTuple.from_types(args)), generate))

    return decorate


def lanewise(operands: int, kind: Any = FLOATS) -> Callable[[Callable[..., Any]], Any]:
    """A primitive from vectors to a vector, whose `emit` deals with one register of `kind`."""

    def decorate(emit: Callable[..., Any]) -> Any:
        def each(builder: Any, *vectors: Sequence[Any]) -> list[Any]:
            registers = zip(*vectors, strict=True)
            return [emit(builder, *(builder.bitcast(x, kind) for x in same)) for same in registers]

        return primitive(VECTOR, *[VECTOR] * operands)(each)

    return decorate


def each_row(function: Callable[..., Any]) -> Any:
    """Make `function(row, item, ...)` into one of `(items, ...)`, which does it for every row.

    `items` is a tile, or any tuple with an item for each row. The result is the tuple of what was
    returned. The calls are unrolled, since a loop would index the tile and so move it to memory.
    """
    dispatcher = inline(function)

    def typer(typing: Any, *args: Any) -> Any:
        compiled = types.Dispatcher(dispatcher)
        inner = compiled.get_call_type(typing, (INTEGER, args[0].dtype, *args[1:]), {})

        def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
            items, *rest = cgutils.unpack_tuple(builder, packed[0])
            call = context.get_function(compiled, inner)
            rows = enumerate(cgutils.unpack_tuple(builder, items, ISA.rows))
            results = [call(builder, [I64(row), item, *rest]) for row, item in rows]
            return context.make_tuple(builder, signature.return_type, results)

        returns = types.UniTuple(inner.return_type, ISA.rows)
        return returns(types.StarArgTuple.from_types(args)), generate

    return intrinsic(typer)


def call_llvm(builder: Any, name: str, returns: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(returns, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def broadcast(builder: Any, scalar: Any) -> list[Any]:
    first = builder.insert_element(FLOATS(None), scalar, I32(0))
    return [builder.shuffle_vector(first, first, WORDS(None))] * ISA.registers


def shuffle(builder: Any, first: Any, second: Any, lanes: Sequence[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(I32, len(lanes))(list(lanes)))


def pointer(builder: Any, address: Any, kind: Any, offset: int = 0) -> Any:
    start = builder.gep(builder.inttoptr(address, I8.as_pointer()), [I64(offset)])
    return builder.bitcast(start, kind.as_pointer())
