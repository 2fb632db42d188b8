"""What the lessons share: a tiny model, a batch, and the comparison with one plain process.

No technique is in here. The ranks talk in this file only to print and to agree on the verdict.
meters.py checks what a technique saves, watchdog.py ends a lesson that hangs, and diagnosis.py
explains a gradient that is wrong.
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
from torch import Tensor, nn

from support import diagnosis, watchdog

STEPS = 3
TOKENS = 96  # in a batch, over all ranks
WIDTH = 24  # features in a token, and also the number of classes that a label can be
PARAMETERS = 4 * 2 * WIDTH * 2 * WIDTH  # in `make_model`: 4 blocks of 2 weights
HEAD_WIDTH = 3  # in lesson 17
VOCABULARY = 192  # in lesson 24, whose model then has just as many parameters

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
    """For lesson 18. Each token goes through the one block that the router likes best for it."""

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
    """For lesson 20. One head of causal attention, which takes the batch as a single sequence."""

    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).chunk(3, dim=1)
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)


class Bigram(nn.Module):
    """For lesson 24. The smallest language model: an embedding, and then straight away a head."""

    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Parameter(torch.randn(VOCABULARY, WIDTH))
        self.head = nn.Parameter(0.1 * torch.randn(VOCABULARY, WIDTH))

    def forward(self, ids: Tensor) -> Tensor:
        return self.embedding[ids] @ self.head.T


class TransformerBlock(nn.Module):
    """For lesson 17. Attention with 8 heads, and then a SwiGLU. The batch is a single sequence."""

    def __init__(self, kv_heads: int = 8) -> None:
        super().__init__()
        torch.manual_seed(0)
        keys, hidden = (WIDTH, kv_heads * HEAD_WIDTH), 64
        shapes = {"query": (WIDTH, WIDTH), "key": keys, "value": keys, "out": (WIDTH, WIDTH)}
        shapes |= {"gate": (WIDTH, hidden), "up": (WIDTH, hidden), "down": (hidden, WIDTH)}
        for name, shape in shapes.items():
            self.register_parameter(name, nn.Parameter(0.2 * torch.randn(shape)))
        for name in ("attention_norm", "mlp_norm"):
            self.register_parameter(name, nn.Parameter(torch.ones(WIDTH)))

    def forward(self, x: Tensor) -> Tensor:
        w = dict(self.named_parameters())
        normed = F.layer_norm(x, [WIDTH], w["attention_norm"])
        q, k, v = (split_heads(normed @ w[name]) for name in ("query", "key", "value"))
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + join_heads(attended) @ w["out"]
        normed = F.layer_norm(x, [WIDTH], w["mlp_norm"])
        return x + (F.silu(normed @ w["gate"]) * (normed @ w["up"])) @ w["down"]


def split_heads(x: Tensor) -> Tensor:
    """A view of [tokens, heads x HEAD_WIDTH] as [1, heads, tokens, HEAD_WIDTH], for attention."""
    return x.view(1, len(x), -1, HEAD_WIDTH).transpose(1, 2)


def join_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).reshape(x.size(2), -1)


def make_layers() -> nn.Sequential:
    """For lesson 27. Four square matrices, so that x @ weight.T is all that a layer does."""
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4)))


# The batch


def batch(step: int) -> tuple[Tensor, Tensor]:
    """Random inputs [TOKENS, WIDTH] and labels [TOKENS], the same on every rank."""
    generator = torch.Generator().manual_seed(step)
    inputs = torch.randn(TOKENS, WIDTH, generator=generator)
    return inputs, torch.randint(WIDTH, (TOKENS,), generator=generator)


def batch_of_ids(step: int) -> tuple[Tensor, Tensor]:
    """For lesson 24. The inputs and the labels are both [TOKENS] numbers below VOCABULARY."""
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
    weights = list(model.parameters())
    over_all_steps = [torch.zeros_like(weight) for weight in weights]  # this is for diagnosis.py
    for step in range(STEPS):
        inputs, labels = get_batch(step)
        optimizer.zero_grad()
        logits = model(inputs)
        if step == STEPS - 1:  # and so is this
            losses = F.cross_entropy(logits, labels, reduction="none") / (labels >= 0).sum()
            parts = diagnosis.split_by_tokens(losses, weights)
        F.cross_entropy(logits, labels).backward()
        torch._foreach_add_(over_all_steps, gradients(weights))
        optimizer.step()
    diagnosis.learn_origins(model, parts, over_all_steps)
    return gradients(weights)


def gradients(weights: Iterable[Tensor]) -> list[Tensor]:
    return [torch.zeros_like(w) if w.grad is None else w.grad for w in weights]


def error(got: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The largest |got - expected| / |expected| of any tensor on any rank, in L2 norm."""
    errors = [torch.zeros((), dtype=torch.double)]  # a rank may have nothing to compare
    for mine, right in zip(got, expected, strict=True):
        errors.append(diagnosis.relative_error(mine, right))
    return torch.tensor(gather(torch.stack(errors).max().item())).max().item()


def check(
    what: str, got: Sequence[Tensor], expected: Sequence[Tensor], rounding: float = 1e-5
) -> None:
    """Prints the error. If it is more than rounding, ends the lesson, and says what differs."""
    clues = {name: clue for some in gather(watchdog.clues) for name, clue in some.items()}
    pairs = gather(diagnosis.pair_up(got, expected))
    if fault := diagnosis.explain(pairs, rounding, clues):
        fail(f"{what}: DIFFERENT from one process. {fault}")
    if "race" in clues:  # this time it did no harm
        fail_at_finish(f"{clues['race']}, BUT EXPECTED a wait() before that")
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
