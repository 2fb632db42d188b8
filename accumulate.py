"""Gradient accumulation: from several micro-batches on each rank to one correct optimizer step.

This file assumes lessons 1 to 13, and above all lesson 5. It doesn't average any gradient itself.
That is the job of DDP, ZeRO or FSDP, whose hooks do it during backward. We call whichever of those
you use "the wrapper".

We want the gradient of one loss: the mean over all valid tokens of the step, in all micro-batches
and on all ranks. A token is valid unless it is padding. Say that 2 ranks have 12 valid tokens:

                                                rank 0          rank 1
    valid tokens in each micro-batch            1 and 3         2 and 6
    each micro-batch's summed loss is scaled    by 2 / 12       by 2 / 12
    the wrapper averages over the 2 ranks       so each token counts for 1/12, as it should

So the ranks must first add up their counts of tokens, to get the 12. The 2 is the number of ranks.
It cancels the wrapper's division by that number. If each micro-batch took its own mean instead, a
token in a short micro-batch would count for more than a token in a long one.

Run this example with torchrun:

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
    micro_batches = split_batch(batch, micro_batch_size=2)  # this rank's part of the batch
    result = train_step(model, optimizer, micro_batches, summed_loss, sync="last")
    assert result.tokens == 4
    torch.distributed.destroy_process_group()
    time.sleep(0.2)  # gloo's threads can abort a process that exits while they are tidying up
"""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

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

IGNORE = -100  # the label of a padding token, which F.cross_entropy ignores
Batch = Mapping[str, Any]  # a dict of tensors. It must have "labels", with one for each token.
_Optimizers = Optimizer | Sequence[Optimizer]  # one optimizer, or a list of several


@dataclass(frozen=True)
class StepResult:
    """The same on every rank."""

    loss: float  # the mean over all ranks' valid tokens
    grad_norm: float  # before clipping
    tokens: int  # how many were valid
    skipped: bool  # there was no update: no token was valid, or `grad_norm` was not finite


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
    """Runs forward and backward on each micro-batch, then clips the gradient, and updates.

    After the update it clears the gradients, so your loop needs no `zero_grad`.

    optimizer        One optimizer, or a list of several that each have some of the parameters.
    micro_batches    This rank's own: at least one. `split_batch` can cut them from a global batch.
    summed_loss      A function that runs the model on one micro-batch. It must return the sum
                     of the valid tokens' losses, and not their mean.
    group            The ranks among which the batch is split. The default is all the ranks. Only
                     tensor parallelism, in lesson 16, needs a smaller group.
    sync             After which micro-batches the gradients are averaged: see `gradient_sync`.
    max_norm         The limit for clipping, as in lesson 10. By default there is none.
    loss_scale       Only for fp16, in which small gradients would round to zero. We multiply the
                     loss by `loss_scale.value`, and later divide the gradients by the same number.
    ignore_index     The label that marks a token as not valid. Your loss must ignore it too.
    """
    _check_max_norm(max_norm)
    optimizers = _as_list(optimizer)
    _, ranks = _rank_and_size(group)
    scale = loss_scale.value if loss_scale else 1.0

    # 1. Count the valid tokens on all ranks.
    tokens, most_micro_batches = _count_over_ranks(micro_batches, group, ignore_index)
    if tokens == 0:
        return StepResult(loss=0.0, grad_norm=0.0, tokens=0, skipped=True)
    # The wrapper's collectives are in forward and backward, so all ranks must run equally many
    # micro-batches, or the job could hang. A rank that has too few adds dummies. A dummy is a
    # copy of the rank's first micro-batch, but with every label marked as padding.
    micro_batches = _add_dummies(micro_batches, most_micro_batches, micro_batches[0], ignore_index)

    # 2. Forward and backward. Each backward adds to `.grad`, and frees its activations.
    losses = []
    for index, micro in enumerate(micro_batches):
        is_last = index == len(micro_batches) - 1
        with gradient_sync(model, optimizers, sync, is_last=is_last):
            loss = summed_loss(micro)
            loss = _zero_if_all_padding(loss, micro, ignore_index)
            (loss * (scale * ranks / tokens)).backward()  # the 2 / 12 from the top of this file
        losses.append(loss.detach().float())
    _check_gradients_were_averaged(model, optimizers, group)
    loss_on_device = _sum_over(group, torch.stack(losses).sum())  # an all-reduce, only to report it

    # 3. Clip. The norm is that of the whole gradient, even if this rank has only shards of it.
    gradients = _unscaled_gradients(model, optimizers, scale)
    norm_on_device = _global_norm(model, optimizers)
    # To read a number from the device makes the host wait (lesson 2), so we read both in one go.
    norm, total_loss = _read_together(norm_on_device, loss_on_device)
    _clip(gradients, norm, max_norm)

    # 4. Update, unless the gradient has an inf or a NaN, which would ruin the weights. The norm is
    # then inf or NaN too. All ranks have the same norm, since it is that of the whole averaged
    # gradient. So all ranks skip, or none does.
    is_finite = math.isfinite(norm)
    for one in optimizers:
        if is_finite:
            with _check_update_is_in_place(one):
                one.step()
        one.zero_grad()
    if loss_scale:
        loss_scale.update(overflowed=not is_finite)  # after an inf, it takes a smaller value
    _warn_of_a_skipped_update(is_finite, loss_scale)
    return StepResult(total_loss / tokens, norm, tokens, skipped=not is_finite)


def _count_over_ranks(
    micro_batches: Sequence[Batch], group: dist.ProcessGroup | None, ignore_index: int
) -> tuple[int, int]:
    """The valid tokens on all ranks together, and the most micro-batches that any rank has."""
    rank, ranks = _rank_and_size(group)
    mine = _count_on_this_rank(micro_batches, ignore_index)  # [tokens, micro-batches, ...]
    # We need a sum of the tokens, but a maximum of the micro-batches. To get both from a single
    # all-reduce, each rank puts its counts into its own row of a matrix of zeros. The sum of those
    # matrices then has every rank's counts.
    matrix = mine.new_zeros(ranks, len(mine))
    matrix[rank] = mine
    by_rank = [_Counts(*row) for row in _sum_over(group, matrix).tolist()]
    _check_labels(by_rank, ignore_index)
    return sum(one.tokens for one in by_rank), max(one.micro_batches for one in by_rank)


@contextmanager
def gradient_sync(model: Any, optimizer: Any, sync: str, *, is_last: bool) -> Iterator[None]:
    """Goes around one micro-batch's forward and backward, and turns the wrapper's sync on or off.

    To sync is to average the gradients over the ranks. The last micro-batch of a step always syncs.
    For the earlier ones, there are three modes. All give the same gradient in the end.

    "every"            Each of them syncs too, as it would if we left the wrapper alone.
    "last"             None of them syncs. That sends least. But until the last one, each rank must
                       add up full gradients, even if the wrapper would otherwise keep only shards.
    "replicas-last"    This is for HSDP, and only FSDP2 can do it.

    HSDP syncs in two phases (lesson 9). A reduce-scatter within a replica leaves each rank with a
    shard of the gradient. An all-reduce then averages that shard between the replicas, over the
    slow links. In each micro-batch but the last, HSDP runs these:

                           reduce-scatter    all-reduce    the gradients add up
        "every"            yes               yes           in shards
        "replicas-last"    yes               no            in shards
        "last"             no                no            in full, on every rank

    So "replicas-last" uses the slow links only once in a step, and needs no more memory for that.
    """
    _check_sync(model, sync, is_last)
    # We recognize each wrapper by its methods, so that this file needs to import none of them.
    if hasattr(model, "set_requires_all_reduce"):  # FSDP2, with or without replicas
        with _fsdp2_sync(
            model, reduce_scatter=is_last or sync != "last", all_reduce=is_last or sync == "every"
        ):
            yield
    elif is_last or sync == "every":  # any other wrapper syncs unless we tell it not to
        yield
    elif hasattr(model, "no_sync"):  # DDP, FSDP1, and zero.py's stage 3
        with model.no_sync():  # DDP looks at this switch in forward, so forward must be inside too
            yield
    else:  # In zero.py's stages 1 and 2, the hooks and `no_sync` belong to the optimizer.
        with ExitStack() as stack:  # like a `with` statement, but for any number of contexts
            for one in _as_list(optimizer):
                if hasattr(one, "no_sync"):
                    stack.enter_context(one.no_sync())
            yield


@contextmanager
def _fsdp2_sync(model: Any, *, reduce_scatter: bool, all_reduce: bool) -> Iterator[None]:
    """FSDP2 has no `no_sync`. We control its two collectives through three settings."""
    # This first setting turns both collectives on, or both off.
    model.set_requires_gradient_sync(reduce_scatter)
    # The second overrides the first for HSDP's all-reduce, so we can turn off just that collective.
    model.set_requires_all_reduce(all_reduce)
    # The third setting means "wait for the collectives at the end of this backward", which makes
    # `.grad` safe to read. If we have turned a collective off, `.grad` is not ready to be read
    # anyway. So we ask for the wait only if both collectives are on.
    model.set_is_last_backward(reduce_scatter and all_reduce)
    try:
        yield
    finally:  # even after an error
        # FSDP2 never resets these settings by itself. If we left them off, a later ordinary
        # backward would skip a collective, with no error. So we restore torch's defaults.
        model.set_requires_gradient_sync(True)  # both collectives
        model.set_is_last_backward(True)


# You can stop here. Each of the following sections stands alone:
#
#     1. accumulation without the update
#     2. the loss scale, for fp16
#     3. clipping, and the norm of a sharded gradient
#     4. from a global batch to micro-batches
#     5. counting, and guards


# 1. Accumulation without the update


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
    """Phases 1 and 2 of `train_step`, for a loop that does its own clipping and updating.

    Returns the step's mean loss, and its number of valid tokens. `scale` multiplies the gradients,
    as a `LossScale`'s value does. `train_step` explains the other arguments.

    A gradient that no wrapper has averaged gets only a warning, as you may be about to average it
    yourself. In `train_step`, it is an error.
    """
    # This repeats `train_step`'s loop. We return the loss as a number, which makes the host wait.
    # `train_step` saves that wait by reading the loss along with the norm, so it can't call us.
    _, ranks = _rank_and_size(group)
    tokens, most_micro_batches = _count_over_ranks(micro_batches, group, ignore_index)
    if tokens == 0:
        return 0.0, 0
    micro_batches = _add_dummies(micro_batches, most_micro_batches, micro_batches[0], ignore_index)

    losses = []
    for index, micro in enumerate(micro_batches):
        with gradient_sync(model, optimizer, sync, is_last=index == len(micro_batches) - 1):
            loss = _zero_if_all_padding(summed_loss(micro), micro, ignore_index)
            (loss * (scale * ranks / tokens)).backward()
        losses.append(loss.detach().float())
    if fault := _find_gradient_not_averaged(model, _as_list(optimizer), group):
        warnings.warn(fault, stacklevel=2)
    return _sum_over(group, torch.stack(losses).sum()).item() / tokens, tokens


# 2. The loss scale, for fp16 (lesson 23)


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


# 3. Clipping, and the norm of a sharded gradient (lessons 10 and 11)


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
    optimizers = _as_list(optimizer)
    gradients = _unscaled_gradients(model, optimizers, scale)
    norm = _global_norm(model, optimizers).item()
    _clip(gradients, norm, max_norm)
    return norm


@torch.no_grad()
def _clip(gradients: list[Tensor], norm: float, max_norm: float) -> None:
    if gradients and max_norm < norm < math.inf:
        torch._foreach_div_(gradients, (norm + 1e-6) / max_norm)  # one operator for a whole list


@torch.no_grad()
def _unscaled_gradients(model: nn.Module, optimizers: list[Any], scale: float) -> list[Tensor]:
    """Divides this rank's gradients by `scale`, in place, and returns them as plain tensors."""
    _check_optimizers(model, optimizers, scale)
    parameters = _parameters_to_clip(model, optimizers)
    gradients = [_local(one.grad) for one in parameters if one.grad is not None]
    if gradients and scale != 1:
        torch._foreach_div_(gradients, scale)
    return gradients


@torch.no_grad()
def _global_norm(model: nn.Module, optimizers: list[Any]) -> Tensor:
    # FSDP1's shards are plain tensors, which don't say how they are spread over the ranks. So we
    # ask FSDP1 itself for their norm, by having it clip them to a limit of infinity.
    fsdp1s = _outermost_fsdp1(model)
    squares = [one.clip_grad_norm_(math.inf).float().square() for one in fsdp1s]
    measured = {parameter for module in fsdp1s for parameter in module.parameters()}
    rest = [one for one in _parameters_to_clip(model, optimizers) if one not in measured]
    return sum(squares, _global_square(rest, _expert_groups(model))).sqrt()


def _parameters_to_clip(model: nn.Module, optimizers: list[Any]) -> list[Tensor]:
    parameters = list(dict.fromkeys([*model.parameters(), *_parameters_of(optimizers)]))
    if any(_is_a_zero_optimizer(one) for one in optimizers):
        # A ZeroOptimizer makes a DTensor of each gradient that it averages. A plain gradient then
        # belongs to a parameter that it doesn't update, and differs from rank to rank.
        return [one for one in parameters if isinstance(one.grad, DTensor)]
    return parameters


def _read_together(first: Tensor, second: Tensor) -> list[float]:
    """Two numbers, for which the host waits only once."""
    return torch.stack([first.to(second.device), second]).tolist()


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


# 4. From a global batch to micro-batches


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
    mine = _add_dummies(mine, math.ceil(most_rows / size), take(0, 1), ignore_index)
    if same_size:
        mine = [_add_masked_rows(micro, size, ignore_index) for micro in mine]
    return mine


def _add_dummies(given: Sequence[Batch], count: int, like: Batch, ignore_index: int) -> list[Batch]:
    """Fills `given` up to `count`, with copies of `like` in which no label is valid."""
    if len(given) == count:
        return list(given)
    masked = {**like, "labels": _masked(like["labels"], ignore_index)}
    return list(given) + [masked] * (count - len(given))


def _zero_if_all_padding(loss: Tensor, micro: Batch, ignore_index: int) -> Tensor:
    """A dummy micro-batch counts for nothing, even under a loss that ignores no label."""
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


# 5. Counting, and guards


class _Counts(NamedTuple):
    """What a rank finds in its labels. The last four are for `_check_labels`.

    They go into the all-reduce that counts the tokens, so the check costs no wait of its own.
    """

    tokens: int
    micro_batches: int
    probabilities: int  # labels that lie in a distribution over classes
    usually_ignored: int  # valid labels of -1 or -100
    other_negatives: int
    classes: int  # labels of 0, or above 1


def _count_on_this_rank(micro_batches: Sequence[Batch], ignore_index: int) -> Tensor:
    """The fields of `_Counts`, as a tensor on the labels' device."""
    if not micro_batches:
        raise ValueError("each rank needs a micro-batch, so give this one a masked row")
    labels = [_labels(micro) for micro in micro_batches]
    valid = torch.stack([(one != ignore_index).sum() for one in labels])
    counts = valid.new_zeros(len(_Counts._fields))
    counts[0].copy_(valid.sum())
    counts[1].fill_(len(micro_batches))
    if labels[0].is_floating_point() and labels[0].ndim > 1:
        counts[2].copy_(torch.stack([_probabilities_in(one) for one in labels]).sum())
    if labels[0].dtype.is_signed and not labels[0].is_floating_point():
        counts[3:].copy_(_kinds_of_integer_in(labels, ignore_index))
    return counts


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


def _check_labels(by_rank: list[_Counts], ignore_index: int) -> None:
    """Refuses labels that we would count otherwise than the loss does."""
    total = _Counts(*(sum(column) for column in zip(*by_rank, strict=True)))
    # No class is negative, so a -1 or -100 among classes must be a label that the loss ignores. But
    # not all integer labels are classes. We let them pass if they are only +1 and -1, as for a
    # hinge loss, or if they have other negative values, as a regression's targets may.
    if total.usually_ignored > 0 and total.classes > 0 and total.other_negatives == 0:
        raise ValueError(
            f"a label of -1 or -100 would count as a token, since ignore_index is {ignore_index}. "
            "If your loss ignores that label, pass it as ignore_index. If not, use float labels."
        )
    if 0 < total.tokens == total.probabilities:
        raise ValueError(
            "the labels are probabilities, and each class would count as a token, so move them to "
            'another field, and give "labels" one entry for each term of the loss'
        )


def _check_gradients_were_averaged(
    model: nn.Module, optimizers: list[Any], group: dist.ProcessGroup | None
) -> None:
    if fault := _find_gradient_not_averaged(model, optimizers, group):
        raise ValueError(fault)


@torch.no_grad()
def _find_gradient_not_averaged(
    model: nn.Module, optimizers: list[Any], group: dist.ProcessGroup | None
) -> str | None:
    """Says what is wrong, if the gradients outside any wrapper differ between the ranks.

    Usually no parameter is outside a wrapper, and we send nothing. If one is, your own hook may
    still have averaged its gradient. So we compare the ranks' norms, for which the host must wait.
    """
    rank, ranks = _rank_and_size(group)
    names = _outside_any_wrapper(model, optimizers) if ranks > 1 else {}
    if not names:
        return None
    with_gradients = [one for one in names if type(one.grad) is Tensor]
    squares = next(iter(names)).new_zeros(ranks, dtype=torch.float32)  # each rank fills in its own
    for parameter in with_gradients:
        squares[rank] += _sum_of_squares([parameter]).to(squares.device)
    by_rank = _sum_over(group, squares).tolist()
    if max(by_rank) - min(by_rank) > 1e-4 * max(by_rank):
        name = names[with_gradients[0]] if with_gradients else "a parameter"
        return (
            f"nothing has averaged the gradient of {name}, so the ranks' weights would drift "
            "apart. Put all that trains under DDP, FSDP or ZeRO."
        )
    return None


def _outside_any_wrapper(model: nn.Module, optimizers: list[Any]) -> dict[Any, str]:
    """Each parameter that trains and that no wrapper has, and its name.

    We don't look at the gradients here. Those may differ by rank, and all ranks must agree on this.
    """
    names = dict.fromkeys(_parameters_of(optimizers), "a parameter outside the model")
    names |= {parameter: name for name, parameter in model.named_parameters()}
    wrapped: set[Tensor] = {one for one in names if isinstance(one, DTensor)}  # FSDP2 and stage 3
    wrapped.update(_parameters_of([one for one in optimizers if _is_a_zero_optimizer(one)]))
    for module in model.modules():
        if _is_ddp_with_unfrozen_parameters(module):  # we can't tell which, so we suspect them all
            names |= dict.fromkeys(module.parameters(), "what was frozen when DDP wrapped it")
        elif hasattr(module, "no_sync") or hasattr(module, "ep_mesh"):
            # DDP and FSDP1 have `no_sync`. A divided list of experts has `ep_mesh`, and its
            # gradients are meant to differ between the ranks.
            wrapped.update(module.parameters())
    return {one: name for one, name in names.items() if one.requires_grad and one not in wrapped}


def _is_ddp_with_unfrozen_parameters(module: Any) -> bool:
    """DDP averages only the parameters that trained when it was made, and tells just how many."""
    if not isinstance(module, nn.parallel.DistributedDataParallel):
        return False
    averaged = module._get_ddp_logging_data()["num_parameter_tensors"]  # no public name
    return sum(one.requires_grad for one in module.parameters()) > averaged


@contextmanager
def _check_update_is_in_place(optimizer: Optimizer) -> Iterator[None]:
    """A DTensor ignores `p.data = new`: it keeps its old values, and raises nothing.

    The assignment does replace its storage object, so we compare the storages before and after the
    optimizer's step.
    """
    sharded = [one for one in _parameters_of([optimizer]) if isinstance(one, DTensor)]
    before = [one.untyped_storage() for one in sharded]
    yield
    if before != [one.untyped_storage() for one in sharded]:
        raise ValueError(
            f"{type(optimizer).__name__} assigns to a parameter's .data, which a sharded parameter "
            "ignores. Write p.data.copy_(new) there, in place of p.data = new."
        )


def _warn_of_a_skipped_update(is_finite: bool, loss_scale: LossScale | None) -> None:
    """The loss may look normal, and hide a skip. But in fp16, a skip now and then is expected."""
    could_be_the_scale = loss_scale is not None and loss_scale.value >= 1
    if not is_finite and not could_be_the_scale:
        warnings.warn("skipped an update, as the gradient has an inf or a NaN", stacklevel=3)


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
    zero_optimizers = [one for one in optimizers if _is_a_zero_optimizer(one)]
    if 0 < len(zero_optimizers) < len(optimizers):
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
    if zero_optimizers:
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


def _is_a_zero_optimizer(optimizer: Any) -> bool:
    return hasattr(optimizer, "no_sync")  # as zero.py's ZeroOptimizer has, for stages 1 and 2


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
    """An all-reduce, which also works with no process group."""
    _, ranks = _rank_and_size(group)
    tensor = _local(tensor)
    if ranks > 1:
        if "cpu" not in dist.get_backend_config(group):  # NCCL and HCCL carry no CPU tensors
            tensor = tensor.to(torch.accelerator.current_accelerator(), non_blocking=True)
        dist.all_reduce(tensor, group=group)
    return tensor
