"""The table of tasks. A new task is a file beside this one and one line here."""

from vitforge.bundle import ModelSpec
from vitforge.names import OUTPUT
from vitforge.tasks.classification import Classification
from vitforge.tasks.features import Features
from vitforge.tasks.task import Task

TASKS: dict[str, Task] = {
    "classification": Classification(),
    "multilabel": Features(),
    "regression": Features(),
    "segmentation": Features(),
    "tensors": Features(),
    "features": Features(),
}


def task_of(model: ModelSpec) -> Task:
    return TASKS[model.task or ("classification" if model.output == OUTPUT else "features")]
