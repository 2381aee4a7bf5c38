"""The tasks, by the name that configs and runs give them."""

from nas3d.errors import Nas3dError
from nas3d.tasks.ct import CtTask
from nas3d.tasks.stereo import StereoTask
from nas3d.tasks.task import Task

TASKS: dict[str, type[Task]] = {task.name: task for task in (StereoTask, CtTask)}


def task_named(name: str) -> type[Task]:
    if name.lower() not in TASKS:
        raise Nas3dError(f"unknown task '{name}'; the tasks are {', '.join(TASKS)}")
    return TASKS[name.lower()]
