"""Time bundles of any task through Python, the command line and HTTP, beside their engine alone.

python -m benchmarks.interfaces BUNDLE... --images DIR [--images DIR]... [--precision int8]
"""

import argparse
import itertools
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import vitforge
from benchmarks.http_load import closed_loop, post, server
from benchmarks.markdown import table
from vitforge import host
from vitforge.bundle import open_bundle
from vitforge.bundle.probes import probe_images
from vitforge.bundle.reading import served_name
from vitforge.data.folders import find_images
from vitforge.outputs import batch_limit
from vitforge.verify.benchmark import race, wall_clock

CLIENTS = 8
COLUMNS = ["Bundle", "Images", "Engine", "Python", "`predict -o`", "HTTP", "One request, ms"]


def measure(bundle: Path, folder: Path, precision: str | None, seconds: float) -> list[float]:
    """Each interface gets about `seconds` of work. The command's time includes its start-up."""
    files, flags = find_images(folder), ["--precision", precision] if precision else []
    with vitforge.load(bundle, precision) as model:
        size = min(8, max(host.core_count(), batch_limit(model.model.output_shapes)))
        run = partial(model.outputs, probe_images(open_bundle(bundle), size))
        engine = race([partial(wall_clock, run)], size, seconds / 4)[0].images_per_second

        def through_python(count: int) -> float:
            results = model.predict_each(itertools.islice(itertools.cycle(files), count))
            return count / wall_clock(lambda: sum(1 for _ in results))

        count = max(CLIENTS, round(seconds * through_python(CLIENTS)))
        python = through_python(count)
        output = "out" if model.task.has_masks else "out.parquet"

    with tempfile.TemporaryDirectory() as scratch:
        (links := Path(scratch, "images")).mkdir()
        for number, file in zip(range(2 * count), itertools.cycle(files)):
            (links / f"{number}{file.suffix}").symlink_to(file.resolve())
        command = [sys.executable, "-m", "vitforge", "predict", bundle, links, *flags]
        job = partial(subprocess.run, [*command, "-o", Path(scratch, output)], check=True)
        command_line = 2 * count / wall_clock(partial(job, capture_output=True))

    requests = [post(f"/v1/models/{served_name(bundle)}/predict", f.read_bytes()) for f in files]
    with server("vitforge", "serve", bundle, *flags, "--port", 0, "--json") as (port, _):
        http = closed_loop(port, requests, CLIENTS, seconds)
        alone = 1000 / closed_loop(port, requests, 1, seconds / 2)
    return [engine, python, command_line, http, alone]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundles", type=Path, nargs="+")
    parser.add_argument("--images", type=Path, action="append", required=True)
    parser.add_argument("--precision")
    parser.add_argument("--seconds", type=float, default=4.0, help="for each figure")
    options = parser.parse_args()
    rows = []
    for bundle, folder in itertools.product(options.bundles, options.images):
        figures = measure(bundle, folder, options.precision, options.seconds)
        rows.append([bundle.name, folder.name, *(f"{figure:.1f}" for figure in figures)])
        print(*rows[-1], file=sys.stderr, flush=True)
    print(f"Images a second, on {host.cpu_description()}.\n\n{table(COLUMNS, rows)}")


if __name__ == "__main__":
    main()
