"""Count the launches and bytes in tensorrt-rtx's FP16 plans, ours beside the stock export's.

    python -m benchmarks.plans [MODEL ...] [--batch 8] [--launches]

It needs no GPU. The figures are counts, not speeds: a GPU's cache serves some of these bytes.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks import markdown, peers
from benchmarks.plan_reader import Launch, read_launches
from vitforge import pipeline
from vitforge.bundle import ModelSpec, open_bundle
from vitforge.engines.tensorrt.build import build_plan
from vitforge.engines.tensorrt.library import load_tensorrt_rtx

MODELS = ("swin_tiny", "epvt_small", "epvt_large")
HEADINGS = (
    *("Model", "Launches, stock", "Launches, ours"),
    *("MB an image, stock", "MB an image, ours", "Ours / stock"),
)


def launches_of(graph: bytes, model: ModelSpec, batch: int) -> list[Launch]:
    """Those of the very plan that `vitforge build` makes."""
    plan = build_plan(load_tensorrt_rtx(), graph, model).data
    assert plan is not None
    return read_launches(plan, batch)


def stock_and_ours(name: str, batch: int, work: Path) -> list[list[Launch]]:
    pipeline.export(name, work / name, random_weights=True)
    bundle = open_bundle(work / name)
    stock = peers.stock_export(bundle, work / f"{name}.stock.onnx", half=True)
    ours = bundle.read(bundle.require("graph", "fp16"))
    return [launches_of(graph, bundle.model, batch) for graph in (stock, ours)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=MODELS, help="names from `vitforge models`")
    parser.add_argument("--batch", type=int, default=8, help="the batch size to count for")
    parser.add_argument("--launches", action="store_true", help="also list each of our launches")
    options = parser.parse_args()

    def megabytes(*launches: Launch) -> float:
        return sum(launch.nbytes for launch in launches) / options.batch / 1e6

    rows = []
    for name in options.models:
        with tempfile.TemporaryDirectory() as work:
            stock, ours = stock_and_ours(name, options.batch, Path(work))
        for launch in ours if options.launches else ():
            written = ", ".join(f"{x.dtype}{list(x.shape)}" for x in launch.writes)
            print(f"{megabytes(launch):6.2f} MB  {launch.name[:70]} -> {written}")
        before, after = megabytes(*stock), megabytes(*ours)
        counts = (str(len(stock)), str(len(ours)), f"{before:.1f}", f"{after:.1f}")
        rows.append((name, *counts, f"{after / before:.2f}"))
    print(f"FP16 at batch {options.batch}. These are counts, not speeds.\n")
    print(markdown.table(HEADINGS, rows))


if __name__ == "__main__":
    main()
