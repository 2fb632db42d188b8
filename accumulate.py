"""From micro-batches to one correct optimizer step, under any data-parallel wrapper.

A wrapper is whatever averages the gradients over the ranks: DDP, ZeRO or FSDP.

The loss of a step is the sum over its valid tokens (those that aren't padding) divided by their
count, over all micro-batches and all ranks. A mean of per-micro-batch means is not that: it
overweights the tokens of short ones. So the ranks first add up their token counts, and each
micro-batch then contributes (its summed loss / the global count). Wrappers average gradients over N
ranks, so a factor of N turns their average back into the sum.

A rank holds one micro-batch's activations at a time. Beside the wrapper's own traffic, a step
sends a few numbers: the token counts, the loss and, if gradients are sharded, their norm.
`split_batch` sends a checksum too, to see that all ranks have the same batch.
`train_step` makes the host wait twice, for the counts and then for the rest, however many
micro-batches it runs.

    import time
    import torch
    import torch.nn.functional as F
    from accumulate import split_batch, train_step

    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Embedding(10, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def summed_loss(micro):
        return F.cross_entropy(model(micro["inputs"]), micro["labels"], reduction="sum")

    batch = {"inputs": torch.arange(5), "labels": torch.tensor([1, 2, -100, 4, 5])}
    result = train_step(model, optimizer, split_batch(batch, 2), summed_loss, sync="last")
    assert result.tokens == 4
    torch.distributed.destroy_process_group()
    time.sleep(0.2)  # gloo's threads can abort a process that exits while they are tidying up
"""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate
from torch.optim import Optimizer

__all__ = [
    "LossScale",
    "StepResult",
    "accumulate_gradients",
    "clip_gradients",
    "gradient_sync",
    "split_batch",
    "train_step",
]

IGNORE = -100  # the label of a token that has no loss, as in F.cross_entropy; the rest are "valid"
Batch = Mapping[str, Any]  # its "labels" has one entry for each token, or other term of the loss
_Optimizers = Optimizer | Sequence[Optimizer]  # several may share out one model's parameters


@dataclass(frozen=True)
class StepResult:
    """The same on every rank."""

    loss: float
    grad_norm: float  # before clipping
    tokens: int
    skipped: bool  # there was no update: no token was valid, or a gradient was not finite


def train_step(
    model: nn.Module,
    optimizer: _Optimizers,
    micro_batches: Sequence[Batch],
    summed_loss: Callable[[Any], Tensor],
    *,
    group: dist.ProcessGroup | None = None,
    sync: str = "every",
    max_norm: float = math.inf,
    loss_scale: "LossScale | None" = None,
    ignore_index: int = IGNORE,
) -> StepResult:
    """One optimizer step. `accumulate_gradients` and `clip_gradients` explain the arguments.

    In all three, `optimizer` may be a list. They then share one norm, and skip together.
    """
    # 1. Forward and backward, on each micro-batch.
    scale = loss_scale.value if loss_scale else 1.0
    sums, tokens = _forward_and_backward(
        model, optimizer, micro_batches, summed_loss, group, sync, scale, ignore_index
    )
    if tokens == 0:
        return StepResult(loss=0.0, grad_norm=0.0, tokens=0, skipped=True)

    # 2. Clip. Each read from the device is a wait, so we read the norm and the loss together.
    _check_max_norm(max_norm)
    gradients, norm_on_device = _unscale_and_measure(model, optimizer, scale)
    norm, loss, *squares = torch.cat([norm_on_device.to(sums.device)[None], sums]).tolist()
    if fault := _not_averaged(model, optimizer, squares):
        raise ValueError(fault)
    _clip(gradients, norm, max_norm)

    # 3. Update. An inf or NaN on any rank shows in the global norm, so all ranks skip together.
    finite = math.isfinite(norm)
    for one in _as_list(optimizer):
        if finite:
            _step_in_place(one)
        one.zero_grad()
    if loss_scale:
        loss_scale.update(overflowed=not finite)
    could_be_the_scale = loss_scale is not None and loss_scale.value >= 1
    if not finite and not could_be_the_scale:  # the loss may look normal, and hide this
        warnings.warn("skipped an update, as the gradient has an inf or a NaN", stacklevel=2)
    return StepResult(loss / tokens, norm, tokens, skipped=not finite)


def accumulate_gradients(
    model: nn.Module,
    optimizer: _Optimizers,
    micro_batches: Sequence[Batch],
    summed_loss: Callable[[Any], Tensor],
    *,
    group: dist.ProcessGroup | None = None,
    sync: str = "every",
    scale: float = 1.0,
    ignore_index: int = IGNORE,
) -> tuple[float, int]:
    """Runs forward and backward on each micro-batch. Returns the step's loss and its token count.

    `summed_loss(micro_batch)` runs the model and returns the sum, not the mean, over the valid
    tokens. Those are the ones whose label is not `ignore_index`, so that must be the label that
    your loss ignores. `group` is the ranks that have different data: by default, all. Each needs at
    least one micro-batch. `sync` is explained in `gradient_sync`, and `scale` in `LossScale`.

    A gradient that no wrapper has averaged gets only a warning, as you may be about to average it
    yourself. In `train_step`, it is an error.
    """
    sums, tokens = _forward_and_backward(
        model, optimizer, micro_batches, summed_loss, group, sync, scale, ignore_index
    )
    if tokens == 0:
        return 0.0, 0
    loss, *squares = sums.tolist()
    if fault := _not_averaged(model, optimizer, squares):
        warnings.warn(fault, stacklevel=2)
    return loss / tokens, tokens


def _forward_and_backward(
    model: nn.Module,
    optimizer: _Optimizers,
    micro_batches: Sequence[Batch],
    summed_loss: Callable[[Any], Tensor],
    group: dist.ProcessGroup | None,
    sync: str,
    scale: float,
    ignore_index: int,
) -> tuple[Tensor, int]:
    """The loop itself. Returns the sums from `_sum_the_loss`, unread, and the token count."""
    _, ranks = _rank_and_size(group)
    tokens, count = _count_over_ranks(micro_batches, group, ignore_index)
    if tokens == 0:
        return torch.zeros(1), 0
    # Each backward has collectives, so every rank must run `count` of them. One that has too few
    # micro-batches adds masked ones, in which no token is valid.
    micro_batches = _add_masked_micro_batches(micro_batches, count, micro_batches[0], ignore_index)

    losses = []
    for index, micro in enumerate(micro_batches):
        with gradient_sync(model, optimizer, sync, is_last=index == count - 1):
            loss = _zero_if_masked(summed_loss(micro), micro, ignore_index)
            (loss * (scale * ranks / tokens)).backward()  # `ranks` cancels the wrapper's averaging
        losses.append(loss.detach().float())
    return _sum_the_loss(torch.stack(losses).sum(), model, optimizer, group), tokens


@contextmanager
def gradient_sync(model: Any, optimizer: Any, sync: str, *, is_last: bool) -> Iterator[None]:
    """Goes around one micro-batch's forward and backward, and says when gradients are reduced.

    To sync is to reduce: to average the gradients over the ranks. With "every", a wrapper does so
    in every backward, as it would if left alone. With "last", it waits for the last micro-batch and
    sends less, but meanwhile each rank adds up full gradients. DDP holds those anyway.

    HSDP reduces in two phases, which can wait separately. Its ranks form replicas: groups that
    together hold one copy of the model. A reduce-scatter averages over a replica, and leaves each
    rank with only its own shard of the result. An all-reduce then averages that shard over the
    replicas. In each micro-batch but the last:

        sync               reduce-scatter      all-reduce          gradients add up
                           within a replica    between replicas
        "every"            yes                 yes                 in shards
        "replicas-last"    yes                 no                  in shards
        "last"             no                  no                  in full, on every rank

    So "replicas-last" spares the slow links at no cost in memory. Only FSDP2 can do it. DDP has
    just the all-reduce, and ZeRO and plain FSDP have just the reduce-scatter. Every mode gives the
    same gradient. Under FSDP2 and ZeRO, the weights are all-gathered alike in each.
    """
    _check_sync(model, sync, is_last)
    # We recognize each wrapper by its methods, so that this file needs to import none of them.
    if hasattr(model, "set_requires_all_reduce"):  # FSDP2, with or without replicas
        reduce_scatter = is_last or sync != "last"
        all_reduce = is_last or sync == "every"
        model.set_requires_gradient_sync(reduce_scatter)  # turns both collectives on or off
        model.set_requires_all_reduce(all_reduce)  # overrules that for the all-reduce alone
        # A backward that completes the reduction must wait for it, which FSDP2 does in its last.
        model.set_is_last_backward(all_reduce)
        try:
            yield
        finally:  # the setters stay as set, and would silently spoil a later ordinary backward
            model.set_requires_gradient_sync(True)
            model.set_is_last_backward(True)
    elif is_last or sync == "every":  # any other wrapper reduces unless it is told not to
        yield
    elif hasattr(model, "no_sync"):  # DDP, FSDP1 and ZeRO stage 3
        with model.no_sync():  # DDP reads this during forward, so forward must be inside too
            yield
    else:  # ZeRO stages 1 and 2, where the optimizer has the hooks, or one plain process
        with ExitStack() as stack:
            for one in _as_list(optimizer):
                if _is_zero(one):
                    stack.enter_context(one.no_sync())
            yield


# The loss scale, for fp16


@dataclass
class LossScale:
    """fp16 rounds small gradients to zero, so we multiply the loss by `value` before backward.

    The gradients are divided by it again before clipping. It halves after an overflow, and doubles
    after `growth_interval` steps without one.
    """

    value: float = 2.0**16
    good_steps: int = 0
    growth_interval: int = 2000

    def update(self, overflowed: bool) -> None:
        if overflowed:
            self.value /= 2
            self.good_steps = 0
            return
        self.good_steps += 1
        if self.good_steps >= self.growth_interval:
            self.value *= 2
            self.good_steps = 0


# Clipping


def clip_gradients(
    model: nn.Module, optimizer: Any, max_norm: float = math.inf, *, scale: float = 1.0
) -> float:
    """Divides the gradients by `scale`, then clips them. Returns their global norm before clipping.

    The global norm is that of the whole gradient, of which a rank may hold only a shard. torch's
    own `clip_grad_norm_` sees just that shard under FSDP1, and raises if parameters are sharded
    over different groups of ranks, as experts are. We take the parameters of both the model and
    the optimizer, which may have more: a separate head, say.
    """
    _check_max_norm(max_norm)
    gradients, norm_on_device = _unscale_and_measure(model, optimizer, scale)
    norm = norm_on_device.item()
    _clip(gradients, norm, max_norm)
    return norm


@torch.no_grad()
def _clip(gradients: list[Tensor], norm: float, max_norm: float) -> None:
    if gradients and max_norm < norm < math.inf:
        torch._foreach_div_(gradients, (norm + 1e-6) / max_norm)  # one operator for a whole list


@torch.no_grad()
def _unscale_and_measure(
    model: nn.Module, optimizer: Any, scale: float
) -> tuple[list[Tensor], Tensor]:
    """Returns this rank's gradients, and their global norm."""
    optimizers = _as_list(optimizer)
    _check_optimizers(model, optimizers, scale)
    parameters = list(dict.fromkeys([*model.parameters(), *_parameters_of(optimizers)]))
    if any(map(_is_zero, optimizers)):  # a plain gradient is outside ZeRO, and differs by rank
        parameters = [one for one in parameters if isinstance(one.grad, DTensor)]
    gradients = [_local(one.grad) for one in parameters if one.grad is not None]
    if gradients and scale != 1:
        torch._foreach_div_(gradients, scale)

    fsdp1s = _outermost_fsdp1(model)  # only FSDP1 can measure its own shards
    squares = [one.clip_grad_norm_(math.inf).float().square() for one in fsdp1s]
    measured = {parameter for module in fsdp1s for parameter in module.parameters()}
    rest = [one for one in parameters if one not in measured]
    return gradients, sum(squares, _global_square(rest, _expert_groups(model))).sqrt()


def _global_square(
    parameters: list[Tensor], expert_groups: dict[Tensor, dist.ProcessGroup]
) -> Tensor:
    """The square of the norm. It counts each element once, however it is spread over the ranks.

    For each axis of its mesh, a DTensor has one of three placements:

        Shard       the ranks have different elements    add up their sums of squares
        Replicate   the ranks have equal copies          nothing to add: one copy counts
        Partial     the ranks have terms of a sum        add up the terms first, then square

    Gradients that are sharded over the same groups of ranks share one all-reduce for each group.
    """
    alike: dict[tuple[dist.ProcessGroup, ...], list[Tensor]] = {}
    for parameter in parameters:
        # A rank with no gradient here must still join the all-reduces of the ranks that have one.
        groups = _shard_groups(parameter if parameter.grad is None else parameter.grad)
        if parameter in expert_groups:
            groups += (expert_groups[parameter],)
        alike.setdefault(groups, []).append(parameter)

    total = torch.zeros(())
    for groups, members in alike.items():
        subtotal = _sum_of_squares(members)
        for group in groups:
            subtotal = _sum_over(group, subtotal)
        total = total + subtotal
    return total


def _shard_groups(tensor: Tensor) -> tuple[dist.ProcessGroup, ...]:
    """One group of ranks for each mesh axis along which `tensor` is sharded."""
    groups = []
    if isinstance(tensor, DTensor):
        for axis, placement in enumerate(tensor.placements):
            if not placement.is_replicate() and not placement.is_partial():
                groups.append(tensor.device_mesh.get_group(axis))
    return tuple(groups)


def _sum_of_squares(parameters: list[Tensor]) -> Tensor:
    """Of the elements of their gradients that this rank holds."""
    values = [_own_elements(one.grad) for one in parameters if one.grad is not None]
    if not values:
        return _local(parameters[0]).new_zeros((), dtype=torch.float32)
    # A CPU's norm adds up one element after another, so in fp32 a large tensor's is 0.1% off.
    is_wide = any(one.is_cpu or one.dtype == torch.float64 for one in values)
    norms = torch._foreach_norm(values, 2, torch.float64 if is_wide else torch.float32)
    return torch.stack(norms).square().sum().float()


def _own_elements(gradient: Tensor) -> Tensor:
    if isinstance(gradient, DTensor) and any(one.is_partial() for one in gradient.placements):
        summed = [Replicate() if one.is_partial() else one for one in gradient.placements]
        gradient = gradient.redistribute(placements=summed)  # an all-reduce
    values = _local(gradient)
    if values.is_sparse:  # it may list an index twice, and coalescing adds those entries up
        values = values.coalesce().values()
    return values.abs() if values.is_complex() else values


# From a global batch to micro-batches


def split_batch(
    batch: Batch,
    micro_batch_size: int | None = None,
    group: dist.ProcessGroup | None = None,
    *,
    same_size: bool = False,
    ignore_index: int = IGNORE,
    check: bool = True,
) -> list[Batch]:
    """This rank's rows of a global batch, as micro-batches. Every rank gets equally many.

    A row is one example, such as a sequence. Here are 5 rows, a to e, in micro-batches of 2. "-" is
    a masked row, whose labels are all `ignore_index`, so that it has no loss:

        rank 0   [a b] [-]
        rank 1   [c d] [e]

    `same_size` fills short micro-batches up with masked rows, so that compiled code sees one shape.

    A string or a number goes to every micro-batch as it is. Any other field must have one entry for
    each row.

    Every rank must pass the same batch, and one small all-reduce checks that. Rows from a
    DistributedSampler are already this rank's own, and to split those again would drop data.
    Turn `check` off if the batches differ on purpose, or if you split in a loader's thread.
    """
    rank, ranks = _rank_and_size(group)
    rows = len(_labels(batch))
    if rows == 0 or (micro_batch_size is not None and micro_batch_size < 1):
        raise ValueError(f"cannot split {rows} rows into micro-batches of {micro_batch_size}")
    if check and ranks > 1:
        _check_same_batch(batch, group)
    most_rows = math.ceil(rows / ranks)  # that any rank gets
    size = min(micro_batch_size or most_rows, most_rows)
    start, stop = rank * rows // ranks, (rank + 1) * rows // ranks

    def take(first: int, end: int) -> Batch:
        return _select(batch, slice(first, end))

    mine = [take(first, min(first + size, stop)) for first in range(start, stop, size)]
    mine = _add_masked_micro_batches(mine, math.ceil(most_rows / size), take(0, 1), ignore_index)
    if same_size:
        mine = [_add_masked_rows(micro, size, ignore_index) for micro in mine]
    return mine


def _add_masked_micro_batches(
    given: Sequence[Batch], count: int, like: Batch, ignore_index: int
) -> list[Batch]:
    """Fills `given` up to `count`, with copies of `like` in which no label is valid."""
    if len(given) == count:
        return list(given)
    masked = {**like, "labels": _masked(like["labels"], ignore_index)}
    return list(given) + [masked] * (count - len(given))


def _zero_if_masked(loss: Tensor, micro: Batch, ignore_index: int) -> Tensor:
    """A masked micro-batch counts for nothing, even under a loss that ignores no label."""
    has_tokens = (micro["labels"] != ignore_index).any()
    # An `if` would make the host wait for a GPU.
    return torch.where(has_tokens.to(loss.device, non_blocking=not loss.is_cpu), loss, 0)


def _add_masked_rows(micro: Batch, size: int, ignore_index: int) -> Batch:
    rows = len(micro["labels"])
    if rows < size and micro["labels"].is_floating_point():
        raise ValueError("a loss on float labels would count the masked rows, so drop same_size")
    filled = _select(micro, list(range(rows)) + [0] * (size - rows))  # copies of the first row
    if rows < size:
        filled["labels"][rows:] = _masked(filled["labels"][rows:], ignore_index)
    return filled


def _select(batch: Batch, rows: slice | list[int]) -> dict[str, Any]:
    """Those rows of each field."""
    count, selected = len(batch["labels"]), {}
    for key, value in batch.items():
        shape = [len(value)] if isinstance(value, Sequence) else list(getattr(value, "shape", []))
        if isinstance(value, str | int | float | None):
            selected[key] = value
        elif shape[:1] == [count]:
            selected[key] = value[rows]
        else:
            raise ValueError(
                f"the batch has {count} rows, but its {key!r} has the shape {shape}, so give that "
                "field one entry for each row, or add it to the micro-batches after the split"
            )
    return selected


# Machinery and guards


def _count_over_ranks(
    micro_batches: Sequence[Batch], group: dist.ProcessGroup | None, ignore_index: int
) -> tuple[int, int]:
    """The valid tokens on all ranks together, and the most micro-batches that any rank has."""
    if not micro_batches:
        raise ValueError("each rank needs a micro-batch, so give this one a masked row")
    rank, ranks = _rank_and_size(group)
    labels = [_labels(micro) for micro in micro_batches]
    valid = torch.stack([(one != ignore_index).sum() for one in labels])
    # Each rank fills in its own row: its tokens, its micro-batches, and four counts for the checks
    # below. They share one all-reduce, so that the checks cost no wait of their own.
    table = valid.new_zeros(ranks, 6)
    table[rank, 0].copy_(valid.sum())
    table[rank, 1].fill_(len(micro_batches))
    if labels[0].is_floating_point() and labels[0].ndim > 1:
        table[rank, 2].copy_(torch.stack([_probabilities_in(one) for one in labels]).sum())
    if labels[0].dtype.is_signed and not labels[0].is_floating_point():
        table[rank, 3:].copy_(_kinds_of_integer_in(labels, ignore_index))
    tokens, counts, probabilities, *kinds = _sum_over(group, table).T.tolist()  # one wait
    _check_no_other_ignored_label(*map(sum, kinds), ignore_index=ignore_index)
    if 0 < sum(tokens) == sum(probabilities):
        raise ValueError(
            "the labels are probabilities, and each class would count as a token, so move them to "
            'another field, and give "labels" one entry for each term of the loss'
        )
    return sum(tokens), max(counts)


def _sum_the_loss(loss: Tensor, model: nn.Module, optimizer: _Optimizers, group: Any) -> Tensor:
    """The loss over all ranks. After it comes a number from each rank, for `_not_averaged`."""
    rank, ranks = _rank_and_size(group)
    row = _local(loss).new_zeros(1 + ranks)
    row[0] = _local(loss)
    if ranks > 1:
        for parameter in _outside_any_wrapper(model, _as_list(optimizer)):  # usually none
            row[1 + rank] += _sum_of_squares([parameter]).to(row.device)
    return _sum_over(group, row)


def _not_averaged(model: nn.Module, optimizer: _Optimizers, squares: list[float]) -> str | None:
    """Says what is wrong, if the gradients outside any wrapper have another size on each rank."""
    if max(squares) - min(squares) > 1e-4 * max(squares):
        names = _outside_any_wrapper(model, _as_list(optimizer)).values()
        return (
            f"nothing has averaged the gradient of {next(iter(names), 'a parameter')}, so the "
            "ranks' weights would drift apart. Put all that trains under DDP, FSDP or ZeRO."
        )
    return None


def _outside_any_wrapper(model: nn.Module, optimizers: list[Any]) -> dict[Any, str]:
    """Each parameter with a plain gradient that no wrapper has, and its name."""
    names = dict.fromkeys(_parameters_of(optimizers), "a parameter outside the model")
    names |= {parameter: name for name, parameter in model.named_parameters()}
    wrapped: set[Tensor] = set()
    for module in model.modules():
        if _is_ddp_with_unfrozen_parameters(module):  # we can't tell which, so we suspect them all
            names |= dict.fromkeys(module.parameters(), "what was frozen when DDP wrapped it")
        elif hasattr(module, "no_sync") or hasattr(module, "ep_mesh"):
            # DDP and FSDP1 have `no_sync`. A divided list of experts has `ep_mesh`, and its
            # gradients are meant to differ between the ranks.
            wrapped.update(module.parameters())
    return {
        one: name for one, name in names.items() if type(one.grad) is Tensor and one not in wrapped
    }


def _is_ddp_with_unfrozen_parameters(module: Any) -> bool:
    """DDP averages only the parameters that trained when it was made, and tells just how many."""
    if not isinstance(module, nn.parallel.DistributedDataParallel):
        return False
    averaged = module._get_ddp_logging_data()["num_parameter_tensors"]  # no public name
    return sum(one.requires_grad for one in module.parameters()) > averaged


def _step_in_place(optimizer: Optimizer) -> None:
    """After `p.data = new`, a DTensor has its old values. Only its storage shows the attempt."""
    sharded = [one for one in _parameters_of([optimizer]) if isinstance(one, DTensor)]
    before = [one.untyped_storage() for one in sharded]
    optimizer.step()
    if before != [one.untyped_storage() for one in sharded]:
        raise ValueError(
            f"{type(optimizer).__name__} assigns to a parameter's .data, which a sharded parameter "
            "ignores. Write p.data.copy_(new) there, in place of p.data = new."
        )


def _probabilities_in(labels: Tensor) -> Tensor:
    """How many of the labels are in distributions over the last dim, or else over dim 1."""
    counts = [labels.new_zeros((), dtype=torch.long)]
    for dim in {1, labels.ndim - 1}:
        if labels.size(dim) > 1:
            is_distribution = (labels >= 0).all(dim) & ((labels.float().sum(dim) - 1).abs() < 0.01)
            counts.append(is_distribution.sum() * labels.size(dim))
    return torch.stack(counts).max()


def _kinds_of_integer_in(labels: list[Tensor], ignore_index: int) -> Tensor:
    """How many of the valid labels are -1 or -100, are another negative, and are 0 or above 1."""
    flat = torch.cat([one.flatten() for one in labels])
    flat = flat.where(flat != ignore_index, 1)  # 1 is of none of the three kinds
    is_usually_ignored = (flat == -1) | (flat == -100)
    kinds = [is_usually_ignored, (flat < 0) & ~is_usually_ignored, (flat == 0) | (flat > 1)]
    return torch.stack(kinds).sum(1)


def _check_no_other_ignored_label(
    usually_ignored: int, other_negatives: int, classes: int, *, ignore_index: int
) -> None:
    """No class is negative, so a -1 or -100 among classes must be a label that the loss ignores.

    Not all integer labels are classes. We let them pass if they are only +1 and -1, as for a hinge
    loss, or if they have other negative values, as a regression's targets may.
    """
    if usually_ignored > 0 and classes > 0 and other_negatives == 0:
        raise ValueError(
            f"a label of -1 or -100 would count as a token, since ignore_index is {ignore_index}. "
            "If your loss ignores that label, pass it as ignore_index. If not, use float labels."
        )


def _check_same_batch(batch: Batch, group: dist.ProcessGroup | None) -> None:
    """Compares a checksum of each rank's tensors. Of a large tensor, it takes a sample."""
    checksum = torch.tensor(len(batch["labels"]))
    for value in batch.values():
        if isinstance(value, Tensor) and not value.is_sparse:
            # We take about 4096 elements. The stride is odd, because an even one could be a
            # multiple of the row's length, and pick the same column of each row.
            stride = value.numel() // 4096
            if stride % 2 == 0:
                stride += 1
            sample = value.detach().flatten()[::stride].clone(memory_format=torch.contiguous_format)
            # Each byte is weighted by its position, so that another order gives another sum.
            data = sample.view(torch.uint8).long()
            checksum = checksum + (data * torch.arange(1, len(data) + 1, device=data.device)).sum()
    rank, ranks = _rank_and_size(group)
    checksums = checksum.new_zeros(ranks)  # each rank fills in its own
    checksums[rank].copy_(checksum)
    checksums = _sum_over(group, checksums)
    are_equal = checksums.min() == checksums.max()
    message = (
        "the ranks gave split_batch different batches. If a DistributedSampler has split the rows "
        "already, leave split_batch out. If the batches differ on purpose, pass check=False."
    )
    if are_equal.is_cuda:  # unlike an `if`, this doesn't make the host wait for the GPU
        torch._assert_async(are_equal, message)
    elif not are_equal:
        raise ValueError(message)


def _labels(batch: Batch) -> Tensor:
    try:
        return batch["labels"]
    except (KeyError, TypeError, IndexError):
        raise ValueError('a batch must be a dict with a "labels" field') from None


def _masked(labels: Tensor, ignore_index: int) -> Tensor:
    if labels.dtype == torch.bool or (ignore_index < 0 and not labels.dtype.is_signed):
        raise ValueError(f"labels of {labels.dtype} can't be masked, so convert them with .long()")
    return torch.full_like(labels, ignore_index)


def _check_max_norm(max_norm: float) -> None:
    if not max_norm > 0:
        raise ValueError(f"max_norm must be above 0, not {max_norm}; math.inf turns clipping off")


def _check_optimizers(model: nn.Module, optimizers: list[Any], scale: float) -> None:
    is_zero = set(map(_is_zero, optimizers))
    if len(is_zero) > 1:
        raise ValueError(
            "a ZeroOptimizer averages only its own gradients, so use one for every optimizer, or "
            "else for none, and take DDP, FSDP2 or stage 3, as Muon needs"
        )
    for one in optimizers:
        if (setting := _setting_of_an_empty_group(one)) and _outermost_fsdp1(model):
            raise ValueError(
                f"a group with its own {setting} is empty. FSDP1 makes every parameter 1-D, so "
                "choose the groups by name and not by ndim, or leave that group out"
            )
    in_model: set[Tensor] = set(model.parameters())
    in_optimizers = set(_parameters_of(optimizers))
    if True in is_zero:
        if any(type(one.grad) is Tensor for one in in_optimizers):
            raise ValueError(
                "the gradients are not reduced yet, so take the last backward out of no_sync"
            )
        beyond = [one for one in in_model - in_optimizers if isinstance(one.grad, DTensor)]
    else:
        beyond = list(in_optimizers - in_model)
    # The caller may unscale these in a second call. And only FSDP1 can measure its own shards.
    for parameter in beyond:
        if parameter.requires_grad and (scale != 1 or hasattr(parameter, "_fsdp_flattened")):
            raise ValueError(
                "the model and the optimizer have different parameters, so pass one module that "
                "holds them all, such as nn.ModuleList([body, head]), and a list of all optimizers"
            )


def _setting_of_an_empty_group(optimizer: Optimizer) -> str | None:
    """The name of a setting whose value only an empty group has, so that no parameter gets it."""
    in_use = [group for group in optimizer.param_groups if group["params"]]
    for empty in [group for group in optimizer.param_groups if not group["params"]]:
        for name in optimizer.defaults:
            if name == "weight_decay" and not empty[name]:  # fair, in a model with no norm or bias
                continue
            if all(group[name] != empty[name] for group in in_use):
                return name
    return None


def _check_sync(model: Any, sync: str, is_last: bool) -> None:
    if sync not in ("every", "replicas-last", "last"):
        raise ValueError(f"sync must be every, replicas-last or last, not {sync!r}")
    if sync == "replicas-last" and not hasattr(model, "set_requires_all_reduce"):
        raise ValueError('only FSDP2 can defer the all-reduce alone, so sync on "every" or "last"')
    is_offloaded_fsdp1 = getattr(getattr(model, "cpu_offload", None), "offload_params", False)
    if is_offloaded_fsdp1 and sync == "every" and not is_last:
        raise ValueError('FSDP1 with offload keeps only its latest reduction, so sync on "last"')


def _expert_groups(model: nn.Module) -> dict[Tensor, dist.ProcessGroup]:
    """For each weight in a divided list of experts, the ranks among which the list is divided."""
    groups: dict[Tensor, dist.ProcessGroup] = {}
    for module in model.modules():
        if mesh := getattr(module, "ep_mesh", None):  # model_parallel.py sets it
            groups |= dict.fromkeys(module.parameters(), mesh.get_group())
    return groups


def _outermost_fsdp1(module: nn.Module) -> list[Any]:
    if hasattr(module, "clip_grad_norm_"):
        return [module]
    return [found for child in module.children() for found in _outermost_fsdp1(child)]


def _is_zero(optimizer: Any) -> bool:
    return hasattr(optimizer, "no_sync")  # ZeRO stages 1 and 2, whose hooks are the optimizer's


def _as_list(optimizer: Any) -> list[Any]:
    if optimizer is None:
        return []
    return list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]


def _parameters_of(optimizers: list[Any]) -> list[Tensor]:
    return [p for one in optimizers for group in one.param_groups for p in group["params"]]


def _local(tensor: Tensor) -> Tensor:
    """This rank's shard of a DTensor, which is torch's type for a tensor spread over ranks."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _rank_and_size(group: dist.ProcessGroup | None) -> tuple[int, int]:
    if not dist.is_initialized():
        return 0, 1
    return dist.get_rank(group), dist.get_world_size(group)


def _sum_over(group: dist.ProcessGroup | None, tensor: Tensor) -> Tensor:
    _, ranks = _rank_and_size(group)
    if ranks > 1:
        if "cpu" not in dist.get_backend_config(group):  # NCCL and HCCL carry no CPU tensors
            tensor = tensor.to(torch.accelerator.current_accelerator(), non_blocking=True)
        dist.all_reduce(tensor, group=group)
    return tensor
