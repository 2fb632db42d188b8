"""What a run of train.py prints and logs: its layout, each step's metrics, and a sample.

Only rank 0 prints and writes, or N progress bars would fight over the terminal. But every rank must
call `expert_load`, `validate` and `sample`, because they run collectives.
"""

import itertools
import json
import math
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from tqdm import tqdm

import cost
import data
import device
import parallel
from chores import flags
from model import ModelConfig

METRICS = "metrics.jsonl"  # in --out
PLAIN_EVERY = 25  # steps between lines, where the output is no terminal


def say(text: str) -> None:
    """Prints on rank 0, above the progress bar. A closed pipe or terminal doesn't end the run."""
    if not device.is_main() or sys.stdout is None:
        return
    encoding = sys.stdout.encoding or "utf-8"
    try:
        tqdm.write(text.encode(encoding, errors="replace").decode(encoding))
        sys.stdout.flush()
    except OSError:  # point it at nothing, or Python's own last flush would fail too
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())


# At the start


def describe(
    config: flags.Config,
    corpus: data.Corpus,
    meshes: parallel.Meshes,
    model: nn.Module,
    count: int,
    sync: str,
) -> None:
    """`count` is that of the whole model's parameters, and `sync` is the mode of --grad-sync."""
    ranks, kind = device.world_size(), meshes.data.device_type
    mesh, units = f"data {ranks}", "the whole model"
    if config.shards_weights:
        mesh, units = _axes(meshes.data, meshes.tp), f"{config.layers} blocks and the root"
    if meshes.expert_data:
        mesh += f"; experts on {_axes(meshes.expert_data, meshes.ep)}"
        units = f"{config.layers} sets of experts, {units}"

    # The bytes that rank 0 will hold at each update. Only the weights exist so far.
    held = [p.to_local() if isinstance(p, DTensor) else p for p in model.parameters()]
    weights = sum(weight.nbytes for weight in held)
    updated = weights  # the part of them that this rank's optimizer updates
    if config.strategy in ("zero1", "zero2"):
        updated = sum(math.ceil(len(weight) / ranks) * weight[0].nbytes for weight in held)
    gradients = updated if config.strategy == "zero2" else weights
    state = {"weights": weights, "gradients": gradients, "optimizer": 2 * updated}
    terms = " + ".join(f"{part} {size / 1e6:,.1f}" for part, size in state.items())
    total, unsharded = sum(state.values()) / 1e6, 16 * count / 1e6

    dtype = config.dtype_on(kind)
    say(f"device      {ranks} x {kind} over {dist.get_backend()}, computing in {dtype}")
    say(f"mesh        {config.strategy} on {mesh}")
    say(f"units       {units}")
    say(f"parameters  {count:,} in all, {sum(weight.numel() for weight in held):,} on rank 0")
    say(f"memory      {terms} = {total:,.1f} MB on rank 0, of {unsharded:,.1f} MB unsharded")
    if sync == "last" and gradients < 4 * count:
        full = f"{4 * count / 1e6:,.1f} MB"
        say(f"            and, by --grad-sync last, up to {full} of full gradients as they add up")
    describe_data(corpus)


def describe_data(corpus: data.Corpus) -> None:
    if len(corpus.train) == 0:  # only a run with no step left gets this far without its data
        say("data        not at hand, so the run will not validate")
        return
    files = f", {corpus.files:,} files" if corpus.files > 1 else ""
    tokens = "tokens" if corpus.is_text else f"tokens of {8 * corpus.train.itemsize} bits"
    say(f"data        {corpus.name}{files}, {len(corpus.train):,} {tokens} to train on")
    describe_sources(corpus)


def describe_sources(corpus: data.Corpus) -> None:
    """Says which files went where, unless all of them are trained on."""
    sources, most = corpus.sources, 6
    if not sources.validation and not sources.unused:
        return
    for role, files in [
        ("trains on", sources.training),
        ("validates on", sources.validation),
        ("leaves out", sources.unused),
    ]:
        names = [str(file).removeprefix(str(Path(corpus.name)) + os.sep) for file in files[:most]]
        more = f" and {len(files) - most:,} more" if len(files) > most else ""
        if files:
            say(f"            {role} {', '.join(names)}{more}")


def _axes(*meshes: DeviceMesh | None) -> str:
    """Such as "replicas 2 x shard 4"."""
    parts = []
    for mesh in meshes:
        if mesh is not None:
            for name, size in zip(mesh.mesh_dim_names or (), mesh.shape, strict=True):
                parts.append(f"{name} {size}")
    return " x ".join(parts)


# At each step


@contextmanager
def step_log(
    config: flags.Config, where: torch.device, done: int
) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Gives `log(metrics)`, which shows a step on a bar or in a line, and adds it to METRICS.

    The run starts after step `done`.
    """
    has_bar = device.is_main() and sys.stdout is not None and sys.stdout.isatty()
    bar = tqdm(initial=done, total=config.steps, disable=not has_bar, file=sys.stdout, unit="step")
    file = Path(config.out, METRICS) if config.out and device.is_main() else None
    if file and file.exists() and done < config.steps:
        _set_aside_later_lines(file, done)
    flops, peak = flops_per_token(config.shape), peak_flops(where, config.dtype_on(where.type))
    if config.peak_tflops:
        peak = config.peak_tflops * 1e12

    def log(metrics: dict[str, Any]) -> None:
        rate = flops * metrics["tokens"] / metrics["seconds"] / device.world_size()  # of one rank
        metrics = metrics | {"tflops": rate / 1e12} | ({"mfu": rate / peak} if peak else {})
        metrics["peak_memory"] = device.memory_report(where).peak_allocated
        if file:
            row = {key: one if math.isfinite(one) else None for key, one in metrics.items()}
            with open(file, "a") as lines:
                print(json.dumps(row), file=lines)  # JSON has no NaN or inf, so those are null
        bar.set_postfix_str(_summary(metrics), refresh=False)
        bar.update()
        step = metrics["step"]
        is_notable = step in (done + 1, config.steps) or metrics["skipped"]
        if not has_bar and (is_notable or step % PLAIN_EVERY == 0):
            say(f"step {step:<6} {_summary(metrics)}")
        if "validation_loss" in metrics:
            when = f" at step {step}" if step < config.steps else ""
            say(f"validation  loss {metrics['validation_loss']:.3f}{when}")

    with bar, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "skipped an update")  # the log says that, and only once
        yield log


def _summary(metrics: Mapping[str, Any]) -> str:
    text = f"loss {metrics['loss']:.3f}  grad norm {metrics['grad_norm']:.2f}"
    text += f"  epoch {metrics['epoch']:.2f}"
    text += f"  {metrics['tokens'] / metrics['seconds']:,.0f} tokens/s"
    if "expert_load" in metrics:
        text += f"  busiest expert {metrics['expert_load']:.2f}x"
    text += f"  {metrics['tflops']:.3g} TFLOP/s a rank"
    if "mfu" in metrics:
        text += f"  MFU {metrics['mfu']:.0%}"
    if metrics["skipped"]:
        text += "  (skipped)"
    return text


def _set_aside_later_lines(file: Path, step: int) -> None:
    """Moves all that follows `step` to another file, so no step shows twice and none is lost."""
    with open(file, "r+b") as log:
        end = 0
        for line in log:
            try:
                if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                    break
            except (ValueError, KeyError, TypeError):  # the run was killed while writing this line
                break
            end += len(line)
        log.seek(end)
        if later := log.read():
            names = (file.with_name(f"{METRICS}.cut-{number}") for number in itertools.count(1))
            aside = next(name for name in names if not name.exists())
            aside.write_bytes(later)
            log.truncate(end)
            say(f"set aside   {len(later.splitlines())} later lines of {METRICS}, in {aside}")


def expert_load(counts: list[Tensor], group: dist.ProcessGroup) -> float:
    """The busiest expert's tokens, over an even share. Each count is [layers, experts]."""
    total = device.all_reduce(torch.stack(counts).sum(0), group=group).float()
    return (total.max() / total.mean()).item()


def profile(config: flags.Config, step: int, done: int) -> AbstractContextManager:
    """Under --profile, records the run's third step, when all is warmed up."""
    if not (config.profile and config.out and step == min(done + 3, config.steps)):
        return nullcontext()
    path = str(Path(config.out, f"trace-rank{device.rank()}.json"))
    return torch.profiler.profile(on_trace_ready=lambda trace: trace.export_chrome_trace(path))


# FLOPs, for the speed and the MFU

# Which of cost.py's clusters has a device of this name. The PCIe and NVL cards of the H100 and the
# H200 have lower peaks, as does a slice of any card, so those names must not match.
_DEVICES = {
    "NVIDIA H100 80GB HBM3": "h100",
    "NVIDIA H200": "h200",
    r"NVIDIA A100(-SXM4-\d+GB|-PCIE-40GB| 80GB PCIe)": "a100",
}


def peak_flops(where: torch.device, dtype: str) -> float | None:
    name = torch.cuda.get_device_name(where) if where.type == "cuda" else ""
    for pattern, cluster in _DEVICES.items():
        if re.fullmatch(pattern, name):
            return cost.CLUSTERS[cluster].peak(dtype)
    return None


def flops_per_token(shape: ModelConfig) -> int:
    """A token goes through `top_k` experts, which cost as much as one MLP of their joint width."""
    dense = replace(shape, experts=0, hidden=shape.top_k * shape.hidden) if shape.experts else shape
    routers = shape.layers * shape.dim * shape.experts
    return cost.flops_per_token(cost_shape(dense)) + 6 * routers


def cost_shape(shape: ModelConfig, head_dim: int = 0) -> cost.Shape:
    """cost.py also knows models whose heads are not dim / heads wide, as model.py's are."""
    names = [size.name for size in fields(cost.Shape) if size.name != "head_dim"]
    return cost.Shape(**{name: getattr(shape, name) for name in names}, head_dim=head_dim)


# Validation and sampling


def validate(
    config: flags.Config,
    corpus: data.Corpus,
    model: nn.Module,
    summed_loss: Callable[[Any], Tensor],
) -> float:
    """The mean loss of a held-out token. `summed_loss` takes a global batch."""
    with _evaluating(model):
        total = sum(map(summed_loss, config.validation_batches(corpus)))
    return float(total) / (config.eval_batches * config.batch_size * config.seq_len)


def sample(
    config: flags.Config, corpus: data.Corpus, model: nn.Module, forward: Callable[[Tensor], Any]
) -> str:
    """Generates a little text. All ranks use one seed, so they all draw the same tokens."""
    length, temperature = config.seq_len, 0.7
    generator = torch.Generator().manual_seed(config.seed)
    tokens = config.prompt_tokens(corpus)
    with _evaluating(model):
        for _ in range(config.sample_tokens):
            window = tokens[-length:]
            padded = window + [0] * (length - len(window))  # a length that the tp ranks can split
            logits, _ = forward(torch.tensor([padded]))
            probs = (logits[0, len(window) - 1].float().cpu() / temperature).softmax(-1)
            if probs.isnan().any():  # the last update has blown the weights up
                break
            tokens.append(int(torch.multinomial(probs, 1, generator=generator)))
    if not corpus.is_text:
        return " ".join(map(str, tokens))
    return printable(bytes(min(token, 255) for token in tokens).decode(errors="replace"))


def printable(text: str) -> str:
    """A model may make any bytes, and some of them would be commands to a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ufffd]", "?", text)


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    model.eval()
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):  # not worth a second compile
        yield
    model.train()
