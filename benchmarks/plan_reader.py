"""What tensorrt-rtx made of a graph: each kernel launch, and the tensors that it reads and writes.

A plan holds its program as text, so this needs no GPU. NVIDIA does not document that text. It is
read here as tensorrt-rtx 1.7 writes it, and anything unexpected is an error, never a lower count.

    descriptors {
      tensor={ dims={ "rows" 96 } name="x" strides={ 96 1 } type=half }
      sub_tensor={ base="x" dims={ "rows" 32 } name="q" ... }      an alias of part of a tensor
    }
    main {                                                         the launches, in order
      fully_connected={ name="fc1/MatMul" output={"y" } input={"x" "weights" } ... }
    }
    shape_main {                                                   the sizes, from the batch
      mul={ name="..." output={"rows" } input={"batch" "3136" } }
    }
"""

import math
import operator
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

_BYTES_PER_VALUE = {
    **dict.fromkeys(("bool", "int8", "uint8", "fp8_e4m3"), 1),
    "half": 2,
    "float": 4,
    "int32": 4,
    "int64": 8,
}
_SHAPE_OPS: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.floordiv,
    "eq": operator.eq,
    "lt": operator.lt,
    "gt": operator.gt,
    "and": operator.and_,
    "leq": operator.le,
    "geq": operator.ge,
    "or": operator.or_,
    "min": min,
    "max": max,
    "select": lambda condition, chosen, otherwise: chosen if condition else otherwise,
    "copy": lambda value: value,
}
# A program is text from here to the end of its shape program. Later ones only spell out a launch.
_PROGRAM = re.compile(
    rb"\ndescriptors \{\n(.*?)\n\}\nmain \{\n(.*?)\n\}\n(?:shape_main \{\n(.*?)\n\}\n)?", re.DOTALL
)
_ON_HOST = re.compile(r' region="?(shape_)?(system_)?hmem')
_ENTRY = re.compile(r"^  (\w+)=\{ (.*?)(?=^  \w+=\{ |\Z)", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True)
class Tensor:
    dtype: str
    shape: tuple[int, ...]
    nbytes: int


@dataclass(frozen=True)
class Launch:
    """`nodes` names the ONNX nodes that the launch does work for. A node can span launches."""

    kind: str
    name: str
    nodes: tuple[str, ...]
    reads: tuple[Tensor, ...]
    writes: tuple[Tensor, ...]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self.reads, *self.writes))


def read_launches(plan: bytes, batch: int) -> list[Launch]:
    """The launches of a plan with a dynamic batch, as they would be for `batch` images."""
    found: list[Launch] = []
    for program in _PROGRAM.finditer(plan):
        if program[3] is not None:
            descriptors, main, shape_main = (part.decode("latin1") for part in program.groups())
            found += _launches(descriptors, main, _sizes(shape_main, batch))
    if not found:
        raise ValueError("This plan holds no program text in the form of tensorrt-rtx 1.7.")
    return found


def _launches(descriptors: str, main: str, sizes: dict[str, int]) -> Iterator[Launch]:
    described = {_field(text, "name"): text for _, text in _ENTRY.findall(descriptors)}

    def tensors(names: list[str]) -> tuple[Tensor, ...]:
        # Sizes are worked out on the host and handed to kernels, and are not traffic.
        texts = (described[name] for name in dict.fromkeys(names))
        return tuple(_tensor(text, sizes) for text in texts if not _ON_HOST.search(text))

    for kind, text in _ENTRY.findall(main):
        if kind not in ("shape_call", "signal", "wait"):
            nodes = tuple(re.findall(r"\[ONNX Layer: ([^\]]*)\]", text))
            reads, writes = (tensors(_list(text, f"{s}(?:_args)?")) for s in ("input", "output"))
            if writes:
                yield Launch(kind, _field(text, "name"), nodes, reads, writes)


def _tensor(text: str, sizes: dict[str, int]) -> Tensor:
    shape = tuple(int(dim) if dim.isdecimal() else sizes[dim] for dim in _list(text, "dims"))
    # An axis that is broadcast has a stride of 0, and takes no memory.
    stored = (n for n, stride in zip(shape, _list(text, "strides"), strict=True) if stride != "0")
    dtype = _field(text, "type")
    return Tensor(dtype, shape, math.prod(stored) * _BYTES_PER_VALUE[dtype])


def _sizes(shape_main: str, batch: int) -> dict[str, int]:
    """Run the shape program. Its only input, which nothing in it defines, is the batch."""
    sizes: dict[str, int] = {}
    for kind, text in _ENTRY.findall(shape_main):
        if kind == "memset":
            sizes[_list(text, "output")[0]] = int(_field(text, "src").removesuffix("i64"))
        elif kind != "assert":
            names = _list(text, "input")
            operands = [batch if n.endswith("_shapeInput.1") else sizes[n] for n in names]
            sizes[_list(text, "output")[0]] = int(_SHAPE_OPS[kind](*operands))
    return sizes


def _field(text: str, key: str) -> str:
    """The value in `key=value` or `key="value"`."""
    found = re.search(rf'(?:^| ){key}=(?:"([^"]*)"|(\S+))', text)
    if found is None:
        raise ValueError(f"The plan gives no {key} in: {text[:200]}")
    return found[1] or found[2]


def _list(text: str, key: str) -> list[str]:
    """The items in `key={ 1 "a name" }`. A quoted name may itself hold braces."""
    found = re.search(rf'(?:^| ){key}=\{{((?:"[^"]*"|[^"}}])*)\}}', text)
    if found is None:
        raise ValueError(f"The plan gives no {key} in: {text[:200]}")
    return [quoted or bare for quoted, bare in re.findall(r'"([^"]*)"|(\S+)', found[1])]
