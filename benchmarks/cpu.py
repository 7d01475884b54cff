"""Time our CPU engines beside the alternatives, taking turns in one process, and write the table.

python -m benchmarks.cpu --images DIR [--eval DIR] [--labels FILE] [--model NAME]... [-o PAGE.md]
"""

import argparse
import logging
from functools import partial
from importlib import metadata
from pathlib import Path

import numpy as np

from benchmarks.cpu_contenders import EAGER, OURS, contenders
from benchmarks.markdown import table
from vitforge import host, pipeline
from vitforge.bundle import Bundle, open_bundle
from vitforge.data.loading import DistinctImages
from vitforge.errors import VitforgeError
from vitforge.pipeline.sampling import sample_images
from vitforge.precisions import PRECISIONS
from vitforge.verify.benchmark import race, wall_clock

MODELS = ("swin_tiny", "swin_small", "epvt_tiny", "epvt_large", "pvt_v2_b2_li")
BATCHES = (1, 8)
IMAGES_FOR_RANDOM_WEIGHTS = 32
INTRODUCTION = """# Beside the alternatives

`make bench` writes this page. Each model's rows take turns in one process. Figures are images a
second at the median, from preprocessed pixels with no decoding; the fastest in a column is bold.
[Performance](performance.md#the-comparison) says how each is set up.

{machine}; {versions}.
"""


def prepare(name: str, options: argparse.Namespace) -> Bundle:
    """Kept in the work folder, where the next run finds it up to date."""
    path = options.work / name
    try:
        pipeline.export(name, path)
    except VitforgeError as error:
        print(f"{name} gets random weights: {error}", flush=True)
        pipeline.export(name, path, random_weights=True)
    pipeline.calibrate(path, options.images)
    pipeline.build(path, device="cpu")
    return open_bundle(path)


def section(bundle: Bundle, options: argparse.Namespace) -> str:
    model, is_trained = bundle.model, not bundle.model.random_weights
    limit, labels = (None, options.labels) if is_trained else (IMAGES_FOR_RANDOM_WEIGHTS, None)
    sample = sample_images(options.eval or options.images, limit, model, labels)
    images = list(DistinctImages(sample, model.preprocess))
    images = images[: len(images) // BATCHES[-1] * BATCHES[-1]]  # another shape would recompile
    pixels = np.stack([image.pixels for image in images])
    truth = np.array([image.label for image in images])

    runs = contenders(bundle, options.work)
    parts = np.split(pixels, len(pixels) // BATCHES[-1])
    logits = {name: np.concatenate(list(map(run, parts))) for name, run in runs.items()}
    reference = logits[EAGER]
    errors = {
        n: np.linalg.norm(x - reference) / np.linalg.norm(reference) for n, x in logits.items()
    }
    columns = {"Run as": list(runs), "Logit error": [f"{error:.2g}" for error in errors.values()]}
    for title, right in {"Agreement": reference.argmax(1), "Top-1": truth}.items():
        if is_trained and None not in right:
            columns[title] = [f"{np.mean(x.argmax(1) == right):.2%}" for x in logits.values()]

    verdicts = []
    for size in BATCHES:
        timers = [partial(wall_clock, partial(run, pixels[:size])) for run in runs.values()]
        speeds = race(timers, size, options.seconds)
        rates = {name: speed.images_per_second for name, speed in zip(runs, speeds, strict=True)}
        fastest = max(rates.values())
        columns[f"Batch {size}"] = [
            f"**{r:.1f}**" if r == fastest else f"{r:.1f}" for r in rates.values()
        ]
        verdicts.append(
            f"- Batch {size}: "
            + "; ".join(standing(p, rates, errors) for p in ("int8", "fp32"))
            + "."
        )
    weights = "Trained" if is_trained else "Random"
    rows = table(list(columns), zip(*columns.values(), strict=True))
    return "\n\n".join(
        [f"## {model.name}", f"{weights} weights; {len(images)} images.", rows, "\n".join(verdicts)]
    )


def standing(precision: str, rates: dict[str, float], errors: dict[str, float]) -> str:
    """Our best against the best of the others, of those within `precision`'s limit on error."""
    fit = [name for name in rates if errors[name] <= PRECISIONS[precision].gate.logit_error]
    ours = max(rates[name] for name in fit if name.startswith(OURS))
    rival = max((name for name in fit if not name.startswith(OURS)), key=rates.__getitem__)
    ratio = round(ours / rates[rival], 2)
    return f"at {precision.upper()} accuracy, {ratio:.2f}x {rival}{' (a loss)' * (ratio < 1)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", required=True, help="calibrate on these")
    parser.add_argument("--eval", help="measure accuracy on these (default: the same)")
    parser.add_argument("--labels")
    parser.add_argument("--model", action="append", help=f"default: {', '.join(MODELS)}")
    parser.add_argument("--seconds", type=float, default=4.0, help="for each figure")
    parser.add_argument("--work", type=Path, default=Path("bench-work"))
    parser.add_argument("-o", dest="page", type=Path)
    options = parser.parse_args()
    logging.disable(logging.WARNING)

    packages = ("torch", "timm", "onnxruntime", "openvino")
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in packages)
    sections = [INTRODUCTION.format(machine=host.cpu_description(), versions=versions).strip()]
    for name in options.model or MODELS:
        sections.append(section(prepare(name, options), options))
        print(sections[-1], flush=True)
    if options.page:
        options.page.write_text("\n\n".join(sections) + "\n")


if __name__ == "__main__":
    main()
