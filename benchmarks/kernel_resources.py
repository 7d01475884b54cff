"""Compile the fused kernels for real GPUs, with no GPU, and report what each needs of the chip.

    python -m benchmarks.kernel_resources [MODEL ...] [--arch 80,89,90] [--all] [--all-tilings]

By default it takes the widest use of each kernel in each of its forms, at the tiling that must fit
everywhere. It fails if that one does not; a larger tiling that does not is just left out by tuning.
"""

import argparse
import math
import re
import subprocess
import tempfile
from collections.abc import Iterator

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from vitforge.calibration.quantised import QuantisedLinear, serialise_layers
from vitforge.engines.fused.gpu.launching import Launch, Tiling
from vitforge.engines.fused.gpu.network import load_network
from vitforge.engines.fused.quantising import with_quantised_layers
from vitforge.export.program import write_program
from vitforge.models import create_model
from vitforge.models.pixels import folded

# The most that one block may have, from the CUDA programming guide's table of capabilities.
SHARED_BYTES = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}
CODES = {"fp16": None, "int8": torch.int8, "fp8": torch.float8_e4m3fn}


def launches_of(name: str) -> Iterator[Launch]:
    """Every launch of the model in every precision, recorded and not run."""
    model = create_model(name, depths=(2, 2, 2, 2))
    size, found = model.config.size, []
    program = write_program(folded(model, mean=(0, 0, 0), std=(1, 1, 1)))
    for precision, dtype in CODES.items():
        layers = {
            path: QuantisedLinear(
                *(torch.ones(layer.in_features) for _ in range(2)),
                torch.zeros(layer.weight.T.shape, dtype=dtype),
                *(torch.ones(layer.out_features) for _ in range(2)),
            )
            for path, layer in model.named_modules()
            if dtype and isinstance(layer, torch.nn.Linear)
        }
        scales = serialise_layers(layers, precision)
        quantised = with_quantised_layers(program, scales, layers, keep_floats=True)
        network = load_network(quantised, torch.device("cpu"))
        network(found.append, torch.zeros((1, *size, 3), dtype=torch.uint8))
    return iter(found)


def resources(launch: Launch, tiling: Tiling, arch: int) -> tuple[int, int, int]:
    """Bytes of shared memory, registers a thread, and bytes a thread spilled to the stack."""
    options = {key: tiling[key] for key in ("num_warps", "num_stages")}
    constants = launch.constants | {k: v for k, v in tiling.items() if k not in options}
    given = dict(zip(launch.kernel.arg_names, launch.arguments, strict=False))
    constants |= {name: None for name, value in given.items() if value is None}
    signature = {
        name: "constexpr" if name in constants else mangle_type(given[name])
        for name in launch.kernel.arg_names
    }
    aligned = {
        (position,): [["tt.divisibility", 16]]
        for position, value in enumerate(launch.arguments)
        if isinstance(value, torch.Tensor)
    }
    source = ASTSource(launch.kernel, signature, constants, aligned)
    compiled = triton.compile(source, GPUTarget("cuda", arch, 32), options)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = re.search(r"REG:(\d+) STACK:(\d+)", subprocess.check_output(command, text=True))
    return compiled.metadata.shared, int(usage[1]), int(usage[2])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["swin_tiny", "swin_base_384", "epvt_large"])
    parser.add_argument("--arch", default="80,89,90")
    parser.add_argument("--all", action="store_true", help="every use of each kernel")
    parser.add_argument("--all-tilings", action="store_true")
    options = parser.parse_args()

    def bulk(launch: Launch) -> int:
        widths = ("FIRST", "PADDED", "PADDED_HEAD", "INPUTS")
        return math.prod(launch.constants.get(name, 1) for name in widths)

    launches = sorted((x for name in options.models for x in launches_of(name)), key=bulk)
    chosen = {x.variant if options.all else x.variant.partition(";")[0]: x for x in launches}
    failed = False
    for launch in sorted(chosen.values(), key=lambda launch: launch.variant):
        print(launch.variant)
        for arch in map(int, options.arch.split(",")):
            if arch < 89 and "float8" in launch.variant:
                continue
            for tiling in filter(None, launch.tilings[: None if options.all_tilings else 1]):
                shared, registers, spilled = resources(launch, tiling, arch)
                fits = shared <= SHARED_BYTES[arch]
                failed |= not fits and tiling is launch.tilings[0]
                print(
                    f"  sm_{arch} {tuple(tiling.values())}: {shared // 1024} KiB shared, "
                    f"{registers} registers, {spilled} bytes spilled",
                    *([] if fits else ["TOO LARGE"]),
                    flush=True,
                )
    return int(failed)


if __name__ == "__main__":
    raise SystemExit(main())
