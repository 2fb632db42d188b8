"""What the lessons share: a tiny model, a batch, and the comparison with one plain process.

No technique is in here. The ranks talk in this file only to print and to agree on the verdict.
meters.py checks what a technique saves, and watchdog.py ends a lesson that hangs.
"""

import atexit
import functools
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist
import torch.nn.functional as F
import watchdog
from torch import Tensor, nn

STEPS = 3
TOKENS = 96  # in a batch, over all ranks
WIDTH = 24  # features in a token, and also the number of classes that a label can be
PARAMETERS = 4 * 2 * WIDTH * 2 * WIDTH  # in `make_model`: 4 blocks of 2 weights
VOCABULARY = 192  # in lesson 18, whose model then has just as many parameters

# The models, in single-process code. Each is seeded, so every rank builds the same weights.


class Block(nn.Module):
    """The feed-forward half of a transformer layer. It treats each token alone."""

    def __init__(self, dropout: float = 0.0) -> None:
        super().__init__()
        self.up = nn.Parameter(0.1 * torch.randn(WIDTH, 2 * WIDTH))
        self.down = nn.Parameter(0.1 * torch.randn(2 * WIDTH, WIDTH))
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:  # [tokens, WIDTH]
        return x + self.dropout(F.gelu(x @ self.up)) @ self.down


def make_model(dropout: float = 0.0) -> nn.Sequential:
    """Four blocks. The last one's output serves as the logits."""
    torch.manual_seed(0)
    return nn.Sequential(*(Block(dropout) for _ in range(4)))


class MixtureOfExperts(nn.Module):
    """For lesson 10. Each token goes through the one block that the router likes best for it."""

    def __init__(self, experts: int) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.router = nn.Linear(WIDTH, experts, bias=False)
        self.experts = nn.ModuleList(Block() for _ in range(experts))

    def forward(self, x: Tensor) -> Tensor:
        probability, choice = self.router(x).softmax(dim=1).max(dim=1)
        every_answer = torch.stack([expert(x) for expert in self.experts])
        return probability[:, None] * every_answer[choice, torch.arange(len(x))]


class Attention(nn.Module):
    """For lesson 12. One head of causal attention, which takes the batch as a single sequence."""

    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).chunk(3, dim=1)
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)


class Bigram(nn.Module):
    """For lesson 18. The smallest language model: an embedding, and then straight away a head."""

    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Parameter(torch.randn(VOCABULARY, WIDTH))
        self.head = nn.Parameter(0.1 * torch.randn(VOCABULARY, WIDTH))

    def forward(self, ids: Tensor) -> Tensor:
        return self.embedding[ids] @ self.head.T


def make_layers() -> nn.Sequential:
    """For lesson 21. Four square matrices, so that x @ weight.T is all that a layer does."""
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4)))


# The batch


def batch(step: int) -> tuple[Tensor, Tensor]:
    """Random inputs [TOKENS, WIDTH] and labels [TOKENS], the same on every rank."""
    generator = torch.Generator().manual_seed(step)
    inputs = torch.randn(TOKENS, WIDTH, generator=generator)
    return inputs, torch.randint(WIDTH, (TOKENS,), generator=generator)


def batch_of_ids(step: int) -> tuple[Tensor, Tensor]:
    """For lesson 18. The inputs and the labels are both [TOKENS] numbers below VOCABULARY."""
    generator = torch.Generator().manual_seed(step)
    inputs, labels = torch.randint(VOCABULARY, (2, TOKENS), generator=generator)
    return inputs, labels


# The comparison


def one_process(
    model: nn.Module, get_batch: Callable = batch, make_optimizer: Callable = torch.optim.Adam
) -> list[Tensor]:
    """Trains on whole batches, with nothing sent. Returns the gradients of the last step.

    Those also depend on every earlier update, so a wrong update shows in them. The weights would
    be a weaker test, since Adam takes the same step when a gradient is off by a constant factor.
    """
    optimizer = make_optimizer(model.parameters())
    for step in range(STEPS):
        inputs, labels = get_batch(step)
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    return gradients(model.parameters())


def gradients(weights: Iterable[Tensor]) -> list[Tensor]:
    return [torch.zeros_like(w) if w.grad is None else w.grad for w in weights]


def error(got: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The largest |got - expected| / |expected| of any tensor on any rank, in L2 norm."""
    errors = [torch.zeros((), dtype=torch.double)]  # a rank may have nothing to compare
    for mine, right in zip(got, expected, strict=True):
        errors.append(_relative_error(mine, right))
    return torch.tensor(gather(torch.stack(errors).max().item())).max().item()


def check(
    what: str, got: Sequence[Tensor], expected: Sequence[Tensor], rounding: float = 1e-5
) -> None:
    """Prints the error. If it is more than rounding, ends the lesson with a likely cause."""
    faults = [fault for fault in gather(_diagnose(got, expected, rounding)) if fault]
    if faults:
        fail(f"{what}: DIFFERENT from one process. {faults[0]}")
    say(f"{what}: equal to one process, error {error(got, expected):.1e}")


def must_raise(what: str, action: Callable[[], Any], words: str) -> None:
    """Checks the claim that `action` ends in an error that has these words in it."""
    try:
        action()
    except (RuntimeError, ValueError) as error:
        if words not in str(error):
            raise
        say(f"{what}: fails as expected, with {str(error)!r}")
    else:
        fail_at_finish(f"{what}: it ran, BUT EXPECTED an error about {words}")


# For lesson 8. meters.py follows all that a rank holds through a whole step.


def activations(forward: Callable[[Tensor], Tensor], inputs: Tensor) -> str:
    """The size of what autograd saves for backward during `forward(inputs)`, weights apart."""
    saved = {}

    def note(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, nn.Parameter):
            saved[tensor.data_ptr()] = tensor.nbytes
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        forward(inputs)
    return f"{sum(saved.values()) / 1000:.0f} kB"


# Explaining a failed comparison


def _relative_error(got: Tensor, expected: Tensor) -> Tensor:
    return (got - expected).double().norm() / expected.double().norm().clamp(min=1e-8)


def _diagnose(got: Sequence[Tensor], expected: Sequence[Tensor], rounding: float) -> str | None:
    """What this rank's tensors look like beside the right ones, if they differ."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    pairs = [(a.double(), b.double()) for a, b in zip(got, expected, strict=True)]
    for number, (a, b) in enumerate(pairs, start=1):
        if a.shape != b.shape:
            return f"On rank {rank}, tensor {number} has the shape {[*a.shape]}, not {[*b.shape]}."
    indices = [i for i, pair in enumerate(pairs) if not _relative_error(*pair) <= rounding]
    if not indices:
        return None

    def start_of(tensor: Tensor) -> str:
        return "  ".join(f"{value:10.3e}" for value in tensor.flatten()[:4].tolist())

    wrong = [pairs[index] for index in indices]
    mine, right = wrong[0]
    facts = (
        f"On rank {rank}, {len(wrong)} of {len(pairs)} tensors are wrong.\n"
        f"The first has an error of {_relative_error(mine, right):.1e}, and starts:\n"
        f"    expected  {start_of(right)}\n    got       {start_of(mine)}"
    )
    factor = ((mine * right).sum() / (right * right).sum()).item()  # the one that fits best
    is_scaled = all((a - factor * b).norm() < 0.05 * a.norm() for a, b in wrong)
    if not all(a.isfinite().all() for a, _ in wrong):
        why = "Likely cause of the NaN or inf: an overflow, 0 / 0, or memory that was never filled."
    elif not any(a.any() for a, _ in wrong):
        why = "Likely cause: nothing has set `.grad` on the tensors that are compared."
    elif is_scaled and factor > 1.1:
        why = f"Each of those is {factor:.1f} times too large, and there are {ranks} ranks. "
        why += "Likely cause: a sum where a mean belongs."
    elif is_scaled and 0 < factor < 0.9:
        why = f"Each of those is {1 / factor:.1f} times too small, and there are {ranks} ranks. "
        why += "Likely cause: it is divided once too often."
    elif is_scaled and factor < 0:
        why = f"Each of those is {factor:.1f} times the right one. Likely cause: a wrong sign."
    elif len(wrong) < len(pairs) and indices == list(range(len(wrong))):
        why = "The last ones are right. Likely cause: the gradient that a block passes back."
    else:
        why = "They are not off by a constant factor."
    return f"{facts}\n{why}"


# Starting, printing and stopping

_failed_claims: list[str] = []


def start() -> tuple[int, int]:
    """Connects this process to the others. Returns its rank and the number of ranks."""
    if "RANK" not in os.environ:
        sys.exit(f"Start this lesson with: torchrun --nproc-per-node 4 {sys.argv[0]}")
    dist.init_process_group("gloo")  # gloo is the library that carries collectives between CPUs
    watchdog.start()
    reporting_group()
    return dist.get_rank(), dist.get_world_size()


@functools.cache
def reporting_group() -> Any:
    """All the ranks, as a second group, so that printing doesn't count as a lesson's traffic."""
    return dist.new_group()


def require(ranks_fit: bool, rule: str, good: int = 4) -> None:
    if not ranks_fit:
        fail(f"This lesson can't run on N = {dist.get_world_size()} ranks: {rule}, so try {good}.")


def gather(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value, reporting_group())
    return values


def shared_folder() -> Path:
    """An empty folder that all ranks see, and that goes when the lesson ends."""
    folder = ""
    if dist.get_rank() == 0:
        folder = tempfile.mkdtemp()
        atexit.register(shutil.rmtree, folder)
    return Path(gather(folder)[0])


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def show(title: str, value: object) -> None:
    """Prints every rank's `value`, in the order of the ranks."""
    say(title)
    for rank, text in enumerate(gather(str(value))):
        say(f"  rank {rank}   {text}")


def finish() -> None:
    if _failed_claims:
        fail(f"FAILED, as a claim is not true. {_failed_claims[0]}")
    _disconnect()


def fail_at_finish(message: str) -> None:
    """Goes on for now, so that the lesson can still show whether its gradients are right."""
    say(message)
    _failed_claims.append(message)


def fail(message: str) -> NoReturn:
    say(message)
    watchdog.leave_for_torchrun(message)
    _disconnect()
    sys.exit(1)


def _disconnect() -> None:
    dist.barrier()
    reporting_group.cache_clear()
    dist.destroy_process_group()
    time.sleep(0.2)  # gloo's threads can abort a process that exits while they are tidying up
