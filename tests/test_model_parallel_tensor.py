"""Tensor parallelism, on models other than ours."""

import copy
import dataclasses

import pytest
import torch
import torch.distributed as dist
from helpers import ListOfExperts
from launch import launch
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel

import measure
import model_parallel
import parallel
from model import EXPERTS, TP_PLAN, TP_PLAN_MLP, ModelConfig, Transformer


def collectives_by_role(sequence_parallel):
    """The collectives in forward and in backward, for a model with one module in each role."""
    pair = nn.Sequential(nn.Linear(4, 8, bias=False), nn.Linear(8, 4, bias=False))
    model = nn.Sequential(nn.Embedding(5, 4), nn.RMSNorm(4), pair, nn.Linear(4, 5))
    plan = {"0": "split", "1": "tokenwise", "2": "enter", "2.0": "colwise", "2.1": "rowwise"}
    mesh = parallel.build_meshes("cpu", tp=2).tp
    model_parallel.apply_tp(
        model, mesh, plan | {"3": "join"}, sequence_parallel=sequence_parallel, check=False
    )
    with measure.Collectives() as forward:
        loss = model(torch.zeros(2, 4, dtype=torch.long)).sum()
    with measure.Collectives() as backward:
        loss.backward()
    with measure.Collectives() as update:
        torch.optim.SGD(model.parameters()).step()
    return [[event.kind for event in log.events] for log in (forward, backward, update)]


def test_each_role_causes_the_collectives_that_apply_tp_lists():
    assert launch(2, collectives_by_role, False)[0] == [["all-reduce"], ["all-reduce"], []]
    assert launch(2, collectives_by_role, True)[0] == [
        ["all-gather", "reduce-scatter", "all-gather"],  # enter, rowwise, join
        ["all-gather", "reduce-scatter", "all-gather"],  # rowwise, enter, split
        ["all-reduce"],  # tokenwise
    ]


def with_a_gain(where, fsdp):
    """Adds a weight that the plan doesn't know, and returns the refusal, or else the error."""

    def make():
        torch.manual_seed(0)
        model = Transformer(ModelConfig(dim=16, layers=1))
        owner = model.layers[0] if where == "block" else model
        owner.gain = nn.Parameter(torch.ones(16))
        # The hook that splits the sequence will be added to the embedding after this one.
        before = {"block": model.layers[0].mlp_norm, "root": model.layers[0].attention_norm}
        if where in before:
            before[where].register_forward_pre_hook(lambda _, x: x[0] * owner.gain)
        else:
            model.embed.register_forward_hook(lambda _, __, y: y * owner.gain)
        return model

    plain, model, meshes = make(), make(), parallel.build_meshes("cpu", tp=2)
    plan = TP_PLAN | TP_PLAN_MLP | {"embed": "split", "head": "join"}
    model_parallel.apply_tp(model, meshes.tp, plan, sequence_parallel=True)
    if fsdp:
        parallel.apply_fsdp2(model, meshes.data)
    for scale in (0, 1, 1):  # a gradient of zeros, as behind a layer that starts at zero
        for one in (plain, model):
            try:
                (scale * one(torch.arange(16).view(2, 8))[0].square().sum()).backward()
            except ValueError as error:
                return str(error)
    assert fsdp or not model._forward_hooks  # the check has ended
    return max(measure.compare_gradients(model, plain).values())


@pytest.mark.parametrize("fsdp", [False, True])
def test_a_weight_with_no_role_is_right_or_refused(fsdp):
    assert max(launch(4, with_a_gain, "before the split", fsdp)) < 1e-5
    for where, name in [("block", "layers.0.gain"), ("root", "gain")]:
        for message in launch(4, with_a_gain, where, fsdp):
            assert f"gradient of {name} differs" in message


@dataclasses.dataclass
class Output:
    y: torch.Tensor


def with_a_norm_of_the_heads(check, compiled=False):
    torch.manual_seed(0)
    heads = [nn.Unflatten(-1, (-1, 2)), nn.LayerNorm(2), nn.Flatten(-2)]
    model = nn.Sequential(nn.Sequential(nn.Linear(4, 8)), *heads, nn.Linear(8, 4))
    model.register_forward_hook(lambda _, __, y: Output(y))
    plan = {"0.0": ColwiseParallel(), "4": "rowwise"}
    model_parallel.apply_tp(model, parallel.build_meshes("cpu", tp=2).tp, plan, check=check)
    run = torch.compile(model, backend="eager", fullgraph=not check) if compiled else model
    try:
        run(torch.ones(3, 4)).y.square().sum().backward()
    except ValueError as error:
        return str(error).partition(" between")[0]


@pytest.mark.parametrize("compiled", [False, True])
def test_the_check_of_a_plan_sees_torchs_styles_and_can_be_turned_off(compiled):
    refusal = "the gradient of 2.weight differs"
    assert launch(2, with_a_norm_of_the_heads, True, compiled) == [refusal] * 2
    assert launch(2, with_a_norm_of_the_heads, False, compiled) == [None] * 2


def summing_a_gradient_by_hand():
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(4, 8), nn.PReLU(), nn.Linear(8, 4))
    model, mesh = copy.deepcopy(plain), parallel.build_meshes("cpu", tp=2).tp
    model_parallel.apply_tp(model, mesh, {"0": "colwise", "2": "rowwise"}, check=False)
    for one in (plain, model):
        one(torch.arange(12.0).view(3, 4).sin()).square().sum().backward()
    dist.all_reduce(model[1].weight.grad)
    return max(measure.compare_gradients(model, plain).values())


def test_a_program_may_sum_a_gradient_over_tp_itself():
    assert max(launch(2, summing_a_gradient_by_hand)) < 1e-5


def copy_of_a_split_model(kind):
    """The copy's output before and after the original's weights change, and the original's."""
    torch.manual_seed(0)
    meshes, x = parallel.build_meshes("cpu", tp=2, ep=2), torch.arange(16).view(4, 4) % 4
    if kind == "list":
        model_parallel.apply_ep(model := ListOfExperts(), meshes.ep, "experts")
        x = x.T.float()
    else:
        model = Transformer(ModelConfig(dim=16, layers=1, experts=4))
        model_parallel.apply_tp(model, meshes.tp, TP_PLAN)
        model_parallel.apply_ep(model, meshes.ep, EXPERTS)
        parallel.apply_recompute(model, "full", blocks=EXPERTS)
    reference = copy.deepcopy(model)
    with torch.no_grad():
        before = model(x)[0]
        for weight in model.parameters():
            weight *= 2
        return before, reference(x)[0], model(x)[0]


@pytest.mark.parametrize("kind", ["list", "stack"])
def test_a_deep_copy_of_a_split_model_has_its_own_weights(kind):
    for before, of_the_copy, after in launch(2, copy_of_a_split_model, kind):
        assert torch.equal(before, of_the_copy) and not torch.equal(before, after)
