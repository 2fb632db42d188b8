"""Expert parallelism, on models other than ours."""

import pytest
import torch
import torch.distributed as dist
from helpers import ListOfExperts, parse
from launch import CPU, assert_same, gradients_seen, launch
from torch import nn
from torch.distributed.fsdp import FSDPModule

import accumulate
import checkpoint
import device
import measure
import model_parallel
import parallel
import train


def list_of_experts(ep, replicas=1):
    model, materialize = device.deferred(ListOfExperts, CPU)
    if ep:
        meshes = parallel.build_meshes("cpu", replicas=replicas, ep=ep)
        model_parallel.apply_ep(model, meshes.ep, "experts")
        parallel.apply_expert_fsdp(model, meshes.expert_data, "experts", force_sum=True)
        parallel.apply_fsdp2(model, meshes.data, blocks="layers.*")
    materialize(model)
    return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def step_list_of_experts(folder, ep=0, replicas=1):
    model, optimizer = list_of_experts(ep, replicas)
    x = torch.arange(32.0).view(8, 4).sin()
    x[:, 0] = torch.tensor([0, 0, 1, 3, 3, 3, 0, 1])  # expert 2 is idle, and each rank skips some
    micro_batches = accumulate.split_batch({"x": x, "labels": torch.zeros(8)}, 2)
    result = accumulate.train_step(
        model, optimizer, micro_batches, lambda b: model(b["x"]).square().sum()
    )
    checkpoint.save(folder, ep, model, optimizer)
    return result.grad_norm, checkpoint.gather_state(model, optimizer)


class OwnStack(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.weight = kind, nn.Parameter(torch.arange(1.0, 5))

    def forward(self, tokens, counts):
        assert type(counts) is self.kind
        return tokens * self.weight.repeat_interleave(torch.as_tensor(counts))[:, None]


def own_stack_of_experts(kind):
    model = nn.Sequential(OwnStack(kind))
    meshes = parallel.build_meshes("cpu", ep=2)
    model_parallel.apply_ep(model, meshes.ep, "0")
    parallel.apply_expert_fsdp(model, meshes.expert_data, "0")
    counts = [[1, 2, 0, 1], [2, 1, 1, 0]][dist.get_rank()]
    tokens = torch.tensor([[1.0], [10], [100], [1000]])
    answers = model[0](tokens, counts if kind is list else torch.tensor(counts))
    answers.sum().backward()
    return answers.flatten().tolist(), model[0].weight.grad.to_local().tolist()


@pytest.mark.parametrize("kind", [list, torch.Tensor])
def test_a_programs_own_experts_get_their_counts_as_it_gave_them(kind):
    expected = [([1, 20, 200, 4000], [6, 105]), ([1, 10, 200, 3000], [500, 500])]
    assert launch(2, own_stack_of_experts, kind) == expected


def behind_a_frozen_layer():
    x = torch.arange(32.0).view(8, 4).sin()
    x[:, 0] = torch.tensor([0, 2, 1, 3, 3, 3, 0, 1])
    (plain, _), (model, _) = list_of_experts(ep=0), list_of_experts(ep=2)
    for one, rows in [(plain, x), (model, x.chunk(2)[dist.get_rank()])]:
        one.layers.requires_grad_(False)
        one(rows).square().mean().backward()
    return measure.compare_gradients(model, plain)


def test_a_list_of_experts_behind_frozen_layers():
    for errors in launch(2, behind_a_frozen_layer):
        assert len(errors) == 18 and max(errors.values()) < 1e-5


def load_list_of_experts(path):
    checkpoint.load(path, *(pair := list_of_experts(ep=4)))
    return checkpoint.gather_state(*pair)


@pytest.mark.parametrize(("ep", "replicas"), [(2, 1), (4, 1), (2, 2)])
def test_a_module_list_of_experts(tmp_path, ep, replicas):
    expected_norm, expected = step_list_of_experts(tmp_path)
    results = launch(4, step_list_of_experts, tmp_path, ep, replicas)
    assert [norm for norm, _ in results] == pytest.approx([expected_norm] * 4, rel=1e-5)
    assert_same(gradients_seen(results[0][1]), gradients_seen(expected))
    loaded = launch(4, load_list_of_experts, tmp_path / f"step-{ep:08d}")[0]
    for part in ("model", "optimizer"):
        torch.testing.assert_close(loaded[part], results[0][1][part], rtol=0, atol=0)


def reductions_of_experts(layout):
    """The ops that FSDP2 asks the backend for, and whether it was given a hook to run."""
    ops, hooks = [], []
    name = (
        "reduce_scatter_single"
        if hasattr(dist, "reduce_scatter_single")
        else "reduce_scatter_tensor"
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(FSDPModule, "set_all_reduce_hook", lambda *_: hooks.append(1))
        job = train.build_job(parse(f"--dim 32 --layers 1 --experts 4 {layout}".split()), CPU)
        real = getattr(dist, name)
        patch.setattr(dist, name, lambda *a, **k: (ops.append(k["op"]), real(*a, **k))[1])
        job.forward(torch.ones(1, 8, dtype=torch.long))[0].sum().backward()
    return any(op == dist.ReduceOp.PREMUL_SUM for op in ops), bool(hooks)


def test_experts_avoid_bf16_premul_sum_and_a_second_stream():
    assert launch(4, reductions_of_experts, "--ep 2")[0] == (True, False)
    assert launch(4, reductions_of_experts, "--ep 2 --reduce-dtype bfloat16")[0] == (False, False)
    assert launch(4, reductions_of_experts, "--ep 4")[0] == (False, False)
