"""Shows what each layout stores and sends, and estimates how long its step takes.

    torchrun --nproc-per-node 4 explain.py                      every layout, beside its formula
    torchrun --nproc-per-node 4 explain.py trace --replicas 2   one step, in order
    python explain.py plan --params 7.5e9 --ranks 64            ZeRO's formulas, for any size
    python explain.py dry-run --ranks 64 --dim 1024 --heads 8   one rank of a job you can't launch
    python explain.py time --ranks 8 --dim 1024 --heads 8       where a step's time goes on H100s
    python explain.py choose --ranks 8 --dim 1024 --heads 8     the fastest layouts that fit

The first two and `dry-run` run train.py's own code and measure it. The others are arithmetic, from
cost.py. Each takes --json. All but the first and `plan` take the flags of train.py.
"""

import argparse
import itertools
import json
import math
import os
import re
import shlex
import sys
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict, fields, replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from tqdm import tqdm

import accumulate
import cost
import data
import device
import measure
import parallel
import train
from chores import errors, flags, hf_config, reading, resuming, starting
from chores.report import cost_shape
from model import Block, Experts, ModelConfig, Transformer

Report = dict[str, Any]
STATE = ("parameters", "gradients", "optimizer")  # the parts of the model state
FLOAT = 4  # bytes
DEFAULT_DTYPE = "bfloat16"  # of the dry run and the estimates, as train.py chooses on a GPU
MAX_DRY_RUN_RANKS, MAX_DRY_RUN_MICRO_BATCHES = 2**20, 2**12
MICRO_BATCHES = 2  # on each rank, in the comparison

# Compare: one step in each layout, measured and predicted


def layouts(ranks: int) -> dict[str, Report]:
    """The rows of the comparison, each with its flags, as far as the ranks allow them."""
    names = ("ddp", "zero1", "zero2", "zero3", "fsdp1", "fsdp2")
    rows: dict[str, Report] = {name: {"strategy": name} for name in names}
    if ranks % 2 == 0:
        for sync in ("every", "replicas-last", "last"):
            rows[f"hsdp {sync}"] = {"replicas": 2, "grad_sync": sync}
        rows["tp 2"] = {"tp": 2}
        rows["tp 2 sequence"] = {"tp": 2, "sequence_parallel": True}
        multiple = 4 * ranks  # the expert shards must divide both widths, so we round them up
        dim, hidden = (multiple * math.ceil(width / multiple) for width in (256, 192))
        rows["ep 2"] = {"ep": 2, "experts": 4, "dim": dim, "hidden": hidden}
    return rows


def compare(where: torch.device) -> Report:
    torch.set_float32_matmul_precision("highest")  # a GPU's TF32 rounds more than the check allows
    ranks = device.world_size()
    base = flags.Config(dim=256, layers=2, seq_len=32, dtype="float32", clip=0, micro_batch_size=1)
    rows = {}
    # Each process group takes memory on a GPU, so rows with the same grid of ranks share a mesh.
    meshes: dict[tuple[int, ...], parallel.Meshes] = {}
    for name, changes in layouts(ranks).items():
        config = replace(base, **changes)
        config = replace(config, batch_size=MICRO_BATCHES * ranks // config.tp)
        degrees = (config.replicas, config.tp, config.ep, config.experts)
        job = train.build_job(config, where, meshes=meshes.get(degrees))
        meshes[degrees] = job.meshes
        rows[name] = measure_layout(job)
    recompute = {}
    if device.is_main():  # recompute sends nothing, so one rank can measure it
        recompute = {mode: measure_recompute(mode) for mode in flags.RECOMPUTE}
    return {"ranks": ranks, "backend": dist.get_backend(), "layouts": rows, "recompute": recompute}


def measure_layout(job: train.Job) -> Report:
    """Checks the gradients in a first step, and measures memory and traffic in a second."""
    config = job.config
    batch = data.load_corpus(None, config.seq_len).batch(1, config.batch_size, seed=0)
    errors = gradient_errors(job, batch)

    mine: dict[str, float] = {}
    job.optimizer.register_step_post_hook(  # at this moment, all three parts of the state exist
        lambda *_: mine.update(measure.model_state(job.model, job.optimizer))
    )

    def written_so_far() -> int | None:
        device.barrier()
        return measure.bytes_written()

    before = written_so_far()
    with measure.Collectives() as log:
        job.step(2, batch)
    after = written_so_far()
    on_gloo = dist.get_backend() == "gloo"
    mine["sent"] = log.sent()  # what a ring would send for these collectives
    if on_gloo and before is not None and after is not None:
        mine["sent"] = after - before  # what really went through the sockets
    measured = {key: device.all_reduce(float(size), "mean").item() for key, size in mine.items()}

    predicted = predict(config, device.world_size())
    reduce_scattered = predicted.pop("reduce-scatter")
    predicted["sent_by_backend"] = predicted["sent"]
    if on_gloo and config.strategy in ("fsdp1", "fsdp2"):
        # gloo carries out a reduce-scatter as an all-reduce, so it sends those bytes twice.
        predicted["sent_by_backend"] += reduce_scattered
    return errors | {"measured": measured, "predicted": predicted, "collectives": log.counts()}


def gradient_errors(job: train.Job, batch: dict[str, Tensor]) -> Report:
    """Takes the job's first step, and compares its gradients with those of a plain model."""
    shape, seed = job.config.shape, job.config.seed
    plain, materialize = device.deferred(lambda: Transformer(shape), job.device, seed=seed)
    materialize(plain)
    logits, routing = plain(batch["inputs"].to(job.device))
    loss = F.cross_entropy(logits.flatten(0, 1), batch["labels"].to(job.device).flatten())
    balance = job.config.balance * routing.imbalance.mean() if routing else 0
    (loss + balance).backward()

    errors: dict[str, float] = {}
    hook = job.optimizer.register_step_pre_hook(  # the step will clear the gradients
        lambda *_: errors.update(measure.compare_gradients(job.model, plain))
    )
    job.step(1, batch)
    hook.remove()
    worst = max(errors.values(), default=math.inf)  # a step with a NaN in it is skipped
    return {"gradient_error": worst, "agrees": worst <= 1e-5}


def predict(config: flags.Config, ranks: int) -> dict[str, float]:
    """Bytes that one rank holds and sends in the comparison, from the sizes alone."""
    shape, layout = config.shape, cost_layout(config, ranks)
    # cost.py has the formulas for a dense model. A mixture is one too, with its experts on top, if
    # we take each router for an MLP with about as many weights.
    hidden = max(1, shape.experts // 3) if shape.experts else shape.hidden
    sizes = cost_shape(replace(shape, experts=0, hidden=hidden))
    held, traffic = cost.state_of(sizes, layout), cost.traffic(sizes, layout)
    sent = traffic["total"]
    reduce_scatters = sum(size for name, size in traffic.items() if "reduce-scatter" in name)

    if config.strategy == "zero3":  # unlike FSDP, it keeps the last block unsharded after forward
        block, _ = cost.block_and_root(sizes, layout)
        sent -= MICRO_BATCHES * cost.share(ranks) * FLOAT * block
    if shape.experts:
        # This rank's experts are a second model under FSDP, which has fewer ranks to shard over.
        experts = shape.layers * shape.experts * 3 * shape.dim * shape.hidden / config.ep
        shards = ranks // config.replicas // config.ep
        for part, size in cost.model_state(experts, shards, zero_stage=3).items():
            held[part] += size
        one_pass = MICRO_BATCHES * cost.share(shards) * FLOAT * experts
        # A block also sends its tokens to their experts and back, in forward and in backward.
        tokens = MICRO_BATCHES * shape.layers * shape.top_k * shape.seq_len
        sent += 3 * one_pass + 4 * cost.share(config.ep) * tokens * FLOAT * shape.dim
        reduce_scatters += one_pass
    return held | {"sent": sent, "reduce-scatter": reduce_scatters}


def measure_recompute(mode: str) -> dict[str, int]:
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
    title = (
        f"One step of {MICRO_BATCHES} micro-batches, for a model of 2 wide blocks, on "
        f"{report['ranks']} ranks over {report['backend']}.\n"
        "Sizes are MB per rank, measured/predicted."
    )
    header = ["layout", "error", "weights", "grads", "optimizer", "AG", "RS", "AR", "A2A"]
    header += ["sent", "ideal"]
    rows = []
    for name, row in report["layouts"].items():
        measured, predicted = row["measured"], row["predicted"]
        error = f"{row['gradient_error']:.0e}{'' if row['agrees'] else '!'}"
        held = [f"{measured[key] / 1e6:.1f}/{predicted[key] / 1e6:.1f}" for key in STATE]
        counts = [row["collectives"].get(kind, "-") for kind in measure.KINDS[:4]]
        sent = f"{measured['sent'] / 1e6:.1f}/{predicted['sent_by_backend'] / 1e6:.1f}"
        rows.append([name, error, *held, *counts, sent, f"{predicted['sent'] / 1e6:.1f}"])

    notes = [
        "error: the worst relative error of a parameter's gradient, against one plain process.",
        "weights, grads, optimizer: what a rank holds at the update.",
        "AG, RS, AR, A2A: all-gathers, reduce-scatters, all-reduces, all-to-alls, bar tiny ones.",
    ]
    if report["backend"] == "gloo":
        notes.append("ideal: without gloo's waste. Its reduce-scatter sends every byte twice.")
        notes.append("  zero1 to zero3 avoid that, by building theirs from an all-to-all.")
    else:
        notes.append("sent: ideal too, as it is worked out from the collectives that ran.")
    if report["ranks"] % 2 == 0:
        notes.append("hsdp: fsdp2 with 2 replicas, in each mode of --grad-sync.")
        notes.append('  "last" sends least, but holds full gradients until the last micro-batch.')
        notes.append("tp, ep: fsdp2 with tensor, sequence or expert parallelism (of 4 experts).")
    else:
        notes.append("The hsdp, tp and ep rows need an even number of ranks.")

    plain_flops = report["recompute"]["none"]["flops"]
    modes = [
        [mode, readable(row["saved_bytes"]), f"{row['flops'] / plain_flops - 1:.0%}"]
        for mode, row in report["recompute"].items()
    ]
    recompute = table(["recompute", "saved activations", "extra FLOPs"], modes)
    return "\n\n".join([title, table(header, rows), "\n".join(notes), recompute])


# Trace: the events of one step, in order


def trace(config: flags.Config, where: torch.device) -> list[Report]:
    """What this rank does in one step: each block's forward and backward, and each collective."""
    corpus = reading.read_data(config)
    job = train.build_job(config, where)
    for step in (1, 2):  # wrappers settle their order and their buckets in the first two
        job.step(step, corpus.batch(step, config.batch_size, config.seed))
    log = measure.Collectives(axes_of(job.meshes))
    events: list[Report] = []

    def note(kind: str, **details: Any) -> None:
        """Adds an event of ours, after the collectives that have run since the last one."""
        events.extend(asdict(collective) for collective in log.events)
        log.events.clear()
        events.append({"kind": kind, **details})

    def announce(block: nn.Module, index: int) -> None:
        # We wrap `forward`, which runs inside FSDP's hooks, so a block's all-gather shows first.
        forward = block.forward

        def announced(x: Tensor) -> Any:
            note("forward", block=index)
            output = forward(x)
            y, *routing = [output] if isinstance(output, Tensor) else output
            y.register_hook(lambda _: note("backward", block=index))
            y = y.clone()  # FSDP hooks the clone, so its hook runs before ours
            return (y, *routing) if routing else y

        block.forward = announced

    for index, block in enumerate(parallel.find_blocks(job.model, Block)):
        announce(block, index)
    job.model.register_forward_pre_hook(lambda *_: note("micro-batch"), prepend=True)
    job.optimizer.register_step_pre_hook(lambda *_: note("optimizer step"))
    with log:
        job.step(3, corpus.batch(3, config.batch_size, config.seed))
    events += [asdict(event) for event in log.events]
    if not config.shards_weights:  # the ranks differ only in their data
        return [event | {"axis": "data"} if "axis" in event else event for event in events]
    return events


def axes_of(meshes: parallel.Meshes) -> dict[dist.ProcessGroup, str]:
    """A name for each group of ranks. Where two axes are the same group, the later name wins."""
    names = {meshes.batch_group: "data"}
    for mesh in (meshes.expert_data, meshes.ep, meshes.tp, meshes.data):
        if mesh is not None:
            names |= {mesh.get_group(name): name for name in mesh.mesh_dim_names or ()}
    return names


def show_trace(events: list[Report]) -> str:
    columns = "{:22}{:16}{:18}{:>7}"
    lines = [
        "One step on rank 0, in order. Sizes are in kB, and are of the full tensor: the result of",
        "an all-gather, or this rank's input to any other collective. Those under 1 kB are mostly",
        "bookkeeping: the token counts, then the loss, then the gradient's norm.",
        "",
        columns.format("", "collective", "over (ranks)", "kB"),
    ]
    micro_batch = 0
    for event in events:
        kind = event["kind"]
        if kind in measure.KINDS:
            axis = f"{event['axis']} ({event['ranks']})"
            size = f"{event['size'] / 1000:,.0f}" if event["size"] >= 1000 else "<1"
            lines.append(columns.format("", kind, axis, size))
        elif kind == "micro-batch":
            micro_batch += 1
            lines.append(f"micro-batch {micro_batch}")
        elif "block" in event:
            lines.append(f"  {kind:<9}layers.{event['block']}")
        else:
            lines.append(kind)

    carried = {(e["kind"], e["carried_as"]) for e in events if e.get("carried_as")}
    lines.append("")
    for kind, carrier in sorted(carried):
        lines.append(f"On gloo, each {kind} here is carried out as an {carrier}.")
    return "\n".join(lines).rstrip()


# Plan: the ZeRO paper's formulas, for any size

# Bytes for each parameter: its weight, its gradient, its optimizer state, and its weight as stage 3
# all-gathers it. The paper trains in 16 bits, and counts an fp32 copy as optimizer state.
ACCOUNTING = {"paper": (2, 2, 12, 2), "shardbook": (4, 4, 8, 2)}


def plan(params: float, ranks: int, accounting: str = "paper") -> dict[str, dict[str, float]]:
    """Bytes on each rank, and bytes that it sends in a step of one micro-batch."""
    weight, gradient, optimizer, gathered = ACCOUNTING[accounting]
    memory = {
        name: sum(cost.model_state(1, ranks, stage, (weight, gradient, optimizer)).values())
        for stage, name in enumerate(("ddp", "zero1", "zero2", "zero3"))
    }
    # Each reduce-scatters the gradients once. Stage 3 all-gathers twice, and the others once.
    traffic = dict.fromkeys(memory, gradient + weight) | {"zero3": gradient + 2 * gathered}
    return {
        "memory": {name: params * size for name, size in memory.items()},
        "traffic": {name: params * cost.share(ranks) * size for name, size in traffic.items()},
    }


def show_plan(params: float, ranks: int) -> str:
    columns = []
    for accounting in ACCOUNTING:
        one = plan(params, ranks, accounting)
        columns += [one["memory"], one["traffic"]]
    rows = [[name, *(readable(column[name]) for column in columns)] for name in columns[0]]
    header = ["", "paper: holds", "sends", "shardbook: holds", "sends"]
    return (
        f"{params:,.0f} parameters on {ranks:,} ranks. Model state and ideal traffic, per rank."
        f"\n\n{table(header, rows)}\n\n"
        "paper: the ZeRO paper's 2 + 2 + 12 bytes (16-bit weight, gradient; fp32 copy, Adam).\n"
        "shardbook: the lessons' 4 + 4 + 8 bytes in fp32, but computing in 16 bits. zero3 then\n"
        "  all-gathers in 16 bits and sends 2 + 2 + 4 bytes, no more than the others' 4 + 4.\n"
        "Activations, unsharded blocks and buffers come on top: see dry-run."
    )


# Dry run: one rank of a large job, with no memory and no network


def dry_run(config: flags.Config, ranks: int) -> Report:
    """Steps rank 0 of `ranks` on tensors with no storage and collectives that send nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore  # no public name

    if config.strategy != "fsdp2" or config.compile or config.offload:
        raise ValueError("a dry run is of --strategy fsdp2, without --compile and --offload")
    if ranks > MAX_DRY_RUN_RANKS:
        raise ValueError(f"a dry run takes at most {MAX_DRY_RUN_RANKS:,} --ranks, so use plan")
    if config.micro_batches(ranks)[0] > MAX_DRY_RUN_MICRO_BATCHES:
        most = f"{MAX_DRY_RUN_MICRO_BATCHES:,} micro-batches"
        raise ValueError(f"a dry run takes at most {most}, so lower --batch-size")
    config = replace(config, dtype=config.dtype or DEFAULT_DTYPE)
    # A large model takes minutes. We count each block's forward and backward, in each micro-batch
    # of the step, and in one more that comes first to warm up.
    passes = 2 * config.layers * (1 + config.micro_batches(ranks)[0])
    progress = tqdm(desc="dry run", total=passes, unit="pass", leave=False, mininterval=1)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    try:
        # Fake tensors have a grouped matmul only in bf16, as a GPU does.
        forward = Experts.forward if config.dtype == "bfloat16" else Experts.one_by_one
        with patch.object(Experts, "forward", forward), norms_as_on_a_gpu(), progress:
            report = step_on_fake_tensors(config, progress)
    finally:
        dist.destroy_process_group()
    return report | beside_the_estimate(config, ranks, report["peak"]["total"])


def norms_as_on_a_gpu() -> AbstractContextManager:
    """A CPU's RMSNorm keeps two fp32 tensors for backward, and a GPU's keeps only its input.

    Under recompute, any function keeps only its input. So we put each norm under recompute.
    """
    return patch.object(F, "rms_norm", partial(checkpoint, F.rms_norm, use_reentrant=False))


def count_passes(model: nn.Module, progress: tqdm) -> None:
    """Moves the progress bar on at each block's forward, and again at its backward."""

    def after_forward(_block: nn.Module, _inputs: Any, output: Any) -> None:
        progress.update()
        x = output if isinstance(output, Tensor) else output[0]  # experts add their routing
        x.register_hook(before_backward)  # it runs when this output has its gradient

    def before_backward(_gradient: Tensor) -> None:
        progress.update()

    for block in parallel.find_blocks(model, Block):
        block.register_forward_hook(after_forward)


def job_with_no_memory(config: flags.Config) -> train.Job:
    """train.py's job, with a model that is sharded but stays on the meta device."""
    flags.check_layout(config, device.world_size(), "cpu")
    with torch.device("meta"):
        model = Transformer(config.shape)
    return train.job_from_meta_model(config, torch.device("cpu"), model, materialize=lambda _: None)


def step_on_fake_tensors(config: flags.Config, progress: tqdm) -> Report:
    from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode  # no public names
    from torch.distributed._tools.fsdp2_mem_tracker import FSDPMemTracker

    job = job_with_no_memory(config)
    count_passes(job.model, progress)
    rounds, size = config.micro_batches(device.world_size())
    sync = train.sync_mode(config)
    choices = size * config.seq_len * config.top_k  # (token, expert) pairs in a micro-batch
    if config.sequence_parallel:
        choices //= config.tp

    def even_split(counts: Tensor) -> list[int]:
        return [(choices + index) // len(counts) for index in range(len(counts))]

    def run_micro_batches(count: int, after_each: Callable[[], None]) -> None:
        for index in range(count):
            with accumulate.gradient_sync(job.model, None, sync, is_last=index == count - 1):
                tokens = torch.zeros(size, config.seq_len, dtype=torch.long)
                job.summed_loss({"inputs": tokens, "labels": tokens}).backward()
            after_each()

    # Fake tensors have no values, so we answer for `counts.tolist()` in the model.
    with FakeTensorMode(allow_non_fake_inputs=True), patch.object(FakeTensor, "tolist", even_split):
        job.model.to_empty(device="cpu")
        optimizer = train.build_optimizer(config, job.model, torch.optim.AdamW, fused=True)
        # The first update makes the optimizer's state. Later ones allocate and send nothing.
        run_micro_batches(1, lambda: None)
        optimizer.step()
        optimizer.zero_grad()
        tracker = FSDPMemTracker(job.model, optimizer)
        with tracker, measure.Collectives(axes_of(job.meshes)) as log:
            run_micro_batches(rounds, tracker.reset_mod_stats)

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


def beside_the_estimate(config: flags.Config, ranks: int, peak: float) -> Report:
    """The peak that `time` gives for the same flags and, if it is over 10% off, the reason."""
    if config.experts:
        return {"estimate": None, "note": "`explain.py time` has no estimate for experts."}
    shape, layout = shape_and_layout(config, ranks)
    estimate = cost.estimate(shape, layout, cost.CLUSTERS["h100"]).memory["total"]
    note = (
        f"`explain.py time` estimates {readable(estimate)}, or {estimate / peak:.0%} of this peak."
    )
    if abs(estimate / peak - 1) > 0.1:
        left_out = ["the tensors that live only within one block's forward or backward"]
        if config.forward_prefetch or config.backward_prefetch > 1:
            left_out.append("the weights that prefetch all-gathers early")
        if config.dropout:
            left_out.append("dropout's masks")
        note += (
            f" Its formula has only a rough term, or none, for {', and for '.join(left_out)}."
            " The dry run follows every tensor, so go by the dry run."
        )
    return {"estimate": estimate, "note": note}


def show_dry_run(report: Report) -> str:
    rounds, size, length = report["micro_batches"]
    parts = [
        f"{report['parameters']:,} parameters in {report['dtype']}, as one rank of "
        f"{report['ranks']:,}. Micro-batches: {rounds} of {size} x {length} tokens."
    ]
    for title, key in (("memory at its peak", "peak"), ("ideally sent in a step", "sent")):
        parts.append(table([title, ""], [[name, readable(n)] for name, n in report[key].items()]))
    parts.append(textwrap.fill(report["note"], 100))
    parts.append(
        "Left out: the allocator's slack, the backend's buffers, kernel workspaces, uneven\n"
        "routing and time. Operators are the CPU's, but the norms keep what a GPU's do."
    )
    return "\n\n".join(parts)


# Time: where a step's seconds go, by cost.py

ACCURACY = (
    "This is an estimate. On 209 published FSDP runs that it was not fitted to, its median error "
    "was 9%, as scripts/score_cost.py shows. Those runs were MosaicML's, not ours: train.py fuses "
    "few kernels, and took 1.2 times its estimate on one H100. The memory is model.py's, and a "
    "fused trainer needs less."
)
ZERO_STAGES = {"single": 0, "ddp": 0, "zero1": 1, "zero2": 2, "zero3": 3, "fsdp2": 3}
USABLE = 0.9  # of a device's memory. The rest is for the allocator's slack and NCCL's buffers.


def estimate_for(config: flags.Config, args: argparse.Namespace, cluster: cost.Cluster) -> Report:
    """cost.py's estimate for train.py's flags, with the useful computation told from the rest."""
    ranks, tokens = args.ranks, args.tokens
    shape, layout = shape_and_layout(config, ranks, args.head_dim)
    estimate = cost.estimate(shape, layout, cluster)
    once = cost.estimate(shape, replace(layout, recompute="none"), cluster).computation
    useful = once * config.batch_size * config.tp / ranks / layout.sequences
    losses = {
        "recompute": estimate.computation - once,
        "masked sequences": once - useful,  # on ranks that the batch has left short
        "launching kernels": estimate.idle,
    }
    losses |= {f"collectives over {axis}": time for axis, time in estimate.exposed.items()}
    losses = {name: time for name, time in losses.items() if time > 1e-9 * estimate.seconds}
    large = [name for name, time in losses.items() if time >= 0.05 * estimate.seconds]
    return asdict(estimate) | {
        "parts": {"computation": useful} | losses,
        "bottleneck": max(large, key=lambda name: losses[name], default="computation"),
        "fits": estimate.memory["total"] <= USABLE * cluster.memory,
        "usable_memory": USABLE * cluster.memory,
        "days": tokens / (estimate.tokens_per_second * ranks) / 86_400 if tokens else None,
        "ranks": ranks,
        "micro_batches": layout.micro_batches,
    }


def shape_and_layout(
    config: flags.Config, ranks: int, head_dim: int = 0
) -> tuple[cost.Shape, cost.Layout]:
    if config.strategy == "fsdp1" or config.compile or config.offload:
        raise ValueError("there is no estimate for --strategy fsdp1, --compile or --offload")
    flags.check_layout(config, ranks, "cuda")
    return cost_shape(config.shape, head_dim), cost_layout(config, ranks)


def cost_layout(config: flags.Config, ranks: int) -> cost.Layout:
    return cost.Layout(
        ranks=ranks,
        batch_size=config.batch_size,
        zero_stage=ZERO_STAGES.get(config.strategy, 3),
        tp=config.tp,
        micro_batch_size=config.micro_batch_size,
        replicas=config.replicas,
        recompute="full" if config.recompute == "reentrant" else config.recompute,
        sequence_parallel=config.sequence_parallel,
        grad_sync=train.sync_mode(config),
        reshard_after_forward=config.reshard_after_forward,
        dtype=config.dtype or DEFAULT_DTYPE,
        reduce_dtype=config.reduce_dtype,
    )


def read_cluster(name: str) -> cost.Cluster:
    if name.lower() in cost.CLUSTERS:
        return cost.CLUSTERS[name.lower()]
    if not Path(name).exists():
        known = ", ".join(cost.CLUSTERS)
        raise ValueError(f"there is no cluster {name}, so take one of {known}, or a JSON file")
    try:
        given = dict(json.loads(Path(name).read_bytes()))
        like = asdict(cost.CLUSTERS[given.pop("like")]) if "like" in given else {}
        cluster = cost.Cluster(**like | given)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"{name} must be JSON with the fields of cost.Cluster, or with some of them and a "
            f'"like" that is one of {", ".join(cost.CLUSTERS)} ({error})'
        ) from None
    for key, value in given.items():
        if re.search("flops|memory|bandwidth", key) and value < 1e6:
            raise ValueError(f"{name} has {key} {value}, so give it in bytes or FLOPs, as in 25e9")
    return cluster


def context(configs: list[flags.Config], args: argparse.Namespace, cluster: cost.Cluster) -> Report:
    """What these estimates are of, and how far to trust them."""
    shape, per_node = cost_shape(configs[0].shape, args.head_dim), cluster.ranks_per_node
    block, root = cost.block_and_root(shape, cost.Layout(ranks=1, batch_size=1))
    notes = [ACCURACY]
    if args.head_dim:
        notes.append("train.py can't build this model, as it has no --head-dim.")
    if args.ranks > per_node and any(per_node % config.tp for config in configs):
        notes.append("It is weak where tp spans nodes: such runs have taken 4 times as long.")
    if args.ranks > 512:
        notes.append("It is weak beyond 512 ranks, which is the size of the largest of those runs.")
    if shape.seq_len >= 16_384:
        notes.append("With sequences this long, it was a third too fast on H100s, at the median.")
    if cluster not in (cost.CLUSTERS["h100"], cost.CLUSTERS["a100"]):
        notes.append(f"It is less sure for {args.cluster}, which none of those runs used.")
    return {
        "job": f"{shape.layers * block + root:,.0f} parameters, in steps of "
        f"{configs[0].batch_size:,} x {shape.seq_len:,} tokens",
        "cluster": f"{args.ranks:,} x {args.cluster}, in nodes of {per_node:g} with "
        f"{readable(cluster.network_bandwidth)}/s of network each",
        "notes": notes,
    }


def show_time(found: Report) -> str:
    seconds, peak = found["seconds"], found["memory"]["total"]
    parts = found["parts"] | {"total": seconds}
    rows = [[name, f"{time:.3f}", f"{time / seconds:.0%}"] for name, time in parts.items()]
    each, everyone = found["tokens_per_second"], found["tokens_per_second"] * found["ranks"]
    verdict = "fits in" if found["fits"] else "DOES NOT FIT in"
    summary = [
        f"speed   {each:,.0f} tokens/s a rank, {everyone:,.0f} in all, MFU {found['mfu']:.0%}",
        f"memory  {readable(peak)} at the peak, which {verdict} the usable "
        f"{readable(found['usable_memory'])}",
    ]
    if found["days"]:
        summary.append(f"days    {found['days']:,.1f}")
    title = (
        f"{found['job']},\non {found['cluster']}.\nMicro-batches: {found['micro_batches']}. "
        "A collective counts only for the time that nothing hides."
    )
    paragraphs = [title, table(["", "seconds", ""], rows), "\n".join(summary)]
    return "\n\n".join([*paragraphs, textwrap.fill(" ".join(found["notes"]), 100)])


# Choose: the same estimate, for every layout

LAYOUT_FLAGS = ["strategy", "replicas", "tp", "sequence_parallel", "micro_batch_size", "recompute"]
LAYOUT_FLAGS += ["grad_sync", "reshard_after_forward"]  # we try only the defaults of these two


def choose(config: flags.Config, given: Report, args: argparse.Namespace) -> Report:
    """The five fastest kinds of layout that fit. A layout flag that the user gave is kept."""
    cluster = read_cluster(args.cluster)
    if args.ranks > MAX_DRY_RUN_RANKS:
        raise ValueError(f"choose takes at most {MAX_DRY_RUN_RANKS:,} --ranks")
    shape_and_layout(config, args.ranks, args.head_dim)  # refuses what no choice of ours could mend

    def search(kept: Report) -> dict[flags.Config, Report]:
        found = {}
        for choice in candidates(config, args.ranks):
            with suppress(ValueError):  # train.py would refuse it
                if (one := replace(config, **choice | kept)) not in found:
                    found[one] = estimate_for(one, args, cluster)
        return found

    kept = {name: given[name] for name in LAYOUT_FLAGS if name in given}
    found = search(kept)
    fitting = [one for one in found if found[one]["fits"]]
    if not fitting:
        raise ValueError(too_large(search, kept))
    fitting.sort(key=lambda one: found[one]["seconds"] * (1 if one.recompute == "none" else 1.05))
    kinds: dict[tuple[str, int, bool], flags.Config] = {}
    for one in fitting:
        kinds.setdefault((one.strategy, one.tp, one.replicas > 1), one)
    best = sorted(kinds.values(), key=lambda one: found[one]["seconds"])[:5]
    if args.head_dim:
        given = given | {"head_dim": args.head_dim}
    for one in best:
        found[one] |= {"layout": spell(layout_of(one)), "flags": spell(layout_of(one) | given)}
    counts = {"tried": len(found), "fitting": len(fitting)}
    return counts | {"layouts": [found[one] for one in best]} | context(best, args, cluster)


def candidates(config: flags.Config, ranks: int) -> Iterator[Report]:
    def divisors(number: int) -> list[int]:
        return [one for one in range(1, number + 1) if number % one == 0]

    meshes = [(strategy, 1, 1) for strategy in ("ddp", "zero1", "zero2")]
    for tp in divisors(math.gcd(ranks, config.heads)):
        meshes += [("fsdp2", replicas, tp) for replicas in divisors(ranks // tp)]
    for (strategy, replicas, tp), recompute in itertools.product(meshes, flags.RECOMPUTE[:3]):
        sequences = math.ceil(config.batch_size * tp / ranks)
        for power in range(sequences.bit_length() + 1):  # micro-batches of up to 1, 2, 4 and so on
            size = math.ceil(sequences / math.ceil(sequences / 2**power))  # evened out
            splits_the_sequence = tp > 1 and config.seq_len % tp == 0
            values = (strategy, replicas, tp, splits_the_sequence, size, recompute, None, True)
            yield dict(zip(LAYOUT_FLAGS, values, strict=True))


def too_large(search: Callable[[Report], dict[flags.Config, Report]], kept: Report) -> str:
    """Blames the fewest of the user's layout flags or, if no layout at all fits, the job's size."""
    for count in range(1, len(kept) + 1):
        for dropped in itertools.combinations(kept.items(), count):
            found = search(dict(kept.items() - dropped))
            if any(one["fits"] for one in found.values()):
                return f"no layout fits with {spell(dict(dropped))}, so leave that out"

    found = search({})
    smallest = min(found, key=lambda one: found[one]["memory"]["total"])
    memory, usable = found[smallest]["memory"], found[smallest]["usable_memory"]
    causes = {
        "the model state, so add ranks": sum(memory[part] for part in STATE),
        "one sequence's activations and logits, so lower --seq-len": (
            memory.get("activations", 0) + memory.get("logits", 0)
        ),
        "unsharded weights, so make --dim, --hidden or --vocab-size smaller": memory["buffers"],
    }
    cause = max(causes, key=lambda name: causes[name])
    other = {name: value for name, value in kept.items() if value != getattr(smallest, name)}
    also = f", and leave out {spell(other)}" if other else ""
    return (
        f"no layout fits in the usable {readable(usable)}: the smallest "
        f"({spell(layout_of(smallest))}) needs {readable(memory['total'])}, "
        f"and {readable(causes[cause])} of that is {cause}{also}"
    )


def layout_of(config: flags.Config) -> Report:
    """Its strategy, and its other layout flags that are not at their defaults."""
    values = {name: getattr(config, name) for name in LAYOUT_FLAGS}
    changed = {name: one for name, one in values.items() if one != getattr(flags.Config, name)}
    return {"strategy": config.strategy} | changed


def spell(values: Report) -> str:
    words = []
    for name, value in values.items():
        if isinstance(value, bool):
            words.append(flags.spelling(name if value else f"no_{name}"))
        else:
            words += [flags.spelling(name), str(value)]
    return shlex.join(words)


def show_choose(found: Report) -> str:
    header = ["", "tokens/s a rank", "MFU", "memory", "days", "bottleneck", "its share"]
    rows, layouts = [], []
    for place, one in enumerate(found["layouts"], start=1):
        days = f"{one['days']:,.1f}" if one["days"] else "-"
        part = one["parts"][one["bottleneck"]] / one["seconds"]
        speed = [f"{one['tokens_per_second']:,.0f}", f"{one['mfu']:.0%}"]
        memory = readable(one["memory"]["total"])
        rows.append([place, *speed, memory, days, one["bottleneck"], f"{part:.0%}"])
        layouts.append(f"{place}  {one['layout']}")
    title = (
        f"{found['job']},\non {found['cluster']}.\n"
        f"{found['fitting']:,} of {found['tried']:,} layouts fit in "
        f"{readable(found['layouts'][0]['usable_memory'])}, which is {USABLE:.0%} of a device. "
        "These are the fastest, one for each\nstrategy and tp, with and without replicas."
    )
    advice = (
        "The bottleneck is the largest loss of time, or else computation if no loss reaches 5%.\n"
        "Recompute is chosen only to fit, or if the larger micro-batches that it allows gain 5%.\n"
        "Layouts within 5% of one another are a tie. To run the first, give train.py these flags.\n"
        "`explain.py time` takes them too, and shows all the losses."
    )
    first, notes = f"  {found['layouts'][0]['flags']}", textwrap.fill(" ".join(found["notes"]), 100)
    return "\n\n".join([title, "\n".join(layouts), table(header, rows), advice, first, notes])


# The command line

# The flags that change a command's answer. It accepts the rest of a train.py command too.
ESTIMATED = [*LAYOUT_FLAGS, *hf_config.SIZES, "tie_embeddings", "seq_len", "batch_size", "dtype"]
ESTIMATED += ["reduce_dtype", "resume"]
DRY_RUN = [*ESTIMATED, "experts", "top_k", "ep", "dropout", "forward_prefetch", "backward_prefetch"]


def parse(argv: Sequence[str]) -> argparse.Namespace:
    def positive(text: str) -> float:
        if not 1 <= float(text) < math.inf:
            raise ValueError
        return float(text)

    parser = flags.Parser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    choices = parser.add_subparsers(dest="command")
    names = ("compare", "trace", "plan", "dry-run", "time", "choose")
    commands = {name: choices.add_parser(name, allow_abbrev=False) for name in names}
    for name, command in commands.items():
        command.add_argument("--json", action="store_true", help="print JSON, with sizes in bytes")
        if name not in ("compare", "trace"):
            command.add_argument("--ranks", type=int, required=True, help="ranks in the job")
        if name in ("time", "choose"):
            known = f"{', '.join(cost.CLUSTERS)}, or a JSON file of cost.Cluster's fields"
            command.add_argument("--cluster", default="h100", help=f"{known} (default: h100)")
            command.add_argument(
                "--head-dim", type=int, default=0, help="width of a head (default: dim / heads)"
            )
            command.add_argument("--tokens", type=positive, help="to train on, such as 1e12")
        if name in ("dry-run", "time", "choose"):
            command.add_argument("--config", metavar="FILE", help="a Hugging Face config.json")
            shown = DRY_RUN if name == "dry-run" else ESTIMATED
            for field_name, flag in flags.add_flags(command).items():
                if field_name not in shown:
                    flag.help = argparse.SUPPRESS
    flags.add_flags(commands["trace"])
    commands["compare"].add_argument("--device", choices=("cpu", "cuda", "npu"))
    commands["plan"].add_argument("--params", type=positive, required=True, help="such as 7.5e9")
    commands["plan"].add_argument(
        "--all", action="store_true", help="with --json: add traffic and shardbook's accounting"
    )
    if not argv or (argv[0].startswith("-") and argv[0] not in ("-h", "--help")):
        argv = ["compare", *argv]
    if argv[0] in commands:  # its own parser knows which flags to suggest for a mistyped one
        args = commands[argv[0]].parse_args(argv[1:], argparse.Namespace(command=argv[0]))
    else:
        args = parser.parse_args(argv)  # prints the help, or names the commands
    if getattr(args, "ranks", 1) < 1:
        raise ValueError(f"--ranks must be at least 1, not {args.ranks}")
    return args


def with_model_config(args: argparse.Namespace, given: Report) -> Report:
    """Adds the model's flags from --config. Its `head_dim` goes to `args`, as train.py has none."""
    # The defaults are the toy's 16 x 64 tokens, for which any answer would be absurd.
    if "resume" not in given and not {"batch_size", "seq_len"} <= given.keys():
        raise ValueError(
            "a config.json doesn't say how large a step is, so give --batch-size and --seq-len"
        )
    seq_len, is_dry_run = given.get("seq_len", flags.Config.seq_len), args.command == "dry-run"
    model = hf_config.read_model_config(args.config, seq_len, allow_experts=is_dry_run)
    head_dim = model.pop("head_dim", 0)
    if head_dim and is_dry_run:
        raise ValueError(
            f"{args.config} has head_dim {head_dim}, and a dry run builds model.py, whose heads "
            "are dim / heads wide, so ask `explain.py time` for the memory"
        )
    if not is_dry_run:
        args.head_dim = args.head_dim or head_dim
    return model | given


def answer(args: argparse.Namespace) -> tuple[Any, Callable[[Any], str]]:
    """The command's report, and the function that turns it into text."""
    if args.command == "plan":
        plans = {name: plan(args.params, args.ranks, name) for name in ACCOUNTING}
        report = plans if args.all else plans["paper"]["memory"]
        return report, lambda _: show_plan(args.params, args.ranks)
    given = {one.name: getattr(args, one.name) for one in fields(flags.Config) if one.name in args}
    if getattr(args, "config", None) is not None:
        given = with_model_config(args, given)
    config, manifest = resuming.configure(given)
    if (config.resume or manifest) and not (manifest and "dim" in manifest["settings"]):
        raise ValueError(f"there is no checkpoint of train.py in {config.resume or config.out}")
    if args.command == "dry-run":
        return dry_run(config, args.ranks), show_dry_run
    if args.command == "time":
        cluster = read_cluster(args.cluster)
        found = estimate_for(config, args, cluster)
        return found | context([config], args, cluster), show_time
    if args.command == "choose":
        return choose(config, given, args), show_choose
    where = device.pick_device(config.device)
    with starting.connect(config, where):
        if args.command == "trace":
            return trace(config, where), show_trace
        return compare(where), show_compare


def main(argv: Sequence[str] | None = None) -> None:
    with errors.error_exits(), errors.checking_input():
        args = parse(sys.argv[1:] if argv is None else argv)
        report, show = answer(args)
    if int(os.environ.get("RANK", 0)) != 0:
        return
    print(json.dumps(report) if args.json else show(report), flush=True)
    if args.command == "compare":
        wrong = [name for name, row in report["layouts"].items() if not row["agrees"]]
        if wrong:
            errors.refuse(f"these layouts disagree with one process: {', '.join(wrong)}")


# Printing


def table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    """The first column is aligned to the left, and the others to the right."""
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(len(cell) for cell in column) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        aligned = [cell.rjust(width) for cell, width in zip(row, widths, strict=True)]
        aligned[0] = row[0].ljust(widths[0])
        lines.append("  ".join(aligned).rstrip())
    return "\n".join(lines)


def readable(size: float) -> str:
    for unit, factor in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= factor:
            return f"{size / factor:.1f} {unit}"
    return f"{size:.0f} B"


if __name__ == "__main__":
    main()
