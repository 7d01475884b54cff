"""Named tensors, such as a detector's or a pyramid's, judged on each one's relative error."""

from collections.abc import Sequence

from vitforge.bundle import ModelSpec
from vitforge.data.loading import LoadedImage
from vitforge.errors import InputError
from vitforge.outputs import Outputs
from vitforge.precisions import Gate
from vitforge.tasks.results import Figures, Judgement, Prediction
from vitforge.tasks.task import PictureSize, Task, TaskMetrics


class Tensors(Task):
    name = "tensors"
    fields = ("outputs",)

    def metrics(self, model: ModelSpec, gate: Gate) -> TaskMetrics:
        return _ErrorOnly()

    def prediction(
        self, model: ModelSpec, outputs: Outputs, size: PictureSize, top_k: int | None
    ) -> Prediction:
        return Prediction(outputs={name: values[0, ...].copy() for name, values in outputs.items()})


class Pyramid(Tensors):
    name = "features"

    def require_predictions(self, model: ModelSpec) -> None:
        raise InputError(
            "This bundle outputs the pyramid, not classes. "
            "Call features(), or ask a server for its tensors."
        )


class _ErrorOnly:
    """Adds nothing to the relative error that the gate measures."""

    def add(self, images: Sequence[LoadedImage], outputs: Outputs, expected: Outputs) -> None:
        pass

    def judge(self, too_few: Judgement | None) -> Judgement:
        return too_few or Judgement("pass", "each output's relative error is within the limit")

    def figures(self) -> Figures:
        return Figures()
