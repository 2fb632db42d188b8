"""Shows what each layout stores and sends, by running train.py's own code and measuring it.

    torchrun --nproc-per-node 4 explain.py                      every layout, beside its formula
    torchrun --nproc-per-node 4 explain.py trace --replicas 2   one step, in order
    python explain.py plan --params 7.5e9 --ranks 64            the formulas, for any size
    python explain.py dry-run --ranks 64 --dim 1024 --heads 8   one rank of a job you can't launch

Each takes --json. `trace` and `dry-run` take the flags of train.py.
"""

import argparse
import json
import math
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor, nn

if TYPE_CHECKING or not __package__:  # run from a checkout
    import accumulate
    import checkpoint
    import data
    import device
    import flags
    import measure
    import parallel
    import train
    from model import Block, ModelConfig, Transformer
else:  # installed
    from . import accumulate, checkpoint, data, device, flags, measure, parallel, train
    from .model import Block, ModelConfig, Transformer

__all__ = ["main"]

Report = dict[str, Any]
STATE = ("parameters", "gradients", "optimizer")
MICRO_BATCHES = 2  # on each rank, in the comparison


def share(ranks: int) -> float:
    """The part of a tensor that each rank sends in an all-gather or a reduce-scatter."""
    return (ranks - 1) / ranks


def table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    lines = [[str(cell) for cell in row] for row in (header, *rows)]
    first, *widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join([line[0].ljust(first), *map(str.rjust, line[1:], widths)]).rstrip()
        for line in lines
    )


def readable(size: float) -> str:
    power = min(3, int(math.log10(max(size, 1)) // 3))
    return f"{size / 1000**power:.1f} {' kMG'[power]}B" if power else f"{size:.0f} B"


# Compare


def layouts(ranks: int) -> dict[str, Report]:
    """The rows of the comparison, as far as the ranks allow them."""
    names = ("ddp", "zero1", "zero2", "zero3", "fsdp1", "fsdp2")
    rows: dict[str, Report] = {name: {"strategy": name} for name in names}
    if ranks % 2 == 0:
        for sync in ("every", "replicas-last", "last"):
            rows[f"hsdp {sync}"] = {"replicas": 2, "grad_sync": sync}
        unit = 4 * ranks  # the expert shards must divide both widths
        widths = {"dim": unit * math.ceil(256 / unit), "hidden": unit * math.ceil(192 / unit)}
        rows |= {"tp 2": {"tp": 2}, "ep 2": {"ep": 2, "experts": 4, **widths}}
    return rows


def compare(where: torch.device) -> Report:
    ranks = device.world_size()
    base = flags.Config(dim=256, layers=2, seq_len=32, dtype="float32", clip=0, micro_batch_size=1)
    rows = {}
    for name, changes in layouts(ranks).items():
        config = replace(base, **changes)
        config = replace(config, batch_size=MICRO_BATCHES * ranks // config.tp)
        rows[name] = measure_layout(train.build_job(config, where))
    recompute = {mode: measure_recompute(mode) for mode in flags.RECOMPUTE if device.is_main()}
    return {"ranks": ranks, "backend": dist.get_backend(), "layouts": rows, "recompute": recompute}


def measure_layout(job: train.Job) -> Report:
    config, held = job.config, {}
    batch = data.load_corpus(None, config.seq_len).batch(1, config.batch_size, seed=0)
    job.step(1, batch)
    errors = gradient_errors(job, batch)

    job.optimizer.register_step_post_hook(
        lambda *_: held.update(measure.model_state(job.model, job.optimizer))
    )
    device.barrier()
    before = measure.bytes_written()
    with measure.Collectives() as log:
        job.step(2, batch)
    device.barrier()
    after, on_gloo = measure.bytes_written(), dist.get_backend() == "gloo"
    # On gloo under Linux we can count what goes through the sockets, and need assume no algorithm.
    sent = after - before if on_gloo and before is not None and after is not None else log.sent()
    measured = {key: device.all_reduce(float(v), "mean").item() for key, v in held.items()}
    measured["sent"] = device.all_reduce(float(sent), "mean").item()

    predicted = predict(config, job.shape, device.world_size())
    # gloo carries out a reduce-scatter as an all-reduce, so it sends those bytes twice.
    twice = predicted.pop("reduce-scatter") * (on_gloo and config.strategy.startswith("fsdp"))
    predicted["sent_by_backend"] = predicted["sent"] + twice
    return errors | {"measured": measured, "predicted": predicted, "collectives": log.counts()}


def gradient_errors(job: train.Job, batch: dict[str, Tensor]) -> Report:
    """Against one plain process. After its first step, Adam's mean is (1 - beta) x the gradient."""
    state, result = checkpoint.gather_state(job.model, job.optimizer)["optimizer"], None
    if device.is_main():
        with torch.device("meta"):
            model = Transformer(job.shape)
        device.materializer(model, job.device, seed=job.config.seed)(model)
        logits, routing = model(batch["inputs"].to(job.device))
        loss = train.summed_cross_entropy(logits, batch["labels"].to(job.device))
        balance = job.config.balance * routing.imbalance.mean() if routing else 0
        (loss / batch["labels"].numel() + balance).backward()
        beta, pairs = job.optimizer.defaults["betas"][0], []
        for name, parameter in model.named_parameters():
            assert parameter.grad is not None
            got, expected = state[f"{name}.exp_avg"] / (1 - beta), parameter.grad.cpu()
            pairs.append(((got - expected).norm().item(), expected.norm().item()))
        result = {
            "gradient_error": max(error / size for error, size in pairs),
            "agrees": all(error <= 1e-5 * size + 1e-8 for error, size in pairs),
        }
    return device.broadcast(result)


def predict(config: flags.Config, shape: ModelConfig, ranks: int) -> dict[str, float]:
    """Bytes on one rank in fp32, from the sizes alone, for the layouts of the comparison."""
    dim, tp, ep, replicas = shape.dim, config.tp, config.ep, config.replicas
    attention = 2 * dim * dim * (1 + shape.kv_heads / shape.heads)
    mlp = 3 * dim * shape.hidden
    block = 4 * (attention / tp + 2 * dim + (shape.experts * dim or mlp / tp))
    root = 4 * (2 * shape.vocab_size * dim + dim)
    dense, experts = root + shape.layers * block, 4 * shape.layers * shape.experts * mlp / ep
    shards, expert_shards = ranks // replicas // tp, ranks // replicas // ep
    stage = {"ddp": 0, "zero1": 1, "zero2": 2}.get(config.strategy, 3)

    piece = dense / shards + experts / expert_shards
    held = {
        "parameters": piece if stage >= 3 else dense,
        "gradients": piece if stage >= 2 else dense,
        "optimizer": 2 * (piece if stage >= 1 else dense),
    }
    one_pass = share(shards) * dense + share(expert_shards) * experts  # over all the weights
    scattered = one_pass * (1 if config.sync == "last" else MICRO_BATCHES)
    gathered = one_pass  # once, after the optimizer step; DDP's all-reduce comes to the same
    if stage == 3:  # for each forward and each backward, but for what stays between the two
        stays = root + block * (config.strategy == "zero3")
        gathered = MICRO_BATCHES * (2 * one_pass - share(shards) * stays)
    replicated = 2 * share(replicas) * piece * (MICRO_BATCHES if config.sync == "every" else 1)
    # A block has four exchanges of activations: two each way for TP, and likewise for EP.
    activations = 4 * shape.layers * MICRO_BATCHES * (4 * shape.seq_len * dim)
    exchanged = activations * (2 * share(tp) + shape.top_k * share(ep))
    sent = gathered + scattered + replicated + exchanged
    return held | {"sent": sent, "reduce-scatter": scattered}


def measure_recompute(mode: str) -> dict[str, int]:
    from torch.utils.flop_counter import FlopCounterMode

    model = Transformer(ModelConfig())
    parallel.apply_recompute(model, mode)
    tokens = torch.zeros(8, 64, dtype=torch.long)
    with FlopCounterMode(display=False) as counter:
        with measure.Allocations() as made:
            loss = model(tokens)[0].sum()
        saved = made.live()
        loss.backward()
    return {"saved_bytes": saved, "flops": counter.get_total_flops()}


def show_compare(report: Report) -> str:
    rows = []
    for name, row in report["layouts"].items():
        measured, predicted = row["measured"], row["predicted"]
        held = [f"{measured[key] / 1e6:.1f}/{predicted[key] / 1e6:.1f}" for key in STATE]
        counts = [row["collectives"].get(kind, 0) or "-" for kind in measure.KINDS[:4]]
        sent = f"{measured['sent'] / 1e6:.1f}/{predicted['sent_by_backend'] / 1e6:.1f}"
        error = f"{row['gradient_error']:.0e}" + "!" * (not row["agrees"])
        rows.append([name, error, *held, *counts, sent, f"{predicted['sent'] / 1e6:.1f}"])
    header = ["layout", "error", "params", "grads", "optimizer", "AG", "RS", "AR", "A2A"]
    plain = report["recompute"]["none"]["flops"]
    modes = [
        [mode, readable(row["saved_bytes"]), f"{row['flops'] / plain - 1:.0%}"]
        for mode, row in report["recompute"].items()
    ]
    notes = [
        "error: the worst relative error of a parameter's gradient, against one plain process.",
        "AG, RS, AR, A2A: all-gathers, reduce-scatters, all-reduces, all-to-alls in the step.",
    ]
    if report["backend"] == "gloo":
        notes += ["ideal: sent, if gloo's reduce-scatter were not a whole all-reduce inside."]
        notes += ["zero1 to zero3 avoid that by building theirs from an all-to-all."]
    if report["ranks"] % 2:
        notes += ["The hsdp, tp and ep rows need an even number of ranks."]
    else:
        notes += [
            "hsdp has 2 replicas, tp and ep are on top of fsdp2, and ep's model has 4 experts."
        ]
    title = (
        f"One step of {MICRO_BATCHES} micro-batches on {report['ranks']} ranks over "
        f"{report['backend']}. MB per rank, measured/predicted."
    )
    recompute = table(["recompute", "saved activations", "extra FLOPs"], modes)
    return "\n\n".join(
        [title, table([*header, "sent", "ideal"], rows), "\n".join(notes), recompute]
    )


# Trace


def axes_of(meshes: parallel.Meshes) -> dict[dist.ProcessGroup, str]:
    names = {meshes.batch_group: "batch"}
    for mesh in filter(None, (meshes.expert_data, meshes.ep, meshes.tp, meshes.data)):
        names |= {mesh.get_group(name): name for name in mesh.mesh_dim_names or ()}
    return names


def trace(config: flags.Config, where: torch.device) -> list[Report]:
    """What this rank does in one step: each block's forward and backward, and each collective."""
    corpus = data.load_corpus(config.data, config.seq_len, config.vocab_size)
    job = train.build_job(config, where)
    for step in (1, 2):  # wrappers settle their order and their buckets in the first two
        job.step(step, corpus.batch(step, config.batch_size, config.seed))
    log = measure.Collectives(axes_of(job.meshes))
    events: list[Report] = []

    def note(kind: str, **details: Any) -> None:
        events.extend([*map(asdict, log.events), {"kind": kind, **details}])
        log.events.clear()

    def announce(block: nn.Module, index: int) -> None:
        forward = block.forward  # inside the wrappers' hooks, so their gathers come before

        def announced(x: Tensor) -> Any:
            note("forward", block=index)
            y, *routing = forward(x)
            y.register_hook(lambda _: note("backward", block=index))
            return y.clone(), *routing

        block.forward = announced

    for index, block in enumerate(parallel.find_blocks(job.model, Block)):
        announce(block, index)
    job.model.register_forward_pre_hook(lambda *_: note("micro-batch"), prepend=True)
    job.optimizer.register_step_pre_hook(lambda *_: note("optimizer step"))
    with log:
        job.step(3, corpus.batch(3, config.batch_size, config.seed))
    return events + [asdict(event) for event in log.events]


def show_trace(events: list[Report]) -> str:
    lines, micro_batch = [], 0
    for event in events:
        kind = event["kind"]
        if "axis" in event:
            axis = f"{event['axis']} ({event['ranks']} ranks)"
            lines.append(f"{'':24}{kind:<16}{axis:<26}{readable(event['size']):>9}")
        elif "block" in event:
            lines.append(f"  {kind:<9}layers.{event['block']}")
        else:
            micro_batch += 1
            lines.append(f"{kind} {micro_batch}" if kind == "micro-batch" else kind)
    return "\n".join(lines)


# Plan

# Bytes for each parameter: weight, gradient, optimizer state, and a gathered weight in stage 3.
ACCOUNTING = {"paper": (2, 2, 12, 2), "shardbook": (4, 4, 8, 2)}


def plan(params: float, ranks: int, accounting: str = "paper") -> dict[str, dict[str, float]]:
    """Bytes on each rank, and bytes that it sends in a step of one micro-batch."""
    *sizes, gathered = ACCOUNTING[accounting]
    weight, gradient, _ = sizes
    memory, traffic = {}, {}
    for stage, name in enumerate(("ddp", "zero1", "zero2", "zero3")):
        memory[name] = params * (sum(sizes[: 3 - stage]) + sum(sizes[3 - stage :]) / ranks)
        traffic[name] = (
            params * share(ranks) * (gradient + (2 * gathered if stage == 3 else weight))
        )
    return {"memory": memory, "traffic": traffic}


def show_plan(params: float, ranks: int) -> str:
    plans = [plan(params, ranks, accounting) for accounting in ACCOUNTING]
    columns = [one[what] for one in plans for what in ("memory", "traffic")]
    rows = [[name, *(readable(column[name]) for column in columns)] for name in columns[0]]
    header = ["", "paper: holds", "sends", "shardbook: holds", "sends"]
    return (
        f"{params:,.0f} parameters on {ranks:,} ranks. Model state and a step's traffic, per rank."
        f"\n\n{table(header, rows)}\n\n"
        "paper: the ZeRO paper's 2 + 2 + 12 bytes (16-bit weight, gradient; fp32 copy, Adam).\n"
        "shardbook: 4 + 4 + 8 bytes, all fp32, with zero3 gathering in 16 bits.\n"
        "Activations, gathered blocks and buffers come on top: see dry-run."
    )


# Dry run


def dry_run(config: flags.Config, ranks: int) -> Report:
    """Steps rank 0 of `ranks` on tensors with no storage and collectives that send nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore  # no public name

    if config.strategy != "fsdp2" or config.compile or config.offload:
        raise ValueError("a dry run is of --strategy fsdp2, without --compile and --offload")
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    try:
        return step_on_fake_tensors(config)
    finally:
        dist.destroy_process_group()


def step_on_fake_tensors(config: flags.Config) -> Report:
    from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode  # no public names
    from torch.distributed._tools.fsdp2_mem_tracker import FSDPMemTracker

    job = train.build_job(config, torch.device("cpu"), materialize=lambda model: None)
    mine = math.ceil(config.batch_size / job.meshes.batch_group.size())  # as the busiest rank
    size = min(config.micro_batch_size or mine, mine)
    rounds = math.ceil(mine / size)
    choices = size * config.seq_len * config.top_k // (config.tp if config.sequence_parallel else 1)
    even_routing = [(choices + expert) // config.experts for expert in range(config.experts)]

    def passes(count: int, after_each: Callable[[], None]) -> None:
        for index in range(count):
            with accumulate.gradient_sync(job.model, None, config.sync, is_last=index == count - 1):
                tokens = torch.zeros(size, config.seq_len, dtype=torch.long)
                train.summed_cross_entropy(job.forward(tokens)[0], tokens).backward()
            after_each()

    # Fake tensors have no values, so where the model reads its token counts it is told even ones.
    with (
        FakeTensorMode(allow_non_fake_inputs=True),
        patch.object(FakeTensor, "tolist", lambda _: even_routing),
    ):
        job.model.to_empty(device="cpu")
        optimizer = train.build_optimizer(config, job.model, torch.optim.AdamW, fused=True)
        # The first update makes the optimizer's state. Later ones allocate and send nothing.
        passes(1, lambda: None)
        optimizer.step()
        optimizer.zero_grad()
        tracker = FSDPMemTracker(job.model, optimizer)
        with tracker, measure.Collectives(axes_of(job.meshes)) as log:
            passes(rounds, tracker.reset_mod_stats)

    peak = tracker.get_tracker_snapshot("peak")[torch.device("cpu")]
    sent: dict[str, float] = defaultdict(float)
    for event in log.events:
        sent[f"{event.kind} over {event.axis}"] += event.sent
    return {
        "parameters": job.parameter_count,
        "ranks": device.world_size(),
        "micro_batches": [rounds, size, config.seq_len],
        "dtype": str(job.dtype).removeprefix("torch."),
        "peak": {getattr(kind, "value", kind).lower(): size for kind, size in peak.items() if size},
        "sent": dict(sent) | {"total": log.sent()},
    }


def show_dry_run(report: Report) -> str:
    rounds, size, length = report["micro_batches"]
    parts = [
        f"{report['parameters']:,} parameters in {report['dtype']}, as one rank of "
        f"{report['ranks']:,}. Micro-batches: {rounds} of {size} x {length} tokens."
    ]
    for title, key in (("memory at its peak", "peak"), ("sent in a step", "sent")):
        parts.append(table([title, ""], [[name, readable(n)] for name, n in report[key].items()]))
    parts.append(
        "Left out: the allocator's slack, the backend's buffers, kernel workspaces, uneven\n"
        "routing and time. Operators are the CPU's, and a GPU's may save different tensors."
    )
    return "\n\n".join(parts)


def parse(argv: Sequence[str]) -> argparse.Namespace:
    def positive(text: str) -> float:
        if not 1 <= float(text) < math.inf:
            raise ValueError
        return float(text)

    parser = flags.Parser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    choices = parser.add_subparsers(dest="command")
    names = ("compare", "trace", "plan", "dry-run")
    commands = {name: choices.add_parser(name, allow_abbrev=False) for name in names}
    for name, command in commands.items():
        command.add_argument("--json", action="store_true", help="print JSON, with sizes in bytes")
        if name in ("plan", "dry-run"):
            command.add_argument("--ranks", type=int, required=True, help="ranks in the job")
        if name in ("trace", "dry-run"):
            flags.add_flags(command)
    commands["compare"].add_argument("--device", choices=("cpu", "cuda", "npu"))
    commands["plan"].add_argument("--params", type=positive, required=True, help="such as 7.5e9")
    commands["plan"].add_argument(
        "--all", action="store_true", help="with --json: add traffic and shardbook's accounting"
    )
    is_bare = not argv or (argv[0].startswith("-") and argv[0] not in ("-h", "--help"))
    args = parser.parse_args(["compare", *argv] if is_bare else argv)
    if getattr(args, "ranks", 1) < 1:
        raise ValueError(f"--ranks must be at least 1, not {args.ranks}")
    return args


def run(args: argparse.Namespace) -> tuple[Any, Callable[[Any], str]]:
    """The command's report, and the function that turns it into text."""
    if args.command == "plan":
        plans = {name: plan(args.params, args.ranks, name) for name in ACCOUNTING}
        report = plans if args.all else plans["paper"]["memory"]
        return report, lambda _: show_plan(args.params, args.ranks)
    config = flags.from_namespace(args)
    if args.command == "dry-run":
        return dry_run(config, args.ranks), show_dry_run
    where = device.pick_device(config.device)
    with train.process_group(config, where):
        if args.command == "trace":
            return trace(config, where), show_trace
        return compare(where), show_compare


def main(argv: Sequence[str] | None = None) -> None:
    try:
        args = parse(sys.argv[1:] if argv is None else argv)
        report, show = run(args)
    except ValueError as error:
        train.refuse(error)
    if int(os.environ.get("RANK", 0)) == 0:
        print(json.dumps(report) if args.json else show(report), flush=True)
        rows = report["layouts"] if args.command == "compare" else {}
        if wrong := [name for name, row in rows.items() if not row["agrees"]]:
            train.refuse(f"these layouts disagree with one process: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
