"""Small cases whose answers can be worked out by hand."""

import math
import random
import warnings

import pytest
import torch
import torch.distributed as dist
from helpers import Operators
from launch import launch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import accumulate
import checkpoint
import parallel
import zero

WRAPPERS = ["ddp", "zero1", "zero2", "zero3", "fsdp1", "fsdp2"]


class Dot(nn.Module):
    """Each token's loss is w . x, so the gradient is the mean of x over the valid tokens."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(1, 2, bias=False)])
        nn.init.zeros_(self.layers[0].weight)

    def forward(self, x):
        weight = self.layers[0](torch.ones(1, dtype=self.dtype))
        return (x.to(self.dtype) * weight).sum(-1)


def wrapped(kind, replicas=1, dtype=torch.float32):
    model, mesh = Dot(), parallel.build_meshes("cpu", replicas=replicas).data
    model.dtype = dtype
    if kind in ("zero1", "zero2"):
        return model, zero.ZeroOptimizer(model.parameters(), torch.optim.SGD, int(kind[-1]), lr=1)
    if kind == "ddp":
        model = parallel.apply_ddp(model)
    elif kind == "zero3":
        zero.apply_zero3(model, model.layers, dtype=dtype)
    else:
        model = getattr(parallel, f"apply_{kind}")(model, mesh, dtype=dtype) or model
    return model, torch.optim.SGD(model.parameters(), lr=1)


def micro(x, valid=1):
    labels = torch.tensor([0] * valid + [-100] * (6 - valid))
    return {"x": torch.tensor(x).float().expand(6, 2), "labels": labels}


def step(model, optimizer, micro_batches, **options):
    """Returns the result, and minus the weights: from 0 at lr 1, the sum of the gradients."""

    def summed_loss(batch):
        return model(batch["x"])[batch["labels"] != -100].sum()

    result = accumulate.train_step(model, optimizer, micro_batches, summed_loss, **options)
    state = [checkpoint.gather_state(model)["model"]]
    dist.broadcast_object_list(state)
    return result, (-state[0]["layers.0.weight"]).flatten().tolist()


def worked_cases(kind):
    first = dist.get_rank() == 0
    for sync in ("every", "last"):
        lone = [micro(6, 1), micro(0, 3)] if first else [micro(0, 2), micro(0, 6)]
        result, gradient = step(*wrapped(kind), lone, sync=sync)
        assert (result.tokens, gradient) == (12, pytest.approx([0.5, 0.5]))

        thrice = [micro(6 * x) for x in (1, 2, 4)] if first else [micro(0, 3)]  # and uneven work
        assert step(*wrapped(kind), thrice, sync=sync)[1] == pytest.approx([7, 7])

    pair = wrapped(kind)
    result, gradient = step(*pair, [micro(5, valid=0)])
    assert (result.skipped, result.loss, gradient) == (True, 0, [0, 0])
    assert step(*pair, [micro(5, valid=2 * first)])[1] == [5, 5]

    result, gradient = step(*wrapped(kind), [micro([3, 4])], max_norm=1)
    assert (result.grad_norm, gradient) == (pytest.approx(5), pytest.approx([0.6, 0.8]))

    pair, scale = wrapped(kind), accumulate.LossScale(8, growth_interval=1)
    result, gradient = step(*pair, [micro([math.inf if first else 1, 1])], loss_scale=scale)
    assert (result.skipped, scale.value, gradient) == (True, 4, [0, 0])
    result, gradient = step(*pair, [micro([3, 4])], loss_scale=scale)
    assert (result.skipped, result.grad_norm, scale.value, gradient) == (False, 5, 8, [3, 4])

    if kind in ("zero3", "fsdp1", "fsdp2"):  # in bf16, 256 + 1 is 256
        pair = wrapped(kind, dtype=torch.bfloat16)
        assert step(*pair, [micro(256 if first else 1)])[1] == [128.5, 128.5]
    return True


@pytest.mark.parametrize("kind", WRAPPERS)
def test_weighting_masking_clipping_and_overflow(kind):
    assert launch(2, worked_cases, kind) == [True, True]


class ThroughData(torch.optim.SGD):
    def step(self):
        for p in self.param_groups[0]["params"]:
            if self.in_place:
                p.data -= p.grad
            else:
                p.data = p.data - p.grad


def updating_through_data(kind, in_place):
    model, _ = wrapped(kind)
    optimizer = ThroughData(model.parameters())
    optimizer.in_place = in_place
    try:
        return step(model, optimizer, [micro([3, 4])])[1]
    except ValueError as error:
        return str(error)


@pytest.mark.parametrize("kind", ["zero3", "fsdp2"])
def test_an_update_that_a_dtensor_would_lose_raises(kind):
    assert launch(2, updating_through_data, kind, True) == [[3, 4]] * 2
    for message in launch(2, updating_through_data, kind, False):
        assert "ThroughData assigns to a parameter's .data" in message


def test_the_loss_scale_doubles_only_after_an_unbroken_run_of_good_steps():
    scale, values = accumulate.LossScale(8, growth_interval=2), []
    for overflowed in (False, True, False, False, False, False):
        scale.update(overflowed)
        values.append(scale.value)
    assert values == [8, 4, 4, 8, 8, 16]


def backward_after_an_unfinished_step(sync):
    model, optimizer = wrapped("fsdp2", replicas=2)
    with accumulate.gradient_sync(model, optimizer, sync, is_last=False):
        pass
    model(torch.full((2,), float(dist.get_rank()))).backward()
    return model.layers[0].weight.grad.full_tensor().flatten().tolist()


@pytest.mark.parametrize("sync", ["replicas-last", "last"])
def test_an_ordinary_backward_reduces_again_after_gradient_sync(sync):
    assert launch(4, backward_after_an_unfinished_step, sync) == [[1.5, 1.5]] * 4


def mean_of_large_fp16_gradients(stage):
    weight = nn.Parameter(torch.zeros(2, dtype=torch.float16))
    optimizer = zero.ZeroOptimizer([weight], torch.optim.SGD, stage, lr=1)
    (weight * 40_000).sum().backward()
    optimizer.step()
    return (-weight).tolist()


@pytest.mark.parametrize("stage", [1, 2])
def test_zero_sums_16_bit_gradients_in_fp32(stage):  # in fp16, 40,000 + 40,000 is inf
    assert launch(2, mean_of_large_fp16_gradients, stage) == [[40_000, 40_000]] * 2


def clipped_with_replicas(kind):
    result, gradient = step(*wrapped(kind, replicas=2), [micro([3, 4])], max_norm=1)
    return [result.grad_norm, *gradient]


@pytest.mark.parametrize("kind", ["fsdp1", "fsdp2"])
def test_replicas_count_once_in_the_norm(kind):
    assert launch(4, clipped_with_replicas, kind) == [pytest.approx([5, 0.6, 0.8])] * 4


def norm_across_meshes():
    dense = init_device_mesh("cpu", (2, 2), mesh_dim_names=("shard", "tp"))
    experts = init_device_mesh("cpu", (4,))
    norms = []
    for mesh, cuts in [(experts, [Shard(0)]), (dense, [Shard(0), Replicate()])]:
        values = [
            distribute_tensor(torch.tensor([3.0, 4.0]), dense["shard"], [Shard(0)]),
            distribute_tensor(torch.tensor([12.0]), mesh, cuts),
        ]
        model = nn.ParameterList(map(nn.Parameter, values))
        for parameter, value in zip(model, values, strict=True):
            parameter.grad = value.clone()
        norms.append(accumulate.clip_gradients(model, None))
    return norms


def test_the_norm_spans_meshes():
    assert launch(4, norm_across_meshes) == [[13, 13]] * 4


def norm_of(*gradients):
    model = nn.ParameterList(nn.Parameter(torch.zeros_like(g.to_dense())) for g in gradients)
    for parameter, gradient in zip(model, gradients, strict=True):
        parameter.grad = gradient
    return accumulate.clip_gradients(model, None, max_norm=1), accumulate.clip_gradients(
        model, None
    )


def operators_in_a_clip():
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(20)))
    parallel.apply_fsdp2(model, parallel.build_meshes("cpu").data, blocks=[])
    model(torch.ones(2)).sum().backward()
    with Operators() as seen:
        accumulate.clip_gradients(model, None, 1e-9, scale=2)
    return len(seen.names)


def test_clipping_has_no_operator_for_each_parameter():
    assert max(launch(2, operators_in_a_clip)) < 20


def test_a_bad_max_norm_is_refused_before_a_gradient_changes():
    model = nn.Linear(1, 1, bias=False)
    model.weight.grad = torch.ones(1, 1)
    with pytest.raises(ValueError, match="max_norm must be above 0"):
        accumulate.clip_gradients(model, None, 0, scale=2)
    assert model.weight.grad.item() == 1


def test_the_norm_of_a_large_gradient_is_exact():
    model = nn.Linear(2000, 5000, bias=False)
    model.weight.grad = torch.full_like(model.weight, 0.1)
    assert accumulate.clip_gradients(model, None) == pytest.approx(0.1 * 1e7**0.5, rel=1e-6)


def test_the_norm_of_complex_and_sparse_gradients():
    twice_at_one_index = torch.sparse_coo_tensor([[1, 1]], [5.0, 7.0], [3], check_invariants=True)
    assert norm_of(torch.tensor([3 + 4j]), twice_at_one_index) == pytest.approx((13, 1))


def norms_of_two_models():
    """Ranks 0 and 1 hold one model, and ranks 2 and 3 another, with ten times the gradient."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("model", "inner"))["inner"]
    size, first = 10.0 ** (dist.get_rank() // 2), dist.get_rank() % 2 == 0
    model = nn.ParameterList(
        nn.Parameter(distribute_tensor(torch.zeros(count), mesh, [placement]))
        for count, placement in [(2, Shard(0)), (1, Replicate())]
    )
    model[0].grad = distribute_tensor(size * torch.tensor([3.0, 4.0]), mesh, [Shard(0)])
    term = size * torch.tensor([20.0 if first else -8.0])
    model[1].grad = DTensor.from_local(term, mesh, [Partial()])
    return accumulate.clip_gradients(model, None, 1), accumulate.clip_gradients(model, None)


def test_the_norm_sums_a_partial_gradient_and_stays_within_the_models_ranks():
    assert launch(4, norms_of_two_models) == [pytest.approx((n, 1)) for n in (13, 13, 130, 130)]


def with_minus_one_ignored():
    model, optimizer = wrapped("ddp")
    batch = {"x": torch.full((5, 2, 2), 3.0), "labels": torch.tensor([[0, -1]] * 5)}
    micro_batches = accumulate.split_batch(batch, 2, same_size=True, ignore_index=-1)
    micro_batches += [batch | {"labels": torch.full((5, 2), -1)}] * dist.get_rank()
    result = accumulate.train_step(
        model,
        optimizer,
        micro_batches,
        lambda one: model(one["x"])[one["labels"] != -1].sum(),
        ignore_index=-1,
    )
    return result.tokens, (-model.module.layers[0].weight).flatten().tolist()


def test_another_ignored_label():
    assert launch(2, with_minus_one_ignored) == [(5, pytest.approx([3, 3]))] * 2


@pytest.mark.parametrize("field", [torch.ones(8), torch.ones(1, 4), torch.ones(()), ["a"], {}])
def test_a_field_that_is_not_by_rows_is_refused(field):
    with pytest.raises(ValueError, match="4 rows, but its 'tiles'"):
        accumulate.split_batch({"labels": torch.arange(4), "tiles": field}, 3)


@pytest.mark.parametrize("field", ["wikipedia", "four", 0.5, None])
def test_a_string_or_a_number_goes_to_every_micro_batch(field):
    batch = {"labels": torch.arange(4), "source": field}
    assert [one["source"] for one in accumulate.split_batch(batch, 3, same_size=True)] == [
        field
    ] * 2


def with_a_loss_that_heeds_no_mask(kind, labels):
    """Rank 0 has two of the five rows, so its second micro-batch is masked."""
    model, optimizer = wrapped(kind)
    batch = {"x": torch.arange(1.0, 6)[:, None].expand(5, 2), "labels": labels}
    result = accumulate.train_step(
        model,
        optimizer,
        accumulate.split_batch(batch, 2),
        lambda one: (model(one["x"]) + one["labels"]).sum(),
    )
    weights = checkpoint.gather_state(model)["model"]
    return result.loss, [(-weight).flatten().tolist() for weight in weights.values()]


@pytest.mark.parametrize("kind", ["ddp", "zero2", "fsdp2"])
@pytest.mark.parametrize("labels", [torch.full((5,), 2.0), torch.full((5,), 2)], ids=str)
def test_a_masked_micro_batch_counts_for_nothing_whatever_the_loss(kind, labels):
    loss, [gradient] = launch(2, with_a_loss_that_heeds_no_mask, kind, labels)[0]
    assert (loss, gradient) == (pytest.approx(2), pytest.approx([3, 3]))


def test_labels_that_cannot_be_counted_or_masked_are_refused():
    scores = torch.arange(24.0).view(2, 3, 4).sin()
    model = nn.Linear(1, 1)

    def count(labels):
        batches = [{"labels": labels}]
        return accumulate.accumulate_gradients(model, None, batches, lambda _: model.bias.sum())[1]

    assert count(scores) == count(scores.sigmoid()) == 24  # a regression's, or many yes-or-nos
    for probabilities in (scores.softmax(1), scores.softmax(2), torch.eye(3)):
        with pytest.raises(ValueError, match="labels are probabilities"):
            count(probabilities)
    for dtype, cause in [
        (torch.float, "drop same_size"),
        (torch.bool, "long"),
        (torch.uint8, "long"),
    ]:
        batch = {"labels": torch.ones(4, dtype=dtype)}
        assert len(accumulate.split_batch(batch, 2, same_size=True)) == 2  # nothing to mask
        with pytest.raises(ValueError, match=cause):
            accumulate.split_batch(batch, 3, same_size=True)


def two_models(kind):
    """Their gradients are (3, 0) and (0, 4), so the norm is 5."""
    parts, optimizers = zip(wrapped(kind), wrapped(kind), strict=True)

    def summed_loss(_):
        return parts[0](torch.tensor([3.0, 0])) + parts[1](torch.tensor([0, 4.0]))

    def moved():
        states = [checkpoint.gather_state(part)["model"] for part in parts]
        return [
            x for one in states for weight in one.values() for x in (-weight).flatten().tolist()
        ]

    return nn.ModuleList(parts), list(optimizers), summed_loss, moved


def with_a_list_of_optimizers(kind):
    both, optimizers, summed_loss, moved = two_models(kind)
    options = {"max_norm": 1, "loss_scale": accumulate.LossScale(8), "sync": "last"}
    result = accumulate.train_step(both, optimizers, [micro(0)] * 2, summed_loss, **options)
    return [result.grad_norm, *moved()]


@pytest.mark.parametrize("kind", WRAPPERS)
def test_two_optimizers_share_one_norm_and_one_loss_scale(kind):
    assert launch(2, with_a_list_of_optimizers, kind)[0] == pytest.approx([5, 0.6, 0, 0, 0.8])


def with_different_parameters(kind, scale):
    both, optimizers, summed_loss, moved = two_models(kind)
    if kind == "zero2":  # the model has more than the optimizer
        model = both
    else:  # the optimizer has more than the model
        model, optimizers = both[0], [torch.optim.SGD(both.parameters(), lr=1)]
    accumulate.accumulate_gradients(model, optimizers[0], [micro(0)], summed_loss, scale=scale)
    try:
        norm = accumulate.clip_gradients(model, optimizers[0], 1, scale=scale)
    except ValueError as error:
        return str(error)
    for optimizer in optimizers:
        optimizer.step()
    return [norm, *moved()]


@pytest.mark.parametrize("kind", ["ddp", "zero2", "zero3", "fsdp1", "fsdp2"])
def test_clipping_misses_no_parameter_of_the_model_or_the_optimizer(kind):
    clipped, scaled = (launch(2, with_different_parameters, kind, scale)[0] for scale in (1, 8))
    assert "have different parameters" in scaled
    assert clipped == (scaled if kind == "fsdp1" else pytest.approx([5, 0.6, 0, 0, 0.8]))


def with_a_plain_optimizer_beside_zero():
    model = nn.Linear(1, 1)
    mixed = [zero.ZeroOptimizer([model.bias], torch.optim.SGD), torch.optim.SGD([model.weight])]
    with pytest.raises(ValueError, match="use one for every optimizer, or else for none"):
        accumulate.clip_gradients(model, mixed)


def test_a_plain_optimizer_beside_zero_is_refused():
    launch(1, with_a_plain_optimizer_beside_zero)


def complaints_about_averaging(kind):
    torch.manual_seed(0)
    body, head = nn.Linear(2, 2), nn.Linear(2, 2)
    model, mine = nn.Sequential(body, head), [*body.parameters(), *head.parameters()]
    optimizer = torch.optim.SGD(mine)
    if kind == "zero and a plain optimizer":
        optimizer = zero.ZeroOptimizer(body.parameters(), torch.optim.SGD)
    elif kind == "a head outside ddp":
        model[0] = parallel.apply_ddp(body)
    elif kind == "by hand":
        for weight in mine:
            weight.register_post_accumulate_grad_hook(lambda one: dist.all_reduce(one.grad))

    def summed_loss(micro):
        return nn.functional.cross_entropy(model(micro["inputs"]), micro["labels"], reduction="sum")

    batch = {"inputs": torch.eye(2), "labels": torch.tensor([0, 1])}
    arguments = (model, optimizer, accumulate.split_batch(batch), summed_loss)
    with warnings.catch_warnings(record=True, action="always") as caught:
        accumulate.accumulate_gradients(*arguments)  # whose caller may yet average them
    messages, before = [str(one.message) for one in caught], head.weight.clone()
    model.zero_grad()
    try:
        accumulate.train_step(*arguments)
    except ValueError as error:
        messages.append(str(error))
        assert torch.equal(head.weight, before)
    return messages


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("zero and a plain optimizer", "1.weight"),
        ("a head outside ddp", "1.weight"),
        ("no wrapper", "0.weight"),
        ("by hand", None),
    ],
)
def test_a_gradient_that_nothing_averages_is_never_applied(kind, name):
    for messages in launch(2, complaints_about_averaging, kind):
        assert [f"gradient of {name}," in one for one in messages] == ([True] * 2 if name else [])


def decay_groups_under_fsdp1():
    model, _ = wrapped("fsdp1")
    everything = list(model.parameters())
    by_name = [{"params": everything, "weight_decay": 0.1}, {"params": []}]
    step(model, torch.optim.SGD(by_name), [micro(1)])
    by_ndim = [
        {"params": [one for one in everything if one.ndim > 1], "weight_decay": 0.1},
        {"params": [one for one in everything if one.ndim < 2]},
    ]
    with pytest.raises(ValueError, match="by name and not by ndim"):
        step(model, torch.optim.SGD(by_ndim), [micro(1)])


def test_decay_groups_by_ndim_are_refused_under_fsdp1():
    launch(2, decay_groups_under_fsdp1)


@pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")  # torch's, about tensor["labels"]
@pytest.mark.parametrize("batch", [(1, 2), {"targets": torch.ones(2)}, torch.ones(2, 2)])
def test_a_batch_with_no_labels_field_is_refused(batch):
    with pytest.raises(ValueError, match='a dict with a "labels" field'):
        accumulate.split_batch(batch)
    with pytest.raises(ValueError, match='a dict with a "labels" field'):
        accumulate.accumulate_gradients(None, None, [batch], None)


def test_a_skipped_update_warns_unless_a_loss_scale_explains_it(recwarn):
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())

    def summed_loss(micro):  # a mean that is masked by hand, which is 0 / 0 on a masked micro-batch
        is_valid = micro["labels"] != -100
        mean = (model(torch.ones(1)) * is_valid).sum() / is_valid.sum()
        return mean.where(is_valid.any(), 0) * is_valid.sum()

    batches = [{"labels": torch.tensor([label])} for label in (1, -100)]
    scale = accumulate.LossScale()
    assert accumulate.train_step(model, optimizer, batches, summed_loss, loss_scale=scale).skipped
    assert not recwarn
    with pytest.warns(UserWarning, match="skipped an update"):
        assert math.isfinite(accumulate.train_step(model, optimizer, batches, summed_loss).loss)
    with pytest.warns(UserWarning, match="skipped an update"):
        while scale.value >= 1:
            accumulate.train_step(model, optimizer, batches, summed_loss, loss_scale=scale)


def splits():
    generator, seen = random.Random(0), []
    for _ in range(100):
        rows, size = generator.randint(1, 20), generator.randint(1, 8)
        micro_batches = accumulate.split_batch({"labels": torch.arange(rows)}, size)
        assert all(0 < len(one["labels"]) <= size for one in micro_batches)
        labels = torch.cat([one["labels"] for one in micro_batches])
        seen.append((rows, len(micro_batches), labels[labels >= 0].tolist()))
    return seen


def test_any_batch_splits_into_equally_many_micro_batches_with_each_row_once():
    for case in zip(*launch(3, splits), strict=True):
        rows, counts, labels = zip(*case, strict=True)
        assert len(set(counts)) == 1
        assert [row for one in labels for row in one] == list(range(rows[0]))


def refused_sync():
    with pytest.raises(ValueError, match="only FSDP2") as caught:
        step(*wrapped("fsdp1"), [micro(1)], sync="replicas-last")
    return caught.type


def test_only_fsdp2_defers_the_all_reduce_alone():
    assert launch(2, refused_sync) == [ValueError] * 2
