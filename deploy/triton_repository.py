"""Adds a bundle to a Triton model repository.

python deploy/triton_repository.py BUNDLE REPOSITORY [--name NAME] [--engine]
"""

import argparse
import re
import sys
from pathlib import Path

from nas3d import Nas3dError
from nas3d.artifacts.bundle import ENGINE, MODEL, Bundle
from nas3d.artifacts.files import new_results, write_atomically
from nas3d.backends.engine import engine_record

CONFIG, VERSION = "config.pbtxt", "1"


def add(bundle: Bundle, folder: Path, engine: bool) -> None:
    if engine and not engine_record(bundle):
        raise Nas3dError(f"{bundle.folder} has no engine: run `nas3d build` in Triton's container")
    source, name, platform = (
        (ENGINE, "model.plan", "tensorrt_plan") if engine else (MODEL, MODEL, "onnxruntime_onnx")
    )
    lines = [f'name: "{folder.name}"', f'platform: "{platform}"', "max_batch_size: 0"]
    for tensor, array in bundle.check().items():
        side = "output" if tensor in bundle.manifest["tolerances"] else "input"
        kind = "TYPE_UINT8" if array.dtype == "uint8" else "TYPE_FP32"
        lines.append(f'{side} {{ name: "{tensor}" data_type: {kind} dims: {list(array.shape)} }}')
    if engine:
        lines.append("optimization { cuda { graphs: true } }")
    with new_results(folder, (VERSION, CONFIG), overwrite=None) as draft:
        (draft / VERSION).mkdir()
        write_atomically(draft / VERSION / name, (bundle.folder / source).read_bytes())
        write_atomically(draft / CONFIG, "\n".join([*lines, ""]).encode())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("bundle", type=Path)
    parser.add_argument("repository", type=Path)
    parser.add_argument("--name", help="the model's name; by default its task's")
    parser.add_argument("--engine", action="store_true", help="serve the TensorRT engine")
    args = parser.parse_args()
    try:
        bundle = Bundle.open(args.bundle)
        if not re.fullmatch(r"\w[\w.-]*", name := args.name or bundle.manifest["task"], re.ASCII):
            raise Nas3dError(f"the name '{name}' must be letters, digits, '_', '.' and '-'")
        add(bundle, args.repository / name, args.engine)
    except (Nas3dError, OSError) as error:
        sys.exit(f"error: {error}")
    print(f"Wrote {args.repository / name}")


if __name__ == "__main__":
    main()
