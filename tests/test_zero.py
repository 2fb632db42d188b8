"""zero.py beside the plain optimizer that it stands in for, in ordinary loops."""

import copy
import gc
import io
import random
from contextlib import nullcontext

import pytest
import torch
from helpers import (
    EVERY_STAGE,
    Net,
    agrees,
    both_ways,
    on_plain_collectives,
    rows,
    shard,
    three_steps,
    weights,
)
from launch import CPU, assert_same, launch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint as recompute

import accumulate
import device
import measure
import train
import zero
from chores import flags
from zero import ZeroOptimizer, apply_zero3


class Odd(nn.Module):
    """Tied, frozen, unused, empty, scalar and one-row parameters, and one only rank 0 uses."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Layer() for _ in range(3))
        self.layers[2].linear.weight = self.layers[0].linear.weight
        self.layers[1].norm.requires_grad_(False)
        self.scale = nn.Parameter(torch.tensor(0.5))
        self.unused, self.empty = nn.Linear(3, 3), nn.Parameter(torch.empty(0))
        self.head = nn.Linear(5, 1)

    def forward(self, x, rank):
        for layer in self.layers:
            x = layer(x, rank)
        return (self.scale * self.head(x)).square().mean()


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(5), nn.Linear(5, 5)
        self.rare = nn.Parameter(torch.randn(5, 2).T)  # and not contiguous

    def forward(self, x, rank):
        return x + self.linear(self.norm(x)).tanh() + (self.rare.prod(0) if rank == 0 else 0)


def groups(model):
    matrices = [p for p in model.parameters() if p.ndim > 1]
    rest = [p for p in model.parameters() if p.ndim < 2]
    return [{"params": matrices, "weight_decay": 0.1}, {"params": rest, "lr": 0.02}]


def whole(model):
    state = model.state_dict()
    return {k: v.full_tensor() if isinstance(v, DTensor) else v for k, v in state.items()}


def twins(stage, kind, **settings):
    """A sharded model with its optimizer, and a plain pair that starts from rank 0's weights."""
    model = Odd()
    plain = device.broadcast(copy.deepcopy(model))
    if stage == 3:
        apply_zero3(model, model.layers)
        optimizer = kind(groups(model), **settings)
    else:
        optimizer = ZeroOptimizer(groups(model), kind, stage, bucket_bytes=64, **settings)
    settings.pop("fused", None)
    return model, optimizer, plain, kind(groups(plain), **settings)


def backward(model, plain, seed):
    inputs = torch.randn(device.world_size(), 4, 5, generator=torch.Generator().manual_seed(seed))
    model(inputs[device.rank()], device.rank()).backward()
    (sum(plain(x, rank) for rank, x in enumerate(inputs)) / len(inputs)).backward()


def random_loop(stage, kind, settings):
    model, optimizer, plain, reference = twins(stage, kind, lr=0.05, **settings)
    schedulers = [torch.optim.lr_scheduler.StepLR(one, 2, 0.5) for one in (optimizer, reference)]
    choose = random.Random(stage)
    for step in range(6):
        set_to_none, count = choose.random() < 0.5, choose.randint(1, 3)
        optimizer.zero_grad(set_to_none)
        reference.zero_grad(set_to_none)
        is_unsent = step % 3 == 2  # even the last backward is under no_sync
        for index in range(count):
            defer = is_unsent or (index < count - 1 and choose.random() < 0.5)
            with (model if stage == 3 else optimizer).no_sync() if defer else nullcontext():
                backward(model, plain, 10 * step + index)
        if not is_unsent:  # clipping needs reduced gradients
            expected = nn.utils.clip_grad_norm_(plain.parameters(), 0.3)
            if step % 2:
                norm = accumulate.clip_gradients(model, optimizer, 0.3)
            else:
                norm = nn.utils.clip_grad_norm_(model.parameters(), 0.3).item()
            assert norm == pytest.approx(expected.item(), rel=1e-5)
        for one in (optimizer, reference, *schedulers):
            one.step()
    assert model.unused.weight not in optimizer.state or kind is torch.optim.Adagrad
    assert [g["lr"] for g in optimizer.param_groups] == [g["lr"] for g in reference.param_groups]
    return whole(model), plain.state_dict()


class Rebinding(torch.optim.Optimizer):
    """It replaces a parameter's state in each step, and counts the steps in its groups."""

    def __init__(self, groups, lr):
        super().__init__(groups, {"lr": lr, "steps": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["steps"] += 1
            for p in (one for one in group["params"] if one.grad is not None):
                self.state[p] = {"sum": self.state[p].get("sum", 0) + p.grad}
                p.sub_(self.state[p]["sum"], alpha=group["lr"] / group["steps"])


OPTIMIZERS = [
    (Rebinding, {}),
    (torch.optim.SGD, {"momentum": 0.9}),
    (torch.optim.AdamW, {"eps": 1e-3, "fused": True}),  # a large eps, so as not to magnify rounding
    (torch.optim.Adagrad, {"initial_accumulator_value": 0.1}),
]


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize(
    ("kind", "settings"), OPTIMIZERS, ids=["Rebinding", "SGD", "AdamW", "Adagrad"]
)
def test_an_ordinary_loop_gives_the_plain_optimizers_weights(stage, kind, settings):
    for got, expected in both_ways(3, random_loop, stage, kind, settings):
        assert_same(got, expected)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_one_rank(stage):
    assert_same(*launch(1, random_loop, stage, *OPTIMIZERS[1])[0])


class Assigning(torch.optim.SGD):
    """It gives each parameter new memory, as an optimizer from a tutorial often does."""

    def step(self):
        for group in self.param_groups:
            for p in (one for one in group["params"] if one.grad is not None):
                p.data = p.data - group["lr"] * p.grad


def assigning_to_data(stage):
    model, optimizer, plain, reference = twins(stage, Assigning, lr=0.05)
    for step in range(3):
        backward(model, plain, step)
        for one in (optimizer, reference):
            one.step()
            one.zero_grad()
        for one in (model, plain):  # the shard must still be a view, to see this
            one.head.weight.data.mul_(0.5)
    return whole(model), plain.state_dict()


@pytest.mark.parametrize("stage", [1, 2])
def test_an_optimizer_that_assigns_to_data(stage):
    for got, expected in launch(3, assigning_to_data, stage):
        assert_same(got, expected)


def with_a_random_buffer(form):
    model = nn.BatchNorm1d(3)
    model.running_mean.fill_(7 + device.rank())
    if form == "the model":
        optimizer = ZeroOptimizer(model, torch.optim.SGD)
    else:
        optimizer = ZeroOptimizer([{"params": model.parameters()}], torch.optim.SGD, model=model)
    return model.running_mean.tolist(), len(optimizer.param_groups[0]["params"])


@pytest.mark.parametrize("form", ["the model", "groups and the model"])
def test_given_the_model_all_ranks_start_from_rank_0s_buffers(form):
    assert launch(2, with_a_random_buffer, form) == [([7, 7, 7], 2)] * 2


def round_trip(stage):
    model, optimizer, plain, reference = twins(stage, torch.optim.Adam, lr=0.05, eps=1e-3)
    for step in range(3):
        backward(model, plain, step)
        for one in (optimizer, reference):
            one.step()
            one.zero_grad()
        saved, expected = optimizer.state_dict(), reference.state_dict()
        assert saved["param_groups"] == expected["param_groups"]
        assert saved["state"].keys() == expected["state"].keys()
        moment = saved["state"][0]["exp_avg"]
        assert len(moment.to_local()) == [1, 1, 0][device.rank()]
        torch.testing.assert_close(moment.full_tensor(), expected["state"][0]["exp_avg"])

        torch.save(expected if step else saved, file := io.BytesIO())  # a plain one's loads too
        _still_alive, optimizer = optimizer, ZeroOptimizer(groups(model), torch.optim.Adam, stage)
        optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=False))
    assert optimizer.param_groups[1]["params"][0] is model.scale
    return whole(model), plain.state_dict()


@pytest.mark.parametrize("stage", [1, 2])
def test_state_dicts_have_torchs_layout_and_round_trip(stage):
    assert_same(*launch(3, round_trip, stage)[2])


def changing_loop(stage):
    model, optimizer, plain, reference = twins(stage, torch.optim.SGD, lr=0.05)
    for step in range(4):
        for one, its_optimizer in ((model, optimizer), (plain, reference)):
            one.zero_grad()  # through the model, as many loops do
            one.layers[1].norm.requires_grad_(step in (1, 2))
            if step == 2:
                one.head.bias = nn.Parameter(torch.ones(1))
                its_optimizer.add_param_group({"params": [one.head.bias]})
        backward(model, plain, step)
        optimizer.step()
        reference.step()
    return whole(model), plain.state_dict()


@pytest.mark.parametrize("stage", [1, 2])
def test_parameters_may_be_added_frozen_and_unfrozen(stage):
    assert_same(*launch(2, changing_loop, stage)[1])


def recomputed_from_outside(stage, reentrant):
    model, optimizer, plain, reference = twins(stage, torch.optim.SGD, lr=0.05)

    def forward(x, rank):
        x = x * model.scale
        for layer in model.layers:
            x = recompute(layer, x, 0, use_reentrant=reentrant)
        return x.square().mean()

    def plain_forward(x, rank):
        x = x * plain.scale
        for layer in plain.layers:
            x = layer(x, 0)
        return x.square().mean()

    model.forward, plain.forward = forward, plain_forward
    backward(model, plain, 0)
    optimizer.step()
    reference.step()
    return whole(model), plain.state_dict()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_a_weight_shared_by_recomputed_blocks(stage, reentrant):
    assert_same(*launch(2, recomputed_from_outside, stage, reentrant)[0])


def gradients_held_late_in_backward():
    model, held = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(8))), []
    shuffled = [model[i].weight for i in (3, 7, 1, 5, 2, 6, 4, 0)]
    optimizer = ZeroOptimizer(shuffled, torch.optim.SGD, stage=2, bucket_bytes=1)
    for _ in range(2):
        x = torch.ones(4, requires_grad=True)
        middle = model[0](x)
        middle.register_hook(lambda _: held.append(sum(type(p.grad) is Tensor for p in shuffled)))
        model[1:](middle).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return held


def test_buckets_follow_the_order_of_the_first_backward():
    assert launch(2, gradients_held_late_in_backward) == [[7, 0]] * 2


@pytest.fixture
def one_rank():
    with device.process_group(CPU):
        yield


@pytest.mark.parametrize("name", ["LBFGS", "Muon", "Adafactor"])
def test_optimizers_that_look_across_rows_are_refused(name, one_rank):
    with pytest.raises(ValueError, match=f"{name} is not element-wise"):
        ZeroOptimizer([nn.Parameter(torch.ones(2, 2))], getattr(torch.optim, name), lr=1e-6)


class ByRule(torch.optim.Optimizer):
    """Each group names its rule. Only "sign" treats each element alone."""

    def __init__(self, groups, lr=0.1):
        super().__init__(groups, {"lr": lr, "rule": "sign"})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                self.state[p]["steps"] = steps = self.state[p].get("steps", 0) + 1
                update = p.grad.sign()
                if group["rule"] == "a tiny trust ratio":  # as in LARS
                    update = 1e-8 * p.grad * p.norm() / p.grad.norm()
                elif group["rule"] == "from step 3" and steps >= 3:
                    update = p.grad / p.grad.norm()
                elif group["rule"] == "for kernels" and p.ndim == 4:
                    update = p.grad - p.grad.mean(0)
                elif group["rule"] == "over the group":
                    update = p.grad / sum(one.grad.norm() for one in group["params"])
                p.sub_(update, alpha=group["lr"])


@pytest.mark.parametrize(
    "rule", ["a tiny trust ratio", "from step 3", "for kernels", "over the group"]
)
def test_a_rule_that_looks_across_rows_is_refused_in_any_group(rule, one_rank):
    conv = nn.Conv2d(2, 2, 2)
    first, second = {"params": [conv.bias]}, {"params": [conv.weight], "rule": rule}
    with pytest.raises(ValueError, match=r"not element-wise.*no ZeroOptimizer for any"):
        ZeroOptimizer([first, second], ByRule)

    optimizer = ZeroOptimizer([first], ByRule)
    with pytest.raises(ValueError, match="not element-wise"):
        optimizer.add_param_group(second)


@pytest.mark.parametrize(
    "name", ["SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop", "Adadelta"]
)
def test_element_wise_optimizers_pass_and_the_check_draws_no_random_number(name, one_rank):
    conv, state = nn.Conv2d(2, 2, 2), torch.get_rng_state()
    ZeroOptimizer(conv.parameters(), getattr(torch.optim, name))
    assert torch.equal(torch.get_rng_state(), state)


def live_bytes():
    gc.collect()
    tensors = [t for t in gc.get_objects() if type(t) in (torch.Tensor, nn.Parameter)]
    # The collector doesn't know of a gradient until Python has looked at it.
    tensors += [t.grad for t in tensors if t.is_leaf and type(t.grad) is torch.Tensor]
    return sum(s.nbytes() for s in {t.untyped_storage() for t in tensors if not t.is_meta})


def bytes_per_parameter(strategy):
    """Counts every live tensor, so nothing can hide in a buffer."""
    before, seen = live_bytes(), {}
    # The model must be much larger than a bucket, whose buffers have a fixed size.
    job = train.build_job(flags.Config(strategy=strategy, dim=256, layers=24, seq_len=4), CPU)
    batch = dict.fromkeys(("inputs", "labels"), torch.ones(4, 4, dtype=torch.long))
    job.step(1, batch)
    job.optimizer.register_step_pre_hook(lambda *_: seen.update(step=live_bytes()))
    late = job.model.layers[0].mlp.down  # by then, most gradients have been computed
    late.register_full_backward_pre_hook(lambda *_: seen.update(backward=live_bytes()))
    job.step(2, batch)
    return {when: (size - before) / job.parameter_count for when, size in seen.items()}


@pytest.mark.parametrize(("stage", "formula"), [(1, 8 + 8 / 4), (2, 4 + 12 / 4), (3, 16 / 4)])
def test_memory_follows_the_formula_even_during_backward(stage, formula):
    for held in both_ways(4, bytes_per_parameter, f"zero{stage}"):
        assert held["step"] == pytest.approx(formula, rel=0.05)
        assert held["backward"] < formula + 1.5  # for buffers; unsent gradients would take 3


def collectives_in_three_steps(stage):
    with measure.Collectives() as log:
        three_steps(stage, Net())
    # The weights are read at the end, by DTensor's own collectives, which come after all of ours.
    last = max(i for i, event in enumerate(log.events) if event.kind == "reduce-scatter")
    return [(one.carried_as, one.size) for one in log.events[:last] if one.kind != "broadcast"]


@EVERY_STAGE
def test_both_forms_of_the_collectives_run_with_pieces_of_16_bytes(stage):
    on_gloo = launch(3, collectives_in_three_steps, stage)[0]
    plain = launch(3, on_plain_collectives, collectives_in_three_steps, stage)[0]
    assert {carrier for carrier, _ in on_gloo} == {"all-to-all"}
    assert "all-to-all" not in {carrier for carrier, _ in plain}
    assert [size for _, size in on_gloo] == [size for _, size in plain]
    assert all(size % (3 * 16) == 0 for _, size in plain)


class PlainReducer(zero._Reducer):
    def reduce_leftover_gradients(self):
        pass


def without_the_subclasses(stage):
    model = Net()

    def two_micro_batches(x):
        with optimizer.no_sync() if stage == 1 else nullcontext():
            model(x).square().mean().backward()
        model(x).abs().mean().backward()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(zero, "_ReducerForAnyLoop", PlainReducer)
        patch.setattr(zero, "_HooksForAnyLoop", zero._Hooks)
        optimizer = shard(stage, model)
    for step in range(3):
        optimizer.zero_grad()
        two_micro_batches(rows(stage, step))
        optimizer.step()
    return weights(model)


@EVERY_STAGE
def test_the_hooks_before_the_stop_are_enough_for_an_ordinary_loop(stage):
    agrees(without_the_subclasses, stage)


def with_uneven_micro_batches(stage):
    """Between two backwards that reduce, only rank 0 has one more, under no_sync."""
    model = Net()
    model.scale = nn.Parameter(torch.tensor(0.5))
    optimizer = shard(stage, model)

    def loss(x):
        return (model.scale * model(x)).square().mean()

    loss(rows(stage, 0)).backward()
    if stage == 0:
        (loss(rows(0, 1)) / 3).backward()
    elif device.rank() == 0:
        with optimizer.no_sync():
            loss(rows(0, 1)).backward()
    loss(rows(stage, 2)).backward()
    optimizer.step()
    return weights(model)


@pytest.mark.parametrize("stage", [1, 2])
def test_a_scalars_mean_counts_once_if_only_some_ranks_used_no_sync(stage):
    agrees(with_uneven_micro_batches, stage)
