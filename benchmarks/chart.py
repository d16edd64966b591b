"""Draws a chart from the results of `attention.py` or `training.py`.

python benchmarks/chart.py build/gpu/performance.json performance.svg

It needs matplotlib.
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from workloads import WORKLOADS

BARS = {
    "flash": ("levattn flash", "#d1495b"),
    "fa3": ("FlashAttention-3 (best case)", "#00798c"),
    "cudnn-best": ("cuDNN (best case)", "#66a182"),
}
STEPS_A_POINT = 10


def draw_rates(report: dict, axes: plt.Axes) -> None:
    workloads, width = (
        {n: w for n, w in report["workloads"].items() if n in WORKLOADS},
        0.8 / len(BARS),
    )
    for index, (name, (label, colour)) in enumerate(BARS.items()):
        rates = {
            place + (index + 0.5) * width - 0.4: w["flops"] / w["contenders"][name]["ms"] / 1e9
            for place, w in enumerate(workloads.values())
            if name in w["contenders"]
        }
        bars = axes.bar(list(rates), list(rates.values()), width, label=label, color=colour)
        axes.bar_label(bars, fmt="%.0f", fontsize=6.5)
    axes.set_xticks(range(len(workloads)), [name.replace("-", "\n") for name in workloads])
    axes.set_ylabel("useful TFLOP/s")
    axes.set_title(f"Forward + backward on an {report['device']} (higher is better)")


def draw_losses(report: dict, axes: plt.Axes) -> None:
    for variant in report["variants"]:
        losses = variant["losses"]
        starts = range(0, len(losses), STEPS_A_POINT)
        means = [np.mean(losses[start : start + STEPS_A_POINT]) for start in starts]
        axes.plot(starts, means, label=variant["name"], linewidth=1)
    axes.set(xlabel="step", ylabel=f"training loss, mean of {STEPS_A_POINT} steps")
    axes.set_title(f"{report['config']} on an {report['card']}")


def draw(report: dict, target: Path) -> None:
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "levattn", "font.size": 9}
    figure, axes = plt.subplots(figsize=(9, 3.6), layout="constrained")
    (draw_losses if "variants" in report else draw_rates)(report, axes)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(target, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]))
