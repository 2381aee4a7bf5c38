"""The named numbers in calibration files, whatever their syntax."""

from __future__ import annotations

import configparser
import gzip
import itertools
import math
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import cv2
import numpy as np
import yaml

from nas3d.artifacts.config import MAX_DEPTH, limit_nesting
from nas3d.errors import Nas3dError

MAX_BYTES = 1 << 18
FORMS = (
    "nas3d reads those of OpenCV (YAML, XML, JSON), NumPy (.npz), ROS, Kalibr, EuRoC, ORB-SLAM, "
    "ZED, OAK-D, KITTI and Middlebury"
)
_LINE = re.compile(r"\s*([A-Za-z][\w.]*)\s*[=:](.*)")
_SYNTAX_ERRORS = (
    ValueError, TypeError, EOFError, cv2.error, configparser.Error, ElementTree.ParseError,
    gzip.BadGzipFile, zipfile.BadZipFile, zlib.error,
)  # fmt: skip


class _Refused(Exception):
    pass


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
            values = _parsed(path)
        except _Refused as error:
            raise Nas3dError(f"{path} cannot be read: {error}") from error
        except _SYNTAX_ERRORS:
            values = None
        if not isinstance(values, dict):
            raise Nas3dError(f"{path} is not a calibration, or it is damaged. {FORMS}")
        return cls(str(path), values)

    @classmethod
    def of(cls, source: str, values: Mapping[str, Any]) -> Fields:
        """From arrays, numbers and text."""
        return cls(source, {plain(name): np.asarray(x).tolist() for name, x in values.items()})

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

    def number(self, name: str, default: float | None = None) -> float:
        return float(self.numbers([name], 1)[0]) if self.find(name) or default is None else default

    def camera(self, names: Sequence[str], columns: int = 3) -> np.ndarray:
        matrix = self.numbers(names, 3 * columns).reshape(3, columns)
        if min(matrix[0, 0], matrix[1, 1]) < 1e-3 or matrix[2, 2] != 1 or matrix[2, :2].any():
            raise Nas3dError(
                f"{self.source}: {self.find(*names)} is not a camera matrix, which has positive "
                "focal lengths and the last row 0 0 1"
            )
        return matrix


def _parsed(path: Path) -> Any:
    if path.suffix.lower() == ".npz":
        with np.load(path, allow_pickle=False) as arrays:
            small = {m.filename[:-4] for m in arrays.zip.infolist() if m.file_size < MAX_BYTES >> 6}
            values = {}
            for name in small:
                with suppress(ValueError):  # a pickled object, which is never loaded
                    values[name] = arrays[name]
        return Fields.of("", values).values
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        text = file.read(MAX_BYTES).decode("utf-8-sig").strip()
    if re.search(r"(?m)^\[STEREO]", text):
        parser = configparser.ConfigParser(
            strict=False, interpolation=None, inline_comment_prefixes=("#", ";")
        )
        parser.read_string(text)
        return _mapping((name, _mapping(part.items())) for name, part in parser.items())
    if path.suffix.lower() == ".txt" or re.search(r"(?m)^\s*cam0\s*=", text):
        return _mapping(m.groups() for m in map(_LINE.match, text.splitlines()) if m)
    with suppress(yaml.YAMLError):
        if text.startswith("<"):
            values = _from_xml(ElementTree.fromstring(text), MAX_DEPTH)
        else:
            values = _from_yaml(re.sub(r"^%YAML.*", "", text).replace("\t", " "))
        if isinstance(values, dict) and not re.search("base64|binary", text):
            return values
    return _from_opencv(text)


def _from_opencv(text: str) -> Any:
    """OpenCV's own dialects: base64, comments in JSON, and YAML with no space after a colon."""
    depths = itertools.accumulate((mark in "[{") - (mark in "]}") for mark in text)
    if max(depths, default=0) > MAX_DEPTH or re.search(
        rf"(?m)^[ -]{{{8 * MAX_DEPTH}}}|^(.*?:){{99}}", text
    ):
        raise _Refused(f"it is nested more than {MAX_DEPTH} deep")

    def value(node: cv2.FileNode) -> Any:
        if node.isMap():
            return _mapping((name, value(node.getNode(name))) for name in node.keys())  # noqa: SIM118
        if node.isSeq():
            return [value(node.at(index)) for index in range(node.size())]
        return node.string() if node.isString() else node.real()

    storage = cv2.FileStorage()
    opened = storage.open(f"{text}\n", cv2.FILE_STORAGE_READ | cv2.FILE_STORAGE_MEMORY)
    return value(storage.root()) if opened else None


def _words(value: Any) -> Iterator[str]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from _words(item)
    else:
        yield from re.findall(r"[^\s,;\[\]]+", str(value))


def _mapping(pairs: Any) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in pairs:
        if values.setdefault(plain(str(name)), value) != value:
            raise _Refused(f"{name} is set twice")
    return values


def _from_xml(element: ElementTree.Element, depth: int) -> Any:
    if not depth:
        raise _Refused(f"it is nested more than {MAX_DEPTH} deep")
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
