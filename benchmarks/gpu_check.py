"""Run the GPU tests, and time vitforge beside the alternatives. It needs no network.

    python -m benchmarks.gpu_check [--model NAME]... [--only PATTERN]... [--minutes N]

Each part runs in a process of its own, under a time limit, and its result is written to the JSON
file at once. Running the command again carries on with the parts that are left.
"""

import argparse
import fnmatch
import json
import logging
import os
import signal
import subprocess
import sys
import time
import traceback
from pathlib import Path
from typing import Any

from benchmarks.gpu_wheels import ROOT, WHEELS, install_missing, missing_packages

PART_SECONDS = 290
LOG_CHARACTERS = 4000


def make_parser() -> argparse.ArgumentParser:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    add = parser.add_argument
    add("--model", action="append", help="default: swin_tiny; epvt_tiny:5 has 5x5 kernels")
    add("--weights", help="the first model's checkpoint (default: random weights)")
    add("--images", help="calibration images (default: synthetic ones)")
    add("--eval", help="images for parity (default: synthetic ones)")
    add("--labels", help="a label file for the --eval images")
    add("--batch", default="1,128", help="batch sizes to time (default: %(default)s)")
    add("--seconds", type=float, default=1.0, help="for each figure (default: %(default)s)")
    add("--device", default="cuda", choices=["cuda", "cpu"], help="cpu rehearses the check")
    add("--output", type=Path, default=Path("gpu-check.json"), help="the results' file")
    add("--work", type=Path, default=Path("gpu-check-work"), help="a folder for bundles and logs")
    add("--wheels", type=Path, default=WHEELS, help="what benchmarks.gpu_wheels downloaded")
    add("--only", action="append", help="run the parts that match, such as '*/vitforge/*'")
    add("--again", action="store_true", help="also run parts that already have a result")
    add("--minutes", type=float, default=30, help="stop within this (default: %(default)s)")
    add("--list", action="store_true", help="name the parts, and run none")
    add("--part", help=argparse.SUPPRESS)
    return parser


def run_part_here(options: argparse.Namespace) -> None:
    from benchmarks.gpu_parts import parts
    from vitforge.errors import UnavailableError

    logging.basicConfig(format="%(relativeCreated)7d ms  %(message)s")
    logging.getLogger("vitforge").setLevel(logging.INFO)
    try:
        result = {"status": "done", **parts(options)[options.part]()}
    except UnavailableError as error:
        result = {"status": "unavailable", "why": str(error)}
    except Exception:
        result = {"status": "failed", "why": traceback.format_exc()[-3000:]}
    (options.work / "part.json").write_text(json.dumps(result))


def run_part_apart(name: str, work: Path, seconds: float) -> dict[str, Any]:
    """A crash or a lost CUDA context then costs one part, not the run.

    Its output goes straight to a file, so a part that is stopped still shows how far it got.
    """
    (log := work / "logs" / f"{name.replace('/', '-')}.log").parent.mkdir(exist_ok=True)
    answer, start = work / "part.json", time.monotonic()
    answer.unlink(missing_ok=True)
    command = [sys.executable, "-m", "benchmarks.gpu_check", *sys.argv[1:], "--part", name]
    site = str(work.resolve() / "site")
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH"), site]))
    environment = os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    with (
        log.open("wb") as file,
        subprocess.Popen(
            command, env=environment, stdout=file, stderr=file, start_new_session=True
        ) as process,
    ):
        try:
            result = {"status": "failed", "why": f"it died with status {process.wait(seconds)}"}
        except subprocess.TimeoutExpired:
            result = {
                "status": "timed out" if seconds >= PART_SECONDS else "cut short",
                "why": f"it was stopped after {seconds:.0f} s",
            }
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)  # compile workers too
    if answer.exists():
        result = json.loads(answer.read_text())
    if result["status"] not in ("done", "unavailable"):
        result["log"] = log.read_text(errors="replace")[-LOG_CHARACTERS:]
    return result | {"seconds": round(time.monotonic() - start, 1)}


def standings(results: dict[str, Any], scope: str) -> list[str]:
    """Each contender at its best batch, and its time for one image, by model."""
    lines = []
    for name, result in results.items():
        if timings := [t for t in result.get("timings", []) if t["scope"] == scope]:
            best = max(timings, key=lambda timing: timing["images_per_second"])
            alone = next((f"{t['p50_ms']:.2f}" for t in timings if t["batch"] == 1), "-")
            failed = " (failed)" * (result["status"] != "done")
            speed = f"{best['images_per_second']:12,.0f} images/s at batch {best['batch']:<4}"
            line = f"{speed} {alone:>8} ms at batch 1  {name}{failed}"
            lines.append((name.split("/")[0], -best["images_per_second"], line))
    return [line for *_, line in sorted(lines)]


def main() -> int:
    options = make_parser().parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    if options.part:
        run_part_here(options)
        return 0
    deadline = time.monotonic() + 60 * options.minutes
    install_missing(options.wheels, options.work / "site")
    if missing := " ".join(missing_packages()):
        sys.exit(
            f"This machine lacks {missing}. Install that, or run `python -m benchmarks.gpu_wheels "
            f"{missing}` where there is a network, and copy {options.wheels.name}/ here."
        )
    from benchmarks.gpu_parts import parts
    from vitforge.verify.benchmark import ENGINE_ONLY, WITH_COPIES

    patterns = options.only or ["*"]
    names = [name for name in parts(options) if any(fnmatch.fnmatch(name, p) for p in patterns)]
    if options.list:
        print(*names, sep="\n")
        return 0

    settings = {k: getattr(options, k) for k in ("weights", "images", "eval", "labels", "device")}
    record = {"settings": settings, "parts": {}}
    if options.output.exists():
        record = json.loads(options.output.read_text())
    if record["settings"] != settings:
        sys.exit(f"{options.output} is of a run with {record['settings']}. Name another --output.")
    results = record["parts"]
    for name in names:
        # One that used all of its time would do so again, and keep the rest from ever running.
        if results.get(name, {}).get("status") in ("done", "timed out") and not options.again:
            continue
        if (left := deadline - time.monotonic()) < 10:
            print("Out of time. Run the command again to carry on.")
            break
        results[name] = result = run_part_apart(name, options.work, min(PART_SECONDS, left))
        (partial := options.output.with_suffix(".partial")).write_text(json.dumps(record, indent=1))
        partial.replace(options.output)
        print(
            f"{name}: {result['status']} ({result['seconds']} s) {result.get('why', '')}",
            flush=True,
        )
    # On a GPU the figures are with the input already on the device.
    print(*standings(results, ENGINE_ONLY if options.device == "cuda" else WITH_COPIES), sep="\n")
    return int(any(results.get(n, {}).get("status") in ("failed", "timed out") for n in names))


if __name__ == "__main__":
    raise SystemExit(main())
