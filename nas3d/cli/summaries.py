"""Each command's result, for a person."""

from typing import Any

Result = dict[str, Any]


def _errors(figures: Result) -> str:
    return f"bad-2 {figures['bad2']:.2f}%, EPE {figures['epe']:.2f} px"


def _target(target: Result) -> str:
    threads = f"{target['threads']} thread{'s' * (target['threads'] > 1)}"
    return f"{target['device']}, {target['backend']}, {target['precision']}, {threads}"


def search(result: Result) -> str:
    return (
        f"{result['run']}: {result['steps']} steps, "
        f"{result['skipped_steps']} of them skipped for lack of labels\n"
        f"Validation, smallest subnet: {_errors(result['smallest'])}\n"
        f"Validation, largest subnet:  {_errors(result['largest'])}"
    )


def extract(result: Result) -> str:
    latency = result["latency"]
    return (
        f"{result['bundle']}: {result['params']:,} parameters, {result['macs'] / 1e9:.2f} GMAC\n"
        f"Latency at {'x'.join(map(str, latency['size']))}: median {latency['median_ms']:.1f} ms, "
        f"95th percentile {latency['p95_ms']:.1f} ms ({_target(latency)})\n"
        f"Validation: {_errors(result['validation'])}"
    )


def evaluate(result: Result) -> str:
    lines = [
        f"Means over {result['pairs']} pairs ({_target(result)}). Occluded pixels are known, and "
        f"not counted, in {result['pairs_without_occluded_pixels']}."
    ]
    for name, title in (
        ("epe", "EPE px"),
        ("bad1", "bad-1 %"),
        ("bad2", "bad-2 %"),
        ("d1", "D1 %"),
    ):
        interval = result[f"{name}_ci"]
        spread = "  (95% interval {:.2f} to {:.2f})".format(*interval) if interval else ""
        lines.append(f"{title:8}{result[name]:7.2f}{spread}")
    for key, reason in (
        ("left_out_as_seen", "that the model was trained or chosen on"),
        ("left_out_without_truth", "without any valid truth"),
    ):
        if result[key]:
            lines.append(f"Left out: {result[key]} pairs {reason}.")
    return "\n".join(lines)


def demo(result: Result) -> str:
    rows = [
        f"{title:12}{row['bad2']:9.2f}{row['epe']:9.2f}{row['median_ms']:11.1f}"
        for title, row in (("nas3d", result["nas3d"]), ("OpenCV SGBM", result["sgbm"]))
    ]
    return "\n".join(
        [
            "Middlebury's Motorcycle, {}x{}, every pixel with truth".format(*result["size"]),
            _target(result),
            f"{'':12}{'bad-2 %':>9}{'EPE px':>9}{'median ms':>11}",
            *rows,
            f"In {result['out']}: bundle/, disparity.pfm, disparity.png, confidence.png",
        ]
    )
