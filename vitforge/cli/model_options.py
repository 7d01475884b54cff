"""The options of `export` and `deploy` that describe a model and its preprocessing."""

from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction
from typing import get_args

from vitforge import options as defaults
from vitforge.names import Input, Output, TaskName

_STATISTICS = {
    "--mean": "what is subtracted from each channel",
    "--std": "what each channel is then divided by",
}


def add_model_options(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("model (by default, as the weights state)").add_argument
    add(
        "--size",
        nargs=2,
        type=int,
        metavar=("H", "W"),
        help="the height and width of the model's input, in pixels",
    )
    add(
        "--max-batch",
        type=int,
        metavar="N",
        help=f"the most images that an engine takes at once (default: {defaults.MAX_BATCH}; "
        "fewer above 384 pixels)",
    )
    add(
        "--input",
        choices=get_args(Input),
        help="what the graphs take: raw uint8 pixels [N, H, W, 3] (the default), or normalised "
        "floats [N, 3, H, W]",
    )
    add(
        "--output",
        choices=get_args(Output),
        help="what the graphs give: the model's scores (the default), one feature vector an "
        "image, or each stage's feature map",
    )
    add("--task", choices=get_args(TaskName), help="what the model's outputs mean")
    add("--ignore-index", type=int, metavar="N", help="the value of a mask's unlabelled pixels")
    add(
        "--reduce-labels",
        action=BooleanOptionalAction,
        help="in label masks, 0 is unlabelled and classes count from 1, as in ADE20K",
    )
    add("--random-weights", action="store_true", help="try a built-in model untrained")
    add("--arch", metavar="NAME", help="which built-in model the checkpoint's weights belong to")
    add("--classes", metavar="FILE", help="the class names in order, one a line or as JSON")
    _add_recipe_options(parser)


def with_three_statistics(words: list[str]) -> list[str]:
    """Lets one number stand for three. With nargs="+", --mean would swallow a MODEL after it."""
    words = list(words)
    for at in reversed(range(len(words) - 1)):
        if words[at] in _STATISTICS and not any(map(_is_number, words[at + 2 : at + 3])):
            words[at + 1 : at + 2] *= 3
    return words


def _add_recipe_options(parser: ArgumentParser) -> None:
    add = parser.add_argument_group(
        "preprocessing (needed unless the weights state it)"
    ).add_argument
    add(
        "--preprocess",
        choices=get_args(defaults.RecipeName),
        help="how pictures were prepared for validation; the options below adjust it",
    )
    add(
        "--resize",
        type=_resize,
        metavar="PIXELS",
        help="resize the short side to this before cropping; HxW gives both sides",
    )
    add(
        "--crop",
        type=float,
        metavar="FRACTION",
        help="instead of --resize, the share of each side that the crop keeps, such as 0.875",
    )
    add("--interpolation", metavar="NAME", help="the resizing filter, such as bilinear or bicubic")
    add(
        "--resizer",
        choices=get_args(defaults.Resizer),
        help="the library whose resizing to match (default: pillow)",
    )
    add(
        "--channels",
        choices=get_args(defaults.Channels),
        help="the colour channels that the model takes, in order (default: rgb)",
    )
    for flag, meaning in _STATISTICS.items():
        add(
            flag,
            nargs=3,
            type=float,
            metavar="X",
            help=f"{meaning}, on the 0..1 scale; one number serves all three",
        )
    add(
        "--fill",
        metavar="COLOUR",
        help="what a letterbox is padded with, such as 114, white, reflect or edge",
    )
    for flag, kind, meaning in (
        ("--placement", defaults.Placement, "how a letterbox's padding is shared between sides"),
        ("--crop-offset", defaults.CropOffset, "how to round a centre crop's half-pixel start"),
        ("--rounding", defaults.Rounding, "the library whose rounding of resized sides to match"),
        (
            "--grey-formula",
            defaults.GreyFormula,
            "the library whose conversion to grey to match (default: the resizer's)",
        ),
    ):
        add(flag, choices=get_args(kind), help=meaning)
    for flag, meaning in (
        ("--pad-first", "pad a letterbox before resizing it"),
        ("--grey-last", "make the picture grey after resizing it"),
        ("--antialias", "whether torchvision's tensor resizing smooths a picture as it shrinks"),
    ):
        add(flag, action=BooleanOptionalAction, help=meaning)
    add("--bit-depth", type=int, metavar="BITS", help="the bits that 16-bit images use, such as 12")
    add(
        "--background",
        metavar="COLOUR",
        help="the colour to put under transparent pixels, or `stored` for the file's own",
    )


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
