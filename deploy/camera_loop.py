"""A live loop to start from: prints the distance to the nearest thing ahead, frame by frame.

python deploy/camera_loop.py BUNDLE camera:0 [camera:1] --calib FILE [--calib FILE]
"""

import argparse
import sys
from contextlib import suppress

import numpy as np

import nas3d


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("bundle")
    parser.add_argument("sources", nargs="+", help="cameras or videos: two, or one side by side")
    parser.add_argument("--calib", action="append", required=True)
    args = parser.parse_args()
    try:
        model = nas3d.load(args.bundle, calib=args.calib)
        with suppress(KeyboardInterrupt):
            for name, prediction in model.stream(args.sources):
                rows, columns = (slice(side // 4, side * 3 // 4) for side in prediction.depth.shape)
                ahead = prediction.depth[rows, columns][prediction.trusted[rows, columns]]
                nearest = f"{np.percentile(ahead, 2):.2f} m" if ahead.size else "unknown"
                print(f"{name}: {nearest}", flush=True)
    except (nas3d.Nas3dError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
