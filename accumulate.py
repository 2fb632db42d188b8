"""From micro-batches to one correct optimizer step, under any data-parallel wrapper.

The loss of a step is the sum over its valid tokens divided by their count, over all micro-batches
and all ranks. A mean of per-micro-batch means is not that: it overweights the tokens of short
ones. So the ranks first add up their token counts, and each micro-batch then contributes
(its summed loss / the global count). Wrappers average gradients over N ranks, so a factor of N
turns their average back into the sum.

A rank holds one micro-batch's activations at a time. Beside the wrapper's own traffic, a step
sends a few numbers: the token counts, the loss and, if gradients are sharded, their norm.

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
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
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

IGNORE = -100  # a label that counts for nothing, as in F.cross_entropy
Batch = Mapping[str, Any]  # its "labels" has one entry for each term of the loss


@dataclass
class LossScale:
    """fp16 rounds small gradients to zero, so the loss is scaled up as far as it safely can be."""

    value: float = 2.0**16
    good_steps: int = 0
    growth_interval: int = 2000

    def update(self, overflowed: bool) -> None:
        self.good_steps = 0 if overflowed else self.good_steps + 1
        if overflowed:
            self.value /= 2
        elif self.good_steps >= self.growth_interval:
            self.value, self.good_steps = self.value * 2, 0


@dataclass(frozen=True)
class StepResult:
    """The same on every rank."""

    loss: float
    grad_norm: float  # before clipping
    tokens: int
    skipped: bool  # no valid token, or a gradient that was not finite


def train_step(
    model: nn.Module,
    optimizer: Optimizer,
    micro_batches: Sequence[Batch],
    summed_loss: Callable[[Any], Tensor],
    *,
    group: dist.ProcessGroup | None = None,
    sync: str = "every",
    max_norm: float = math.inf,
    loss_scale: LossScale | None = None,
) -> StepResult:
    """Accumulates, clips and steps. The arguments are those of the two functions that it calls."""
    scale = loss_scale.value if loss_scale else 1.0
    loss, tokens = accumulate_gradients(
        model, optimizer, micro_batches, summed_loss, group=group, sync=sync, scale=scale
    )
    if tokens == 0:
        return StepResult(loss=0.0, grad_norm=0.0, tokens=0, skipped=True)
    norm = clip_gradients(model, optimizer, max_norm, scale=scale)
    # An overflow on any rank reaches the global norm, so all ranks decide alike.
    finite = math.isfinite(norm)
    if finite:
        optimizer.step()
    optimizer.zero_grad()
    if loss_scale:
        loss_scale.update(overflowed=not finite)
    return StepResult(loss, norm, tokens, skipped=not finite)


def split_batch(
    batch: Batch,
    micro_batch_size: int | None = None,
    group: dist.ProcessGroup | None = None,
    *,
    same_size: bool = False,
) -> list[Batch]:
    """This rank's rows of a global batch, as micro-batches. Every rank gets equally many.

    `same_size` fills short ones up with masked rows, so that compiled code sees a single shape.
    """
    rank, ranks = _place(group)
    rows = len(batch["labels"])
    if rows == 0 or (micro_batch_size is not None and micro_batch_size < 1):
        raise ValueError(f"cannot split {rows} rows into micro-batches of {micro_batch_size}")
    most = math.ceil(rows / ranks)
    size = min(micro_batch_size or most, most)
    start, stop = rank * rows // ranks, (rank + 1) * rows // ranks

    def take(first: int, end: int) -> Batch:
        return {key: value[first:end] for key, value in batch.items()}

    mine = [take(first, min(first + size, stop)) for first in range(start, stop, size)]
    mine = _padded(mine, math.ceil(most / size), like=take(0, 1))
    return [_filled(micro, size) for micro in mine] if same_size else mine


def _filled(micro: Batch, size: int) -> Batch:
    rows = len(micro["labels"])
    filled = {key: value[[*range(rows), *[0] * (size - rows)]] for key, value in micro.items()}
    filled["labels"][rows:] = IGNORE
    return filled


def _padded(micro_batches: Sequence[Batch], count: int, like: Batch) -> list[Batch]:
    """A rank that is short of data must still join every collective, so it runs masked rows."""
    masked = {**like, "labels": torch.full_like(like["labels"], IGNORE)}
    return [*micro_batches, *[masked] * (count - len(micro_batches))]


def accumulate_gradients(
    model: nn.Module,
    optimizer: Optimizer,
    micro_batches: Sequence[Batch],
    summed_loss: Callable[[Any], Tensor],
    *,
    group: dist.ProcessGroup | None = None,
    sync: str = "every",
    scale: float = 1.0,
) -> tuple[float, int]:
    """Adds `scale` x the step's gradient. Returns the step's loss and its count of valid tokens.

    `summed_loss(micro_batch)` runs the model and returns the sum, not the mean, over the valid
    tokens. `group` is the ranks that have different data: by default, all. Each needs at least
    one micro-batch. For `sync`, see `gradient_sync`.
    """
    if not micro_batches:
        raise ValueError("each rank needs a micro-batch, so give this one a row of -100 labels")
    rank, ranks = _place(group)
    counts = torch.zeros(ranks, 2, dtype=torch.long)  # each rank fills in its own row
    counts[rank, 0] = sum(int((micro["labels"] != IGNORE).sum()) for micro in micro_batches)
    counts[rank, 1] = len(micro_batches)
    counts = _sum_over(group, counts)
    tokens, rounds = int(counts[:, 0].sum()), int(counts[:, 1].max())
    if tokens == 0:
        return 0.0, 0

    losses = []
    for index, micro in enumerate(_padded(micro_batches, rounds, like=micro_batches[0])):
        # Forward goes inside as well, because that is when DDP decides whether to reduce.
        with gradient_sync(model, optimizer, sync, is_last=index == rounds - 1):
            loss = summed_loss(micro)
            (loss * (scale * ranks / tokens)).backward()
        losses.append(loss.detach().float())
    return _sum_over(group, torch.stack(losses).sum()).item() / tokens, tokens


@contextmanager
def gradient_sync(model: Any, optimizer: Any, sync: str, *, is_last: bool) -> Iterator[None]:
    """Goes around one micro-batch's forward and backward, and says when gradients are reduced.

    "every"          after each micro-batch
    "replicas-last"  HSDP under FSDP2: reduce-scatter after each, and all-reduce after the last
    "last"           only after the last, so until then every rank holds whole gradients
    """
    if sync not in ("every", "replicas-last", "last"):
        raise ValueError(f"sync must be every, replicas-last or last, not {sync!r}")
    if hasattr(model, "set_requires_all_reduce"):  # FSDP2
        model.set_requires_gradient_sync(is_last or sync != "last")
        model.set_requires_all_reduce(is_last or sync == "every")
        model.set_is_last_backward(is_last or sync == "every")
        try:
            yield
        finally:  # left off, these would silently spoil the next ordinary backward
            model.set_requires_gradient_sync(True)
            model.set_is_last_backward(True)
        return
    if sync == "replicas-last":
        raise ValueError("only FSDP2 can defer the all-reduce alone, so sync on every or last")
    offloads = getattr(getattr(model, "cpu_offload", None), "offload_params", False)
    if offloads and sync == "every" and not is_last:
        raise ValueError("FSDP1 with offload keeps only its latest reduction, so sync on last")
    reducer = model if hasattr(model, "no_sync") else optimizer
    if sync == "last" and not is_last and hasattr(reducer, "no_sync"):
        with reducer.no_sync():
            yield
    else:
        yield


@torch.no_grad()
def clip_gradients(
    model: Any, optimizer: Any, max_norm: float = math.inf, *, scale: float = 1.0
) -> float:
    """Divides the gradients by `scale`, then clips them. Returns their global norm before clipping.

    torch's own `clip_grad_norm_` sees only one shard under FSDP1, and raises across meshes.
    """
    if not max_norm > 0:
        raise ValueError(f"max_norm must be above 0, not {max_norm}; math.inf turns clipping off")
    if hasattr(optimizer, "clip_grad_norm_"):  # it holds the reduced gradients itself
        optimizer.unscale_(scale)
        return float(optimizer.clip_grad_norm_(max_norm))
    gradients = [_local(p.grad) for p in model.parameters() if p.grad is not None]
    for gradient in gradients if scale != 1 else []:
        gradient.div_(scale)
    if hasattr(model, "clip_grad_norm_"):  # FSDP1 alone knows how its flat gradients are cut
        return float(model.clip_grad_norm_(max_norm))
    norm = _global_norm(model)
    for gradient in gradients if max_norm < norm < math.inf else []:
        gradient.mul_(max_norm / (norm + 1e-6))
    return norm


def _global_norm(model: nn.Module) -> float:
    """Counts every element of the gradient once, whatever meshes the parameters are on.

    A gradient in k pieces has (world size / k) copies of each piece. So each rank weights the
    square of its piece by k, and the mean over all ranks is the square of the whole.
    """
    pieces = dict.fromkeys(model.parameters(), 1)
    for module in model.modules():
        if hasattr(module, "ep_size"):  # a list of experts, of which other ranks hold the rest
            pieces |= dict.fromkeys(module.parameters(), module.ep_size)  # type: ignore[arg-type]
    for parameter in pieces:
        if isinstance(parameter, DTensor):
            axes = zip(parameter.device_mesh.shape, parameter.placements, strict=True)
            pieces[parameter] *= math.prod(size for size, cut in axes if not cut.is_replicate())
    squares = [k * _squared_norm(_local(p.grad)) for p, k in pieces.items() if p.grad is not None]
    total = torch.stack(squares).sum() if squares else torch.zeros(())
    if any(k > 1 for k in pieces.values()):
        total = _sum_over(None, total) / dist.get_world_size()
    return total.sqrt().item()


def _squared_norm(tensor: Tensor) -> Tensor:
    flat = tensor.flatten().float()
    return flat.dot(flat)  # on a CPU, faster and more exact than a norm


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _place(group: dist.ProcessGroup | None) -> tuple[int, int]:
    return (dist.get_rank(group), dist.get_world_size(group)) if dist.is_initialized() else (0, 1)


def _sum_over(group: dist.ProcessGroup | None, tensor: Tensor) -> Tensor:
    if _place(group)[1] > 1:
        if "cpu" not in dist.get_backend_config(group):  # NCCL and HCCL carry no CPU tensors
            tensor = tensor.to(torch.accelerator.current_accelerator())
        dist.all_reduce(tensor, group=group)
    return tensor
