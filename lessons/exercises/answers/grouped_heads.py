"""In the lesson, each of the 8 heads had keys and values of its own. Real models have fewer of
those (arXiv:2305.13245). With 2 key-value heads, query heads 0 to 3 share the first, and 4 to 7
share the second. Split such a block over 4 ranks by tensor parallelism, for 4, 2 and 1 key-value
heads.

Write three functions. `my_shard` gives this rank's part of a full weight: no more than its own
query heads need. `attention` is the block's first half, from the normed tokens to what is added to
x. `after_backward` does whatever is left before the update, so that each weight on this rank has
the gradient that one process has for that part.

Each head has 3 columns. Use only all-reduces, and send as little as you can: the loop has a budget
for each case. F.scaled_dot_product_attention takes a single head in k and v for several in q.
"""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import common, meters
from torch import Tensor, nn

rank, N = common.start()
# neighbours[2] is this rank's pair of ranks, [0, 1] or [2, 3]. neighbours[4] is all of them.
neighbours = {size: dist.new_subgroups(size)[0] for size in (1, 2, 4)}


def my_shard(name: str, full: Tensor, kv_heads: int) -> Tensor:
    """`name` is "query", "key", "value" or "out". `full` is [inputs, outputs]."""
    if name == "out":
        return full.chunk(N, dim=0)[rank]
    pieces = N if name == "query" else min(N, kv_heads)
    return full.chunk(pieces, dim=1)[rank * pieces // N]


def attention(normed: Tensor, w: dict[str, Any]) -> Tensor:
    """[tokens, 24] -> [tokens, 24], both the same on all ranks. `w` has this rank's shards."""
    normed = f.apply(normed)
    q, k, v = (common.split_heads(normed @ w[name]) for name in ("query", "key", "value"))
    attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    return g.apply(common.join_heads(attended) @ w["out"])


def after_backward(w: dict[str, Any], kv_heads: int) -> None:
    if kv_heads < N:  # each copy of a key-value head has served only its own rank's queries
        for name in ("key", "value"):
            dist.all_reduce(w[name].grad, group=neighbours[N // kv_heads])


def sum_over_ranks(partial: Tensor) -> Tensor:
    total = partial.clone()
    dist.all_reduce(total)
    return total


class f(torch.autograd.Function):  # as in lesson 16: nothing in forward, and a sum in backward
    forward = staticmethod(lambda ctx, x: x)
    backward: Any = staticmethod(lambda ctx, gradient: sum_over_ranks(gradient))


class g(torch.autograd.Function):  # a sum in forward, and nothing in backward
    forward = staticmethod(lambda ctx, partial: sum_over_ranks(partial))
    backward: Any = staticmethod(lambda ctx, gradient: gradient)


def my_part(name: str, full: Tensor, kv_heads: int) -> Tensor:
    """To keep this short, the norms and the MLP stay whole."""
    return my_shard(name, full, kv_heads) if name in ("query", "key", "value", "out") else full


# With each number of key-value heads goes the most bytes that a rank may send.
for kv_heads, budget in [(4, 27_648), (2, 28_224), (1, 28_512)]:
    whole = dict(common.TransformerBlock(kv_heads).named_parameters())
    w = {name: nn.Parameter(my_part(name, whole[name].data, kv_heads).clone()) for name in whole}
    optimizer, meter = torch.optim.Adam(w.values()), meters.Meter()
    for step in meter.steps():
        x, labels = common.batch(step)
        optimizer.zero_grad()
        x = x + attention(F.layer_norm(x, [24], w["attention_norm"]), w)
        normed = F.layer_norm(x, [24], w["mlp_norm"])
        x = x + (F.silu(normed @ w["gate"]) * (normed @ w["up"])) @ w["down"]
        F.cross_entropy(x, labels).backward()
        after_backward(w, kv_heads)
        optimizer.step()

    common.say(f"\n{kv_heads} key-value head(s)")
    for name, heads in {"query": 2, "key": 1, "value": 1, "out": 2}.items():
        meters.expect_at_most(f"heads in this rank's {name}", w[name].numel() / 72, "", heads)
    meter.check_only("all-reduce")
    meters.expect_at_most("ideal bytes sent", meter.sent["all-reduce"], "", budget)
    full = dict(zip(whole, common.one_process(common.TransformerBlock(kv_heads)), strict=True))
    expected = [my_part(name, full[name], kv_heads) for name in whole]
    common.check("gradient shards", common.gradients(w.values()), expected)
common.finish()
