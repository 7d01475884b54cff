"""The names of a graph's input and outputs, and the values of --input, --output and --task."""

from collections.abc import Collection
from typing import Literal

INPUT = "images"
OUTPUT = "logits"
# In a graph, every node and weight of a model's own head has a name that starts with this.
HEAD_PREFIX = "head:/"
# The normalised image, as an input of a head that reads it beside the backbone's maps.
NORMALISED = "backbone:/normalised"

Input = Literal["uint8", "float"]
Output = Literal["logits", "embedding", "pyramid"]
TaskName = Literal["classification", "multilabel", "regression", "segmentation", "tensors"]

_FIRST_STRIDE = 4


def output_names(output: str, count: int) -> list[str]:
    """The graph's names for the `count` tensors that one of our models returns for `output`."""
    if output == "pyramid":
        return [f"stride{_FIRST_STRIDE << stage}" for stage in range(count)]
    return [output]


def head_input_name(stage: int) -> str:
    """The name by which a head reads a stage's map."""
    return f"backbone:/stride{_FIRST_STRIDE << stage}"


def stages_read(head_inputs: Collection[str], stage_count: int) -> list[int]:
    return [stage for stage in range(stage_count) if head_input_name(stage) in head_inputs]
