"""The table of tasks. A new task is a file beside this one and one line here."""

from vitforge.bundle import ModelSpec
from vitforge.tasks.classification import Classification
from vitforge.tasks.embedding import Embedding
from vitforge.tasks.multilabel import MultiLabel
from vitforge.tasks.regression import Regression
from vitforge.tasks.segmentation import Segmentation
from vitforge.tasks.task import Task
from vitforge.tasks.tensors import Pyramid, Tensors

# By the bundle's `task`, or by its `output` where it states no task.
TASKS: dict[str, Task] = {
    "logits": Classification(),
    "classification": Classification(),
    "multilabel": MultiLabel(),
    "regression": Regression(),
    "segmentation": Segmentation(),
    "tensors": Tensors(),
    "embedding": Embedding(),
    "pyramid": Pyramid(),
}


def task_of(model: ModelSpec) -> Task:
    return TASKS[model.task or model.output]
