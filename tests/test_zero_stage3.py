"""Stage 3 is right for any shape of graph, and its full tensors don't show in what a model does.

Each function that takes a `stage` is an ordinary torch loop. Stage 0 runs it as one plain process.
"""

import copy
import functools
import gc
import threading
import weakref

import pytest
import torch
from helpers import (
    EVERY_STAGE,
    Block,
    Net,
    agrees,
    full,
    raises,
    rows,
    shard,
    three_steps,
    weights,
)
from launch import assert_same, launch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

import device
import measure
import parallel
import zero


def changed_in_place(stage):
    model = Net(lambda: nn.Linear(5, 5))  # on 3-D input, a Linear returns a view
    model.forward = lambda x: model.layers[2](model.layers[1](model.layers[0](x).relu_()).mul_(2))
    return three_steps(stage, model)


def test_an_in_place_operation_on_a_blocks_output():
    agrees(changed_in_place, 3)


def dropping(stage, index):
    model = Net()
    model.layers[index].forward = lambda x: x
    return three_steps(stage, model)


@pytest.mark.parametrize("index", [0, 1, 2])
def test_a_block_that_returns_its_input(index):
    agrees(dropping, 3, index)


class Recurrent(nn.LSTM):
    def __init__(self):
        super().__init__(5, 5, batch_first=True)

    def forward(self, x):
        return super().forward(x)[0]


def recurrent(stage):
    return three_steps(stage, Net(Recurrent))


def test_a_block_that_keeps_its_own_list_of_weights():
    agrees(recurrent, 3)


def only_blocks(stage):
    model = Net()
    return three_steps(stage, model, lambda x: model.layers(x).square().mean().backward())


def test_blocks_that_are_called_without_the_root():
    agrees(only_blocks, 3)


def compiled(stage):
    model = Net()
    run = torch.compile(model, backend="aot_eager") if stage else model
    return three_steps(stage, model, lambda x: run(x).square().mean().backward())


@pytest.mark.parametrize("stage", [2, 3])
def test_compiling_the_whole_model(stage):
    agrees(compiled, stage, ranks=2)


def hooking_a_gradient(how):
    model = Net()
    shard(3, model)
    getattr(model.head.weight, how)(lambda _: None)
    model(rows(3, 0)).sum().backward()


@pytest.mark.parametrize("how", ["register_hook", "register_post_accumulate_grad_hook"])
def test_a_hook_that_would_never_run_raises(how):
    raises(functools.partial(hooking_a_gradient, how), "can't run a gradient hook")


def with_a_rare_model(what):
    model = Net()
    if what == "complex":
        model.spectrum = nn.Parameter(torch.ones(2, dtype=torch.complex64))
    zero.apply_zero3(model, [*model.layers, model.layers[0].linear] if what == "inside" else [])
    copy.deepcopy(model)


@pytest.mark.parametrize("what", ["complex", "inside", "copied"])
def test_rare_models_are_refused(what):
    raises(functools.partial(with_a_rare_model, what), what)


def with_a_penalty(stage, deferred):
    model = Net()

    def backward(x):
        for is_last in (False, True):
            penalty = sum(param.square().sum() for param in model.parameters())
            penalty = penalty.full_tensor() if stage else penalty
            with model.no_sync() if stage and deferred and not is_last else torch.enable_grad():
                (0.1 * penalty + model(x).square().mean()).backward()

    return three_steps(stage, model, backward)


@pytest.mark.parametrize("deferred", [False, True])
def test_a_penalty_on_the_shards_adds_to_their_gradient(deferred):
    if deferred and torch.__version__ < "2.12":
        pytest.skip("this torch raises on adding a sharded gradient to a partial one")
    agrees(with_a_penalty, 3, deferred)


def most_blocks_unsharded(recompute):
    model, fulls, seen = Net(blocks=8), set(), []
    shard(3, model)

    def count(*_):
        seen.append(sum(one.untyped_storage().nbytes() > 0 for one in fulls))

    for block in model.layers:
        block.linear.register_forward_hook(lambda module, *_: fulls.add(module.weight) or count())
        block.linear.register_full_backward_hook(count)

    def forward(x):
        x = model.stem(x)
        for block in model.layers:
            x = block(x) if recompute is None else checkpoint(block, x, use_reentrant=recompute)
        return x

    model.forward = forward
    with measure.Collectives() as log:
        model(rows(3, 0)).sum().backward()
    kinds = [event.kind for event in log.events]
    count()
    return max(seen), seen[-1], kinds.count("all-gather"), kinds.count("reduce-scatter")


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_blocks_are_resharded_in_turn_even_under_recompute(reentrant):
    # Each block is all-gathered twice, but for the last, unless its forward ran without autograd.
    # Then there is no prefetch either, and a block is unsharded before the last one is resharded.
    most, all_gathers = (2, 17) if reentrant else (1, 16)
    assert launch(2, most_blocks_unsharded, reentrant) == [(most, 0, all_gathers, 9)] * 2


class LateSideLoss(Block):
    def forward(self, x):
        output = super().forward(x)
        self.side_loss = (x * self.gain).sum()  # its backward runs before any hook of ours
        return output


def backward_from_a_late_side_loss():
    model = Net(LateSideLoss)
    shard(3, model)
    (model(rows(3, 0)).sum() + model.layers[0].side_loss).backward()


def double_backward():
    model, x = Net(), rows(3, 0).clone().requires_grad_()
    shard(3, model)
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    slope.square().sum().backward()


@pytest.mark.parametrize("loop", [backward_from_a_late_side_loss, double_backward])
def test_autograd_raises_sooner_than_read_a_freed_weight(loop):
    raises(loop, "modified by an inplace operation")


def skipping_different_blocks():
    model = Net()
    shard(3, model)
    model.layers[1 + device.rank()](rows(3, 0))


def test_ranks_that_run_different_blocks_raise():
    raises(skipping_different_blocks, "out of step")


def chunked_loss(stage, backward_each_chunk):
    model = Net()

    def backward(x):
        hidden = model(x, with_head=False)
        model.zero_grad()  # must find the shards, though the root is unsharded
        if backward_each_chunk:
            detached = hidden.detach().requires_grad_()
            for chunk in detached.unbind(1):
                model.head(chunk).square().mean().backward()
            hidden.backward(detached.grad)
        else:
            sum(model.head(chunk).square().mean() for chunk in hidden.unbind(1)).backward()

    optimizer = shard(stage, model)
    for step in range(3):
        backward(rows(stage, step))
        optimizer.step()
    with torch.no_grad():
        logits = model.head(model(rows(0, 9), with_head=False))
    return weights(model) | {"logits": logits}


@pytest.mark.parametrize("backward_each_chunk", [False, True])
def test_the_roots_weights_can_be_used_between_forward_and_backward(backward_each_chunk):
    agrees(chunked_loss, 3, backward_each_chunk)


def training_the_head_on_old_features():
    model = Net()
    optimizer = shard(3, model)
    features = model(rows(3, 0), with_head=False).detach()
    for _ in range(2):
        (features @ model.head.weight.T).sum().backward()
        optimizer.step()


def writing_to_the_roots_weight():
    model = Net()
    shard(3, model)
    model(rows(3, 0))  # with gradients on, so the root stays unsharded for a backward
    with torch.no_grad():
        model.head.weight.zero_()
        model(rows(3, 0))


def test_a_full_tensor_that_differs_from_its_shard_raises():
    raises(training_the_head_on_old_features, "changed since forward")
    raises(writing_to_the_roots_weight, "changed in place")


def freezing_after_a_validation(stage):
    model = Net()

    def backward(x):
        with torch.no_grad():
            model(x)
        model.head.weight.requires_grad = False
        model(x).square().mean().backward()

    return three_steps(stage, model, backward)


def test_freezing_the_roots_weight_after_a_validation():
    agrees(freezing_after_a_validation, 3)


def after_a_validation(stage, mode, compiled):
    model = Net()
    shard(stage, model)
    run = torch.compile(model, backend="aot_eager") if stage and compiled else model
    with getattr(torch, mode)():
        logits = model.head(model(rows(0, 9), with_head=False))
    assert any(param is model.head.weight for param in model.parameters())
    optimizer = torch.optim.SGD([model.head.weight, model.stem.bias], lr=0.1)
    for step in range(3):
        optimizer.zero_grad()
        run(rows(stage, step)).square().mean().backward()
        optimizer.step()
        with torch.no_grad():
            run(rows(0, 9))
    return weights(model) | {"logits": logits}


@pytest.mark.parametrize(
    ("mode", "compiled"), [("no_grad", False), ("inference_mode", False), ("no_grad", True)]
)
def test_an_optimizer_that_is_built_after_a_validation(mode, compiled):
    agrees(after_a_validation, 3, mode, compiled, ranks=2)


def linear_probe(stage):
    model = Net()

    def backward(x):
        with torch.no_grad():
            features = model(x, with_head=False)
        model.head(features).square().mean().backward()

    return three_steps(stage, model, backward)


def test_training_the_head_on_a_forward_under_no_grad():
    agrees(linear_probe, 3)


def against_a_reference(stage):
    """As in DPO, a second forward, under no_grad, comes between the first and its loss."""
    model = Net()

    def backward(x):
        hidden = model(x, with_head=False)
        with torch.no_grad():
            reference = model(x.flip(1))
        (hidden @ model.head.weight.T - reference).square().mean().backward()

    return three_steps(stage, model, backward)


def test_the_roots_weights_stay_full_while_a_backward_is_awaited():
    agrees(against_a_reference, 3)


def watched_by_another_thread(stage):
    model = Net()

    def look(*_):
        (thread := threading.Thread(target=model.state_dict)).start()
        thread.join()

    model.layers[1].linear.register_full_backward_hook(look)
    return three_steps(stage, model)


def test_another_thread_may_walk_the_model_during_backward():
    agrees(watched_by_another_thread, 3)


def after_the_model_is_gone():
    model = Net()
    optimizer = shard(3, model)
    model(rows(3, 0)).sum().backward()
    model(rows(3, 1))
    shards = [weakref.ref(param) for param in model.parameters()]
    del model, optimizer
    gc.collect()
    return [one() for one in shards]


def test_a_dropped_model_frees_its_shards():
    assert set(launch(2, after_the_model_is_gone)[0]) == {None}


class Asking(Block):
    """As Hugging Face's models do, it takes its dtype from its first parameter."""

    def forward(self, x, shift):
        first = next(self.parameters())
        assert not isinstance(first, DTensor) and first.dtype == x.dtype == shift.dtype
        return super().forward(x + shift)


def in_bfloat16(stage, recompute):
    model = Net(Asking, blocks=1)
    model.forward = lambda x: model.head(model.layers[0](model.stem(x), shift=torch.ones(5)))
    parallel.apply_recompute(model, recompute, blocks=Asking)
    shard(stage, model, torch.bfloat16)
    model(rows(stage, 0)).float().square().mean().backward()
    return {name: full(param.grad) for name, param in model.named_parameters()}


@pytest.mark.parametrize("recompute", ["none", "full"])
def test_a_units_inputs_and_its_parameters_are_in_its_dtype(recompute):
    assert_same(launch(2, in_bfloat16, 3, recompute)[0], in_bfloat16(0, "none"), 8 * 2**-8)


def mean_of_large_fp16_gradients(stage):
    model = nn.Linear(1, 2, bias=False).half()
    if stage == 3:
        zero.apply_zero3(model, [])
    else:
        _optimizer = zero.ZeroOptimizer(model, torch.optim.SGD, stage)  # its hooks live with it
    model(torch.tensor([40_000.0]).half()).sum().backward()
    return full(model.weight.grad).flatten().tolist()


@EVERY_STAGE
def test_gradients_are_summed_in_fp32(stage):
    # In fp16, the sum of the two ranks' gradients would overflow.
    assert launch(2, mean_of_large_fp16_gradients, stage) == [[40_000, 40_000]] * 2


def peak_in_blocks(order, reshard_after_forward):
    """What a forward allocates at its peak, and the all-gathers of that and its backward."""
    model = nn.ModuleList(nn.Linear(64, 64, bias=False) for _ in range(8))
    model.forward = lambda x: functools.reduce(lambda x, i: model[i](x), order, x)
    zero.apply_zero3(model, model, reshard_after_forward=reshard_after_forward)
    with measure.Allocations() as made, measure.Collectives() as log:
        model(torch.ones(64)).sum().backward()  # which makes the full tensors and the buffers
        model.zero_grad()
        made.peak, log.events = 0, []
        loss = model(torch.ones(64)).sum()
        peak = made.peak
        loss.backward()
    return round(peak / (4 * 64 * 64)), log.counts()["all-gather"]


def test_a_prefetch_holds_one_block_and_without_resharding_each_is_gathered_once():
    # The block that arrives, its buffer, and the next block's buffer.
    assert launch(2, peak_in_blocks, range(8), True)[0] == (3, 15)
    assert launch(2, peak_in_blocks, [0, 2, 4, 6], True)[0][0] == 3  # wrong guesses don't pile up
    assert launch(2, peak_in_blocks, range(8), False)[0] == (9, 8)


def replacing_a_weight_after_a_validation(stage):
    model = Net()
    shard(stage, model)
    with torch.no_grad():
        model(rows(0, 9))
        model.head.weight = nn.Parameter(2 * dict(model.named_parameters())["head.weight"])
        return {"output": model(rows(0, 9))}


def test_a_weight_that_replaces_the_roots_is_the_one_that_runs():
    agrees(replacing_a_weight_after_a_validation, 3)


def validating_first(stage):
    model = Net()

    def backward(x):
        with torch.inference_mode():
            model(x)
        model(x).square().mean().backward()

    return three_steps(stage, model, backward)


def test_a_first_forward_under_inference_mode():
    agrees(validating_first, 3)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.tensor([3, 257, 515]), requires_grad=False)
        self.mask = nn.Parameter(torch.tensor([True, False, True]), requires_grad=False)
        self.base = nn.Parameter(torch.tensor([1.5, 2.5, 3.5]).bfloat16(), requires_grad=False)
        self.adapter = nn.Parameter(torch.tensor([1.001]))
        self.register_buffer("origin", torch.tensor(device.rank()))

    def forward(self, _):
        return [tensor.clone() for tensor in (*self.parameters(), self.origin)]


def mixed_dtypes(dtype):
    model = Net(Mixed, blocks=1)
    shard(3, model, dtype)
    return [(tensor.dtype, tensor.tolist()) for tensor in model.layers(None)]


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_only_floats_are_cast_and_buffers_start_from_rank_0(dtype):
    for seen in launch(2, mixed_dtypes, dtype):
        assert seen == [
            (torch.int64, [3, 257, 515]),
            (torch.bool, [True, False, True]),
            (torch.bfloat16, [1.5, 2.5, 3.5]),
            (torch.bfloat16, [1.0]) if dtype else (torch.float32, [pytest.approx(1.001)]),
            (torch.int64, 0),
        ]


def loading_after_a_forward(stage, assign):
    model = Net()
    shard(stage, model)
    model(rows(stage, 0))
    model.load_state_dict({k: 2 * v for k, v in model.state_dict().items()}, assign=assign)
    return {"output": model(rows(0, 1)).detach()}


@pytest.mark.parametrize("assign", [False, True])
def test_loaded_weights_are_the_ones_that_run(assign):
    agrees(loading_after_a_forward, 3, assign)
