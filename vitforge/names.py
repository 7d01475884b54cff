"""The names of a graph's input and outputs, and the values of --input, --output and --task."""

from typing import Literal

INPUT = "images"
OUTPUT = "logits"

Input = Literal["uint8", "float"]
Output = Literal["logits", "embedding", "pyramid"]
TaskName = Literal["classification", "multilabel", "regression", "segmentation", "tensors"]

_FIRST_STRIDE = 4


def output_names(output: str, count: int) -> list[str]:
    """The graph's names for the `count` tensors that one of our models returns for `output`."""
    if output == "pyramid":
        return [f"stride{_FIRST_STRIDE << stage}" for stage in range(count)]
    return [output]
