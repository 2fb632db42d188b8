"""Loops that validate, average, unfreeze and load are right under each wrapper, or are refused."""

from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from launch import assert_same, launch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim.lr_scheduler import CosineAnnealingLR, StepLR

import accumulate
import checkpoint
import device
import model_parallel
import parallel
import zero
from model import EXPERTS, TP_PLAN, TP_PLAN_MOE, ModelConfig, Transformer


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(nn.Linear(8, 8) for _ in range(2))

    def forward(self, x, branch=None):
        chosen = self.branches if branch is None else [self.branches[branch]]
        return x + sum(one(x).tanh() for one in chosen)


@dataclass
class Output:
    logits: torch.Tensor


class Net(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.stem, self.head = nn.Linear(8, 8), nn.Linear(8, 5)
        self.layers = nn.ModuleList(Block() for _ in range(2))
        self.register_buffer("shift", torch.randn(8), persistent=False)

    def forward(self, x, with_head=True, branch=None, depth=2, boxed=False):
        x = self.stem(x) + self.shift
        for layer in self.layers[:depth]:
            x = layer(x, branch)
        x = self.head(x) if with_head else x
        return Output(x) if boxed else x

    @torch.no_grad()
    def generate(self, x):
        """Reads a weight of the root before a forward, and another after it."""
        return self(x @ self.stem.weight, with_head=False) @ self.head.weight.T


def wrap(kind, model):
    """Returns what to call, and an optimizer. `kind` is a strategy and options, or None."""
    strategy, *options = (kind or "plain").split()
    reshard = {"reshard_after_forward": "no-reshard" not in options}
    if strategy in ("zero1", "zero2"):
        return model, zero.ZeroOptimizer(model, torch.optim.SGD, int(strategy[-1]), lr=0.1)
    if strategy.startswith("fsdp"):
        mesh = parallel.build_meshes("cpu", replicas=2 if "replicas" in options else 1).data
    if strategy == "zero3":
        zero.apply_zero3(model, model.layers, **reshard)
    elif strategy == "fsdp2":
        parallel.apply_fsdp2(model, mesh, blocks=Block, **reshard)
        if "prefetch" in options:
            parallel.apply_prefetch(model, blocks=Block)
    elif strategy == "fsdp1":
        model = parallel.apply_fsdp1(model, mesh, blocks=Block)
    elif strategy == "ddp":
        model = parallel.apply_ddp(model, find_unused=True)
    return model, torch.optim.SGD(model.parameters(), lr=0.1)


def rows(seed, kind=None):
    """One process takes all four rows, and a rank takes its share."""
    batch = torch.randn(4, 8, generator=torch.Generator().manual_seed(seed))
    return batch.chunk(dist.get_world_size())[dist.get_rank()] if kind else batch


def take_step(kind, model, optimizer, seed):
    optimizer.zero_grad()
    model(rows(seed, kind)).square().mean().backward()
    optimizer.step()


def weights(model):
    state = model.state_dict()
    return {k: v.full_tensor() if isinstance(v, DTensor) else v.clone() for k, v in state.items()}


def agrees(loop, kind, *args, ranks=2):
    expected = loop(None, *args)
    for got in launch(ranks, loop, kind, *args):
        assert_same(got, expected)


def message_of(loop, *args):
    with pytest.raises((ValueError, RuntimeError)) as caught:
        loop(*args)
    return str(caught.value)


def all_ranks_refuse(words, loop, *args):
    for message in launch(2, message_of, loop, *args):
        assert words in message


# After a validation

SHARDED = ["zero3", "zero3 no-reshard", "fsdp2", "fsdp2 no-reshard", "fsdp2 prefetch"]


def validate(model, how):
    x = rows(9)
    if how == "generate":
        return model.generate(x)
    modes = {"inference": torch.inference_mode, "grad": torch.enable_grad}
    with modes.get(how, torch.no_grad)():
        if how == "head":
            return model.head(model(x, with_head=False))
        return model(x, boxed=True).logits


def averaging(kind, how, keeps_lists):
    (model, optimizer), (average, _) = wrap(kind, Net()), wrap(kind, Net())
    average.requires_grad_(keeps_lists and how == "grad")  # then a backward might come, but won't
    lists, seen = (list(average.parameters()), list(model.parameters())), {}
    for step in range(3):
        take_step(kind, model, optimizer, step)
        pairs = lists if keeps_lists else (average.parameters(), model.parameters())
        with torch.no_grad():
            for old, new in zip(*pairs, strict=True):
                old.lerp_(new, 0.5)
        seen[step] = validate(average, how).detach().clone()
    return seen


@pytest.mark.parametrize("keeps_lists", [False, True])
@pytest.mark.parametrize("how", ["no_grad", "grad", "generate", "head"])
@pytest.mark.parametrize("kind", SHARDED)
def test_an_average_that_is_evaluated_stays_fresh(kind, how, keeps_lists):
    agrees(averaging, kind, how, keeps_lists)


def changing_after_a_validation(kind, how):
    model = Net()
    model.head.bias.requires_grad = False
    model, optimizer = wrap(kind, model)
    for step in range(3):
        take_step(kind, model, optimizer, step)
        validate(model, how)
        model.head.weight.data.mul_(0.5)
        model.layers[1].branches[0].weight.data *= 0.5
        model.head.bias.requires_grad = True
        model.stem.requires_grad_(False)
    return weights(model)


@pytest.mark.parametrize("how", ["no_grad", "inference", "generate", "head"])
@pytest.mark.parametrize("kind", SHARDED)
def test_a_write_and_a_thaw_after_a_validation_count(kind, how):
    agrees(changing_after_a_validation, kind, how)


def with_the_head_outside(kind, how):
    model = Net()
    if how == "frozen trunk":
        model.requires_grad_(False).head.requires_grad_(True)
    model, optimizer = wrap(kind, model)
    for step in range(3):
        optimizer.zero_grad()
        with torch.set_grad_enabled(how != "features under no_grad"):
            hidden = model(rows(step, kind), with_head=False)
        loss = sum(model.head(chunk).square().mean() for chunk in hidden.chunk(len(hidden)))
        with torch.no_grad():  # a reference, as in a preference loss
            model(rows(9))
        (loss / len(hidden)).backward()
        optimizer.step()
        validate(model, "no_grad")
        model.head.weight.data.mul_(0.9)
    return weights(model)


@pytest.mark.parametrize("how", ["all train", "frozen trunk", "features under no_grad"])
@pytest.mark.parametrize("kind", SHARDED)
def test_a_head_that_the_loop_calls_by_itself_trains(kind, how):
    agrees(with_the_head_outside, kind, how)


# A block that only an earlier micro-batch runs


def skipping_a_block(kind, depths, syncs_last):
    model, optimizer = wrap(kind, Net())
    for rank in [dist.get_rank()] if kind else [0, 1]:
        for index, depth in enumerate(depths):
            is_last = syncs_last and index == len(depths) - 1
            with accumulate.gradient_sync(model, optimizer, "last", is_last=is_last):
                loss = model(rows(10 * index + rank), branch=rank, depth=depth).square().mean()
                (loss if kind else loss / 2).backward()
    optimizer.step()
    return {name.removeprefix("module."): value for name, value in weights(model).items()}


@pytest.mark.parametrize("depths", [(2, 1), (2, 0), (1, 2, 1)], ids=str)
@pytest.mark.parametrize("kind", ["ddp", "zero1", "zero2", "zero3", "fsdp2"])
def test_a_block_that_the_last_micro_batch_skips_is_still_reduced(kind, depths):
    agrees(skipping_a_block, kind, depths, True)


@pytest.mark.parametrize("kind", ["zero2", "zero3"])
def test_zero_reduces_at_the_step_if_no_backward_did(kind):
    agrees(skipping_a_block, kind, (2, 1), False)


# Loading by torch's own call


def loading_full_tensors(kind, assign):
    model, _ = wrap(kind, Net())
    validate(model, "no_grad")
    full = Net(seed=1).state_dict()
    model.load_state_dict(full, assign=assign)
    assert not any(isinstance(value, DTensor) for value in full.values())
    model.head.load_state_dict(Net(seed=2).head.state_dict())
    with pytest.raises(RuntimeError, match="size mismatch"):
        model.head.load_state_dict({"bias": torch.ones(4)}, strict=False)
    take_step(kind, model, torch.optim.SGD(model.parameters(), lr=0.1), 0)
    return weights(model)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("kind", ["zero3", "fsdp2", "fsdp2 replicas"])
def test_a_sharded_model_loads_full_tensors(kind, assign):
    agrees(loading_full_tensors, kind, assign, ranks=4)  # of the head's 5 rows, one rank has none


def loading_shards(kind, folder):
    (model, _), (other, _) = wrap(kind, Net()), wrap(kind, Net(seed=1))
    torch.save(other.state_dict(), folder / f"{dist.get_rank()}.pt")
    device.barrier()
    with pytest.raises(ValueError, match="another rank's shard"):
        model.load_state_dict(torch.load(folder / f"{1 - dist.get_rank()}.pt", weights_only=False))
    model.load_state_dict(torch.load(folder / f"{dist.get_rank()}.pt", weights_only=False))
    return weights(model)


@pytest.mark.parametrize("kind", ["zero3", "fsdp2"])
def test_a_rank_loads_its_own_shards_and_no_others(kind, tmp_path):
    for got in launch(2, loading_shards, kind, tmp_path):
        assert_same(got, Net(seed=1).state_dict(), 0)


# Starting alike


def from_a_seed_for_each_rank(kind):
    model = Net(seed=dist.get_rank() if kind else 0)
    if kind != "ddp":  # which can't copy into such a buffer
        model.register_buffer("expanded", torch.ones(1).bool().expand(3), persistent=False)
    model, optimizer = wrap(kind, model)
    take_step(kind, model, optimizer, 0)
    return {"output": validate(model, "no_grad")}


@pytest.mark.parametrize("kind", ["ddp", "fsdp2", "fsdp2 replicas", "fsdp1", "fsdp1 replicas"])
def test_all_ranks_start_from_rank_0s_weights_and_buffers(kind):
    agrees(from_a_seed_for_each_rank, kind, ranks=4)


# Unfreezing under DDP


def unfreezing(kind, then):
    model = Net()
    model.stem.requires_grad_(False)
    if then == "torch's DDP, and train_step":
        wrapped = nn.parallel.DistributedDataParallel(model)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    else:
        wrapped, optimizer = wrap(kind, model)
    take_step(kind, wrapped, optimizer, 0)
    model.requires_grad_(True)
    if then == "wrap again" and kind:
        wrapped = parallel.apply_ddp(wrapped.module)
    if then == "torch's DDP, and train_step":
        batch = {"x": rows(1, kind), "labels": torch.zeros(2)}
        accumulate.train_step(wrapped, optimizer, [batch], lambda m: wrapped(m["x"]).square().sum())
    for step in (1, 2):
        take_step(kind, wrapped, optimizer, step)
    return {"output": validate(wrapped, "no_grad")}


def test_ddp_refuses_an_unfrozen_parameter_until_it_wraps_again():
    all_ranks_refuse("stem.weight was frozen when DDP", unfreezing, "ddp", "go on")
    all_ranks_refuse("was frozen when DDP", unfreezing, "ddp", "torch's DDP, and train_step")
    agrees(unfreezing, "ddp", "wrap again")


def test_fsdp1_takes_an_unfrozen_parameter():
    agrees(unfreezing, "fsdp1", "go on")


# Writes that would be lost


def sharing_memory(kind, how):
    model, flat = Net(), torch.randn(8, 16)
    first, second = (layer.branches[0].weight for layer in model.layers)
    first.data, second.data = {
        "the same": (first.data, first.data),
        "transposed": (first.data, first.data.T),
        "overlapping": (flat.view(16, 8)[:8], flat.view(16, 8)[4:12]),
        "side by side": flat.view(16, 8).chunk(2),
        "interleaved": flat.chunk(2, dim=1),
    }[how]
    if kind and how == "interleaved" and "fsdp" in kind:  # FSDP2 takes only contiguous weights
        first.data, second.data = first.data.contiguous(), second.data.contiguous()
    model, optimizer = wrap(kind, model)
    take_step(kind, model, optimizer, 0)
    return weights(model)


@pytest.mark.parametrize("kind", ["zero2", "zero3", "fsdp2"])
def test_parameters_that_share_memory_are_refused_and_neighbours_are_not(kind):
    for how in ("the same", "transposed", "overlapping"):
        all_ranks_refuse("share memory", sharing_memory, kind, how)
    for how in ("side by side", "interleaved"):
        agrees(sharing_memory, kind, how)


def sharing_memory_between_groups():
    first, second = nn.Parameter(torch.ones(5)), nn.Parameter(torch.ones(5))  # 2 ranks must pad 5
    second.data = first.data
    zero.ZeroOptimizer([{"params": first}, {"params": second}], torch.optim.SGD)


def test_shared_memory_is_found_between_parameter_groups():
    all_ranks_refuse("share memory", sharing_memory_between_groups)


def writing_through_data(kind, what, in_place, then="step"):
    def halve(tensor):
        if in_place:
            tensor.data *= 0.5  # this assigns to .data too, but it assigns the same tensor
        else:
            tensor.data = tensor.data * 0.5

    model, optimizer = wrap(kind, Net())
    for step in range(2):
        model.float()  # which remakes each DTensor, and must not look like an assignment
        validate(model, "no_grad")
        optimizer.zero_grad()
        if what == "weight":
            halve(model.layers[0].branches[0].weight)
        if then == "save":
            return weights(model)
        model(rows(step, kind)).square().mean().backward()
        if what == "gradient":
            halve(model.head.weight.grad)
        if then == "accumulate":
            model(rows(step, kind)).square().mean().backward()
        optimizer.step()
    return weights(model)


@pytest.mark.parametrize(
    ("kind", "what", "then"),
    [
        *[(k, "weight", then) for k in ("zero3", "fsdp2") for then in ("step", "save")],
        *[(k, "gradient", then) for k in ("zero1", "zero3") for then in ("step", "accumulate")],
    ],
)
def test_an_assignment_to_data_is_refused_and_a_write_in_place_is_not(kind, what, then):
    all_ranks_refuse("data.copy_(new)", writing_through_data, kind, what, False, then)
    agrees(writing_through_data, kind, what, True, then)


def backward_to_inputs(kind, with_the_batch):
    model, optimizer = wrap(kind, Net())
    take_step(kind, model, optimizer, 0)
    optimizer.step()  # a step with no forward is fair
    optimizer.zero_grad()
    x = rows(1, kind).requires_grad_()
    inputs = [*model.parameters(), x] if with_the_batch else list(model.parameters())
    model(x).square().mean().backward(inputs=inputs)
    torch.optim.SGD([torch.ones(1, requires_grad=True)]).step()  # and so is another model's
    optimizer.step()
    return weights(model)


@pytest.mark.parametrize("with_the_batch", [False, True])
def test_a_backward_to_inputs_is_right_in_stage_2_and_refused_in_stage_3(with_the_batch):
    agrees(backward_to_inputs, "zero2", with_the_batch)
    all_ranks_refuse("backward(inputs=...)", backward_to_inputs, "zero3", with_the_batch)


def with_a_second_loss(kind, comes_first, overwrite):
    torch.manual_seed(0)
    model, labels = nn.Sequential(nn.Linear(8, 12)), torch.tensor([[1, 5, 7, 11]])
    if kind:
        model_parallel.apply_tp(model, parallel.build_meshes("cpu", tp=2).tp, {"0": "vocabulary"})
    with model_parallel.sharded_logits(model):
        logits = model(rows(0)[None])

    def penalty():
        return logits.square().sum().full_tensor() if kind else logits.square().sum()

    loss = penalty() if comes_first else 0
    if kind:
        flat = logits.flatten(0, 1)  # a view of them
        loss = loss + model_parallel.summed_cross_entropy(flat, labels, overwrite=overwrite)
    else:
        loss = loss + F.cross_entropy(logits[0], labels[0], reduction="sum")
    (loss if comes_first else loss + penalty()).backward()
    return {"gradient": model[0].weight.grad.full_tensor() if kind else model[0].weight.grad}


def test_sharded_logits_that_a_second_loss_needs_are_not_overwritten_in_silence():
    all_ranks_refuse("modified by an inplace operation", with_a_second_loss, "tp", True, True)
    agrees(with_a_second_loss, "tp", True, False)
    agrees(with_a_second_loss, "tp", False, True)  # its backward runs before the write


def groups_by_ndim(for_vectors, for_matrices):
    model, _ = wrap("fsdp1", Net())
    vectors = [one for one in model.parameters() if one.ndim <= 1]
    matrices = [one for one in model.parameters() if one.ndim > 1]
    groups = [{"params": vectors, **for_vectors}, {"params": matrices, **for_matrices}]
    batch = {"x": rows(0, "fsdp1"), "labels": torch.zeros(2)}
    optimizer = torch.optim.AdamW(groups)
    return accumulate.train_step(model, optimizer, [batch], lambda m: model(m["x"]).sum()).tokens


@pytest.mark.parametrize("setting", [{"lr": 0.1}, {"betas": (0.5, 0.9)}, {"weight_decay": 0.1}])
def test_groups_by_ndim_are_refused_under_fsdp1(setting):
    words = f"its own {next(iter(setting))} is empty"
    all_ranks_refuse(words, groups_by_ndim, setting, {})
    all_ranks_refuse(words, groups_by_ndim, {}, setting)
    assert launch(2, groups_by_ndim, setting, setting) == [4, 4]


# Experts


def gradients_of_experts(layout):
    """Each rank has a seed of its own, except that those of a tp or ep group share one."""
    torch.manual_seed(dist.get_rank() // 2 if layout else 0)
    model = Transformer(ModelConfig(dim=16, layers=1, experts=4, seq_len=4))
    tokens = torch.arange(16).view(4, 4)
    if layout:
        tp = 2 if "tp" in layout else 1
        meshes = parallel.build_meshes("cpu", replicas=2, tp=tp, ep=2)
        if meshes.tp:
            plan, is_split = TP_PLAN | TP_PLAN_MOE, "sequence" in layout
            model_parallel.apply_tp(model, meshes.tp, plan, sequence_parallel=is_split)
        model_parallel.apply_ep(model, meshes.ep, EXPERTS)
        parallel.apply_expert_fsdp(model, meshes.expert_data, EXPERTS, force_sum=True)
        parallel.apply_fsdp2(model, meshes.data)
        tokens = tokens.chunk(meshes.batch_group.size())[meshes.batch_group.rank()]
    model(tokens)[0].square().mean().backward()
    grads = {name: weight.grad for name, weight in model.named_parameters()}
    return {name: grad.full_tensor() if layout else grad for name, grad in grads.items()}


@pytest.mark.parametrize("layout", ["ep", "tp", "tp, sequence"])
def test_experts_start_alike_and_need_no_divide_factor(layout):
    agrees(gradients_of_experts, layout, ranks=4)


def experts_behind_a_join(kind):
    """The sequence is split, but is whole again by the time that it reaches the experts."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Identity(), nn.Sequential(nn.Linear(8, 8)))
    if kind:
        meshes = parallel.build_meshes("cpu", tp=2)
        plan = {"0": "split", "1": "join"}
        model_parallel.apply_tp(model, meshes.tp, plan, sequence_parallel=True)
        parallel.apply_expert_fsdp(model, meshes.expert_data, "1.0", force_sum=True)
    model(rows(0)[None]).square().mean().backward()
    gradient = model[1][0].weight.grad
    return {"gradient": gradient.full_tensor() if kind else gradient}


def test_experts_that_see_the_whole_sequence_keep_the_usual_divide_factor():
    agrees(experts_behind_a_join, "tp")


def with_no_expert_fsdp(is_stacked, trains):
    mesh, x = parallel.build_meshes("cpu", ep=2).ep, rows(0).requires_grad_()
    if is_stacked:
        model = Transformer(ModelConfig(dim=8, heads=2, layers=1, experts=2)).layers[0].mlp
    else:
        model = nn.ModuleDict({"experts": nn.ModuleList(nn.Linear(8, 8) for _ in range(2))})
    model_parallel.apply_ep(model.requires_grad_(trains), mesh, "experts")
    answers = model(x[None])[0] if is_stacked else sum(one(x) for one in model.experts)
    answers.sum().backward()
    return x.grad is not None


@pytest.mark.parametrize("is_stacked", [True, False])
def test_experts_that_nothing_averages_are_refused_unless_they_are_frozen(is_stacked):
    all_ranks_refuse("call apply_expert_fsdp", with_no_expert_fsdp, is_stacked, True)
    assert launch(2, with_no_expert_fsdp, is_stacked, False) == [True, True]


# Batches


def tokens_in(by_rank, ignore_index=-100):
    model, optimizer = wrap("ddp", Net())
    batch = {"labels": torch.tensor(by_rank[dist.get_rank()])}
    return accumulate.train_step(
        model, optimizer, [batch], lambda _: model(rows(0)).sum(), ignore_index=ignore_index
    ).tokens


def test_a_label_that_the_loss_must_be_ignoring_is_refused_on_all_ranks():
    all_ranks_refuse("pass it as ignore_index", tokens_in, [[0, 3], [2, -1]])
    all_ranks_refuse("pass it as ignore_index", tokens_in, [[0, 3], [-100, -1]], -1)
    assert launch(2, tokens_in, [[0, 3], [2, -1]], -1) == [3, 3]


@pytest.mark.parametrize("labels", [[[1, -1], [-1, -1]], [[0, -1], [-2, 3]], [[0.0, 3], [2, -1.0]]])
def test_negative_labels_that_are_no_classes_count(labels):
    assert launch(2, tokens_in, labels) == [4, 4]


def splitting(how, **options):
    rank, x = dist.get_rank(), torch.arange(8 * 1024.0).view(8, 1024)
    x[:, 0] = torch.nan  # the same in every row, and not even equal to itself
    x = {"the same": x, "by a sampler": x[rank::2], "shuffled": x.roll(rank, 0)}[how]
    batch = {"x": x, "labels": torch.zeros(len(x), dtype=torch.long), "name": f"rank {rank}"}
    return len(accumulate.split_batch(batch, 2, **options))


def unchecked():
    return splitting("by a sampler", check=False)


def test_batches_that_differ_between_ranks_are_refused():
    all_ranks_refuse("DistributedSampler", splitting, "by a sampler")
    all_ranks_refuse("different batches", splitting, "shuffled")
    assert launch(2, splitting, "the same") == [2, 2]
    assert launch(2, unchecked) == [1, 1]


# A learning-rate schedule


def resuming(kind, folder, how):
    """Saves after 3 steps, and takes 2 more in a new run."""
    model, optimizer = wrap(kind, Net())
    schedule = CosineAnnealingLR(optimizer, 6)
    for step in range(3):
        take_step(kind, model, optimizer, step)
        schedule.step()
    path = checkpoint.save(folder, 3, model, optimizer, extra=schedule.state_dict())

    model, optimizer = wrap(kind, Net())
    if how in ("forgotten", "loaded", "a new one"):
        schedule = CosineAnnealingLR(optimizer, 6)
    loaded = checkpoint.load(path, model, optimizer, new_schedule=how == "a new one")
    if how == "loaded":
        schedule.load_state_dict(loaded.extra)
    elif how == "built afterwards":
        schedule = CosineAnnealingLR(optimizer, 6)
    elif how == "with last_epoch":
        schedule = CosineAnnealingLR(optimizer, 6, last_epoch=2)
    for step in range(2):
        take_step(kind, model, optimizer, step)
    return True


@pytest.mark.parametrize("kind", ["zero2", "fsdp2"])
def test_a_schedule_that_would_start_again_is_refused(kind, tmp_path):
    for how in ("forgotten", "built afterwards"):
        all_ranks_refuse("step 3 of its learning-rate schedule", resuming, kind, tmp_path, how)
    for how in ("loaded", "with last_epoch", "a new one", "dropped"):
        assert launch(2, resuming, kind, tmp_path, how) == [True, True]


def test_a_schedule_by_epochs_may_resume_within_the_first(tmp_path):
    def build():
        model, optimizer = wrap(None, Net())
        return model, optimizer, StepLR(optimizer, 1)

    first, second = build(), build()
    take_step(None, *first[:2], 0)
    checkpoint.load(checkpoint.save(tmp_path, 1, *first[:2]), *second[:2])
    for model, optimizer, _ in (first, second):
        take_step(None, model, optimizer, 1)
    assert_same(weights(second[0]), weights(first[0]), 0)
