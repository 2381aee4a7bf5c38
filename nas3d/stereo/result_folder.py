"""A folder of predictions: one writer, one run's files, and none lost that nas3d did not write."""

from __future__ import annotations

import json
import threading
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from nas3d.artifacts.files import check_free, locked, new_results, protect, write_atomically
from nas3d.errors import Nas3dError

OUTPUTS = {
    "rectified": "left.png",
    "video": "result.mp4",
    "maps": "maps.pfm",
    "camera": "camera.json",
    "problem": "problem.txt",
    "millimetres": "depth.png",
    "cloud": "cloud.ply",
    "depth": "depth.pfm",
    "confidence": "confidence.png",
    "picture": "disparity.png",
    "disparity": "disparity.pfm",
}
_LEDGER = ".nas3d-written"  # a line for each file: its frame, its name and its checksum


class ResultFolder:
    def __init__(self, folder: Path, overwrite: bool, inputs: Sequence[Path]) -> None:
        self._folder, self._overwrite, self._inputs = folder, overwrite, inputs
        self._earlier, self._first = _listed(folder), True
        self._lock = threading.Lock()
        protect(inputs, self._earlier)
        check_free(folder, [str(file.relative_to(folder)) for file in self._earlier], overwrite)

    def require_no_other_frames(self) -> None:
        """Frames that the ledger lacks cannot be deleted, and would be taken for this run's."""
        for file in self._folder.glob("*/*"):
            ours = file.name.startswith(("disparity.", "depth.", "confidence.", "cloud."))
            ours = ours and file.name in OUTPUTS.values()
            if ours and file not in self._earlier:
                raise Nas3dError(
                    f"{self._folder} already holds {file.relative_to(self._folder)}, which nas3d "
                    "has no record of writing: move those frames away, or choose another --out"
                )

    def write(self, frame: str, files: Mapping[str, bytes]) -> None:
        """Into the subfolder `frame`, unless that is empty. The first call clears earlier runs."""
        lines = [f"{json.dumps([frame, name, zlib.crc32(data)])}\n" for name, data in files.items()]
        with self._lock:
            if self._first:
                self._store(frame, files)
                for file in self._earlier - {self._folder / frame / name for name in files}:
                    file.unlink(missing_ok=True)
                    with suppress(OSError):  # unless the user keeps something there
                        file.parent.rmdir()
                write_atomically(self._folder / _LEDGER, "".join(lines).encode())
                self._first = False
                return
            with (self._folder / _LEDGER).open("a") as ledger:
                ledger.writelines(lines)
        self._store(frame, files)

    def _store(self, frame: str, files: Mapping[str, bytes]) -> None:
        protect(self._inputs, (self._folder / frame / name for name in files))
        with new_results(self._folder / frame, list(files), self._overwrite) as draft:
            for name, content in files.items():
                write_atomically(draft / name, content)


@contextmanager
def result_folder(
    folder: Path, overwrite: bool, inputs: Sequence[Path] = ()
) -> Iterator[ResultFolder]:
    check_free(folder, [], overwrite)
    made = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with locked(folder):
            yield ResultFolder(folder, overwrite, inputs)
    finally:
        if made and not any(folder.iterdir()):
            folder.rmdir()


def _listed(folder: Path) -> set[Path]:
    """The files in the ledger that still are as they were written."""
    ledger, files = folder / _LEDGER, set()
    for line in ledger.read_bytes().splitlines() if ledger.exists() else ():
        with suppress(ValueError, TypeError, OSError):  # a line that a kill cut, or a file now gone
            frame, name, checksum = json.loads(line)
            file = folder / frame / name
            inside = name in OUTPUTS.values() and file.resolve().is_relative_to(folder.resolve())
            if inside and zlib.crc32(file.read_bytes()) == checksum:
                files.add(file)
    return files
