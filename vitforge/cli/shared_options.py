"""The options that several commands have in common."""

from argparse import ArgumentParser
from collections.abc import Iterable, Iterator, Sequence
from typing import get_args

from vitforge import options as defaults
from vitforge.precisions import PRECISIONS


class _BackendNames:
    """The choices of --backend, read only when needed: importing their table would slow --help."""

    def __iter__(self) -> Iterator[str]:
        from vitforge.engines.table import BACKEND_NAMES

        return iter(BACKEND_NAMES)


def bundle_folder(parser: ArgumentParser) -> None:
    parser.add_argument("bundle", metavar="BUNDLE", help="the folder that deploy or export wrote")


def bundle_anywhere(parser: ArgumentParser) -> None:
    parser.add_argument(
        "bundle", metavar="BUNDLE", help="a bundle's folder, or its URL such as s3://models/swin"
    )


def device(parser: ArgumentParser, several_gpus: bool = False) -> None:
    which = "cuda:0,1 shares the work between two GPUs" if several_gpus else "N picks the GPU"
    parser.add_argument(
        "--device",
        metavar="cpu|cuda[:N,N]" if several_gpus else "cpu|cuda[:N]",
        help=f"use only engines for the CPU, or for an NVIDIA GPU; {which}",
    )


def backend_and_device(parser: ArgumentParser, several_gpus: bool = False) -> None:
    parser.add_argument(
        "--backend",
        choices=_BackendNames(),
        metavar="NAME",
        help="use only engines that this library runs: %(choices)s",
    )
    device(parser, several_gpus)


def engine(parser: ArgumentParser, several_gpus: bool = False) -> None:
    parser.add_argument(
        "--precision", choices=PRECISIONS, help="use only engines that compute in this number type"
    )
    backend_and_device(parser, several_gpus)


def precisions(parser: ArgumentParser, allowed: Iterable[str], usual: Sequence[str]) -> None:
    parser.add_argument(
        "--precision",
        dest="precisions",
        action="extend",
        type=lambda text: text.split(","),
        metavar="P[,P]",
        help=f"the number types to make, from {', '.join(allowed)} (default: {','.join(usual)})",
    )


def optimise_for(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--optimise-for",
        choices=get_args(defaults.OptimiseFor),
        help="make the default engine the one with the most images a second (throughput), or the "
        "quickest on a single image (latency). The bundle keeps the choice, which starts as "
        f"{defaults.OPTIMISE_FOR}",
    )


def labels(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("labels (by default, the images' folders)").add_argument
    add(
        "--labels",
        metavar="FILE",
        help="each image's true label, as `name label` lines, CSV, TSV or JSON",
    )
    for option, holds in (("--image-column", "image names"), ("--label-column", "labels")):
        add(
            option,
            metavar="COLUMN",
            help=f"the label file's column of {holds}: its heading, or its number from 1",
        )
    add(
        "--label-values",
        choices=get_args(defaults.LabelValues),
        help="whether numeric labels are class names, or class indices from 0",
    )
    add(
        "--folder-order",
        choices=get_args(defaults.FolderOrder),
        help="number class folders as 1, 10, 2 (torchvision) or as 1, 2, 10 (timm)",
    )


def expect(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--expect",
        metavar="FILE",
        help="outputs that your own code gave for named images, which the bundle must give too: "
        "CSV, JSONL or .npz",
    )


def image_limit(parser: ArgumentParser, flag: str, purpose: str, default: object) -> None:
    parser.add_argument(
        flag, type=int, metavar="N", help=f"{purpose} at most this many images (default: {default})"
    )


def error_budget(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--max-logit-error",
        type=float,
        metavar="E",
        help="the relative error that 8-bit layers may add to the outputs; layers stay in floating "
        f"point as needed to meet it (default: {defaults.MAX_LOGIT_ERROR})",
    )
