"""Under zero.py, the gradient is in `.grad`, whatever a loop does with it.

Each function that takes a `stage` is an ordinary torch loop. Stage 0 runs it as one plain process.
"""

import copy
import gc
import io
import sys
import weakref

import pytest
import torch
from helpers import (
    EVERY_STAGE,
    Net,
    agrees,
    behind_a_frozen_head,
    error_of,
    full,
    raises,
    retrying_a_step,
    rows,
    shard,
    three_steps,
    weights,
)
from launch import assert_same, launch
from torch import nn
from torch.distributed.tensor import DTensor, Shard

import accumulate
import device
import measure
import zero
from checkpoint import gather_state


def gradients(stage):
    model = Net()
    _optimizer = shard(stage, model)
    model(rows(stage, 0)).square().mean().backward()
    grad = model.stem.weight.grad
    if stage:
        assert grad.placements == (Shard(0),) and len(grad.to_local()) == [2, 2, 1][device.rank()]
    return {name: full(param.grad) for name, param in model.named_parameters()}


@EVERY_STAGE
def test_backward_leaves_the_mean_gradient_in_grad(stage):
    agrees(gradients, stage)


def with_grad_scaler(stage):
    model = Net()
    optimizer, scaler = shard(stage, model), torch.amp.GradScaler("cpu")
    for step in range(3):
        optimizer.zero_grad()
        loss = model(rows(stage, step)).square().mean()
        if step == 1 and (stage == 0 or device.rank() == 0):  # in a row that the last rank owns
            loss = loss + 1e38 * model.head.bias[-1]
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 2**15
    return weights(model)


@EVERY_STAGE
def test_torchs_grad_scaler_and_clipping(stage):
    agrees(with_grad_scaler, stage)


def looking_between_micro_batches(stage):
    model = Net()

    def backward(x):
        model(x).square().mean().backward()
        torch.autograd.grad(model(x.requires_grad_()).sum(), x)
        if stage < 3:  # stage 3's parameters are shards, which are not in the graph
            torch.autograd.grad(model(x).sum(), list(model.parameters()))
            copy.deepcopy(model)
        model(x).abs().mean().backward()

    return three_steps(stage, model, backward)


@EVERY_STAGE
def test_autograd_grad_changes_no_gradient(stage):
    agrees(looking_between_micro_batches, stage)


def stepping_straight_after_no_sync(stage):
    model = Net()
    optimizer = shard(stage, model)
    no_sync = getattr(model, "no_sync", getattr(optimizer, "no_sync", torch.enable_grad))
    for step in range(3):
        with no_sync(), measure.Collectives() as log:
            model(rows(stage, 9)).sum().backward()
            optimizer.zero_grad()  # and that one is forgotten
            model(rows(stage, step)).square().mean().backward()
        assert "reduce-scatter" not in [event.kind for event in log.events]
        optimizer.step()
        optimizer.zero_grad()
    return weights(model)


@EVERY_STAGE
def test_gradients_from_no_sync_can_be_cleared_or_used(stage):
    agrees(stepping_straight_after_no_sync, stage)


def after_a_failed_backward(stage):
    model = Net()
    optimizer = shard(stage, model)
    for step in range(3):
        x = rows(stage, step).clone().requires_grad_()
        if step == 1:
            hook = model.layers[1].register_full_backward_hook(lambda *_: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                model(x).sum().backward()
            hook.remove()
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    return weights(model)


@EVERY_STAGE
def test_a_backward_that_raises_spoils_no_later_one(stage):
    agrees(after_a_failed_backward, stage)


@EVERY_STAGE
@pytest.mark.parametrize("cleared_by", ["optimizer", "model", "a wrapper"])
def test_a_step_can_start_again_after_a_failed_backward(stage, cleared_by):
    agrees(retrying_a_step, stage, cleared_by)


def saving_after_a_failed_backward(stage):
    model = Net()
    optimizer = shard(stage, model)
    model.layers[1].linear.register_full_backward_hook(lambda *_: 1 / 0)
    states = []
    for save in (model.state_dict, lambda: gather_state(model, optimizer)["model"]):
        with pytest.raises(ZeroDivisionError):
            model(rows(stage, 0)).sum().backward()
        states.append(save())
    assert stage == 0 or all(isinstance(one, DTensor) for one in states[0].values())
    return device.broadcast(states[1])


def test_the_shards_can_be_saved_after_a_failed_backward():
    agrees(saving_after_a_failed_backward, 3)


def assigning_gradients(stage):
    model = Net()
    optimizer = shard(stage, model)
    model(rows(stage, 0)).square().mean().backward()
    for name, param in model.named_parameters():
        param.grad = param.grad.sign() if name in ("head.weight", "stem.bias") else None
    optimizer.step()
    return weights(model)


def test_gradients_can_be_replaced_and_removed():
    agrees(assigning_gradients, 2)


def clipping_what_no_sync_has_left():
    model = Net()
    optimizer = shard(2, model)
    with optimizer.no_sync():
        model(rows(2, 0)).sum().backward()
    accumulate.clip_gradients(model, optimizer, 1)


def test_local_gradients_are_not_clipped_as_if_they_were_the_mean():
    raises(clipping_what_no_sync_has_left, "not reduced yet")


def lines_in_a_step(stage, blocks):
    model, lines = Net(blocks=blocks), []
    optimizer = shard(stage, model)

    def trace(frame, event, _):
        lines.append(event)
        return trace if frame.f_code.co_filename == zero.__file__ else None

    for tracer in (None, trace):
        sys.settrace(tracer)
        model(rows(stage, 0)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    sys.settrace(None)
    return lines.count("line")


@pytest.mark.parametrize("stage", [2, 3])
def test_the_work_of_a_step_grows_no_faster_than_the_model(stage):
    few, many = (launch(2, lines_in_a_step, stage, blocks)[0] for blocks in (30, 300))
    assert many < 10.5 * few


@EVERY_STAGE
def test_reentrant_recompute_sends_each_gradient_once(stage):
    (got, sent), (_, usual) = (launch(2, behind_a_frozen_head, stage, r)[0] for r in (True, False))
    assert_same(got, behind_a_frozen_head(0, False)[0])
    assert 0 < sent == usual


def gradient_storage(stage):
    model = nn.Linear(8, 8, bias=False)
    optimizer = zero.ZeroOptimizer(model.parameters(), torch.optim.SGD, stage)
    model(torch.ones(8)).sum().backward()
    return measure.model_state(model, optimizer)["gradients"]


@pytest.mark.parametrize("ranks", [2, 4])
def test_stage_1_keeps_the_full_gradient_and_stage_2_frees_it(ranks):
    piece = 8 * 8 * 4 // ranks + 16  # it also has a flag and a tag
    assert launch(ranks, gradient_storage, 1) == [ranks * piece] * ranks
    assert launch(ranks, gradient_storage, 2) == [piece] * ranks


def after_the_optimizer_is_gone():
    model = Net()
    optimizer = weakref.ref(shard(2, model))
    gc.collect()
    model(rows(2, 0)).sum().backward()
    return optimizer(), type(model.head.weight.grad)


def test_a_dropped_optimizer_takes_its_hooks_with_it():
    assert launch(2, after_the_optimizer_is_gone) == [(None, torch.Tensor)] * 2


def convolving(stage):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(2, 5, 2), nn.Conv2d(5, 1, 2))
    make = zero.ZeroOptimizer if stage else lambda params, kind, _, **rest: kind(params, **rest)
    optimizer = make(model.parameters(), torch.optim.SGD, stage, lr=0.1, fused=True)
    model.to(memory_format=torch.channels_last)
    for step in range(2):
        optimizer.zero_grad()
        model(rows(stage, step)[..., None].expand(-1, -1, -1, 3)).square().mean().backward()
        optimizer.step()
    return weights(model)


@pytest.mark.parametrize("stage", [1, 2])
def test_weights_that_become_channels_last(stage):
    agrees(convolving, stage)


def each_rank_uses_another_optimizer():
    heads = [nn.Linear(5, 5) for _ in range(2)]
    _optimizers = [shard(2, head) for head in heads]
    heads[device.rank()](rows(2, 0)).sum().backward()


def stepping_from_a_hook():
    model = nn.Linear(5, 5)
    optimizer = shard(2, model)
    model.weight.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    model(rows(2, 0)).sum().backward()


def loading_another_ranks_state():
    model = nn.Linear(4, 4)
    optimizer = shard(2, model)
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    theirs = device.gather(file.getvalue())[1 - device.rank()]
    optimizer.load_state_dict(torch.load(io.BytesIO(theirs), weights_only=False))


def test_what_stages_1_and_2_cannot_serve_raises():
    raises(each_rank_uses_another_optimizer, "out of step")
    raises(stepping_from_a_hook, "step after it")
    raises(loading_another_ranks_state, "another rank's shard")


def sparse(stage):
    model = Net(lambda: nn.Embedding(5, 5, sparse=True), blocks=1)
    model.stem = nn.Identity()
    _optimizer = shard(stage, model)
    return error_of(lambda: model(torch.arange(3)).sum().backward())


@EVERY_STAGE
def test_sparse_gradients_are_refused(stage):
    assert all("sparse=False" in text for text in launch(2, sparse, stage))
