"""A kernel call as data, so that the same forward pass can be run, tuned, profiled or compiled."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

# Tile sizes (as the kernel's BLOCK_* constants), num_warps and num_stages.
Tiling = dict[str, int]
LIBRARY: Tiling = {}


@dataclass(frozen=True)
class Launch:
    """Running one twice must give the same result: no kernel writes to its own input.

    The first of `tilings` fits every supported GPU. Where `library` does the same job through
    torch, LIBRARY may be among them. `size` is what the batch scales: rows, or images.
    `outputs` are the arguments that it writes, each of them whole.
    """

    kernel: Any
    arguments: tuple[Tensor | int | None, ...]
    constants: dict[str, Any]
    size: int
    programs: Callable[[Tiling], int]
    tilings: list[Tiling]
    outputs: tuple[Tensor, ...]
    flops: int = 0
    library: Callable[[], object] | None = None

    @property
    def name(self) -> str:
        return self.kernel.__name__.lstrip("_")

    @property
    def variant(self) -> str:
        """All that the compiled code depends on, but for the tiling."""
        types = (
            str(x.dtype).removeprefix("torch.") if isinstance(x, Tensor) else "-"
            for x in self.arguments
        )
        constants = (f"{name}={value}" for name, value in self.constants.items())
        return f"{self.name}({' '.join(types)}; {' '.join(constants)})"

    @property
    def key(self) -> str:
        return f"{self.variant} x{self.size}"

    def run(self, tiling: Tiling) -> None:
        if tiling == LIBRARY and self.library:
            self.library()
        else:
            self.kernel[(self.programs(tiling),)](*self.arguments, **self.constants, **tiling)

    def compile(self, tiling: Tiling) -> None:
        if tiling != LIBRARY:
            self.kernel.run(*self.arguments, grid=(1,), warmup=True, **self.constants, **tiling)


Launcher = Callable[[Launch], None]


def tilings(names: str, *rows: tuple[int, ...]) -> list[Tiling]:
    """Each row gives the BLOCK_<name> sizes, then the warps and the pipeline stages."""
    keys = [*(f"BLOCK_{name}" for name in names), "num_warps", "num_stages"]
    return [dict(zip(keys, row, strict=True)) for row in dict.fromkeys(rows)]


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    """A contiguous copy of one of a program's arrays, as a kernel's argument."""
    return torch.tensor(array, device=device).contiguous()
