"""Names that graphs, bundles and commands share."""

from typing import Literal

INPUT = "images"
OUTPUT = "logits"

Input = Literal["uint8", "float"]
Output = Literal["logits", "embedding", "pyramid"]
