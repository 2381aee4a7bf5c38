"""Atomic writes, and versioned JSON."""

from __future__ import annotations

import errno
import hashlib
import io
import itertools
import json
import os
import re
import shutil
import tempfile
import uuid
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import portalocker

from nas3d.errors import Nas3dError

FORMAT_VERSION = 3
_WHOLE = ".whole"


def write_atomically(path: Path, content: bytes) -> None:
    """`path` holds either what it held before or all of `content`, whatever happens."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        draft.unlink(missing_ok=True)


def check_free(folder: Path, names: Sequence[str], overwrite: bool | None) -> None:
    """Refuse to replace `names` in `folder` unasked. `overwrite` is None where nobody can ask."""
    if folder.exists() and not folder.is_dir():
        raise Nas3dError(f"{folder} is a file: name a folder")
    taken = [name for name in names if (folder / name).exists()]
    if taken and not overwrite:
        option = "" if overwrite is None else ", or pass --overwrite"
        raise Nas3dError(f"{folder} already holds {taken[-1]}: choose another --out{option}")


def protect(inputs: Iterable[Path], outputs: Iterable[Path]) -> None:
    """Refuse `outputs` that would replace one of `inputs`, by whatever name or link."""
    taken = [output for output in outputs if output.exists()]
    for source, output in itertools.product(filter(Path.exists, inputs) if taken else (), taken):
        if output.samefile(source):
            raise Nas3dError(f"{output} is an input, so it is not replaced: choose another --out")


def check_file(file: Path, overwrite: bool, inputs: Sequence[Path], mark: bytes = b"") -> None:
    """Refuse to write the result `file` over one of `inputs`, or unasked over anything.

    All that an input folder holds is input, but for an earlier result, which starts with `mark`.
    """
    if file.is_dir():
        raise Nas3dError(f"{file} is a folder: name a file")
    if file.is_file():
        with file.open("rb") as opened:
            if not mark or mark not in opened.read(1024):
                inside = any(file.resolve().is_relative_to(each.resolve()) for each in inputs)
                protect([file] if inside else inputs, [file])
    check_free(file.parent, [file.name], overwrite)


@contextmanager
def new_results(folder: Path, names: Sequence[str], overwrite: bool | None) -> Iterator[Path]:
    """A draft, whose `names` all reach `folder` if the block ends well. Nothing is deleted."""
    settle(folder)
    check_free(folder, names, overwrite)
    place = folder.resolve()
    beside = place / names[-1] if place.exists() else place
    draft, lock = (beside.with_name(f".{beside.name}.{end}") for end in ("partial", "lock"))
    beside.parent.mkdir(parents=True, exist_ok=True)
    with locked(folder, lock):
        try:
            shutil.rmtree(draft, ignore_errors=True)  # what a killed writer left
            draft.mkdir()
            yield draft
            check_free(folder, names, overwrite)
            if not place.exists():
                draft.rename(place)
                return
            draft.rename(place / f".{names[-1]}{_WHOLE}")
            settle(place)
        except OSError as error:
            if error.errno == errno.ENOSPC:
                raise Nas3dError(f"{folder} was not written: the disk is full") from error
            if isinstance(error.filename, str):  # the user never sees the draft
                error.filename = error.filename.replace(str(draft), str(folder))
            raise
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def settle(folder: Path) -> None:
    """Move whole results into their places in `folder`, which a kill may have interrupted."""
    # A link in a folder from elsewhere could lead to the user's own files.
    for whole in itertools.filterfalse(Path.is_symlink, folder.glob(f".*{_WHOLE}")):
        with suppress(FileNotFoundError):  # another process is doing the same
            for file in sorted(whole.iterdir(), key=lambda file: file.name in whole.name):
                file.replace(folder / file.name)
            whole.rmdir()


@contextmanager
def locked(folder: Path, file: Path | None = None) -> Iterator[None]:
    """Only one process at a time writes `folder`."""
    path = file or folder / ".nas3d.lock"
    while True:
        with path.open("a") as held:
            try:
                portalocker.lock(held, portalocker.LOCK_EX | portalocker.LOCK_NB)
            except portalocker.LockException as error:
                raise Nas3dError(f"{folder} is in use by another process") from error
            if os.fstat(held.fileno()).st_nlink:  # or its last holder has just removed it
                try:
                    yield
                finally:
                    with suppress(OSError):
                        path.unlink()
                return


@contextmanager
def plain_name(path: Path) -> Iterator[str]:
    """A name for `path` that C++ libraries can take. They crash on one that is not UTF-8."""
    if not re.search("[\udc80-\udcff]", str(path.absolute())):
        yield str(path.absolute())
        return
    with tempfile.TemporaryDirectory() as scratch:
        link = Path(scratch, "folder")
        link.symlink_to(path.absolute().parent)
        if (name := path.name.encode(errors="replace").decode()) != path.name:
            Path(scratch, name).symlink_to(path.absolute())
            link = Path(scratch)
        yield str(link / name)


def walk(root: Path) -> Iterator[tuple[Path, list[str], list[str]]]:
    """As `os.walk`, but sorted, without hidden folders, and through links unless they loop."""
    for here, folders, names in os.walk(root, followlinks=True):
        above = {place.resolve() for place in (Path(here), *Path(here).parents)}
        folders[:] = sorted(
            name
            for name in folders
            if not name.startswith((".", "__MACOSX")) and Path(here, name).resolve() not in above
        )
        yield Path(here), folders, sorted(names)


def visible_files(folder: Path) -> list[Path]:
    """Every file in or below `folder`, less hidden ones and what file browsers leave."""
    files = (here / name for here, _, names in walk(folder) for name in names)
    return [file for file in files if file.name[0] != "." and file.name != "Thumbs.db"]


def naturally(name: str) -> str:
    """A sort key that puts 2 before 10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), name.casefold())


def json_bytes(
    content: Mapping[str, object], sealed: bool = False, indent: int | None = 1
) -> bytes:
    """A `sealed` file holds a checksum of its own content."""
    seal = {"seal": _seal(content)} if sealed else {}
    text = json.dumps({"format_version": FORMAT_VERSION, **content, **seal}, indent=indent)
    return f"{text}\n".encode()


def write_json(
    path: Path, content: Mapping[str, object], sealed: bool = False, indent: int | None = 1
) -> None:
    write_atomically(path, json_bytes(content, sealed, indent))


def read_json(path: Path, fields: Mapping[str, type], sealed: bool = False) -> dict[str, Any]:
    """What `write_json` stored, which must have `fields` of the given types."""
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise Nas3dError(f"{path} is damaged: it is not JSON ({error})") from error
    if not isinstance(content, dict) or "format_version" not in content:
        raise Nas3dError(f"{path} is damaged, or not from nas3d: it has no format_version")
    if (version := content.pop("format_version")) not in range(1, FORMAT_VERSION + 1):
        raise Nas3dError(
            f"{path} has format {version}, newer than this nas3d's {FORMAT_VERSION}: upgrade nas3d"
        )
    if missing := [
        name for name, kind in fields.items() if not isinstance(content.get(name), kind)
    ]:
        raise Nas3dError(f"{path} is damaged: it lacks {', '.join(missing)}")
    if sealed and content.pop("seal", None) != _seal(content):
        raise Nas3dError(f"{path} is damaged or was edited: its checksum does not match")
    return content


def _seal(content: Mapping[str, object]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def array_bytes(arrays: Mapping[str, Any]) -> bytes:
    file = io.BytesIO()
    np.savez_compressed(file, **arrays)
    return file.getvalue()


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        with np.load(path, allow_pickle=False) as archive:
            return dict(archive)
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise Nas3dError(f"{path} is damaged: {error}") from error


def checksum(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            digest.update(block)
    return digest.hexdigest()
