"""Recompute in parallel.py, with and without compile."""

import copy

import pytest
import torch
from helpers import parse
from launch import CPU, assert_same, launch
from torch import nn

import measure
import parallel
import train
from model import ModelConfig, Transformer


@pytest.mark.parametrize("mode", ["full", "selective", "reentrant"])
def test_recompute_keeps_dropout_masks_and_survives_a_frozen_input(mode):
    torch.manual_seed(0)
    plain = Transformer(ModelConfig(dim=32, layers=2, dropout=0.5))
    plain.embed.requires_grad_(False)
    wrapped = copy.deepcopy(plain)
    parallel.apply_recompute(wrapped, mode)
    gradients, calls = [], []
    for model in (plain, copy.deepcopy(wrapped)):
        model.layers[0].attention.register_forward_pre_hook(lambda *_: calls.append(1))
        torch.manual_seed(1)
        model(torch.arange(16).view(2, 8))[0].square().sum().backward()
        gradients.append({name: p.grad for name, p in model.layers.named_parameters()})
    assert_same(*gradients)
    assert len(calls) == 3  # once in the plain model, and twice with recompute


def test_recompute_keeps_a_forward_that_was_assigned():
    block = nn.ModuleDict({"inner": nn.Linear(2, 2)})
    block.forward = block["inner"].forward
    parallel.apply_recompute(nn.Sequential(block), "full", blocks="0")
    assert torch.equal(block(torch.ones(2)), block["inner"](torch.ones(2)))


def test_reentrant_recompute_with_a_frozen_first_block():
    plain = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 2))
    model = copy.deepcopy(plain)
    parallel.apply_recompute(model, "reentrant")
    for one in (plain, model):
        one(torch.ones(2)).square().sum().backward()
    assert max(measure.compare_gradients(model, plain).values()) == 0


@pytest.mark.parametrize("mode", ["full", "selective", "reentrant"])
@pytest.mark.parametrize("compiled", [False, True])
def test_recompute_updates_batch_norms_statistics_once(mode, compiled):
    plain = nn.Sequential(nn.Sequential(nn.Linear(2, 2, bias=False), nn.BatchNorm1d(2), nn.Tanh()))
    model = copy.deepcopy(plain)
    if compiled and mode != "selective":
        parallel.apply_compile(model, backend="aot_eager")
    parallel.apply_recompute(model, mode)
    if compiled and mode == "selective":
        parallel.apply_compile(model, backend="aot_eager")
    for one in (plain, model):
        one(torch.arange(6.0).view(3, 2).sin()).square().sum().backward()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    assert max(measure.compare_gradients(model, plain).values()) < 1e-4


def compiled_calls(layout):
    calls = []

    def backend(graph, _):
        return lambda *args: (calls.append(1), graph(*args))[1]

    torch._dynamo.register_backend(backend, name := f"counting{id(calls)}{layout}")
    argv = f"--dim 32 --layers 2 {layout} --compile".split()
    job = train.build_job(parse([*argv, "--compile-backend", name]), CPU)
    job.forward(torch.ones(1, 8, dtype=torch.long))
    return len(calls)


@pytest.mark.parametrize("mode", ["full", "selective", "reentrant"])
@pytest.mark.parametrize("layout", ["", "--experts 4 --ep 2"])
def test_compiled_graphs_really_run_under_recompute(layout, mode):
    assert launch(2, compiled_calls, f"{layout} --recompute {mode}")[0] >= 2


def matmuls(layout):
    job = train.build_job(parse(f"--dim 32 --layers 1 {layout}".split()), CPU)
    for _ in range(2):  # the first pass compiles
        with torch.profiler.profile() as trace:
            job.forward(torch.ones(1, 8, dtype=torch.long))[0].sum().backward()
    return sum(event.name == "aten::mm" for event in trace.events())


def test_selective_recompute_runs_no_matmul_twice():
    layout = "--compile --compile-backend aot_eager --recompute"
    none, selective, full = (
        launch(1, matmuls, f"{layout} {m}")[0] for m in ("none", "selective", "full")
    )
    assert none == selective < full
