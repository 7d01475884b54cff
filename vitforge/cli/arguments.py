"""The command line's grammar. An option that is not given is left to the function's default."""

import sys
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, BooleanOptionalAction
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, get_args

from vitforge import __version__
from vitforge import options as defaults
from vitforge.names import Input, Output, TaskName
from vitforge.precisions import CALIBRATED, DEFAULT_CALIBRATED, DEFAULT_PRECISIONS, PRECISIONS

_MODEL = "a built-in name such as swin_tiny, a Hugging Face id, or a checkpoint file or folder"


_STATISTICS = ("--mean", "--std")


class _Parser(ArgumentParser):
    """Lets one number stand for three. With nargs="+", --mean would swallow a MODEL after it."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        words = list(sys.argv[1:] if args is None else args)
        for at in reversed(range(len(words) - 1)):
            if words[at] in _STATISTICS and not any(map(_is_number, words[at + 2 : at + 3])):
                words[at + 1 : at + 2] *= 3
        return super().parse_known_args(words, namespace)


class _BackendNames:
    """The choices of --backend, read only when needed: importing their table would slow --help."""

    def __iter__(self) -> Iterator[str]:
        from vitforge.engines.table import BACKEND_NAMES

        return iter(BACKEND_NAMES)


def make_parser() -> ArgumentParser:
    parser = _Parser(
        prog="vitforge",
        description="Turn a Swin or EPVT classifier into fast engines that are proven to match it.",
        epilog="Exit status: 0 done or passed, 1 failed, 2 bad input or missing dependency, "
        "3 inconclusive.",
    )
    parser.add_argument("--version", action="version", version=f"vitforge {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary, parts in (
        ("deploy", "export, calibrate, build, check and time", [_deploy, _export_options]),
        ("export", "write the FP32 and FP16 ONNX graphs", [_export, _export_options]),
        ("calibrate", "write the INT8 or FP8 graph, from your images", [_bundle, _calibrate]),
        ("build", "make every engine from the graphs", [_bundle, _engine, _build]),
        ("parity", "judge the engines against the PyTorch model", [_bundle, _engine, _parity]),
        ("bench", "time the engines", [_bundle, _engine, _bench]),
        ("predict", "classify images", [_bundle, _replicas, _predict]),
        ("serve", "answer HTTP requests, by the KServe v2 protocol", [_replicas, _serve]),
        (
            "triton-repo",
            "write a Triton Inference Server model repository",
            [_bundle, _triton_repo],
        ),
        ("report", "write the bundle's report.html", [_bundle, _report]),
        ("info", "show a bundle's engines and verdicts, or what this machine can run", [_info]),
    ):
        command = commands.add_parser(
            name, help=summary, description=summary, argument_default=SUPPRESS, allow_abbrev=False
        )
        for add in parts:
            add(command)
        command.add_argument("--json", action="store_true", default=False, help="print one object")
    return parser


def _bundle(parser: ArgumentParser) -> None:
    parser.add_argument("bundle", metavar="BUNDLE")


def _device(parser: ArgumentParser, gpus: str = "N") -> None:
    parser.add_argument("--device", metavar=f"cpu|cuda[:{gpus}]")


def _backend_and_device(parser: ArgumentParser, gpus: str = "N") -> None:
    parser.add_argument("--backend", choices=_BackendNames(), metavar="NAME", help="%(choices)s")
    _device(parser, gpus)


def _engine(parser: ArgumentParser, gpus: str = "N") -> None:
    parser.add_argument("--precision", choices=PRECISIONS)
    _backend_and_device(parser, gpus)


def _replicas(parser: ArgumentParser) -> None:
    _engine(parser, "N,N")


def _precisions(parser: ArgumentParser, allowed: Iterable[str], usual: Sequence[str]) -> None:
    parser.add_argument(
        "--precision",
        dest="precisions",
        action="extend",
        type=lambda text: text.split(","),
        metavar="P[,P]",
        help=f"any of {', '.join(allowed)} (default: {','.join(usual)})",
    )


def _labels(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("labels (by default, the images' folders)").add_argument
    add("--labels", metavar="FILE", help="`name label` lines, CSV, TSV or JSON")
    for what in ("image", "label"):
        add(f"--{what}-column", metavar="COLUMN", help=f"the {what}s' heading, or number from 1")
    add(
        "--label-values",
        choices=get_args(defaults.LabelValues),
        help="whether numbers are class names or indices from 0",
    )
    add(
        "--folder-order",
        choices=get_args(defaults.FolderOrder),
        help="number class folders as 1, 10, 2 (torchvision) or as 1, 2, 10 (timm)",
    )


def _expect(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--expect", metavar="FILE", help="your own outputs for named images: CSV, JSONL or .npz"
    )


def _limit(parser: ArgumentParser, flag: str, default: object) -> None:
    parser.add_argument(flag, type=int, metavar="N", help=f"sample this many (default: {default})")


def _budget(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--max-logit-error",
        type=float,
        metavar="E",
        help=f"leave layers in float to stay within this (default: {defaults.MAX_LOGIT_ERROR})",
    )


def _deploy(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=f"{_MODEL}; or a bundle to finish here")
    parser.add_argument("-o", dest="bundle", metavar="BUNDLE")
    parser.add_argument("--images", metavar="DIR", help="calibrate on these; split without --eval")
    parser.add_argument("--eval", metavar="DIR", help="judge on these")
    _expect(parser)
    _labels(parser)
    _precisions(parser, PRECISIONS, DEFAULT_PRECISIONS)
    _backend_and_device(parser)
    _limit(parser, "--max-calibration-images", defaults.CALIBRATION_IMAGES)
    _limit(parser, "--max-eval-images", defaults.DEPLOY_EVAL_IMAGES)
    _budget(parser)
    parser.add_argument(
        "--gpu-decode",
        action=BooleanOptionalAction,
        help="decode JPEGs on the GPU from now on, if parity passes through that",
    )


def _export(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=_MODEL)
    parser.add_argument("-o", dest="bundle", metavar="BUNDLE", required=True)


def _export_options(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("model (by default, as the weights state)").add_argument
    add("--size", nargs=2, type=int, metavar=("H", "W"), help="the engines' input size")
    add(
        "--max-batch",
        type=int,
        metavar="N",
        help=f"default: {defaults.MAX_BATCH}; fewer above 384 px",
    )
    add("--input", choices=get_args(Input), help="float is normalised NCHW (default: uint8)")
    add("--output", choices=get_args(Output), help="default: logits")
    add("--task", choices=get_args(TaskName), help="what the model's outputs mean")
    add("--ignore-index", type=int, metavar="N", help="the value of a mask's unlabelled pixels")
    add(
        "--reduce-labels",
        action=BooleanOptionalAction,
        help="in label masks, 0 is unlabelled and classes count from 1, as in ADE20K",
    )
    add("--random-weights", action="store_true", help="try a built-in model untrained")
    add("--arch", metavar="NAME", help="the built-in model that the checkpoint is")
    add("--classes", metavar="FILE", help="class names, one a line or as JSON")
    _recipe_options(parser)


def _recipe_options(parser: ArgumentParser) -> None:
    add = parser.add_argument_group(
        "preprocessing (needed unless the weights state it)"
    ).add_argument
    add("--preprocess", choices=get_args(defaults.RecipeName), help="a recipe, which these adjust")
    add("--resize", type=_resize, metavar="PIXELS", help="the short side before cropping, or HxW")
    add("--crop", type=float, metavar="FRACTION", help="or the part of it that the crop keeps")
    add("--interpolation", metavar="NAME", help="the resizing filter, such as bilinear or bicubic")
    add("--resizer", choices=get_args(defaults.Resizer), help="whose resizing (default: pillow)")
    add(
        "--channels",
        choices=get_args(defaults.Channels),
        help="what the model takes (default: rgb)",
    )
    for statistic in _STATISTICS:
        add(
            statistic,
            nargs=3,
            type=float,
            metavar="X",
            help="on the 0..1 scale, in the channels' order; one number serves all three",
        )
    add("--fill", metavar="COLOUR", help="a letterbox's padding: 114, white, reflect or edge")
    for flag, kind, meaning in (
        ("--placement", defaults.Placement, "how a letterbox's padding is shared between sides"),
        ("--crop-offset", defaults.CropOffset, "how a crop halves an odd margin"),
        ("--rounding", defaults.Rounding, "whose arithmetic keeps the aspect ratio"),
        ("--grey-formula", defaults.GreyFormula, "whose grey (default: the resizer's)"),
    ):
        add(flag, choices=get_args(kind), help=meaning)
    for flag, meaning in (
        ("--pad-first", "pad a letterbox before resizing it"),
        ("--grey-last", "make the picture grey after resizing it"),
        ("--antialias", "as given to torchvision, when it resizes tensors"),
    ):
        add(flag, action=BooleanOptionalAction, help=meaning)
    add("--bit-depth", type=int, metavar="BITS", help="the bits that 16-bit images use, such as 12")
    add("--background", metavar="COLOUR", help="the colour under transparency, or `stored`")


def _calibrate(parser: ArgumentParser) -> None:
    parser.add_argument("--images", metavar="DIR", required=True)
    _precisions(parser, CALIBRATED, DEFAULT_CALIBRATED)
    _limit(parser, "--max-images", defaults.CALIBRATION_IMAGES)
    _budget(parser)


def _build(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--trtexec", nargs="?", const="trtexec", metavar="PATH", help="build with this program")
    add("--print-command", action="store_true", help="print the trtexec lines; build nothing")


def _parity(parser: ArgumentParser) -> None:
    parser.add_argument("--images", metavar="DIR", required=True)
    _labels(parser)
    _expect(parser)
    _limit(parser, "--max-images", "all")
    parser.add_argument("--min-top1", type=float, metavar="FRACTION", help="fail below this")
    parser.add_argument("--baseline", metavar="REPORT.json", help="fail below this run's top-1")
    parser.add_argument("--junit", metavar="FILE", help="also write JUnit XML")
    parser.add_argument("--simulate", action="store_true", help="run TensorRT's graphs on the CPU")
    parser.add_argument(
        "--forget-failures", action="store_true", help="drop these engines' earlier failures first"
    )
    parser.add_argument("--url", help="judge the model on this KServe v2 server instead")
    parser.add_argument("--show-flips", metavar="FILE.html", help="picture the changed answers")


def _bench(parser: ArgumentParser) -> None:
    usual = ",".join(map(str, defaults.BENCH_BATCHES))
    parser.add_argument("--batch", type=_sizes, metavar="N[,N]", help=f"default: {usual}")
    parser.add_argument(
        "--seconds",
        type=float,
        help=f"how long to time each batch size (default: {defaults.BENCH_SECONDS})",
    )


def _predict(parser: ArgumentParser) -> None:
    add = parser.add_argument
    # With nargs="*", argparse would refuse paths that come after an option.
    paths = add("paths", nargs="+", metavar="PATH", help="files, folders, globs or fsspec URLs")
    paths.required, paths.default = False, []
    add("--list", dest="lists", action="append", metavar="FILE", help="one path or URL a line")
    add("-o", dest="output", metavar="OUT", help="a .jsonl, .csv or .parquet file; it resumes")
    add("--top-k", type=int, metavar="K", help=f"default: {defaults.TOP_K}")
    add("--overlay", action="store_true", help="also write each mask laid over its picture")
    add("--ray", nargs="?", const=True, metavar="ADDRESS", help="run on a Ray cluster")


def _serve(parser: ArgumentParser) -> None:
    add, key = parser.add_argument, defaults.API_KEY_VARIABLE
    add("bundles", nargs="+", metavar="BUNDLE", help="each is served under its folder's name")
    add("--host", help=f"default: {defaults.HOST}; any other needs {key} set, or --no-auth")
    add("--port", type=int, help=f"default: {defaults.PORT}; 0 takes a free one")
    add("--no-auth", action="store_true", help="answer anyone who can reach the port")
    limits = parser.add_argument_group("limits (raised by default to admit a model's full batch)")
    for name, usual in vars(defaults.Limits()).items():
        flag = f"--{name.replace('_', '-')}"
        limits.add_argument(flag, type=int, metavar="N", help=f"default: {usual}")


def _triton_repo(parser: ArgumentParser) -> None:
    parser.add_argument("repository", metavar="DIR")
    parser.add_argument("--precision", choices=PRECISIONS, help="default: the best that has passed")


def _report(parser: ArgumentParser) -> None:
    parser.add_argument("-o", dest="output", metavar="FILE.html", help="default: in the bundle")


def _info(parser: ArgumentParser) -> None:
    parser.add_argument("bundle", nargs="?", default=None, metavar="BUNDLE")
    _device(parser)


def _sizes(text: str) -> list[int]:
    try:
        return [int(size) for size in text.split(",")]
    except ValueError as error:
        raise ArgumentTypeError(f"{text!r} is not a list of numbers such as 1,8,64") from error


def _resize(text: str) -> int | tuple[int, int]:
    rows, by, columns = text.partition("x")
    try:
        return (int(rows), int(columns)) if by else int(rows)
    except ValueError as error:
        raise ArgumentTypeError(f"{text!r} is not a size such as 256 or 256x320") from error


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True
