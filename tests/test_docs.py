import dataclasses
import re

from conftest import ROOT

from nas3d.tasks.registry import TASKS, task_named
from nas3d.train.config import Config


def test_the_guides_example_runs():
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/search-spaces.md").read_text(), re.S)
    names = {}
    exec(code, names)
    assert names["subnet"](names["volumes"]).shape == (2, 8, 8, 8, 8)


def test_every_config_key_is_documented():
    text = (ROOT / "docs/configs.md").read_text()
    for kind in (Config, *(task_named(name).Options for name in TASKS)):
        assert not [
            field.name for field in dataclasses.fields(kind) if f"`{field.name}`" not in text
        ]
