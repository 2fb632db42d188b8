"""Explains gradients that differ from one process's: which is wrong, how, and what may be why.

No technique is in here, and you need not read it. The causes are guesses, from the commonest slips.
"""

import re
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_NAMES: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()  # by storage


class Pair(NamedTuple):
    name: str
    got: Tensor
    right: Tensor


def learn_names(model: nn.Module) -> None:
    """Of one process's gradients. A shard that is cut from one is a view, and so has its name."""
    for name, weight in model.named_parameters(prefix="model"):
        if weight.grad is not None:
            as_in_python = re.sub(r"\.(\d+)", r"[\1]", name)
            _NAMES[weight.grad.untyped_storage()] = f"the gradient of {as_in_python}"


def pair_up(got: Sequence[Tensor], expected: Sequence[Tensor]) -> list[Pair]:
    pairs = []
    for number, (mine, right) in enumerate(zip(got, expected, strict=True), start=1):
        name = _NAMES.get(right.untyped_storage(), f"tensor {number}")
        pairs.append(Pair(name, mine.detach().double(), right.detach().double()))
    return pairs


def relative_error(got: Tensor, expected: Tensor) -> Tensor:
    return (got - expected).double().norm() / expected.double().norm().clamp(min=1e-8)


def explain(
    everyones: list[list[Pair]], rounding: float, clues: Mapping[str, str], cause: str = ""
) -> str | None:
    """Takes each rank's pairs, and watchdog.py's clues. Describes the first rank that is wrong."""
    for rank, pairs in enumerate(everyones):
        for name, got, right in pairs:
            if got.shape != right.shape:
                return f"On rank {rank}, {name} has the shape {[*got.shape]}, not {[*right.shape]}."
        errors = [relative_error(one.got, one.right).nan_to_num(torch.inf).item() for one in pairs]
        is_wrong = [error > rounding for error in errors]
        if not any(is_wrong):
            continue
        # One wrong update spoils all the later gradients a little, so we look only at the worst.
        worst = [one for one, error in zip(pairs, errors, strict=True) if error >= max(errors) / 2]
        name, got, right = worst[0]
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
            f"{agreement}\n{cause or _guess(worst, is_wrong, copies, len(everyones), clues)}"
        )
    return None


def _guess(
    wrong: list[Pair], is_wrong: list[bool], copies: list[Tensor], ranks: int, clues: Mapping
) -> str:
    got = torch.cat([one.got.flatten() for one in wrong])
    right = torch.cat([one.right.flatten() for one in wrong])
    if "race" in clues:
        return f"Likely cause: a race, as {clues['race']}."
    if not got.isfinite().all():
        return "Likely cause of the NaN or inf: an overflow, 0 / 0, or memory that nothing filled."
    if not got.any():
        return "Likely cause: nothing has set `.grad` on the tensors that are compared."

    factor = (got @ right / (right @ right)).item()  # the one that fits best
    if all((one.got - factor * one.right).norm() < 0.05 * one.got.norm() for one in wrong):
        too_large = f"Each is {factor:.1f} times too large, and there are {ranks} ranks."
        if factor > 1.1 and "copies" in clues:
            return f"{too_large} Likely cause: {clues['copies']} adds up a tensor's equal copies."
        if factor > 1.1:
            return f"{too_large} Likely cause: a sum where a mean belongs."
        if 0 < factor < 0.9:
            too_small = f"Each is {1 / factor:.1f} times too small, and there are {ranks} ranks."
            return f"{too_small} Likely cause: it is divided once too often."
        if factor < 0:
            return f"Each is {factor:.1f} times the right one. Likely cause: a wrong sign."

    # Different tokens' gradients are nearly at right angles. So a sum that lacks some tokens is
    # nearly at right angles to what it lacks, and a mean over fewer is the right one plus noise.
    start = "They are not off by a constant factor."
    combined = torch.stack(copies).sum(0)
    is_unreduced = any(
        relative_error(combined / divisor, wrong[0].right) < 0.2 for divisor in (1, len(copies))
    )
    if len(copies) > 1 and is_unreduced and relative_error(copies[0], copies[1]) > 0.2:
        return (
            f"{start} Likely cause: each rank still has its own part of the gradient. Is it never "
            "reduced, or is a temporary copy reduced in its place?"
        )
    if not all(is_wrong) and is_wrong == sorted(is_wrong, reverse=True):
        return "The last ones are right. Likely cause: the gradient that a block passes back."
    if factor < 0.8 and 0.85 < got @ right / (got @ got) < 1.25:
        return (
            f"{start} Likely cause: they hold only about {factor:.0%} of the tokens. Is a "
            "micro-batch overwritten, or a rank left out?"
        )
    if 0.7 < factor < 1.3 and got.norm() > 1.25 * right.norm():
        return (
            f"{start} Likely cause: they are a mean over only some of the tokens. Is a temporary "
            "copy reduced, in place of the tensor that is kept?"
        )
    return start


def _is_same_part(a: Pair, b: Pair) -> bool:
    return a.name == b.name and a.got.shape == b.got.shape and torch.equal(a.right, b.right)


def _numbers(tensor: Tensor, places: Tensor) -> str:
    return "  ".join(f"{value:10.3e}" for value in tensor.flatten()[places].tolist())
