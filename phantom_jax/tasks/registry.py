"""Looks up a task by name."""

from phantom_jax.tasks.base import Task
from phantom_jax.tasks.classification.task import ClassificationTask
from phantom_jax.tasks.reid.task import ReidTask

_TASKS = {task.name: task for task in (ClassificationTask(), ReidTask())}


def get_task(name: str) -> Task:
    """Returns the task for a value of the `task` option."""
    return _TASKS[name]
