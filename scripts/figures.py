"""Draws the figures in docs/ from what explain.py reports.

python scripts/figures.py      # needs matplotlib
"""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

ROOT = Path(__file__).resolve().parent.parent
COLOURS = {
    "forward": "#bbbbbb",
    "backward": "#777777",
    "all-gather": "#0077bb",
    "reduce-scatter": "#ee7733",
    "all-reduce": "#cc3311",
}


def explain(arguments: str, ranks: int = 0) -> Any:
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"] if ranks else []
    command = [sys.executable, *launcher, str(ROOT / "explain.py"), *arguments.split(), "--json"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def memory() -> Any:
    counts = [1, 4, 16, 64, 256, 1024]
    plans = [explain(f"plan --params 7.5e9 --ranks {n} --all") for n in counts]
    figure, panels = plt.subplots(1, 2, figsize=(9, 3.4), sharey=True, layout="constrained")
    titles = {"paper": "ZeRO paper: 2 + 2 + 12 bytes", "shardbook": "shardbook: 4 + 4 + 8 bytes"}
    for panel, (accounting, title) in zip(panels, titles.items(), strict=True):
        for stage in plans[0][accounting]["memory"]:
            sizes = [plan[accounting]["memory"][stage] / 1e9 for plan in plans]
            panel.loglog(counts, sizes, marker="o", label=stage)
        panel.set(title=title, xlabel="ranks")
        panel.set_xticks(counts, list(map(str, counts)))
        panel.minorticks_off()
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("GB per rank, for 7.5B parameters")
    panels[0].legend()
    return figure


def timeline() -> Any:
    step = "trace --replicas 2 --layers 3 --batch-size 8 --micro-batch-size 1"
    variants = ["--grad-sync every", "--grad-sync replicas-last", "--grad-sync last"]
    lanes = ["replicas", "shard", "compute"]
    figure, panels = plt.subplots(3, figsize=(9, 5), sharex=True, layout="constrained")
    for panel, variant in zip(panels, variants, strict=True):
        x = 0
        for event in explain(f"{step} {variant}", ranks=4):
            lane = "compute" if "block" in event else event.get("axis")
            if event["kind"] == "micro-batch":
                panel.axvline(x - 0.05, color="black", linewidth=0.6, linestyle=":")
            is_bookkeeping = "size" in event and event["size"] < 1000  # such as the gradient's norm
            if lane in lanes and not is_bookkeeping:
                y = lanes.index(lane)
                panel.barh(y, 0.9, left=x, color=COLOURS[event["kind"]])
                panel.text(x + 0.45, y, event.get("block", ""), ha="center", va="center")
                x += 1
        panel.set_title(variant, loc="left", family="monospace", size=10)
        panel.set(yticks=range(3), yticklabels=lanes, xticks=[])
    panels[-1].set_xlabel("order of events in one HSDP step: two micro-batches, three blocks")
    patches = [plt.Rectangle((0, 0), 1, 1, color=colour) for colour in COLOURS.values()]
    figure.legend(patches, list(COLOURS), loc="outside upper center", ncols=5, frameon=False)
    return figure


if __name__ == "__main__":
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "shardbook"})  # small and stable
    for draw in (memory, timeline):
        draw().savefig(ROOT / "docs" / f"{draw.__name__}.svg", metadata={"Date": None})
