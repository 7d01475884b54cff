"""The instruction sets that the kernels are compiled for, and which of them this CPU has."""

from dataclasses import dataclass
from functools import cache

from numba import config
from numba.core.codegen import get_host_cpu_features

from vitforge import host
from vitforge.errors import UnsupportedError


@dataclass(frozen=True)
class InstructionSet:
    """A kernel's vector is `registers` registers of `floats` each. A tile is `rows` vectors.

    A tile's sums stay in registers throughout a product, beside one vector of weights, so these
    are chosen to fill the register file: 32 registers with AVX-512 and on Arm, and 16 otherwise.
    """

    name: str
    features: frozenset[str]
    floats: int
    registers: int
    rows: int


_AVX2 = frozenset({"avx2", "f16c", "fma"})
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512vnni"}
# The fastest first.
AVX512_VNNI, AVX_VNNI, AVX2, NEON_DOT = INSTRUCTION_SETS = (
    InstructionSet("avx512-vnni", _AVX512, floats=16, registers=2, rows=7),
    InstructionSet("avx-vnni", _AVX2 | {"avxvnni"}, floats=8, registers=2, rows=5),
    InstructionSet("avx2", _AVX2, floats=8, registers=2, rows=5),
    InstructionSet("neon-dot", frozenset({"asimddp"}), floats=4, registers=4, rows=5),
)


def cpu_features() -> set[str]:
    """Those that Numba compiles for: this CPU's, unless NUMBA_CPU_FEATURES lists others."""
    listed = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
    # LLVM leaves Arm's dot product out of its list, so that one has Linux's name.
    from_linux = NEON_DOT.features.intersection(host.cpu_kind().split())
    return {feature[1:] for feature in listed.split(",") if feature.startswith("+")} | from_linux


@cache
def instruction_set() -> InstructionSet:
    for candidate in INSTRUCTION_SETS:
        if candidate.features <= cpu_features():
            return candidate
    raise UnsupportedError(
        "The fused CPU kernels need AVX2, or Arm's dot product, and this CPU has neither. "
        "Use another backend."
    )
