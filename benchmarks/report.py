"""Prints measurements as ratios, each beside its target if it has one."""

import math

import numpy as np

from benchmarks.contender import Measurement


def verdict(figure: float, least: float = 0, most: float = math.inf) -> str:
    target = f"at least {least:g}" if least else f"at most {most:.3g}"
    return f"{target}: {'met' if least <= figure <= most else 'MISSED'}"


def require_agreement(title: str, results: dict[str, Measurement]) -> None:
    ours = results["ours"].answer
    for name, each in results.items():
        if each.answer is not None and not (error := np.abs(each.answer - ours).max() / np.abs(ours).max()) < 1e-3:
            raise SystemExit(f"{title}: {name} differs from ours by {error:.2g}")


def compare(title: str, results: dict[str, Measurement], speedups: dict[str, float]) -> None:
    """Each contender as a multiple of ours. `speedups` holds the least multiples that are aimed at."""
    require_agreement(title, results)
    print(f"\n{title}")
    ours = results["ours"]
    for name, each in results.items():
        ratio = each.time_over(ours)
        time = f"{1000 * each.seconds:9.2f} ms {ratio:7.2f}x"
        memory = f"{each.peak_bytes / 1e6:7.0f} MB {each.peak_bytes / ours.peak_bytes:5.2f}x"
        print(f"  {name:<26}{time} {memory}  {verdict(ratio, speedups[name]) if name in speedups else ''}".rstrip())


def figure(what: str, value: float, unit: str, most: float | None = None) -> None:
    print(f"  {what:<48}{value:7.2f}{unit:<4} {verdict(value, most=most) if most else ''}".rstrip())
