"""Below is a small transformer, and a loop that trains it in one process. Make it run on 4 ranks,
within three budgets that no one technique meets. Take any layout, and any collectives. The
gradients must be those of one process. Part 1, with lessons 16 and 17, is enough.

The model has P = 67,840 parameters, nearly all in its 4 blocks. A batch is 4 sequences of 48
tokens. In bytes for each parameter, and for each rank:

               budget    one process
    memory     11        about 51: weights 4, gradients 4, Adam 8, and the rest activations
    traffic    10        0. An all-reduce of all the gradients would send 2 x 3/4 x 4 = 6.
    time       half      all. Only matmuls take time, so this asks that the ranks work at once.

Memory is the peak of all the tensors that you make, however short their lives, so leave 1 or 2 for
those of backward. Traffic is the ideal bytes in one step. Work out on paper what a layout would
need, before you write it.

Change anything between the two rows of dashes, as long as three functions stay:

    setup()           runs once, and makes this rank's weights and its Adam, with default settings
    step(ids, labels) takes one optimizer step. Every rank gets the whole batch.
    full_gradients()  gives the last step's gradient of every weight, by name, and in full on every
                      rank. It is only for the check, so the budgets don't count it.
"""

import re
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import clocks, common, meters
from torch import Tensor, nn

rank, N = common.start()
D, H, HEAD_WIDTH, BLOCKS, VOCABULARY = 32, 128, 8, 4, 32
SHAPES = {"attention_norm": (D,), "query": (D, D), "key": (D, D), "value": (D, D), "out": (D, D)}
SHAPES |= {"mlp_norm": (D,), "gate": (D, H), "up": (D, H), "down": (H, D)}  # a block's weights


def initial_weights() -> Iterator[tuple[str, Tensor]]:
    """Each full weight in turn: "embedding", "0.attention_norm", "0.query", ..., "head"."""
    shapes = {f"{index}.{name}": SHAPES[name] for index in range(BLOCKS) for name in SHAPES}
    generator = torch.Generator().manual_seed(0)
    for name, shape in (
        {"embedding": (VOCABULARY, D)} | shapes | {"head": (D, VOCABULARY)}
    ).items():
        noise = 0.1 * torch.randn(shape, generator=generator)
        yield name, 1 + noise if name.endswith("norm") else noise


def attention(normed: Tensor, w: dict[str, Tensor]) -> Tensor:  # [sequences, tokens, D]
    """It works with however many heads `w` has. `w` is one block's weights, as in SHAPES."""
    q, k, v = (
        (normed @ w[name]).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2)
        for name in ("query", "key", "value")
    )
    attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    return attended.transpose(1, 2).flatten(2) @ w["out"]


def mlp(normed: Tensor, w: dict[str, Tensor]) -> Tensor:
    return (F.silu(normed @ w["gate"]) * (normed @ w["up"])) @ w["down"]


def plain_block(x: Tensor, w: dict[str, Tensor]) -> Tensor:
    x = x + attention(F.layer_norm(x, [D], w["attention_norm"]), w)
    return x + mlp(F.layer_norm(x, [D], w["mlp_norm"]), w)


def of_block(index: int, weights: dict[str, Any]) -> dict[str, Any]:
    return {name: weights[f"{index}.{name}"] for name in SHAPES}


# ---------------------------------------- yours, from here ----------------------------------------
# One answer is ZeRO-3 with recompute. Another is tensor parallelism with micro-batches.
shards: dict[str, Tensor] = {}
optimizer: Any = None


def setup() -> None:
    global optimizer
    shards.update({name: full.chunk(N)[rank].clone() for name, full in initial_weights()})
    optimizer = torch.optim.Adam(shards.values())


def all_gather(shard: Any) -> Tensor:
    full = torch.empty(N * len(shard), *shard.shape[1:])
    dist.all_gather(list(full.chunk(N)), shard)
    return full


def unshard(name: str) -> Tensor:
    """The full weight. If backward reaches it, its gradient goes straight into the shard's."""

    def reduce_scatter(weight: Any) -> None:
        shards[name].grad = mean = torch.empty_like(shards[name])
        dist.reduce_scatter(mean, list(weight.grad.chunk(N)), dist.ReduceOp.AVG)
        weight.grad = None

    weight = all_gather(shards[name]).requires_grad_()
    weight.register_post_accumulate_grad_hook(reduce_scatter)
    return weight


def block(x: Tensor, index: int) -> Tensor:
    return plain_block(x, {name: unshard(f"{index}.{name}") for name in SHAPES})


def step(ids: Tensor, labels: Tensor) -> None:
    optimizer.zero_grad()
    embedded = unshard("embedding")[ids.chunk(N)[rank]]
    inputs = [embedded.detach()]  # of each block, and at last of the head
    with torch.no_grad():
        for index in range(BLOCKS):
            inputs.append(block(inputs[-1], index))
    x = inputs.pop().requires_grad_()
    logits = x @ unshard("head")
    F.cross_entropy(logits.flatten(0, 1), labels.chunk(N)[rank].flatten()).backward()
    for index in reversed(range(BLOCKS)):  # one all-gather serves the second forward and backward
        gradient, x = x.grad, inputs.pop().requires_grad_()
        block(x, index).backward(gradient)
    embedded.backward(x.grad)
    optimizer.step()


def full_gradients() -> dict[str, Any]:
    return {name: all_gather(shard.grad) for name, shard in shards.items()}


# ----------------------------------------- to here ------------------------------------------------


def batch(number: int) -> tuple[Tensor, Tensor]:
    generator = torch.Generator().manual_seed(number)
    ids, labels = torch.randint(VOCABULARY, (2, 4, 48), generator=generator)
    return ids, labels


class OneProcess(nn.Module):
    """The reference, for the check."""

    def __init__(self) -> None:
        super().__init__()
        self.weights = {name: nn.Parameter(full) for name, full in initial_weights()}
        for name, weight in self.weights.items():
            self.register_parameter(re.sub(r"(\d)\.", r"block_\1_", name), weight)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.weights["embedding"][ids]
        for index in range(BLOCKS):
            x = plain_block(x, of_block(index, self.weights))
        return (x @ self.weights["head"]).transpose(1, 2)  # classes second, for the loss


with meters.measuring(meters.Meter()) as alone:
    expected = common.one_process(reference := OneProcess(), batch)
P = sum(weight.numel() for weight in reference.parameters())

meter = meters.Meter(budget=11 * P)
with meters.measuring(meter):
    setup()
for number in meter.steps():
    step(*batch(number))
got = full_gradients()

meters.expect_at_most("memory, in bytes per parameter", meter.most_alive / P, "", 11)
meters.expect_at_most("traffic, in ideal bytes per parameter", sum(meter.sent.values()) / P, "", 10)
took = clocks.replay(meter, flops=alone.flops / common.STEPS)
meters.expect_at_most("time, over one process's", took, "", 0.5)
common.check("gradients", [got[name] for name in reference.weights], expected)
common.finish()
