"""The same TensorRT build, through NVIDIA's trtexec."""

import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from vitforge.bundle import Artifact, Bundle, ModelSpec, Target
from vitforge.engines.backend import BuiltEngine
from vitforge.engines.tensorrt.backend import TensorRt
from vitforge.engines.tensorrt.build import batch_profile, read_safe_graph, stored_timing_cache
from vitforge.errors import EngineError, UnavailableError
from vitforge.names import INPUT

# Where NVIDIA's Debian packages and JetPack put it, off the PATH.
USUAL_FOLDER = "/usr/src/tensorrt/bin"


def find_trtexec(name: str) -> str:
    search = os.pathsep.join([*os.get_exec_path(), USUAL_FOLDER])
    if path := shutil.which(name, path=search):
        return os.path.abspath(path)
    raise UnavailableError(
        f"{name} is not a program on this machine. pip's TensorRT wheels hold no trtexec: install "
        "NVIDIA's Debian or tar package and pass --trtexec PATH, or build without --trtexec."
    )


def command(
    trtexec: str, graph: Path, engine: Path, cache: Path, model: ModelSpec, gpu_index: int
) -> list[str]:
    shapes = zip(("min", "opt", "max"), batch_profile(model), strict=True)
    return [
        trtexec,
        f"--onnx={graph}",
        f"--saveEngine={engine}",
        "--stronglyTyped",
        "--noTF32",
        *(f"--{bound}Shapes={INPUT}:{'x'.join(map(str, shape))}" for bound, shape in shapes),
        f"--timingCacheFile={cache}",
        f"--device={gpu_index}",
        "--skipInference",
    ]


def build_plan(
    trtexec: str, graph: bytes, model: ModelSpec, gpu_index: int, timing_cache: bytes = b""
) -> tuple[BuiltEngine, Target]:
    """The target is the GPU and version that trtexec reports, which need not be Python's."""
    with tempfile.TemporaryDirectory(prefix="vitforge-") as folder:
        source, engine, cache = (Path(folder, n) for n in ("graph.onnx", "engine.plan", "cache"))
        source.write_bytes(graph)
        if timing_cache:
            cache.write_bytes(timing_cache)
        run = subprocess.run(
            command(trtexec, source, engine, cache, model, gpu_index),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            check=False,
        )
        lines = run.stdout.splitlines()
        if run.returncode or not engine.exists() or not engine.stat().st_size:
            said = "\n".join([line for line in lines if "[E]" in line] or lines[-10:])
            raise EngineError(f"{trtexec} built no engine (exit status {run.returncode}):\n{said}")
        gpu = re.search(r"Selected Device: (.+)", run.stdout)
        version = re.search(r"TensorRT version: (\d+\.\d+\.\d+)", run.stdout)
        if not gpu or not version:
            raise EngineError(
                f"{trtexec} did not report its GPU and TensorRT version, so its engine cannot be "
                "matched to a machine. Use the trtexec of TensorRT 10 or 11."
            )
        plan = BuiltEngine(
            engine.read_bytes(), "plan", tuning=cache.read_bytes() if cache.exists() else None
        )
    return plan, Target(TensorRt.name, TensorRt.device, gpu[1].strip(), version[1])


def build(
    trtexec: str, bundle: Bundle, graph: Artifact, gpu_index: int
) -> tuple[BuiltEngine, Target]:
    # trtexec's version is known only once it has run, so it is given the newest timing cache.
    # It discards one that is from another GPU or version.
    caches = [artifact for artifact in bundle.manifest.artifacts if artifact.kind == "tuning"]
    cache = stored_timing_cache(bundle, caches[-1].target) if caches else b""
    return build_plan(trtexec, read_safe_graph(bundle, graph), bundle.model, gpu_index, cache)
