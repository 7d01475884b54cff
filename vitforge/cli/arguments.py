"""The commands and their arguments. An option that is not given is left to the function."""

import sys
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, BooleanOptionalAction
from typing import Any

from vitforge import __version__
from vitforge import options as defaults
from vitforge.cli import shared_options as shared
from vitforge.cli.model_options import add_model_options, with_three_statistics
from vitforge.precisions import CALIBRATED, DEFAULT_CALIBRATED, DEFAULT_PRECISIONS, PRECISIONS

_MODEL = (
    "a built-in name such as swin_tiny, a Hugging Face id, a checkpoint file or folder, or "
    "script.py:function"
)
_NEW_BUNDLE = "the folder to write the bundle to"
_CALIBRATION = "a folder of typical images, from which 8-bit layers learn their value ranges"
_JUDGING = "a folder of images on which to compare the engines with the original model"
_LIMITS = {
    "max_body_bytes": "the most bytes in one request",
    "max_pixels": "the most pixels in one picture",
    "max_images": "the most images in one request",
    "max_queued_bytes": "the most memory that all unfinished requests may hold, in bytes",
}


class _Parser(ArgumentParser):
    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        words = with_three_statistics(sys.argv[1:] if args is None else args)
        return super().parse_known_args(words, namespace)


def make_parser() -> ArgumentParser:
    parser = _Parser(
        prog="vitforge",
        description="Turn a Swin or EPVT model into fast engines that are proven to match it.",
        epilog="Exit status: 0 done or passed, 1 failed, 2 bad input or missing dependency, "
        "3 inconclusive.",
    )
    parser.add_argument("--version", action="version", version=f"vitforge {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary, add_arguments in (
        ("deploy", "export, calibrate, build, check and time", _deploy),
        ("export", "write the FP32 and FP16 ONNX graphs", _export),
        ("calibrate", "write the INT8 or FP8 graph, from your images", _calibrate),
        ("build", "make every engine from the graphs", _build),
        ("parity", "judge the engines against the PyTorch model", _parity),
        ("bench", "time the engines", _bench),
        ("pack", "write a small bundle with only what a server needs", _pack),
        ("predict", "classify images", _predict),
        ("serve", "answer HTTP requests, by the KServe v2 protocol", _serve),
        ("triton-repo", "write a Triton Inference Server model repository", _triton_repo),
        ("report", "write the bundle's report.html", _report),
        ("info", "show a bundle's engines and verdicts, or what this machine can run", _info),
    ):
        command = commands.add_parser(
            name, help=summary, description=summary, argument_default=SUPPRESS, allow_abbrev=False
        )
        add_arguments(command)
        command.add_argument(
            "--json", action="store_true", default=False, help="print the result as a JSON object"
        )
    return parser


def _deploy(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=f"{_MODEL}; or a bundle, to finish it on this machine")
    add("-o", dest="bundle", metavar="BUNDLE", help=_NEW_BUNDLE)
    add("--images", metavar="DIR", help=f"{_CALIBRATION}; without --eval, it is split in two")
    add("--eval", metavar="DIR", help=_JUDGING)
    shared.expect(parser)
    shared.labels(parser)
    shared.precisions(parser, PRECISIONS, DEFAULT_PRECISIONS)
    shared.backend_and_device(parser)
    shared.optimise_for(parser)
    usual = f"{defaults.DEPLOY_EVAL_IMAGES}, or {defaults.DEPLOY_EVAL_MASKS} for segmentation"
    shared.image_limit(parser, "--max-eval-images", "compare on", usual)
    shared.image_limit(
        parser, "--max-calibration-images", "calibrate on", defaults.CALIBRATION_IMAGES
    )
    shared.error_budget(parser)
    add(
        "--gpu-decode",
        action=BooleanOptionalAction,
        help="decode JPEGs on the GPU from now on, if the engine still passes with that decoder",
    )
    add_model_options(parser)


def _export(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=_MODEL)
    parser.add_argument("-o", dest="bundle", metavar="BUNDLE", required=True, help=_NEW_BUNDLE)
    add_model_options(parser)


def _calibrate(parser: ArgumentParser) -> None:
    shared.bundle_folder(parser)
    parser.add_argument("--images", metavar="DIR", required=True, help=_CALIBRATION)
    shared.precisions(parser, CALIBRATED, DEFAULT_CALIBRATED)
    shared.image_limit(parser, "--max-images", "calibrate on", defaults.CALIBRATION_IMAGES)
    shared.error_budget(parser)


def _build(parser: ArgumentParser) -> None:
    shared.bundle_folder(parser)
    shared.engine(parser)
    parser.add_argument(
        "--trtexec",
        nargs="?",
        const="trtexec",
        metavar="PATH",
        help="build TensorRT engines with the trtexec program, and not with the Python package",
    )
    parser.add_argument(
        "--print-command", action="store_true", help="print the trtexec commands, and build nothing"
    )


def _parity(parser: ArgumentParser) -> None:
    add = parser.add_argument
    shared.bundle_folder(parser)
    shared.engine(parser)
    add("--images", metavar="DIR", required=True, help=_JUDGING)
    shared.labels(parser)
    shared.expect(parser)
    shared.image_limit(parser, "--max-images", "compare on", "all")
    add(
        "--min-top1",
        type=float,
        metavar="FRACTION",
        help="fail if top-1 accuracy is below this, such as 0.8",
    )
    add(
        "--baseline",
        metavar="REPORT.json",
        help="fail if top-1 accuracy has dropped since this saved output of parity --json",
    )
    add("--junit", metavar="FILE", help="also write the verdicts as JUnit XML, for a CI system")
    add(
        "--simulate", action="store_true", help="judge TensorRT's graphs by running them on the CPU"
    )
    add("--forget-failures", action="store_true", help="drop these engines' earlier failures first")
    add("--url", help="judge the model that runs on this KServe v2 server instead")
    add("--show-flips", metavar="FILE.html", help="write a page of the images whose answer changed")


def _bench(parser: ArgumentParser) -> None:
    shared.bundle_folder(parser)
    shared.engine(parser)
    usual = ",".join(map(str, defaults.BENCH_BATCHES))
    parser.add_argument(
        "--batch", type=_sizes, metavar="N[,N]", help=f"the batch sizes to time (default: {usual})"
    )
    parser.add_argument(
        "--seconds",
        type=float,
        help=f"how long to time each batch size (default: {defaults.BENCH_SECONDS})",
    )
    shared.optimise_for(parser)


def _pack(parser: ArgumentParser) -> None:
    parser.epilog = (
        "It packs the default engine. With --precision, --backend or --device, it packs every "
        "engine that fits them and has passed parity on this kind of machine."
    )
    shared.bundle_anywhere(parser)
    parser.add_argument(
        "output", metavar="OUT", help="a new folder or URL, or an earlier packed bundle to replace"
    )
    shared.engine(parser)
    shared.optimise_for(parser)


def _predict(parser: ArgumentParser) -> None:
    add = parser.add_argument
    shared.bundle_anywhere(parser)
    shared.engine(parser, several_gpus=True)
    # With nargs="*", argparse would refuse paths that come after an option.
    paths = add(
        "paths", nargs="+", metavar="PATH", help="the images: files, folders, globs or URLs"
    )
    paths.required, paths.default = False, []
    add(
        "--list",
        dest="lists",
        action="append",
        metavar="FILE",
        help="a file that names more images, one path or URL a line",
    )
    add(
        "-o",
        dest="output",
        metavar="OUT",
        help="write the results to this .jsonl, .csv or .parquet file; running again resumes it",
    )
    add(
        "--top-k",
        type=int,
        metavar="K",
        help=f"how many of the likeliest classes to give (default: {defaults.TOP_K})",
    )
    add("--overlay", action="store_true", help="also write each mask laid over its picture")
    add(
        "--ray",
        nargs="?",
        const=True,
        metavar="ADDRESS",
        help="share the work over a Ray cluster; with no address, find or start one",
    )


def _serve(parser: ArgumentParser) -> None:
    add, key = parser.add_argument, defaults.API_KEY_VARIABLE
    shared.engine(parser, several_gpus=True)
    add(
        "bundles",
        nargs="+",
        metavar="BUNDLE",
        help="a bundle's folder or URL; the last part of its path is the model's name",
    )
    add(
        "--host",
        help=f"the address to listen on (default: {defaults.HOST}); one that other machines can "
        f"reach needs {key} set, or --no-auth",
    )
    add(
        "--port",
        type=int,
        help=f"the port to listen on (default: {defaults.PORT}); 0 takes a free one",
    )
    add("--no-auth", action="store_true", help="answer anyone who can reach the port")
    limits = parser.add_argument_group("limits (raised by default to admit a model's full batch)")
    for name, usual in vars(defaults.Limits()).items():
        flag, meaning = f"--{name.replace('_', '-')}", f"{_LIMITS[name]} (default: {usual})"
        limits.add_argument(flag, type=int, metavar="N", help=meaning)


def _triton_repo(parser: ArgumentParser) -> None:
    shared.bundle_anywhere(parser)
    parser.add_argument("repository", metavar="DIR", help="the model repository to add it to")
    parser.add_argument(
        "--precision",
        choices=PRECISIONS,
        help="the number type of the graph to serve (default: the best that has passed)",
    )


def _report(parser: ArgumentParser) -> None:
    shared.bundle_folder(parser)
    parser.add_argument(
        "-o",
        dest="output",
        metavar="FILE.html",
        help="where to write the page (default: report.html in the bundle)",
    )


def _info(parser: ArgumentParser) -> None:
    parser.add_argument(
        "bundle",
        nargs="?",
        default=None,
        metavar="BUNDLE",
        help="a bundle's folder or URL; without one, describe this machine",
    )
    shared.device(parser)


def _sizes(text: str) -> list[int]:
    try:
        return [int(size) for size in text.split(",")]
    except ValueError as error:
        raise ArgumentTypeError(f"{text!r} is not a list of numbers such as 1,8,64") from error
