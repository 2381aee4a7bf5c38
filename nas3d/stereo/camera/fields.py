"""The named numbers in calibration files, whether those are YAML, JSON, XML or plain lines."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import yaml

from nas3d.artifacts.config import MAX_DEPTH, limit_nesting
from nas3d.errors import Nas3dError

MAX_BYTES = 1 << 18
_LINE = re.compile(r"\s*([A-Za-z][\w.]*)\s*[=:](.*)")


def plain(name: str) -> str:
    """The same for cameraMatrix1, camera_matrix_1 and CAMERA.MATRIX1."""
    return re.sub(r"[^a-z0-9]", "", name.lower())


class Fields:
    def __init__(self, source: str, values: dict[str, Any]) -> None:
        self.source, self.values = source, values

    @classmethod
    def read(cls, path: Path) -> Fields:
        if path.stat().st_size > MAX_BYTES:
            raise Nas3dError(f"{path} is larger than a calibration may be ({MAX_BYTES} bytes)")
        try:
            text = path.read_text("utf-8-sig").strip()
            if text.startswith("<"):
                values = _from_xml(ElementTree.fromstring(text), MAX_DEPTH)
            elif path.suffix.lower() == ".txt" or re.search(r"(?m)^\s*cam0\s*=", text):
                values = _mapping(m.groups() for m in map(_LINE.match, text.splitlines()) if m)
            else:
                values = _from_yaml(re.sub(r"^%YAML.*", "", text).replace("\t", " "))
        except (ValueError, yaml.YAMLError, ElementTree.ParseError) as error:
            raise Nas3dError(f"{path} cannot be read: {' '.join(str(error).split())}") from error
        if not isinstance(values, dict):
            raise Nas3dError(f"{path} is not a calibration: it has no named fields")
        return cls(str(path), values)

    def find(self, *names: str) -> str | None:
        return next((name for name in names if plain(name) in self.values), None)

    def text(self, *names: str) -> str:
        return str(self.values[plain(name)]).strip().lower() if (name := self.find(*names)) else ""

    def section(self, name: str) -> Fields:
        if not isinstance(values := self.values.get(plain(name)), dict):
            raise Nas3dError(f"{self.source} lacks {name}")
        return Fields(f"{self.source}, {name},", values)

    def numbers(self, names: Sequence[str], *counts: int) -> np.ndarray:
        """The first of `names` that there is, which must have one of `counts` of numbers."""
        if (name := self.find(*names)) is None:
            raise Nas3dError(f"{self.source} lacks {names[0]}")
        value = self.values[plain(name)]
        words = list(_words(value.get("data", "") if isinstance(value, dict) else value))
        try:
            numbers = np.array([float(word) for word in words])
        except ValueError:
            numbers = np.array([math.nan])
        if len(numbers) not in counts or not (np.abs(numbers) < 1e9).all():
            wanted = " or ".join(map(str, counts))
            raise Nas3dError(f"{self.source}: {name} must be {wanted} finite number(s)")
        return numbers

    def camera(self, names: Sequence[str], columns: int = 3) -> np.ndarray:
        matrix = self.numbers(names, 3 * columns).reshape(3, columns)
        if min(matrix[0, 0], matrix[1, 1]) < 1e-3 or matrix[2, 2] != 1 or matrix[2, :2].any():
            raise Nas3dError(
                f"{self.source}: {self.find(*names)} is not a camera matrix, which has positive "
                "focal lengths and the last row 0 0 1"
            )
        return matrix


def _words(value: Any) -> Iterator[str]:
    if isinstance(value, list):
        for item in value:
            yield from _words(item)
    else:
        yield from re.findall(r"[^\s,;\[\]]+", str(value))


def _mapping(pairs: Any) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in pairs:
        if values.setdefault(plain(str(name)), value) != value:
            raise ValueError(f"{name} is set twice")
    return values


def _from_xml(element: ElementTree.Element, depth: int) -> Any:
    if not depth:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
    if not len(element):
        return element.text or ""
    return _mapping((child.tag, _from_xml(child, depth - 1)) for child in element)


def _from_yaml(text: str) -> Any:
    """The first document, all text, and without OpenCV's tags."""
    limit_nesting(text, aliases=0)

    def value(node: yaml.Node) -> Any:
        if isinstance(node, yaml.MappingNode):
            return _mapping((value(key), value(item)) for key, item in node.value)
        return list(map(value, node.value)) if isinstance(node, yaml.SequenceNode) else node.value

    return next(map(value, yaml.compose_all(text, yaml.BaseLoader)), None)
