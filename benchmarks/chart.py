"""Draw the figures that `compare.py --json` wrote.

python benchmarks/chart.py RESULTS.json docs/performance.png
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

COLORS = {"gpubackend": "#d00000", "jax": "#5e97f6", "torch": "#8d99ae", "tensorflow": "#f4a261"}


def main(source, picture):
    results = json.loads(Path(source).read_text())
    backends, names = results["backends"], list(results["rows"])
    times = np.array([[row["step_ms"] for row in rows] for rows in results["rows"].values()])
    speeds = times[:, 1:].min(axis=1, keepdims=True) / times
    figure, axes = plt.subplots(figsize=(9, 3.6), layout="constrained")
    width = 0.8 / len(backends)
    for i, backend in enumerate(backends):
        places = np.arange(len(names)) + (i + 0.5) * width - 0.4
        bars = axes.bar(places, speeds[:, i], width, label=backend, color=COLORS.get(backend))
        axes.bar_label(bars, fmt="%.1f" if i == 0 else "", fontsize=9)
    axes.axhline(1, color="black", linewidth=0.6)
    axes.set_xticks(range(len(names)), [name.replace("_", "\n") for name in names])
    axes.set_ylabel("speed over the fastest peer")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(backends), frameon=False)
    figure.savefig(picture, dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:])
