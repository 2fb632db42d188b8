"""Explains gradients that differ from one process's: which is wrong, how, and what may be why.

No technique is in here, and you need not read it. A wrong cause is worse than none. So for each
common slip, we work out the very numbers that it would give, and name it only if we find those.
Otherwise we just say what differs.
"""

import itertools
import math
import re
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

TOKENS_IN_A_PART = 4
# A wrong update changes the next step's gradients by a few percent. So numbers count as "found" if
# they are this close.
CLOSE = 0.1


class Origin(NamedTuple):
    """What we know of one of one process's gradients."""

    name: str
    parts: Sequence[Tensor] = ()  # what each few tokens gave to it. They add up to the gradient.
    over_all_steps: Tensor | None = None  # its sum with the earlier steps' gradients


class Pair(NamedTuple):
    got: Tensor
    right: Tensor
    origin: Origin  # cut to the same shard as `right`

    @property
    def name(self) -> str:
        return self.origin.name


# A shard that is cut from a gradient is a view of it, so we can find its origin by its storage.
_ORIGINS: weakref.WeakKeyDictionary[Any, Origin] = weakref.WeakKeyDictionary()


def split_by_tokens(losses: Tensor, weights: Sequence[Tensor]) -> list[Sequence[Tensor]]:
    """From each token's share of the loss, the `parts` of each weight's gradient."""
    by_part = [
        torch.autograd.grad(part.sum(), weights, retain_graph=True, materialize_grads=True)
        for part in losses.split(TOKENS_IN_A_PART)
    ]
    return list(zip(*by_part, strict=True))


def learn_origins(
    model: nn.Module, parts: Sequence[Sequence[Tensor]] = (), over_all_steps: Sequence[Tensor] = ()
) -> None:
    """Takes one process's model after its last backward, and what is known of each gradient."""
    for index, (name, weight) in enumerate(model.named_parameters(prefix="model")):
        if weight.grad is not None:
            name = "the gradient of " + re.sub(r"\.(\d+)", r"[\1]", name)
            origin = Origin(name, parts[index], over_all_steps[index]) if parts else Origin(name)
            _ORIGINS[weight.grad.untyped_storage()] = origin


def pair_up(got: Sequence[Tensor], expected: Sequence[Tensor]) -> list[Pair]:
    pairs = []
    for number, (mine, right) in enumerate(zip(got, expected, strict=True), start=1):
        origin = _ORIGINS.get(right.untyped_storage(), Origin(f"tensor {number}"))
        is_right = mine.shape == right.shape and relative_error(mine, right) <= 1e-5
        if is_right or origin.over_all_steps is None:  # the ranks exchange these, so keep it small
            origin = Origin(origin.name)
        else:
            parts = [_same_shard(part, right) for part in origin.parts]
            origin = Origin(origin.name, parts, _same_shard(origin.over_all_steps, right))
        pairs.append(Pair(mine.detach().double(), right.detach().double(), origin))
    return pairs


def _same_shard(full: Tensor, shard: Tensor) -> Tensor:
    view = full.contiguous().as_strided(shard.shape, shard.stride(), shard.storage_offset())
    return view.double()


def relative_error(got: Tensor, expected: Tensor) -> Tensor:
    return (got - expected).double().norm() / expected.double().norm().clamp(min=1e-8)


def explain(everyones: list[list[Pair]], rounding: float, clues: Mapping[str, str]) -> str | None:
    """Takes each rank's pairs, and watchdog.py's clues. Describes the first rank that is wrong."""
    for rank, pairs in enumerate(everyones):
        for got, right, (name, *_) in pairs:
            if got.shape != right.shape:
                return f"On rank {rank}, {name} has the shape {[*got.shape]}, not {[*right.shape]}."
        errors = [relative_error(one.got, one.right).nan_to_num(torch.inf).item() for one in pairs]
        is_wrong = [error > rounding for error in errors]
        if not any(is_wrong):
            continue
        # One wrong update spoils all the later gradients a little, so we look only at the worst.
        worst = [one for one, error in zip(pairs, errors, strict=True) if error >= max(errors) / 2]
        got, right, (name, *_) = worst[0]
        copies = [one.got for some in everyones for one in some if _is_same_part(one, worst[0])]
        agreement = "No other rank holds the same part of it, to compare with."
        if len(copies) > 1:
            agree = all(relative_error(one, got) <= rounding for one in copies)
            verb = "agree with" if agree else "differ from"
            agreement = f"The {len(copies)} ranks that hold it {verb} one another."
        places = (got - right).flatten().abs().argsort(descending=True)[:4]
        return (
            f"On rank {rank}, {sum(is_wrong)} of {len(pairs)} tensors are wrong.\n"
            f"Among the worst is {name}, with an error of {relative_error(got, right):.1e}:\n"
            f"    expected  {_numbers(right, places)}\n    got       {_numbers(got, places)}\n"
            f"{agreement}\n{_diagnose(worst, copies, everyones, clues)}"
        )
    return None


def _diagnose(
    wrong: list[Pair], copies: list[Tensor], everyones: list[list[Pair]], clues: Mapping[str, str]
) -> str:
    got, right = _joined([one.got for one in wrong]), _joined([one.right for one in wrong])
    if "race" in clues:
        return f"Likely cause: a race, as {clues['race']}."
    if not got.isfinite().all():
        return "They have a NaN or an inf, as from an overflow, 0 / 0, or memory that nothing set."
    if not got.any():
        return "They are all zero, as if nothing has set `.grad` on the tensors that are compared."

    factor = (got @ right / (right @ right)).item()  # the one that fits best
    is_constant = all(_is_off_by(factor, one) for one in wrong)
    size = f"They are off by {100 * relative_error(got, right):.3g}%, by no constant factor."
    if is_constant:
        size = f"Each is {factor:.3g} times the right one."

    parts = None
    if all(one.origin.parts for one in wrong):
        by_part = zip(*(one.origin.parts for one in wrong), strict=True)
        parts = torch.stack([_joined(tensors) for tensors in by_part])
        # If the right ones are no longer backward's, they have been clipped, and so must ours be.
        if relative_error(parts.sum(0), right) > 1e-3:
            if relative_error(got, parts.sum(0)) < 1e-3:
                return f"{size} They are still as backward made them: nothing wrote to them."
            return size

    if is_constant:
        return _of_a_constant_factor(factor, len(everyones), clues) or size
    cause = _if_never_reduced(wrong[0], copies) or _if_other_shards_are_mixed(wrong[0], everyones)
    if not cause and parts is not None and relative_error(got, right) > 2 * CLOSE:
        cause = _if_never_cleared(got, wrong) or _if_tokens_count_unequally(got, parts)
    return f"{size} {cause}" if cause else size


def _is_off_by(factor: float, pair: Pair) -> bool:
    """Whether the factor leaves little unexplained, beside both the tensor and its error."""
    unexplained = (pair.got - factor * pair.right).norm()
    return bool(unexplained < 0.05 * min(pair.got.norm(), 4 * (pair.got - pair.right).norm()))


def _of_a_constant_factor(factor: float, ranks: int, clues: Mapping[str, str]) -> str | None:
    """Only a factor that is the size of some group of ranks points to a cause."""
    if factor <= 0:
        return None
    times = max(factor, 1 / factor)
    sizes_of_groups = [size for size in range(2, ranks + 1) if ranks % size == 0]
    if not any(math.isclose(times, size, rel_tol=0.03) for size in sizes_of_groups):
        return None
    fact = f"Each is {times:.1f} times too {'large' if factor > 1 else 'small'}"
    fact += f", and there are {ranks} ranks."
    if factor < 1:
        return f"{fact} Likely cause: it is divided by an extra {round(times)}."
    if "copies" in clues:
        return f"{fact} Likely cause: {clues['copies']} adds up a tensor's equal copies."
    return f"{fact} Likely cause: a sum where a mean belongs."


def _if_never_reduced(pair: Pair, copies: list[Tensor]) -> str | None:
    if len(copies) < 2 or relative_error(copies[0], copies[1]) < 2 * CLOSE:
        return None
    total = torch.stack(copies).sum(0)
    if any(relative_error(total / divisor, pair.right) < CLOSE for divisor in (1, len(copies))):
        return (
            "But together, the ranks have the right one. Likely cause: each still has its own "
            "part. Is it never reduced, or is a temporary copy reduced in its place?"
        )
    return None


def _if_other_shards_are_mixed(pair: Pair, everyones: list[list[Pair]]) -> str | None:
    for rank, pairs in enumerate(everyones):
        for other in pairs:
            is_another_shard = other.name == pair.name and not _is_same_part(other, pair)
            if is_another_shard and torch.equal(other.got, pair.got):
                return (
                    f"Rank {rank} has the very same numbers, but should have another shard. "
                    "Likely cause: a collective's group has ranks that hold different shards."
                )
    return None


def _if_never_cleared(got: Tensor, wrong: list[Pair]) -> str | None:
    sums: list[Any] = [one.origin.over_all_steps for one in wrong]
    if relative_error(got, _joined(sums)) < CLOSE:
        return (
            "They are the sum of all the steps' gradients. Likely cause: some `.grad` is never "
            "cleared. An optimizer's `zero_grad` clears only the tensors that it was given."
        )
    return None


def _if_tokens_count_unequally(got: Tensor, parts: Tensor) -> str | None:
    """Finds how much each part of the batch must count, for the parts to add up to `got`."""
    if len(got) < 4 * len(parts):  # so few numbers could be matched by chance
        return None
    counts = torch.linalg.lstsq(parts.T, got[:, None]).solution[:, 0]
    if relative_error(counts @ parts, got) > CLOSE:
        return None
    # Neighbouring parts that count about equally make one stretch.
    jumps = (counts.diff().abs() > 0.08).nonzero().flatten() + 1
    stretches = []
    for start, stop in itertools.pairwise([0, *jumps.tolist(), len(counts)]):
        tokens = f"{start * TOKENS_IN_A_PART} to {stop * TOKENS_IN_A_PART - 1}"
        count = round(counts[start:stop].mean().item(), 1) + 0.0  # adding 0 turns -0 into 0
        stretches.append(f"\n    tokens {tokens:10}{count:5.1f}")
    if len(stretches) == 1:
        return None
    table = "".join(stretches)
    return f"Each token of the batch should count once, but they count about this often:{table}"


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([one.flatten() for one in tensors])


def _is_same_part(a: Pair, b: Pair) -> bool:
    return a.name == b.name and a.got.shape == b.got.shape and torch.equal(a.right, b.right)


def _numbers(tensor: Tensor, places: Tensor) -> str:
    return "  ".join(f"{value:10.3e}" for value in tensor.flatten()[places].tolist())
