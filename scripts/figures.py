"""Draws the figures in docs/, from figure_runs.py's real runs and from cost.py's estimates.

    python scripts/figures.py [ring] [overlap] ...      # by default, all. It needs matplotlib.

Each figure has a white ground of its own, so that it can be read on a dark page too.
"""

import itertools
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
PALE = ["#cfe5f5", "#fbdcc6", "#d3ecd9", "#ead7ee"]  # one for each rank or shard


def json_from(*command: object) -> Any:
    done = subprocess.run([sys.executable, *map(str, command)], check=True, stdout=subprocess.PIPE)
    return json.loads(done.stdout.splitlines()[-1])


def real_run(name: str, ranks: int) -> Any:
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    return json_from(*launcher, ROOT / "scripts" / "figure_runs.py", name)


def explain(arguments: str) -> Any:
    report, _ = explain_py.answer(explain_py.parse(arguments.split()))
    return report


# Boxes, arrows and grids, on a canvas whose y runs down the page


def canvas(width: float, height: float, inches: float = 9) -> tuple[Any, Any]:
    figure = plt.figure(figsize=(inches, inches * height / width))
    page = figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(height, 0))
    page.axis("off")
    return figure, page


def write(page: Any, x: float, y: float, text: str, size: float = 9, **style: Any) -> None:
    page.text(x, y, text, size=size, **{"ha": "center", "va": "center"} | style)


def box(page: Any, place: tuple[float, ...], text: str = "", size: float = 9, **style: Any) -> None:
    """`place` is its left, top, width and height."""
    x, y, width, height = place
    style = {"facecolor": "white", "edgecolor": "#777777", "linewidth": 0.8} | style
    page.add_patch(plt.Rectangle((x, y), width, height, **style))
    write(page, x + width / 2, y + height / 2, text, size)


def arrow(page: Any, start: tuple[float, float], end: tuple[float, float], **style: Any) -> None:
    style = {"arrowstyle": "-|>", "color": "#444444", "shrinkA": 0, "shrinkB": 0} | style
    page.annotate("", end, start, arrowprops=style)


def grid(
    page: Any, x: float, y: float, cell: tuple[float, float], rows: Any, colours: Any, **style: Any
) -> None:
    """A table of texts, with a colour for each row."""
    width, height = cell
    for i, (row, colour) in enumerate(zip(rows, colours, strict=True)):
        for j, text in enumerate(row):
            place = (x + j * width, y + i * height, width, height)
            box(page, place, text, 8, facecolor=colour, **style)


# From real runs


def step_memory() -> Any:
    kinds = {"Adam": "#999999", "weights": "#0077bb", "gradients": "#ee7733"}
    kinds |= {"activations": "#33aa88", "buffers": "#e3d7a4"}
    titles = {"ddp": "DDP", "zero1": "ZeRO stage 1", "zero2": "stage 2", "zero3": "stage 3"}
    titles["zero3 with recompute"] = "stage 3, recompute"
    figure, panels = plt.subplots(1, 5, figsize=(10, 3.7), sharey=True, layout="constrained")
    for panel, (name, samples) in zip(panels, real_run("memory", 4).items(), strict=True):
        # Each phase gets the same width. Of each few operators, we draw the one that holds most.
        phases = [list(rows) for _, rows in itertools.groupby(samples, lambda row: row["phase"])]
        xs, drawn = [], []
        for index, rows in enumerate(phases):
            for part in range(40):
                stretch = rows[part * len(rows) // 40 : (part + 1) * len(rows) // 40 + 1]
                drawn.append(max(stretch, key=lambda row: sum(row.get(one, 0) for one in kinds)))
                xs.append(index + part / 39)
        layers = [[row.get(kind, 0) / 1e6 for row in drawn] for kind in kinds]
        panel.stackplot(xs, layers, colors=kinds.values(), labels=kinds, linewidth=0)
        peak = max(map(sum, zip(*layers, strict=True)))
        panel.set_title(f"{titles[name]}\npeak {peak:.0f} MB", size=10)
        letters = [rows[0]["phase"][0].upper() for rows in phases]
        panel.set_xticks([index + 0.5 for index in range(len(phases))], letters)
        panel.tick_params(axis="x", length=0)
        panel.vlines(range(1, len(phases)), 0, peak, color="white", linewidth=0.5)
        panel.set_xlim(0, len(phases))
    panels[0].set_ylabel("MB on one of 4 ranks")
    figure.supxlabel(
        "forward (F) and backward (B) of two micro-batches, then the update (U)", size=10
    )
    legend = panels[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside upper center", ncols=5, frameon=False)
    return figure


def ring() -> Any:
    by_rank = real_run("ring", 3)
    figure, page = canvas(90, 41)
    titles = ["at the start", "after hop 0", "after hop 1", "after hop 0", "after hop 1"]
    shades = {1: "white", 2: PALE[0], 3: "#7db8e0"}  # by the number of terms
    write(page, 35.5, 2.5, "reduce-scatter: add what arrives", 10, weight="bold")
    write(page, 72.5, 2.5, "all-gather: keep what arrives", 10, weight="bold")
    for rank, states in enumerate(by_rank):
        write(page, 3.2, 13 + 10.5 * rank, f"rank {rank}")
        for hop, state in enumerate(states):
            x, y = 7 + 18.5 * hop, 9.1 + 10.5 * rank
            for piece, digits in enumerate(state["pieces"]):
                terms = [letter for r, letter in enumerate("abc") if digits // 10**r % 10]
                place = (x, y + 2.6 * piece, 7.5, 2.6)
                box(page, place, "+".join(terms), facecolor=shades[len(terms)])
            if state["sends"] is not None:
                level, receiver = 2.6 * state["sends"] + 1.3, (rank + 1) % len(by_rank)
                colour = COLOURS["reduce-scatter" if hop < 2 else "all-gather"]
                end = (x + 18.5, 9.1 + 10.5 * receiver + level)
                arrow(page, (x + 7.5, y + level), end, color=colour)
            if rank == 0:
                write(page, x + 3.75, 6.8, titles[hop])
    write(page, 45, 39.6, "Each rank's three rows are its pieces 0, 1 and 2.", color="#444444")
    return figure


def overlap() -> Any:
    figure, panels = plt.subplots(2, figsize=(9, 3.3), sharex=True, layout="constrained")
    for panel, (name, events) in zip(panels, real_run("overlap", 4).items(), strict=True):
        spans = defaultdict(list)
        for kind, start, end in events:
            spans[kind].append((1000 * start, 1000 * end))
        # A layer's forward is one matmul, and its backward is two.
        matmuls = spans.pop("matmul")
        spans["forward"] = matmuls[:4]
        spans["backward"] = [
            (a[0], b[1]) for a, b in zip(matmuls[4::2], matmuls[5::2], strict=True)
        ]
        labels = {"forward": "F1 F2 F3 F4", "backward": "B4 B3 B2 B1"}
        labels |= {"all-gather": "G1 G2 G3 G4 G4 G3 G2 G1", "reduce-scatter": "S4 S3 S2 S1"}
        for kind, names in labels.items():
            y = 1 if kind in ("forward", "backward") else 0
            ink = "white" if kind in ("backward", "all-gather") else "black"
            for (start, end), label in zip(spans[kind], names.split(), strict=True):
                panel.barh(y, end - start, left=start, color=COLOURS[kind], edgecolor="white")
                write(panel, (start + end) / 2, y, label, 8, color=ink)
        panel.set_title(f"{name}: {spans['reduce-scatter'][-1][1]:.0f} ms", loc="left", size=10)
        panel.set(yticks=[0, 1], yticklabels=["link", "device"])
    panels[-1].set_xlabel(
        "ms, for a step of ZeRO-3 through 4 layers, on lesson 27's slowed cluster"
    )
    patches = [plt.Rectangle((0, 0), 1, 1, color=COLOURS[kind]) for kind in labels]
    figure.legend(patches, list(labels), loc="outside upper center", ncols=4, frameon=False)
    return figure


def tensor_parallel() -> Any:
    run = real_run("tensor_parallel", 2)
    assert run["forward"] == run["backward"] == {"all-reduce": 2}  # the two g and the two f
    shapes = run["shapes"]
    figure, page = canvas(100, 60)

    def weights(*names: str) -> str:
        return "\n".join(f"{name.partition('.')[2]} {shapes[name]['weight']}" for name in names)

    halves = {
        "attention": (["query", "key", "value"], "attention,\non my heads", "out"),
        "mlp": (["gate", "up"], "silu(gate) * up,\non my features", "down"),
    }
    for index, (half, (firsts, middle, last)) in enumerate(halves.items()):
        y = 15.5 + 26.5 * index  # the centre line
        firsts, last = [f"{half}.{name}" for name in firsts], f"{half}.{last}"
        x_shape = shapes[firsts[0]]["in"]
        write(
            page,
            1,
            y - 9,
            {"attention": "Attention", "mlp": "MLP"}[half],
            11,
            weight="bold",
            ha="left",
        )
        box(page, (1, y - 3, 10, 6), f"norm(x)\n{x_shape}")
        arrow(page, (11, y), (14, y))
        box(page, (14, y - 2, 4, 4), "f", 11, edgecolor=COLOURS["all-reduce"], linewidth=2)
        for rank, lane in enumerate((y - 5.5, y + 5.5)):
            arrow(page, (18, y), (22, lane))
            box(page, (22, lane - 4, 17, 8), weights(*firsts), facecolor=PALE[rank])
            arrow(page, (39, lane), (42, lane))
            box(
                page, (42, lane - 4, 15, 8), f"{middle}\n{shapes[last]['in']}", facecolor=PALE[rank]
            )
            arrow(page, (57, lane), (60, lane))
            text = f"{weights(last)}\na partial sum\n{shapes[last]['out']}"
            box(page, (60, lane - 4, 17, 8), text, facecolor=PALE[rank])
            arrow(page, (77, lane), (81, y))
            write(page, 78, lane + (3 if rank else -3), f"rank {rank}", ha="left", color="#444444")
        box(page, (81, y - 2, 4, 4), "g", 11, edgecolor=COLOURS["all-reduce"], linewidth=2)
        arrow(page, (85, y), (88, y))
        box(page, (88, y - 3, 11, 6), f"add to x\n{shapes[last]['out']}")
    write(page, 30.5, 3.5, "weights split by columns", weight="bold")
    write(page, 68.5, 3.5, "weights split by rows", weight="bold")
    key = "f: nothing in forward, an all-reduce in backward.      "
    key += "g: an all-reduce in forward, nothing in backward."
    write(page, 50, 55, key, color=COLOURS["all-reduce"])
    key = "An activation is [tokens, features]. Both ranks do the white boxes, on the same numbers."
    write(page, 50, 57.8, key, color="#444444")
    return figure


def placements() -> Any:
    run = real_run("placements", 4)
    notes = ["as DDP's weights", "as HSDP's weights", "a quarter for each rank"]
    notes.append("as HSDP's gradients, before the all-reduce")
    figure, page = canvas(94, 61)

    def texts(rows: Any) -> list[list[str]]:
        return [[f"{value:.0f}" for value in row] for row in rows]

    write(page, 8, 20.5, "the full tensor", weight="bold")
    grid(page, 2.4, 23, (2.8, 2.4), texts(run["full"]), ["white"] * 4)
    for index, ((name, by_rank), note) in enumerate(zip(run["local"].items(), notes, strict=True)):
        x, y = 22 + 36 * (index % 2), 1 + 30 * (index // 2)
        write(page, x + 16, y + 1.2, name, 10, weight="bold")
        write(page, x + 16, y + 3.5, note, color="#444444")
        for rank, local in enumerate(by_rank):
            left, top = x + 2 + 14.5 * (rank % 2), y + 5.2 + 11.7 * (rank // 2)
            box(page, (left, top, 13.5, 11.2), facecolor="#f3f3f3", edgecolor="none")
            write(page, left + 0.5, top + 1, f"rank {rank}", 7, ha="left", color="#444444")
            colour = PALE[by_rank.index(local)]  # ranks with equal copies have the same colour
            width = 2.8 * len(local[0])
            cell = (2.8, 2.2)
            grid(page, left + 6.75 - width / 2, top + 2, cell, texts(local), [colour] * len(local))
    key = "The first placement is\nfor the axis that runs\ndown the mesh, and\n"
    key += "the second for the\none that runs across."
    write(page, 2.4, 41, key, 8, ha="left", color="#444444")
    return figure


def deferred() -> Any:
    titles = ["1. Build on meta", "2. Shard", "3. Replay the full weight", "4. Keep the shard"]
    calls = ["deferred(build)", "fully_shard(model)", "materialize(model)", "materialize(model)"]
    figure, page = canvas(100, 41)
    for rank, steps in enumerate(real_run("deferred", 2)):
        y = 9 + 16 * rank
        write(page, 4, y + 5.6, f"rank {rank}")
        for index, step in enumerate(steps):
            x, (rows, columns) = 10 + 23.5 * index, step["shape"]
            first = 0 if rows == 4 else rank * rows  # where these rows lie in the full weight
            if step["values"]:
                cells = [[f"{value:.2f}" for value in row] for row in step["values"]]
                colours = [PALE[rank] if (first + i) // 2 == rank else "white" for i in range(rows)]
                grid(page, x, y + 2.8 * first, (5.4, 2.8), cells, colours)
            else:
                cells, colours = [[""] * columns] * rows, ["white"] * rows
                grid(page, x, y + 2.8 * first, (5.4, 2.8), cells, colours, linestyle=":")
            size = f"{step['shape']}, {step['bytes']} bytes"
            write(page, x + 8.1, y + 12.9, size, color="#444444")
            if index > 0:
                arrow(page, (x - 6, y + 5.6), (x - 1.3, y + 5.6))
            if rank == 0:
                write(page, x + 8.1, 2.6, titles[index], 10, weight="bold")
                write(page, x + 8.1, 5.7, calls[index], family="monospace")
    return figure


# From estimates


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
                    speeds[ranks] = explain(argv)["layouts"][0]["tokens_per_second"]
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
    drawn = [step_memory, ring, overlap, tensor_parallel, placements, deferred]
    figures = {draw.__name__: draw for draw in [*drawn, memory, timeline, scaling]}
    if unknown := set(sys.argv[1:]) - set(figures):
        sys.exit(f"there is no figure {min(unknown)}, so take some of {', '.join(figures)}")
    for name in sys.argv[1:] or figures:
        figures[name]().savefig(ROOT / "docs" / f"{name}.svg", metadata={"Date": None})
