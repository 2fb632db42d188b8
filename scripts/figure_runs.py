"""The real runs behind the figures. scripts/figures.py starts each one, and draws what it prints.

torchrun --nproc-per-node 4 scripts/figure_runs.py memory
"""

import io
import json
import runpy
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "lessons"))

from support import clocks, common

import device
import measure
import model as toy
import model_parallel
import train
from chores.flags import Config

CPU = torch.device("cpu")
LESSONS = Path(__file__).resolve().parent.parent / "lessons"


# Memory through a step


class MemoryLog(measure.Allocations):
    """After each operator, notes the size of every live storage, and what kind of tensor it holds.

    A storage shows its kind only at some moments. A gradient, for one, is made before it is put
    into `.grad`. So we give each storage a number, and add up the kinds when the step is over.
    """

    def __init__(self) -> None:
        super().__init__()
        self.job: train.Job | None = None  # we take samples only once this is set
        self.phase = "forward"
        self.numbers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self.kinds: list[str] = []  # by number
        self.samples: list[tuple[str, dict[int, int]]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(op, types, args, kwargs)
        if self.job and result is not NotImplemented:
            if torch._C._current_graph_task_id() != -1:
                self.phase = "backward"
            self.sample(self.job)
        return result

    def sample(self, job: train.Job) -> None:
        for storage in self.storages:
            if storage not in self.numbers:
                self.numbers[storage] = len(self.kinds)
                # Forward makes activations, and so does a recompute, which has gradients on too.
                is_activation = self.phase != "update" and torch.is_grad_enabled()
                self.kinds.append("activations" if is_activation and self.samples else "buffers")
        weights = list(job.model.parameters())
        state = [tensor for one in job.optimizer.state.values() for tensor in one.values()]
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        by_kind: dict[str, Any] = {"weights": weights, "gradients": gradients, "Adam": state}
        for kind, tensors in by_kind.items():
            for tensor in tensors:
                storage = getattr(tensor, "_local_tensor", tensor).untyped_storage()
                if storage in self.numbers:
                    self.kinds[self.numbers[storage]] = kind
        sizes = {self.numbers[storage]: storage.nbytes() for storage in self.storages}
        self.samples.append((self.phase, sizes))

    def bytes_by_kind(self) -> list[dict[str, Any]]:
        rows = []
        for phase, sizes in self.samples:
            totals: dict[str, int] = defaultdict(int)
            for number, size in sizes.items():
                totals[self.kinds[number]] += size
            rows.append({"phase": phase, **totals})
        return rows


def memory_of(config: Config) -> list[dict[str, Any]]:
    tokens = torch.ones(config.batch_size, config.seq_len, dtype=torch.long)
    batch = {"inputs": tokens, "labels": tokens}
    with MemoryLog() as log:
        job = train.build_job(config, CPU)
        for step in (1, 2):  # these make Adam's state, and settle the buckets
            job.step(step, batch)
        job.model.register_forward_pre_hook(lambda *_: setattr(log, "phase", "forward"))
        job.optimizer.register_step_pre_hook(lambda *_: setattr(log, "phase", "update"))
        log.job = job
        job.step(3, batch)
    return log.bytes_by_kind()


def memory() -> Any:
    base = Config(dim=384, layers=10, heads=6, seq_len=128, batch_size=24, micro_batch_size=3)
    configs = {name: replace(base, strategy=name) for name in ("ddp", "zero1", "zero2", "zero3")}
    configs["zero3 with recompute"] = replace(base, strategy="zero3", recompute="full")
    return {name: memory_of(config) for name, config in configs.items()}


# Two lessons' own code


def run_lesson(name: str) -> dict[str, Any]:
    """Runs a lesson, but leaves its ranks connected. Returns its global variables."""
    with patch.object(common, "finish"), redirect_stdout(io.StringIO()):
        return runpy.run_path(str(LESSONS / name))


def ring() -> Any:
    """Each rank's pieces, before each hop and at the end. Digit r counts rank r's term."""
    all_reduce = run_lesson("04_ring.py")["ring_all_reduce"]
    pass_on = all_reduce.__globals__["pass_on"]
    tensor, states = torch.full([device.world_size()], 10 ** device.rank()), []

    def note_and_pass_on(leaving: Tensor) -> Tensor:
        states.append({"pieces": tensor.tolist(), "sends": leaving.storage_offset()})
        return pass_on(leaving)

    with patch.dict(all_reduce.__globals__, pass_on=note_and_pass_on):
        all_reduce(tensor)
    return device.gather([*states, {"pieces": tensor.tolist(), "sends": None}])


class Stopwatch(clocks.SlowCluster):
    """Notes when each matmul and collective begins and ends, on the ideal clock."""

    def __init__(self, *speeds: float) -> None:
        super().__init__(*speeds)
        self.events: list[tuple[str, float, float]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        now, link_was_free = self._ideal, self._link_is_free.ideal
        result = super().__torch_dispatch__(op, types, args, kwargs)
        if self._ideal > now:
            self.events.append(("matmul", now, self._ideal))
        if self._link_is_free.ideal > link_was_free:
            kind = "all-gather" if "gather" in op.name() else "reduce-scatter"
            self.events.append((kind, max(now, link_was_free), self._link_is_free.ideal))
        return result


def overlap() -> Any:
    lesson = run_lesson("27_time.py")
    step, unshard = lesson["forward_backward"], lesson["unshard"]
    (x, y), events = common.batch(0), {}
    x, y = x[:72], y[:72]  # enough tokens for a layer's forward to outlast its all-gather
    full = common.make_layers().parameters()
    shards = [weight.data.chunk(device.world_size())[device.rank()].clone() for weight in full]
    for name, prefetch in [("without prefetch", False), ("with prefetch", True)]:
        stopwatch = Stopwatch(lesson["FLOPS"], lesson["BANDWIDTH"], lesson["LATENCY"])
        with patch.dict(step.__globals__, unshard=lambda held, _, on=prefetch: unshard(held, on)):
            for _ in stopwatch.steps():
                step(shards, x, y, zero3=True, overlap=True)
        events[name] = stopwatch.events
    return events


# Shapes and values


def tensor_parallel() -> Any:
    """The shapes of one rank's weights and activations in a block, and the block's collectives."""
    mesh = init_device_mesh("cpu", (device.world_size(),))
    model = toy.Transformer(toy.ModelConfig(dim=128, layers=1, hidden=352))
    model_parallel.apply_tp(model, mesh, toy.TP_PLAN | toy.TP_PLAN_MLP, check=False)
    block, shapes = model.layers[0], {}

    def note(name: str, module: Any, inputs: Any, output: Tensor) -> None:
        weight, x = module.weight.to_local(), inputs[0]
        x = x.to_local() if isinstance(x, DTensor) else x
        # nn.Linear stores W transposed, and the figure shows the W of x @ W.
        shapes[name] = {"in": x.shape[1:], "weight": weight.T.shape, "out": output.shape[1:]}

    for name, module in block.named_modules():
        if isinstance(module, nn.Linear):
            module.register_forward_hook(partial(note, name))
    with measure.Collectives() as forward:
        output = block(torch.randn(1, 10, 128, requires_grad=True)).sum()
    with measure.Collectives() as backward:
        output.backward()
    return {"shapes": shapes, "forward": forward.counts(), "backward": backward.counts()}


def placements() -> Any:
    """Each rank's local tensor, when one full tensor is placed on a 2 x 2 mesh in several ways."""
    mesh = init_device_mesh("cpu", (2, 2))
    full = torch.arange(1.0, 17).view(4, 4)
    ways: dict[str, Any] = {
        "Replicate, Replicate": [Replicate(), Replicate()],
        "Replicate, Shard(0)": [Replicate(), Shard(0)],
        "Shard(0), Shard(1)": [Shard(0), Shard(1)],
    }
    tensors = {name: distribute_tensor(full, mesh, way) for name, way in ways.items()}
    # Any two terms that add up will do. We give the first replica about a third of each number.
    rows = tensors["Replicate, Shard(0)"].to_local()
    term = rows // 3 if mesh.get_local_rank(0) == 0 else rows - rows // 3
    tensors["Partial, Shard(0)"] = DTensor.from_local(term, mesh, [Partial(), Shard(0)])
    assert all(torch.equal(one.full_tensor(), full) for one in tensors.values())
    locals_ = {name: device.gather(one.to_local().tolist()) for name, one in tensors.items()}
    return {"full": full.tolist(), "local": locals_}


def deferred() -> Any:
    """One weight on each rank, after each step of a deferred initialization."""

    def describe(weight: Any) -> dict[str, Any]:
        local = weight.to_local() if isinstance(weight, DTensor) else weight
        values = None if local.is_meta else local.tolist()
        return {"shape": local.shape, "bytes": local.nbytes if values else 0, "values": values}

    def build() -> nn.Linear:
        return nn.Linear(3, 4, bias=False)

    model, materialize = device.deferred(build, CPU)
    built = describe(model.weight)
    fully_shard(model)
    sharded = describe(model.weight)
    materialize(model)
    unsharded, replay = device.deferred(build, CPU)  # its weight is what each rank has just drawn
    replay(unsharded)
    return device.gather([built, sharded, describe(unsharded.weight), describe(model.weight)])


def main(name: str) -> None:
    def run(function: Callable[[], Any]) -> None:
        result = function()
        if device.is_main():
            print(json.dumps(result))

    if name in ("ring", "overlap"):  # a lesson connects the ranks by itself
        run(globals()[name])
        common.finish()
    else:
        with device.process_group(CPU):
            run(globals()[name])


if __name__ == "__main__":
    main(sys.argv[1])
