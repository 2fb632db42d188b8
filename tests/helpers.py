"""What several test files share. launch.py has the processes that they run on."""

import contextlib
import dataclasses
import functools
import io
import json
import time
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from launch import CPU, DEADLINE, assert_same, finish, gradients_seen, launch, start
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

import checkpoint
import device
import measure
import train
import zero
from chores import flags
from model import ModelConfig, Transformer

# The two sides of test_parallel.py's comparison: `one_process` and `in_layout`

BASE = "--vocab-size 67 --dim 32 --layers 2 --heads 4 --hidden 24 --seq-len 8 --batch-size 7 "
BASE += "--lr 0.1 --warmup 0 --steps 3 --weight-decay 0 --clip 0"
MOE = "--experts 4 --balance 0.1"
MAX_NORM = 0.5  # in the second step; low enough that clipping really happens
STRATEGIES = ["ddp", "zero1", "zero2", "zero3", "fsdp1", "fsdp2"]
# bf16 keeps 8 significant bits and fp16 keeps 11. Each may be off by 8 of its roundings.
LOW_PRECISION = [("bfloat16", 8 * 2**-8), ("float16", 8 * 2**-11)]


def started(build, **options):
    """The model, unsharded, with the values that every layout should start from."""
    model, materialize = device.deferred(build, CPU, **options)
    materialize(model)
    return model


@functools.cache
def one_process(shape_fields, balance, scene):
    model = started(lambda: Transformer(ModelConfig(*shape_fields)))
    rig(model, scene)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    seen = {"start": {k: v.clone() for k, v in model.state_dict().items()}, "steps": []}
    for step in (1, 2):
        batch = batch_for(step)
        logits, routing = model(batch["inputs"])
        loss = F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())
        if routing:
            valid = (batch["labels"] != -100).sum(1)
            loss = loss + balance * (routing.imbalance * valid).sum() / valid.sum()
        optimizer.zero_grad()
        loss.backward()
        if step == 1:
            seen["gradients"] = {name: p.grad.clone() for name, p in model.named_parameters()}
            seen["routes"] = routes(batch["inputs"], routing)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM if step > 1 else 1e9)
        assert norm > MAX_NORM
        optimizer.param_groups[0]["lr"] = train.learning_rate(parse(BASE.split()), step)
        optimizer.step()
        seen["steps"].append([loss.item(), norm.item()])
    return seen | {"end": model.state_dict()}


def in_layout(layout, scene):
    job = job_with_sgd(layout)
    rig(job.model, scene)
    if scene == "wrong scale":  # what a sum in place of a mean would do, only much less
        job.model.register_forward_hook(nudge_the_gradient)
    if job.loss_scale:
        job.loss_scale.value = 1024.0  # low enough that no step is skipped
    seen = {"start": checkpoint.gather_state(job.model)["model"], "steps": [], "routes": {}}
    watch = job.model.register_forward_hook(
        lambda _, inputs, output: seen["routes"].update(routes(inputs[0], output[1]))
    )
    for step in (1, 2):
        metrics = job.step(step, batch_for(step))
        seen["steps"].append([metrics["loss"], metrics["grad_norm"]])
        if step == 1:
            watch.remove()
            seen["gradients"] = gradients_seen(checkpoint.gather_state(job.model, job.optimizer))
            job.config = dataclasses.replace(job.config, clip=MAX_NORM)
    seen["end"] = checkpoint.gather_state(job.model)["model"]
    return seen | {
        "model": (dataclasses.astuple(job.config.shape), job.config.balance),
        "device": job.device.type,
    }


def job_with_sgd(layout):
    size = 2 if device.world_size() < 4 else 1  # so that there are several micro-batches
    where = device.pick_device()  # the CPU, except in test_accelerator.py and test_gpu.py
    job = train.build_job(parse(f"{BASE} --micro-batch-size {size} {layout}".split()), where)
    job.optimizer = train.build_optimizer(job.config, job.model, torch.optim.SGD, momentum=0.9)
    return job


def batch_for(step):
    generator = torch.Generator().manual_seed(step)
    inputs, labels = torch.randint(67, (2, 7, 8), generator=generator)
    for row, valid in enumerate([0, 0, 8, 1, 5, 8, 3]):
        labels[row, valid:] = -100
    return {"inputs": inputs, "labels": labels}


def rig(model, scene):
    """Sets up a special case, in the same way for one process and for a layout."""
    if scene == "idle experts":  # all tokens choose experts 0 and 1, so other ranks get none
        bias = torch.tensor([3.0, 2.0, 0.0, 0.0])
        for name, module in model.named_modules():
            if name.endswith("router"):
                module.register_forward_hook(lambda _, __, logits: logits + bias.to(logits))


def routes(inputs, routing):
    """For each sequence, how many of its tokens went to each expert."""
    if routing is None:
        return {}
    pairs = zip(inputs.tolist(), routing.counts.tolist(), strict=True)
    return {tuple(sequence): counts for sequence, counts in pairs}


def nudge_the_gradient(model, inputs, output):
    logits, _ = output
    logits.register_hook(lambda gradient: gradient * 1.0001)


# On the pretend accelerator and on GPUs


def job_in_fp32(layout):
    return train.build_job(parse(f"--dtype float32 {layout}".split()), device.pick_device())


def steps_from(path, layout, numbers, folder=None, sharded=True):
    where = device.pick_device() if dist.is_initialized() else CPU
    job = train.build_job(parse(f"{BASE} {MOE} --dtype float32 {layout}".split()), where)
    job.optimizer = train.build_optimizer(job.config, job.model, torch.optim.SGD, momentum=0.9)
    if path:
        checkpoint.load(path, job.model, job.optimizer)
    for step in numbers:
        job.step(step, batch_for(step))
    saved = folder and checkpoint.save(folder, step, job.model, job.optimizer, sharded=sharded)
    return saved, checkpoint.gather_state(job.model, job.optimizer)


def check_that_checkpoints_move(on, folder, sharded):
    """Three steps, each in another layout on such devices, against three in one CPU process."""
    path = None
    for step, layout in enumerate(["--strategy zero2", "--tp 2 --ep 2 --offload"], start=1):
        path, _ = launch(2, steps_from, path, layout, [step], folder, sharded, on=on)[0]
    _, got = launch(2, steps_from, path, "--strategy fsdp1", [3], on=on)[0]
    _, expected = launch(1, steps_from, None, "--strategy single", [1, 2, 3])[0]
    assert_same(got["model"], expected["model"])
    assert_same(gradients_seen(got), gradients_seen(expected))


class Operators(TorchDispatchMode):
    """The operators that the host issues, in order. Those on the meta device don't count."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if not (args and getattr(args[0], "is_meta", False)):
            self.names.append(op.name())
        return op(*args, **(kwargs or {}))


# Runs of train.py

TINY = "--dim 16 --heads 2 --layers 1 --seq-len 8 --batch-size 4 --sample-tokens 4 --eval-batches 1"
TWO_RANKS = ("torchrun", "--nproc-per-node", 2, "train.py")
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:%s\nsize 1234\n" % (b"4d" * 32)


def parse(argv):
    return flags.Config(**flags.parse_given(argv))


def main(argv, tiny=TINY):
    """Returns what the run printed, with the message that it exited with."""
    with contextlib.redirect_stdout(io.StringIO()) as out:
        try:
            train.main(f"{tiny} --device cpu {argv}".split())
        except SystemExit as stop:
            print(stop.code)
    return out.getvalue()


def metrics(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def losses(folder):
    return [(row["step"], row["loss"]) for row in metrics(folder)]


def long_run(folder, **options):
    process = start(
        "python", "train.py", *TINY.split(), "--steps", 10**6, "--out", folder, **options
    )
    wait_for_steps(folder, 2, process)
    return process


def wait_for_steps(folder, count, process):
    end, log = time.monotonic() + DEADLINE, Path(folder, "metrics.jsonl")
    while not log.exists() or log.read_text().count("\n") < count:
        assert process.poll() is None, process.communicate()
        if time.monotonic() > end:
            finish(process, deadline=0)
        time.sleep(0.01)


# Checkpoints


def small(width=3, steps=1):
    torch.manual_seed(steps)
    model = nn.ModuleDict({"used": nn.Linear(3, width), "idle": nn.Linear(1, 1)})
    optimizer = torch.optim.AdamW(model.parameters(), lr=np.float64(0.1) * (1 + steps))
    for _ in range(steps):
        model["used"](torch.ones(3)).sum().backward()
        optimizer.step()
    return model, optimizer


def flip(file):
    raw = bytearray(file.read_bytes())
    raw[len(raw) // 2] ^= 1
    file.write_bytes(raw)


def reseal(path, **changes):
    """Makes the checksums match again, as someone who had altered the files on purpose would."""
    manifest = json.loads((path / "manifest.json").read_text()) | changes
    for name in manifest["files"]:
        raw = (path / name).read_bytes()
        manifest["files"][name] = {"bytes": len(raw), "crc32": f"{zlib.crc32(raw):08x}"}
    (path / "manifest.json").write_bytes(checkpoint._sealed(manifest))


# Small models, and ordinary loops under ZeRO. Stage 0 is one plain process.


class ListOfExperts(nn.Module):
    """The way many models write it. A token's first feature names its expert."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(4, 4)])
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4)) for _ in range(4)
        )

    def forward(self, x):
        hidden, y = self.layers[0](x), torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            rows = (x[:, 0] == index).nonzero().flatten()
            y = y.index_add(0, rows, expert(hidden[rows]))
        return y


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.gain = nn.Linear(5, 5), nn.Parameter(torch.rand(5))

    def forward(self, x):
        return x + self.linear(x).tanh() * self.gain


class Net(nn.Module):
    def __init__(self, block=Block, blocks=3):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.head = nn.Linear(5, 5), nn.Linear(5, 3)
        self.layers = nn.Sequential(*(block() for _ in range(blocks)))

    def forward(self, x, with_head=True):
        x = self.layers(self.stem(x))
        return self.head(x) if with_head else x


def shard(stage, model, dtype=None):
    """Returns the optimizer."""
    if stage in (1, 2):
        return zero.ZeroOptimizer(model.parameters(), torch.optim.SGD, stage, lr=0.1, momentum=0.9)
    if stage == 3:
        zero.apply_zero3(model, model.layers, dtype=dtype)
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def rows(stage, step):
    batch = torch.randn(6, 2, 5, generator=torch.Generator().manual_seed(step))
    return batch.chunk(device.world_size())[device.rank()] if stage else batch


def full(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().double()


def weights(model):
    return {name: full(value) for name, value in model.state_dict().items()}


def retrying_a_step(stage, cleared_by, times=1):
    """The second micro-batch's backward fails inside a block, and the whole step starts again."""
    where = device.pick_device() if stage else "cpu"
    model = Net().to(where)
    optimizer = shard(stage, model)
    clear = {
        "optimizer": optimizer.zero_grad,
        "model": model.zero_grad,
        "a wrapper": nn.Sequential(model).zero_grad,
    }[cleared_by]

    def fail_in_backward(_module, _inputs, output):
        output.register_hook(lambda _: 1 / 0)

    def backward(step):
        model(rows(stage, step).to(where)).square().mean().backward()

    seen = {}
    for attempt in range(times):
        backward(0)
        hook = model.layers[1].linear.register_forward_hook(fail_in_backward)
        with pytest.raises(ZeroDivisionError):
            backward(1)
        hook.remove()
        clear()
        backward(0)
        backward(1)
        seen |= {(attempt, name): full(p.grad).cpu() for name, p in model.named_parameters()}
    return seen


def behind_a_frozen_head(stage, reentrant):
    """Under reentrant recompute, the first gradient then comes in a block's own backward."""
    where = device.pick_device() if stage else "cpu"
    model = Net(blocks=6).to(where)
    model.head.requires_grad_(False)
    model.stem.requires_grad_(False)
    optimizer = shard(stage, model)
    x = rows(stage, 0).clone().to(where).requires_grad_()
    for block in model.layers:
        x = torch.utils.checkpoint.checkpoint(block, x, use_reentrant=reentrant)
    with measure.Collectives() as log:
        x.square().mean().backward()
    optimizer.step()
    on_cpu = {name: value.cpu() for name, value in weights(model).items()}
    return on_cpu, sum(e.sent for e in log.events if e.kind == "reduce-scatter")


EVERY_STAGE = pytest.mark.parametrize("stage", [1, 2, 3])


def three_steps(stage, model, backward=None):
    optimizer = shard(stage, model)
    for step in range(3):
        optimizer.zero_grad()
        if backward:
            backward(rows(stage, step))
        else:
            model(rows(stage, step)).square().mean().backward()
        optimizer.step()
    return weights(model)


def on_plain_collectives(function, *args):
    """Has zero.py call torch's own all-gather and reduce-scatter, as it does on a GPU."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(zero, "_CollectivesOnGloo", zero._Collectives)
        return function(*args)


def both_ways(ranks, function, *args):
    """Each rank's result with zero.py's collectives for gloo, and then with the plain ones."""
    return launch(ranks, function, *args) + launch(ranks, on_plain_collectives, function, *args)


def agrees(loop, stage, *args, ranks=3):
    for got in both_ways(ranks, loop, stage, *args):
        assert_same(got, loop(0, *args))


def raises(loop, message):
    """Each rank must raise, so that none is left waiting."""
    for text in both_ways(2, error_of, loop):
        assert message in text


def error_of(loop):
    with pytest.raises((RuntimeError, ValueError)) as caught:
        loop()
    return str(caught.value)
