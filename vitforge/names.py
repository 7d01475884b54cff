"""The names of a graph's input and output, and the values of --input and --output."""

from typing import Literal

INPUT = "images"
OUTPUT = "logits"

Input = Literal["uint8", "float"]
Output = Literal["logits", "embedding", "pyramid"]
