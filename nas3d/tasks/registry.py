"""The tasks, by the name that configs and runs give them."""

from pkgutil import resolve_name

from nas3d.errors import Nas3dError
from nas3d.tasks.task import Task

# Imported on demand, so that stereo trains where the CT readers are not installed.
TASKS = {"stereo": "nas3d.tasks.stereo:StereoTask", "ct": "nas3d.tasks.ct:CtTask"}


def task_named(name: str) -> type[Task]:
    if name.lower() not in TASKS:
        raise Nas3dError(f"unknown task '{name}'; the tasks are {', '.join(TASKS)}")
    return resolve_name(TASKS[name.lower()])
