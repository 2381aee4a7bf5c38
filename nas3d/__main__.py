"""Starts the command line, so that Ctrl-C and closed streams are safe from its first moment."""

from __future__ import annotations

import os
import signal
import sys
import traceback
from types import FrameType

_INTERRUPTED = 130


def _interrupt(_: int, frame: FrameType | None) -> None:
    """A library that is interrupted while it loads can raise anything, or abort."""
    if any("importlib" in step.f_code.co_filename for step, _ in traceback.walk_stack(frame)):
        os._exit(_INTERRUPTED)
    raise KeyboardInterrupt


def main(command: str | None = None) -> None:
    """Run the command line, or the one `command` that a script in tools/ stands for."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _interrupt)
    for name in ("stdin", "stdout", "stderr"):  # or the next file opened would take its number
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "r+"))  # noqa: PTH123, SIM115
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    from nas3d.cli.main import run

    try:
        run([*([command] if command else []), *sys.argv[1:]])
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)


if __name__ == "__main__":
    main()
