"""The chart of speed-ups in the README."""

import statistics
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from benchmarks.peers import Speedups


def draw(tasks: dict[str, Speedups], path: Path) -> None:
    figure = Figure(figsize=(3 + 2.4 * len(tasks), 4), layout="constrained")
    panels = figure.subplots(1, len(tasks), sharey=True, squeeze=False)[0]
    for panel, (task, cells) in zip(panels, tasks.items(), strict=True):
        height = 0.8 / len(cells)
        for number, (cell, speedups) in enumerate(cells.items()):
            rows = np.arange(len(speedups)) + (number + 0.5) * height - 0.4
            bars = panel.barh(rows, list(speedups.values()), height, label=cell.upper())
            panel.bar_label(bars, fmt="%.1f", padding=2, fontsize=8)
            panel.set_yticks(range(len(speedups)), map(str, speedups))
        mean = statistics.geometric_mean(s for one in cells.values() for s in one.values())
        panel.set_title(f"{task}: {mean:.1f}×")
        panel.axvline(1, color="black", linewidth=0.8)
        panel.margins(x=0.14, y=0.02)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    panels[0].set_ylabel("batch, time, features, hidden")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right upper", frameon=False)
    figure.supxlabel("speed-up over the best of Flax, PyTorch and ONNX Runtime", fontsize=10)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
