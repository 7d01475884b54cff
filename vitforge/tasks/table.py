"""The table of tasks. A new task is a file beside this one and one line here."""

from vitforge.bundle import ModelSpec
from vitforge.tasks.classification import Classification
from vitforge.tasks.features import Features
from vitforge.tasks.task import Task

TASKS: tuple[Task, ...] = (
    Classification(),
    Features(),
)


def task_for(output: str) -> Task:
    """The task of a model exported with `--output output`."""
    return next(task for task in TASKS if output in task.outputs)


def task_of(model: ModelSpec) -> Task:
    return task_for(model.output)
