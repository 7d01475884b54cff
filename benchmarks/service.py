"""Time JPEG to label over HTTP and through `predict`, beside the usual ways. Contenders take turns.

python -m benchmarks.service BUNDLE --images DIR [--only http,predict,null]
"""

import argparse
import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import vitforge
from benchmarks import peers
from benchmarks.http_load import closed_loop, post, server
from benchmarks.markdown import table
from benchmarks.openvino_peer import JpegClassifier
from vitforge import host
from vitforge.bundle import open_bundle
from vitforge.bundle.probes import probe_images
from vitforge.bundle.reading import served_name
from vitforge.data.folders import find_images
from vitforge.names import INPUT
from vitforge.service.kserve import write_message
from vitforge.verify.benchmark import race, wall_clock

CLIENTS, ROUNDS = 16, 3
ENGINE = "the engine alone, at its best batch"

# Each returns images a second.
Contenders = dict[str, Callable[[], float]]


def in_turn(contenders: Contenders) -> dict[str, float]:
    rounds = [[run() for run in contenders.values()] for _ in range(ROUNDS)]
    return dict(zip(contenders, map(statistics.median, zip(*rounds, strict=True)), strict=True))


def engine_alone(path: Path, seconds: float) -> Callable[[], float]:
    classifier, bundle = vitforge.load(path), open_bundle(path)

    def speed(size: int) -> float:
        timer = partial(wall_clock, partial(classifier.logits, probe_images(bundle, size)))
        return race([timer], size, seconds / 2)[0].images_per_second

    return lambda: max(speed(8), speed(bundle.model.max_batch))


def openvino_and_pillow(bundle: Path, stock: Path, files: Sequence[Path]) -> Contenders:
    """With no start-up and no output to write. Either size of pool may be the faster."""
    classify = JpegClassifier(stock, open_bundle(bundle).model.preprocess)

    def speed(threads: int) -> float:
        with ThreadPoolExecutor(threads) as pool:
            run = partial(pool.map, lambda file: classify(file.read_bytes()), files)
            return len(files) / wall_clock(lambda: list(run()))

    sizes = (host.core_count(), 2 * host.core_count())
    return {f"OpenVINO + Pillow, {n} threads, no HTTP": partial(speed, n) for n in sizes}


def over_http(bundle: Path, files: Sequence[Path], seconds: float, stock: Path) -> dict[str, float]:
    def load(port: int, url: str) -> Callable[[], float]:
        requests = [post(url, file.read_bytes()) for file in files]
        closed_loop(port, requests, CLIENTS, 0.5)
        return lambda: closed_loop(port, requests, CLIENTS, seconds)

    with (
        server("vitforge", "serve", bundle, "--port", 0, "--json") as (ours, _),
        server("benchmarks.rival_servers", "fastapi", bundle) as (theirs, _),
        server("benchmarks.rival_servers", "openvino", bundle, stock) as (openvino, _),
    ):
        return in_turn(
            {
                ENGINE: engine_alone(bundle, seconds),
                "vitforge serve": load(ours, f"/v1/models/{served_name(bundle)}/classify"),
                "FastAPI + OpenVINO + Pillow": load(openvino, "/"),
                **openvino_and_pillow(bundle, stock, files * 4),
                "FastAPI + timm, in the event loop": load(theirs, "/async"),
                "FastAPI + timm, in threads": load(theirs, "/threads"),
            }
        )


def over_a_folder(
    bundle: Path,
    files: Sequence[Path],
    seconds: float,
    count: int,
    device: str = "cpu",
    stock: Path | None = None,
) -> dict[str, float]:
    """Our time is the whole command's. The others' leaves out importing and loading."""
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "images")).mkdir()
        for number, file in zip(range(count), itertools.cycle(files)):
            (folder / f"{number}{file.suffix}").symlink_to(file.resolve())

        def ours() -> float:
            output = Path(scratch, f"{time.monotonic_ns()}.jsonl")
            command = [sys.executable, "-m", "vitforge", "predict", bundle, folder, "-o", output]
            run = partial(subprocess.run, command, check=True, capture_output=True)
            return count / wall_clock(run)

        some = find_images(folder)[: count // 4]

        def theirs(batch: int) -> Callable[[], float]:
            loop = peers.dataloader_loop(open_bundle(bundle), some, batch, device)
            return lambda: len(some) / wall_clock(loop)

        batches = (1, 8) if device == "cpu" else (128,)
        return in_turn(
            {ENGINE: engine_alone(bundle, seconds), "vitforge predict": ours}
            | (openvino_and_pillow(bundle, stock, some) if stock else {})
            | {f"timm DataLoader loop, batch {batch}": theirs(batch) for batch in batches}
        )


def null_engine(bundle: Path, seconds: float) -> dict[str, float]:
    tensor = (INPUT, probe_images(open_bundle(bundle), 1), True)
    message = write_message({"parameters": {"binary_data_output": True}}, "inputs", [tensor])
    requests = [post("/v2/models/null/infer", *message)]
    with server("benchmarks.rival_servers", "null", bundle) as (port, _):
        return in_turn(
            {
                f"null engine, raw tensors, clients: {n}": (
                    partial(closed_loop, port, requests, n, seconds)
                )
                for n in (1, CLIENTS)
            }
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--images", type=Path, required=True)
    parser.add_argument("--only", default="http,predict,null")
    parser.add_argument("--seconds", type=float, default=8.0, help="for each turn")
    parser.add_argument("--count", type=int, default=1500, help="images in predict's folder")
    parser.add_argument("--work", type=Path, default=Path("bench-work"))
    options = parser.parse_args()
    bundle, files, seconds = options.bundle, find_images(options.images), options.seconds
    options.work.mkdir(exist_ok=True)
    peers.stock_export(open_bundle(bundle), stock := options.work / f"{bundle.name}.stock.onnx")
    parts = {
        "http": partial(over_http, bundle, files, seconds, stock),
        "predict": partial(over_a_folder, bundle, files, seconds, options.count, stock=stock),
        "null": partial(null_engine, bundle, seconds),
    }
    print(f"{open_bundle(bundle).model.name}; {host.cpu_description()}")
    for name in options.only.split(","):
        rates = parts[name]()
        rows = [
            [what, f"{rate:,.1f}", f"{rate / rates[ENGINE]:.0%}" if ENGINE in rates else ""]
            for what, rate in rates.items()
        ]
        print(f"\n{table([name, 'images/s', 'of the engine'], rows)}", flush=True)


if __name__ == "__main__":
    main()
