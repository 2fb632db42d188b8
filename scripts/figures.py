"""Draws the figures in docs/ from what explain.py and cost.py report.

python scripts/figures.py      # needs matplotlib
"""

import json
import subprocess
import sys
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import cost
import explain as explain_py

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


def schedule(shape: cost.Shape, layout: cost.Layout) -> list[tuple[str, str, str, float, float]]:
    """An HSDP step, as (row, kind, unit, start, seconds). A row does one thing at a time."""
    cluster, events = replace(cost.CLUSTERS["h100"], network_bandwidth=100e9), []
    free: dict[str, float] = defaultdict(float)

    def add(row: str, kind: str, unit: str, seconds: float, after: float) -> float:
        events.append((row, kind, unit, max(after, free[row]), seconds))
        free[row] = max(after, free[row]) + seconds
        return free[row]

    def send(kind: str, unit: str, after: float) -> float:
        for one in collectives:
            if one.kind == kind and (one.beside is None) == (unit == "R"):
                seconds = cost.seconds_of(one, layout, cluster) / one.calls
                return add(one.axis, kind, unit, seconds, after)
        return after  # this micro-batch doesn't send it

    micro_batch = cost.estimate(shape, layout, cluster).computation / layout.micro_batches
    head = micro_batch * 6 * shape.vocab_size * shape.dim / cost.flops_per_token(shape)
    blocks = [str(number) for number in range(shape.layers)]
    for index in range(layout.micro_batches):
        collectives = cost.data_collectives(shape, layout, index == layout.micro_batches - 1)
        send("all-gather", "R", free["device"])
        for kind, part, order in (("forward", 1 / 3, blocks), ("backward", 2 / 3, blocks[::-1])):
            arrival = send("all-gather", order[0], free["device"])
            if kind == "backward":
                add("device", kind, "R", part * head, 0)
            for unit, following in zip(order, [*order[1:], None], strict=True):
                begin = max(arrival, free["device"])
                if following:  # prefetch
                    arrival = send("all-gather", following, begin)
                end = add("device", kind, unit, part * (micro_batch - head) / len(blocks), begin)
                if kind == "backward":
                    send("all-reduce", unit, send("reduce-scatter", unit, end))
            if kind == "forward":
                add("device", kind, "R", part * head, 0)
        send("all-reduce", "R", send("reduce-scatter", "R", free["device"]))
    return events


def timeline() -> Any:
    shape = cost.Shape(4, 4096, 14336, heads=32, kv_heads=8, vocab_size=32000, seq_len=2048)
    rows = {"replicas": "network", "shard": "NVLink", "device": "device"}
    figure, panels = plt.subplots(3, figsize=(9, 5), sharex=True, layout="constrained")
    for panel, sync in zip(panels, ("every", "replicas-last", "last"), strict=True):
        layout = cost.Layout(32, batch_size=64, micro_batch_size=1, replicas=4, grad_sync=sync)
        for row, kind, unit, start, seconds in schedule(shape, layout):
            y, left, width = list(rows).index(row), 1000 * start, 1000 * seconds
            panel.barh(y, width, left=left, color=COLOURS[kind], edgecolor="white", linewidth=0.5)
            panel.text(left + width / 2, y, unit, ha="center", va="center", size=6)
        panel.set_title(f"--grad-sync {sync}", loc="left", family="monospace", size=10)
        panel.set(yticks=range(3), yticklabels=list(rows.values()))
    panels[-1].set_xlabel(
        "ms, predicted for 4 nodes of 8 H100s with a network of 100 GB/s:\n"
        "2 micro-batches of 2,048 tokens through 4 blocks of an 8B model and the root (R)"
    )
    patches = [plt.Rectangle((0, 0), 1, 1, color=colour) for colour in COLOURS.values()]
    figure.legend(patches, list(COLOURS), loc="outside upper center", ncols=5, frameon=False)
    return figure


def scaling() -> Any:
    """Each point is the best micro-batch size and recompute. A layout that can't fit has none."""
    counts = [8 * 2**power for power in range(9)]
    batch = "--heads 32 --kv-heads 8 --vocab-size 128256 --seq-len 8192 --batch-size 512"
    models = {"1B": "--dim 2048 --layers 16 --hidden 8192 --tie-embeddings"}
    models["8B"] = "--dim 4096 --layers 32 --hidden 14336"
    layouts = {
        "DDP": "--strategy ddp",
        "ZeRO-1": "--strategy zero1",
        "FSDP": "--strategy fsdp2 --tp 1 --replicas 1",
        "HSDP": "--strategy fsdp2 --tp 1 --replicas {nodes}",
        "HSDP, tp 4": "--strategy fsdp2 --tp 4 --sequence-parallel --replicas {nodes}",
    }
    figure, panels = plt.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
    for panel, (model, sizes) in zip(panels, models.items(), strict=True):
        for name, layout in layouts.items():
            speeds = {}
            for ranks in counts:
                argv = f"choose --ranks {ranks} {sizes} {batch} {layout.format(nodes=ranks // 8)}"
                with suppress(ValueError):
                    found, _ = explain_py.answer(explain_py.parse(argv.split()))
                    speeds[ranks] = found["layouts"][0]["tokens_per_second"]
            panel.semilogx(list(speeds), list(speeds.values()), marker="o", label=name)
        panel.set(title=f"{model}: 512 sequences of 8,192 tokens", xlabel="H100s", ylim=0)
        panel.set_xticks(counts, list(map(str, counts)))
        panel.minorticks_off()
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("predicted tokens/s for each rank")
    panels[0].legend()
    return figure


if __name__ == "__main__":
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "shardbook"})  # small and stable
    for name, draw in {"memory": memory, "timeline": timeline, "scaling": scaling}.items():
        draw().savefig(ROOT / "docs" / f"{name}.svg", metadata={"Date": None})
