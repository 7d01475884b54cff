"""Time our CPU engines beside the alternatives, taking turns in one process, and write the table.

python -m benchmarks.cpu --images DIR [--eval DIR] [--labels FILE] [--model NAME]... [-o PAGE.md]
"""

import argparse
import logging
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib import metadata
from pathlib import Path

import numpy as np
from torch import nn

from benchmarks import peers, upernet
from benchmarks.cpu_contenders import DYNAMIC, EAGER, OURS, contenders
from benchmarks.markdown import table
from vitforge import host, pipeline
from vitforge.bundle import Bundle, open_bundle
from vitforge.data.loading import DistinctImages
from vitforge.errors import VitforgeError
from vitforge.pipeline.sampling import sample_images
from vitforge.precisions import PRECISIONS
from vitforge.verify.benchmark import race, wall_clock

MODELS = (
    *("swin_tiny", "swin_small", "swin_v2_tiny", "epvt_tiny", "epvt_large", "pvt_v2_b2_li"),
    upernet.NAME,
)
BATCH = 8
FUSED = f"{OURS} INT8, fused"
IMAGES_FOR_RANDOM_WEIGHTS = 32
# UperNet takes seconds an image in PyTorch, and its logits take 157 MB.
IMAGES_TO_CALIBRATE_UPERNET, IMAGES_TO_JUDGE_UPERNET = 16, 4
# Each of its rows holds gigabytes, so the fused engine is the only one of ours among them.
UPERNET_ROWS = f"^(?!{OURS})|fused"
INTRODUCTION = """# Beside the alternatives

`make bench` writes this page. Each model's rows take turns in one process. Figures are images a
second at the median, from preprocessed pixels with no decoding; the fastest in a column is bold.
[Performance](performance.md#the-comparison) says how each is set up.

{machine}; {versions}.
"""


def prepare(name: str, options: argparse.Namespace) -> tuple[Bundle, nn.Module]:
    """The bundle and the plain model. The next run finds the bundle up to date."""
    path = options.work / "-".join(map(str, [name, *(options.size or ())]))
    if name == upernet.NAME:
        upernet.save_with_random_head(source := options.work / f"{name}.source", options.images)
        pipeline.export(source, path, size=options.size)
        pipeline.calibrate(path, options.images, max_images=IMAGES_TO_CALIBRATE_UPERNET)
        plain = upernet.PlainUperNet(source)
    else:
        try:
            pipeline.export(name, path, size=options.size)
        except VitforgeError as error:
            print(f"{name} gets random weights: {error}", flush=True)
            pipeline.export(name, path, size=options.size, random_weights=True)
        pipeline.calibrate(path, options.images)
        plain = peers.plain_model(open_bundle(path))
    pipeline.build(path, device="cpu")
    return open_bundle(path), plain


def section(name: str, options: argparse.Namespace) -> tuple[str, list[float]]:
    """The model's table, and the fused engine's speed over the peer's, alone and in a batch."""
    bundle, plain = prepare(name, options)
    model, batch, limit, only = bundle.model, BATCH, None, options.only
    if name == upernet.NAME:  # one image for each core keeps every contender busy
        weights, batch = "A trained backbone, a random head", host.core_count()
        limit, only = max(batch, IMAGES_TO_JUDGE_UPERNET), only or UPERNET_ROWS
    elif model.random_weights:
        weights, limit = "Random weights", IMAGES_FOR_RANDOM_WEIGHTS
    else:
        weights = "Trained weights"
    is_trained = limit is None
    labels = options.labels if is_trained else None
    sample = sample_images(options.eval or options.images, limit, model, labels)
    images = list(DistinctImages(sample, model.preprocess))
    images = images[: len(images) // batch * batch]  # another shape would recompile
    pixels = np.stack([image.pixels for image in images])
    truth = np.array([image.label for image in images])

    runs = contenders(bundle, plain, options.work, only)
    parts = np.split(pixels, len(pixels) // batch)
    reference = np.concatenate(list(map(runs[EAGER], parts)))
    errors, answers = {}, {}
    for row, run in runs.items():
        logits = reference if row == EAGER else np.concatenate(list(map(run, parts)))
        errors[row] = np.linalg.norm(logits - reference) / np.linalg.norm(reference)
        answers[row] = logits.argmax(1)
    columns = {"Run as": list(runs), "Logit error": [f"{error:.2g}" for error in errors.values()]}
    for title, right in {"Agreement": answers[EAGER], "Top-1": truth}.items():
        if is_trained and None not in right:
            columns[title] = [f"{np.mean(x == right):.2%}" for x in answers.values()]

    verdicts, ratios = [], []
    for size in (1, batch):
        timers = [partial(wall_clock, partial(run, pixels[:size])) for run in runs.values()]
        speeds = race(timers, size, options.seconds)
        rates = {name: speed.images_per_second for name, speed in zip(runs, speeds, strict=True)}
        fastest = max(rates.values())
        columns[f"Batch {size}"] = [
            f"**{figure(r)}**" if r == fastest else figure(r) for r in rates.values()
        ]
        peer = max((n for n in rates if n != DYNAMIC and OURS not in n), key=rates.__getitem__)
        ratios.append(rates[FUSED] / rates[peer])
        verdicts.append(
            f"- Batch {size}: fused is {ratios[-1]:.2f}x {peer}{in_fp32(rates, errors)}."
        )
    rows = table(list(columns), zip(*columns.values(), strict=True))
    parts = [f"## {name}", f"{weights}; {len(images)} images.", rows]
    return "\n\n".join([*parts, "\n".join(verdicts)]), ratios


def figure(rate: float) -> str:
    return f"{rate:.1f}" if rate >= 10 else f"{rate:.2f}"


def in_fp32(rates: dict[str, float], errors: dict[str, float]) -> str:
    """Our best against the best of the others, of those within FP32's limit on error."""
    fit = [name for name in rates if errors[name] <= PRECISIONS["fp32"].gate.logit_error]
    if not (ours := [rates[name] for name in fit if name.startswith(OURS)]):
        return ""
    rival = max((name for name in fit if not name.startswith(OURS)), key=rates.__getitem__)
    ratio = round(max(ours) / rates[rival], 2)
    return f"; at FP32 accuracy, our best is {ratio:.2f}x {rival}{' (a loss)' * (ratio < 1)}"


def overview(ratios: dict[str, list[float]]) -> str:
    every = [ratio for each in ratios.values() for ratio in each]
    rows = ([name, *(f"{ratio:.2f}x" for ratio in each)] for name, each in ratios.items())
    return (
        "The fused engine against the *peer*: the fastest stock route in each column, apart from\n"
        "dynamic INT8, whose error on trained weights is past the INT8 gate.\n\n"
        f"{table(['Model', 'One image', 'A batch'], rows)}\n\n"
        f"The geometric mean is {statistics.geometric_mean(every):.2f}x."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path, required=True, help="calibrate on these")
    parser.add_argument("--eval", help="measure accuracy on these (default: the same)")
    parser.add_argument("--labels")
    parser.add_argument("--model", action="append", help=f"default: {', '.join(MODELS)}")
    parser.add_argument("--size", nargs=2, type=int, help="default: each model's own")
    parser.add_argument("--only", default="", help="a pattern for the rows; it must match fused")
    parser.add_argument("--seconds", type=float, default=4.0, help="for each figure")
    parser.add_argument("--work", type=Path, default=Path("bench-work"))
    parser.add_argument("-o", dest="page", type=Path)
    options = parser.parse_args()
    logging.disable(logging.WARNING)

    packages = ("torch", "timm", "onnxruntime", "openvino", "numba")
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in packages)
    sections = [INTRODUCTION.format(machine=host.cpu_description(), versions=versions).strip()]
    ratios = {}
    for name in options.model or MODELS:
        # Each model gets a process, since the contenders do not give all of their memory back.
        # It is forked, which keeps the CPUID mask that benchmarks.avx2 sets.
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
            text, ratios[name] = process.submit(section, name, options).result()
        sections.append(text)
        print(text, flush=True)
    sections.insert(1, overview(ratios))
    print(sections[1])
    if options.page:
        options.page.write_text("\n\n".join(sections) + "\n")


if __name__ == "__main__":
    main()
