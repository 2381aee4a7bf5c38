"""The tasks, by the name that configs and runs give them."""

from pkgutil import resolve_name
from typing import Literal

from nas3d.tasks.task import Task

TaskName = Literal["stereo", "ct"]
# Imported on demand, so that stereo trains where the CT readers are not installed.
TASKS = {"stereo": "nas3d.tasks.stereo:StereoTask", "ct": "nas3d.tasks.ct:CtTask"}


def task_named(name: TaskName) -> type[Task]:
    return resolve_name(TASKS[name])
