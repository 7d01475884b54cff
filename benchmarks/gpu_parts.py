"""The parts of the GPU check. Each returns JSON data, and makes what it needs if that is absent.

Imports are local: a part whose backend is missing should say so without first loading torch.
"""

import importlib.util
import subprocess
import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from vitforge import host, pipeline
from vitforge.bundle import Bundle, open_bundle
from vitforge.bundle.probes import probe_images
from vitforge.data.folders import find_images
from vitforge.data.probes import make_probes
from vitforge.engines.cuda.driver import Gpu
from vitforge.engines.table import BACKENDS, find_backend
from vitforge.errors import UnavailableError
from vitforge.names import OUTPUT
from vitforge.pipeline.info import describe_machine
from vitforge.precisions import CALIBRATED
from vitforge.runtime.gpu_decoding import is_gpu_decoded
from vitforge.verify.benchmark import ENGINE_ONLY, WITH_COPIES, race, time_runner, wall_clock
from vitforge.verify.self_check import read_probes, row_errors

Result = dict[str, Any]
TENSORRT_BACKENDS = ("tensorrt", "tensorrt-rtx")
# Only these files are collected: others import packages that a GPU machine need not have.
RUNNER_TESTS = (
    *("tests/engines/test_runners.py", "tests/runtime/test_selection.py"),
    *("tests/runtime/test_gpu_decoding.py", "tests/test_examples.py"),
)
TEST_PARTS = {
    "networks": ["tests/engines/fused/gpu/test_network.py", "-m", "kernels"],
    "fused": [RUNNER_TESTS[0], "-m", "gpu", "-k", "fused"],
    "runners": [*RUNNER_TESTS, "-m", "gpu", "-k", "not fused"],
    "kernels": ["tests/engines/fused/gpu/test_kernels.py", "-m", "kernels"],
}
# Each holds a CUDA context of its own.
MAX_TEST_PROCESSES = 8

Parts = dict[str, Callable[[], Result]]


def parts(options: Namespace) -> Parts:
    """By name, the most telling first: time may run out at any point."""
    first, *others = (ModelParts(name, options) for name in options.model or ["swin_tiny"])
    found = {"machine": describe_machine} | parts_of(first)
    for name, selection in TEST_PARTS.items():
        found[f"tests/{name}"] = partial(run_tests, options.device, selection)
    for model in others:
        found |= parts_of(model)
    return found


def parts_of(model: "ModelParts") -> Parts:
    """The fused kernels in FP16, torch, TensorRT in FP16, and then the rest."""
    engines = {
        f"vitforge/{entry.name}/{precision}": partial(model.ours, entry.name, precision)
        for entry in BACKENDS
        if entry.device == model.device
        for precision in entry.precisions
    }
    headline = "vitforge/fused/fp16" if model.device == "cuda" else "vitforge/onnxruntime/fp32"
    found = {headline: engines[headline]}
    found["torch/eager"] = partial(model.in_torch, model.batches, compiled=False)
    for batch in sorted(model.batches, reverse=True):
        found[f"torch/compiled/{batch}"] = partial(model.in_torch, [batch], compiled=True)
    for backend in TENSORRT_BACKENDS:
        if (name := f"vitforge/{backend}/fp16") in engines:
            found[name] = engines[name]
        found[f"stock-export/{backend}"] = partial(model.stock_export, backend)
    found["kernel-table"] = model.kernel_table
    found |= engines
    for backend in TENSORRT_BACKENDS if model.name.startswith("swin") else ():
        found[f"windows-in-batch/{backend}"] = partial(model.other_layout, backend)
    for decoder in ("pillow", "nvjpeg"):
        found[f"jpeg-to-label/{decoder}"] = partial(model.jpeg_to_label, decoder)
    return {f"{model.name}/{name}": part for name, part in found.items()}


def run_tests(device: str, selection: list[str]) -> Result:
    """pytest writes to the part's log as it goes, a line for each test."""
    if device == "cuda":
        Gpu(0)  # with no GPU the tests would all skip, which must not read as a pass
    elif "gpu" in selection:
        raise UnavailableError("These tests need a GPU.")
    command = [sys.executable, "-m", "pytest", *selection, "-v", "--tb=short"]
    if importlib.util.find_spec("xdist"):  # most of the time goes in compiling kernels
        command += ["-n", str(min(host.core_count(), MAX_TEST_PROCESSES))]
    status = subprocess.run(command, cwd=Path(__file__).parents[1]).returncode
    return {"status": "failed", "why": f"pytest exited with {status}"} if status else {}


class ModelParts:
    def __init__(self, name: str, options: Namespace) -> None:
        self.name, self.options, self.device = name, options, options.device
        self.batches = [int(size) for size in options.batch.split(",")]
        self.weights = options.weights if name == (options.model or [name])[0] else None
        self.path = options.work / f"{name}-{'trained' if self.weights else 'random'}"

    def ours(self, backend: str, precision: str) -> Result:
        find_backend(backend, self.device).probe()
        options, engine = (
            self.options,
            {"backend": backend, "device": self.device, "precision": precision},
        )
        self.bundle()
        if precision in CALIBRATED:
            images = options.images or self.synthetic("calibration", 16, 1)
            pipeline.calibrate(self.path, images, precisions=[precision])
        if errors := pipeline.build(self.path, **engine).errors:
            return {"status": "failed", "why": "\n".join(errors)}
        real = self.weights and options.eval
        images, labels = (
            (options.eval, options.labels) if real else (self.synthetic("eval", 32, 2), None)
        )
        report = pipeline.parity(self.path, images, labels=labels, **engine).worst
        timed = pipeline.bench(self.path, batch=self.batches, seconds=options.seconds, **engine)
        return {
            "status": "failed" if report.verdict == "fail" else "done",
            "why": f"parity: {report.verdict}, {report.reason}",
            "parity": asdict(report),
            "timings": [asdict(timing) for each in timed.timings.values() for timing in each],
        }

    def in_torch(self, batches: list[int], compiled: bool) -> Result:
        """FP16, channels last, fused attention: the plain model at its best."""
        on_gpu = self.device == "cuda"
        if on_gpu:
            Gpu(0)
        import timm
        import torch

        from benchmarks import peers

        timm.layers.set_fused_attn(True, experimental=True)
        torch.backends.cudnn.benchmark = True
        bundle = self.bundle()
        model = peers.from_pixels(bundle, half=on_gpu).to(
            self.device, memory_format=torch.channels_last
        )
        run = torch.compile(model, mode="max-autotune", dynamic=False) if compiled else model

        def by_events(images: torch.Tensor) -> float:
            start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            run(images)
            stop.record()
            stop.synchronize()
            return start.elapsed_time(stop) / 1000

        def from_host(images: torch.Tensor) -> np.ndarray:
            return run(images.to(self.device, non_blocking=True)).cpu().numpy()

        timings = []
        with torch.inference_mode():
            for size in batches:
                images = torch.from_numpy(probe_images(bundle, size))
                images = images.pin_memory() if on_gpu else images
                error = self.error(bundle, from_host(images))
                timers = {WITH_COPIES: partial(wall_clock, partial(from_host, images))}
                if on_gpu:
                    timers[ENGINE_ONLY] = partial(by_events, images.cuda())
                speeds = race(list(timers.values()), size, self.options.seconds)
                timings += self.rows(size, dict(zip(timers, speeds, strict=True)))
        return {"torch": torch.__version__, "probe_logit_error": error, "timings": timings}

    def stock_export(self, backend: str) -> Result:
        find_backend(backend, "cuda").probe()
        from benchmarks import peers

        path = self.path.with_suffix(".stock-fp16.onnx")
        return self.in_tensorrt(peers.stock_export(self.bundle(), path, half=True), backend)

    def other_layout(self, backend: str) -> Result:
        """To set against `vitforge/<backend>/fp16`, which has the windows in the head axis."""
        find_backend(backend, "cuda").probe()
        from benchmarks.attention_layout import windows_in_batch

        bundle = self.bundle()
        return self.in_tensorrt(
            windows_in_batch(bundle.read(bundle.require("graph", "fp16"))), backend
        )

    def jpeg_to_label(self, decoder: str) -> Result:
        """`predict` with the default engine, beside a DataLoader loop."""
        from benchmarks.service import over_a_folder

        options = self.options
        if self.device == "cuda" or decoder == "nvjpeg":
            Gpu(0)
        jpegs = Path(options.images or self.synthetic("photos", 64, 3, (375, 500), "jpg"))
        judging = options.eval if self.weights else None
        engines = pipeline.info(self.bundle().path, device=self.device).engines
        summary = pipeline.deploy(
            self.path,
            eval=judging or self.synthetic("jpegs", 32, 4, suffix="jpg"),
            device=self.device,
            precisions=[row.precision for row in engines if row.is_default],
            gpu_decode=decoder == "nvjpeg",
        )
        decoded = [row for row in summary.engines if row.report and is_gpu_decoded(row.report)]
        if decoder == "nvjpeg" and not any(row.verdict == "pass" for row in decoded):
            return {"status": "failed", "why": f"it stays off: {[row.reason for row in decoded]}"}
        count = 32_000 if self.device == "cuda" else 64
        rates = over_a_folder(self.path, find_images(jpegs), options.seconds, count, self.device)
        return {"engine": summary.default, "why": str(rates), "images_per_second": rates}

    def kernel_table(self) -> Result:
        here = find_backend("fused", "cuda").probe()
        from benchmarks.kernel_table import profile

        if not self.bundle().manifest.find("engine", "fp16", here):
            pipeline.build(self.path, backend="fused", device="cuda", precision="fp16")
        bundle = self.bundle()
        engine = bundle.manifest.find("engine", "fp16", here)
        return {
            str(size): profile(bundle, engine, probe_images(bundle, size)) for size in self.batches
        }

    def in_tensorrt(self, graph: bytes, backend: str) -> Result:
        """Build any graph with our builder, and time it in our runner."""
        from vitforge.engines.tensorrt.build import build_plan
        from vitforge.engines.tensorrt.runner import open_tensorrt

        bundle, timings = self.bundle(), []
        trt = find_backend(backend, "cuda").library()
        plan = build_plan(trt, graph, bundle.model)
        with closing(open_tensorrt(trt, plan.data, Gpu(0), bundle.model)) as runner:
            for size in self.batches:
                batch = probe_images(bundle, size)
                error = self.error(bundle, runner.run(batch)[OUTPUT])
                timings += self.rows(size, time_runner(runner, batch, size, self.options.seconds))
        return {"probe_logit_error": error, "timings": timings}

    def bundle(self) -> Bundle:
        largest = max(self.batches)
        if (
            not (self.path / "manifest.json").exists()
            or open_bundle(self.path).model.max_batch != largest
        ):
            name, _, side = self.name.partition(":")
            if self.weights:
                pipeline.export(self.weights, self.path, arch=name, max_batch=largest)
            else:
                from vitforge.models import create_model

                model = create_model(name, kernel_size=int(side)) if side else name
                pipeline.export(model, self.path, random_weights=True, max_batch=largest)
        return open_bundle(self.path)

    def synthetic(
        self,
        name: str,
        count: int,
        seed: int,
        size: tuple[int, int] = (256, 256),
        suffix: str = "bmp",
    ) -> Path:
        (folder := self.options.work / name).mkdir(exist_ok=True)
        for number, pixels in enumerate(make_probes(size, count, seed)):
            Image.fromarray(pixels).save(folder / f"{number}.{suffix}")
        return folder

    @staticmethod
    def error(bundle: Bundle, logits: np.ndarray) -> float:
        expected = read_probes(bundle, "fp32").expected
        return float(row_errors(logits, expected[np.arange(len(logits)) % len(expected)]).max())

    @staticmethod
    def rows(size: int, speeds: dict[str, Any]) -> list[Result]:
        return [{"batch": size, "scope": scope, **asdict(speed)} for scope, speed in speeds.items()]
