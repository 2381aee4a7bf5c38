"""The GPU figures of docs/benchmarks.md.

python benchmarks/gpu.py OUT [--probes FOLDER] [--latency 2ms]
"""

import argparse
from functools import partial
from pathlib import Path

import cv2
import torch

import nas3d
from nas3d.backends.registry import local_target
from nas3d.backends.timing import time_in_turn
from nas3d.extraction.exporter import exporter_of
from nas3d.stereo.datasets.bundled import motorcycle
from nas3d.train.finished import TrainedRun


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path)
    parser.add_argument("--probes", type=Path, help="FP16 probes, if they are made already")
    parser.add_argument("--latency", default="1.5ms")
    args = parser.parse_args()
    print(local_target())
    views = [cv2.resize(view, (768, 384)) for view in motorcycle()[:2]]

    def report(name: str) -> None:
        model = nas3d.load(args.out / name)
        called = time_in_turn({name: partial(model, *views)}, 200)[name]
        print(
            name, nas3d.profile(args.out / name).get("latency"), "from Python:", called, flush=True
        )

    nas3d.extract(args.out / "largest-fp16", arch="largest", precision="fp16")
    report("largest-fp16")
    probes = args.probes or Path(nas3d.probes(args.out / "probes", precision="fp16")["out"])
    print(nas3d.profile(probes, args.out / "profile.json"), flush=True)
    stated = nas3d.extract(
        args.out / "budget", profile=args.out / "profile.json", latency=args.latency
    )
    print("predicted", stated["latency"], stated["validation"])
    report("budget")
    for arch, precision in (("largest", "fp32"), ("smallest", "fp16"), ("largest", "int8")):
        nas3d.extract(args.out / f"{arch}-{precision}", arch=arch, precision=precision)
        report(f"{arch}-{precision}")

    run = TrainedRun.open()
    exporter = exporter_of(run.task)
    shape, network = exporter.shape(), run.task.subnet(run.space, run.space.largest()).cuda()
    graph, inputs = exporter.graph(network, shape), exporter.check_inputs(shape).values()
    with torch.no_grad():
        eager = {
            "largest-fp32, eager": lambda: [y.cpu() for y in graph(*(x.cuda() for x in inputs))]
        }
        print(time_in_turn(eager, 50))


if __name__ == "__main__":
    main()
