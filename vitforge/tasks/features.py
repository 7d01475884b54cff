"""Embeddings and feature pyramids: outputs with no classes, judged on relative error alone."""

from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from vitforge.bundle import ModelSpec
from vitforge.data.folders import ImageFile, find_images
from vitforge.data.loading import LoadedImage
from vitforge.errors import InputError
from vitforge.options import LabelOptions
from vitforge.outputs import Outputs, Values
from vitforge.precisions import Gate
from vitforge.tasks.results import Figures, Judgement
from vitforge.tasks.task import Task, TaskMetrics


class Features(Task):
    name = "features"
    outputs = ("embedding", "pyramid")
    has_classes = False

    def read_labels(
        self, model: ModelSpec, folder: Path, labels: Path | None, options: LabelOptions
    ) -> list[ImageFile]:
        if labels or options != LabelOptions():
            raise InputError(
                "This bundle outputs features, which have no classes. "
                "Drop --labels and the options that say how to read labels."
            )
        return [ImageFile(path) for path in find_images(folder)]

    def metrics(self, model: ModelSpec, gate: Gate) -> TaskMetrics:
        return _ErrorOnly()

    def result(self, outputs: Outputs) -> Values | list[Values]:
        return outputs["embedding"] if "embedding" in outputs else list(outputs.values())

    def predictions(self, model: ModelSpec, outputs: Outputs, top_k: int) -> NoReturn:
        self.require_predictions(model)

    def require_predictions(self, model: ModelSpec) -> NoReturn:
        raise InputError(
            f"This bundle outputs the {model.output}, not classes. "
            "Call features(), or ask a server for its tensors."
        )


class _ErrorOnly:
    """Adds nothing to the relative error that the gate measures."""

    def add(self, images: Sequence[LoadedImage], outputs: Outputs, expected: Outputs) -> None:
        pass

    def judge(self, too_few: Judgement | None) -> Judgement:
        return too_few or Judgement("pass", "features: judged on relative error")

    def figures(self) -> Figures:
        return Figures()
