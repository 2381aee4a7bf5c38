import dataclasses
import re
import shlex

import pytest
import typer
from conftest import ROOT

from nas3d.cli.main import app
from nas3d.tasks.registry import TASKS, task_named
from nas3d.train.config import Config
from nas3d.train.schedule import Phase


def test_the_guides_example_runs():
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/search-spaces.md").read_text(), re.S)
    names = {}
    exec(code, names)
    assert names["subnet"](names["volumes"]).shape == (2, 8, 8, 8, 8)


def test_every_config_key_is_documented():
    text = (ROOT / "docs/configs.md").read_text()
    for kind in (Config, Phase, *(task_named(name).Options for name in TASKS)):
        assert not [
            field.name for field in dataclasses.fields(kind) if f"`{field.name}`" not in text
        ]


PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("deploy/*.md")]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: f"{page.parent.name}/{page.name}")
def test_links_lead_somewhere_and_commands_parse(page):
    text, commands = page.read_text(), typer.main.get_command(app).commands
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists(), link
    for block in re.findall(r"```sh\n(.*?)```", text, re.S):
        for line in re.findall(r"(?m)^nas3d (.*)", block):
            name, *words = shlex.split(line, comments=True)
            assert commands[name].make_context(name, words).params
