"""Sections as one page, which opens offline."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import jinja2

from nas3d import __version__
from nas3d.reports.section import Section


def render(title: str, sections: Sequence[Section]) -> str:
    source = Path(__file__).with_name("page.html").read_text("utf-8")
    shown = [s for s in sections if s.text or s.points or s.tables or s.images]
    shown.sort(key=lambda section: not section.leads)
    template = jinja2.Template(source, autoescape=True)
    return template.render(sections=shown, title=title, version=__version__)
