"""measure.compare_gradients passes what is right, in every layout, and shows what is wrong."""

import math

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from helpers import parse, started
from launch import CPU, launch
from torch import nn

import accumulate
import measure
import model_parallel
import parallel
import train
from model import Transformer
from model_parallel import summed_cross_entropy

BASE = "--dim 32 --layers 2 --hidden 24 --seq-len 8 --tie-embeddings --micro-batch-size 1"


def errors_in(layout):
    job = train.build_job(parse(f"{BASE} {layout}".split()), CPU)
    plain = started(lambda: Transformer(job.config.shape))
    inputs, labels = torch.randint(256, (2, 5, 8), generator=torch.Generator().manual_seed(0))
    (summed_cross_entropy(plain(inputs)[0], labels) / labels.numel()).backward()
    micro_batches = job.micro_batches({"inputs": inputs, "labels": labels})
    accumulate.accumulate_gradients(
        job.model, job.optimizer, micro_batches, job.summed_loss, group=job.meshes.batch_group
    )
    before = [parameter.clone() for parameter in job.model.parameters()]
    right = measure.compare_gradients(job.model, plain)
    assert all(map(torch.equal, before, job.model.parameters()))
    assert list(right) == [name for name, _ in plain.named_parameters()]
    plain.norm.weight.grad *= 2
    return right, measure.compare_gradients(job.model, plain)


@pytest.mark.parametrize(
    "layout",
    [
        *(f"--strategy {name}" for name in ("ddp", "zero1", "zero2", "zero3", "fsdp1")),
        "--strategy fsdp1 --no-use-orig-params --weight-decay 0 --replicas 2",
        "--strategy fsdp1 --fsdp1-sharding no_shard",
        "--replicas 2 --offload",
        "--experts 4 --balance 0 --tp 2 --ep 2 --sequence-parallel",
    ],
)
def test_every_layout_is_compared_by_bare_name(layout):
    first, *others = launch(4, errors_in, layout)
    assert others == [first] * 3
    right, doubled = first
    assert max(right.values()) < 1e-5
    assert doubled == right | {"norm.weight": pytest.approx(0.5)}


def spoiled(wrapper):
    def make():
        torch.manual_seed(0)
        return nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(4)))

    plain, model = make(), make()
    if wrapper == "ddp":
        model = torch.compile(parallel.apply_ddp(model), backend="eager")
    else:
        parallel.apply_fsdp2(model, parallel.build_meshes("cpu", replicas=2).data)
    for one in (plain, model):
        one(torch.ones(4)).sum().backward()
    if dist.get_rank() == 3:  # which is in the second replica, and far from rank 0
        _, missing, drifted, broken = model.parameters()
        missing.grad = None
        drifted.grad *= 1.5
        broken.grad *= math.nan
    return measure.compare_gradients(model, plain)


@pytest.mark.parametrize("wrapper", ["ddp", "hsdp"])
def test_one_ranks_missing_or_different_gradient_shows_on_all(wrapper):
    first, *others = launch(4, spoiled, wrapper)
    assert others == [first] * 3
    assert first["0.weight"] < 1e-5 and 0.1 < first["2.weight"] < 0.51
    assert (first["1.weight"], first["3.weight"]) == (1, math.inf)


class Gated(nn.Module):
    def __init__(self, fused):
        super().__init__()
        torch.manual_seed(0)
        self.inputs = ["gate_and_up"] if fused else ["gate", "up"]
        for name in self.inputs:
            self.add_module(name, nn.Linear(4, 16 if fused else 8))
        self.down = nn.Linear(8, 4)

    def forward(self, x):
        gate, up = torch.cat([getattr(self, name)(x) for name in self.inputs], -1).chunk(2, -1)
        return self.down(F.silu(gate) * up)


def gated_under_tp(fused):
    plain, model = Gated(fused), Gated(fused)
    mesh, plan = parallel.build_meshes("cpu", tp=2).tp, {"[gu]*": "colwise", "down": "rowwise"}
    if fused:
        with pytest.raises(ValueError, match="gate_and_up seems to be several matmuls in one"):
            model_parallel.apply_tp(model, mesh, plan)
    model_parallel.apply_tp(model, mesh, plan, check=not fused)
    for one in (plain, model):
        one(torch.arange(12.0).view(3, 4).sin()).square().sum().backward()
    return max(measure.compare_gradients(model, plain).values())


def test_tp_across_a_fused_projection_is_caught():
    # Fused, rank 0 gets all of gate and rank 1 all of up. Every shape still fits.
    assert launch(2, gated_under_tp, False)[0] < 1e-5
    assert launch(2, gated_under_tp, True)[0] > 0.1


def test_a_gradient_that_proves_nothing_is_not_called_right():
    plain, model = (nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in "AB")) for _ in range(2))
    nn.init.zeros_(plain[1].weight)
    model.load_state_dict(plain.state_dict())
    assert set(measure.compare_gradients(model, plain).values()) == {math.inf}  # no backward yet
    for one in (plain, model):
        one(torch.ones(2)).sum().backward()
    assert measure.compare_gradients(model, plain) == {"0.weight": math.inf, "1.weight": 0}


def test_frozen_sparse_and_foreign_parameters():
    plain, model = (nn.Sequential(nn.Embedding(3, 2, sparse=s)) for s in (False, True))
    for one in (plain, model):
        one.frozen = nn.Parameter(torch.ones(1), requires_grad=False)
        one(torch.tensor([1, 1])).sum().backward()
    assert measure.compare_gradients(model, plain) == {"frozen": 0, "0.weight": 0}
    del plain.frozen
    with pytest.raises(ValueError, match="lacks frozen"):
        measure.compare_gradients(model, plain)
