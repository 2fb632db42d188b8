"""Lesson 17. A transformer's activations, and how to split them. After lessons 12 and 16.

    torchrun --nproc-per-node 4 lessons/17_activations.py

Weights, gradients and Adam are only part of the memory. To see the rest, we take one real block,
and count each tensor that forward saves for backward (Korthikanti et al. 2022, arXiv:2205.05198).
A token has D features, and H inside the MLP. Here are the numbers saved for each token, by the
names in `block`. Attention's scores are missing, as its kernel recomputes them in backward:

                             saved for                  one process   tp      tp + sequence
    x, middle                the two LayerNorms         D each        D       D/N
    normed, normed_again     the matmuls after those    D             D       D
    q, k, v, attended        attention, and `out`       D             D/N     D/N
    gate, silu, up, product  the MLP, and `down`        H             H/N     H/N

Tensor parallelism (tp) splits the MLP as in lesson 16. Attention splits in the same way, because
its heads don't meet until `out`. A rank takes 1/N of the heads: their columns of `query`, `key` and
`value`, and their rows of `out`. But from each g until the next f, all ranks hold the same tensors.

That stretch treats each token alone, so sequence parallelism gives each rank 1/N of the tokens:

    tp              all tokens -> norm -> nothing    -> my heads -> all-reduce     -> all tokens
    tp + sequence   my tokens  -> norm -> all-gather -> my heads -> reduce-scatter -> my tokens
                                          f                         g

`normed` stays whole, because a rank's matmuls take all the tokens. In backward, f and g swap their
collectives. A reduce-scatter and an all-gather make an all-reduce, so they send just what tp's did.
One small all-reduce is new: a LayerNorm's weight now gets a part of its gradient on each rank.
Assumes that N divides the heads, H and the tokens, and that each head has its own keys and values.
"""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import common, meters
from torch import Tensor, nn

rank, N = common.start()
common.require(N in (2, 4, 8), "N must be over 1, and divide the 8 heads")
D, H = common.WIDTH, 64
tp = sp = 1  # the ranks that share out the weights, and the tokens. The loop sets each to 1 or N.
CUT = {"query": 1, "key": 1, "value": 1, "gate": 1, "up": 1, "out": 0, "down": 0}  # 1 is by columns


def block(x: Tensor, w: dict[str, Any]) -> Tensor:  # [tokens, D]
    normed = f.apply(F.layer_norm(x, [D], w["attention_norm"]))
    q, k, v = (common.split_heads(normed @ w[name]) for name in ("query", "key", "value"))
    attended = common.join_heads(F.scaled_dot_product_attention(q, k, v, is_causal=True))
    middle = x + g.apply(attended @ w["out"])
    normed_again = f.apply(F.layer_norm(middle, [D], w["mlp_norm"]))
    gate, up = normed_again @ w["gate"], normed_again @ w["up"]
    silu = F.silu(gate)
    product = silu * up
    output = middle + g.apply(product @ w["down"])
    saved.name(locals())  # only for the count: it tells the meter our names
    return output


class f(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: spread(x))
    backward: Any = staticmethod(lambda ctx, gradient: combine(gradient))


class g(torch.autograd.Function):
    forward = staticmethod(lambda ctx, partial: combine(partial))
    backward: Any = staticmethod(lambda ctx, gradient: spread(gradient))


def spread(x: Tensor) -> Tensor:
    """Gives every rank all the tokens. Without sequence parallelism, it has them already."""
    if sp == 1:
        return x
    full = torch.empty(N * len(x), D)
    dist.all_gather(list(full.chunk(N)), x)
    return full


def combine(partial: Tensor) -> Tensor:
    """Sums the ranks' partial results. With sequence parallelism, a rank gets only its tokens'."""
    if sp > 1:
        total = torch.empty(len(partial) // N, D)
        dist.reduce_scatter(total, list(partial.chunk(N)))
        return total
    total = partial.clone()
    if tp > 1:
        dist.all_reduce(total)
    return total


def my_shard(name: str, full: Tensor) -> Tensor:
    return full.chunk(tp, dim=CUT[name])[rank % tp] if name in CUT else full  # a norm stays whole


whole = dict(common.TransformerBlock().named_parameters())
expected = dict(zip(whole, common.one_process(common.TransformerBlock()), strict=True))
for layout, tp, sp in [("one process", 1, 1), ("tp", N, 1), ("tp + sequence", N, N)]:
    w = {name: nn.Parameter(my_shard(name, full.data).clone()) for name, full in whole.items()}
    optimizer, meter = torch.optim.Adam(w.values()), meters.Meter()
    for step in meter.steps():
        x, labels = (tensor.chunk(sp)[rank % sp].clone() for tensor in common.batch(step))
        optimizer.zero_grad()
        with (saved := meters.Saved()):
            logits = block(x, w)
        (F.cross_entropy(logits, labels) / sp).backward()  # our tokens are 1/sp of the mean
        if sp > 1:
            for name in ("attention_norm", "mlp_norm"):
                dist.all_reduce(w[name].grad)
        optimizer.step()

    common.say(f"\n{layout}, with D = {D} and H = {H}. Numbers saved for each token, in each of:")
    saved.check("x, middle", f"D/{sp}", D / sp)
    saved.check("normed, normed_again", "D", D)
    saved.check("q, k, v, attended", f"D/{tp}", D / tp)
    saved.check("gate, silu, up, product", f"H/{tp}", H / tp)
    # For a token, each LayerNorm also saves a mean and a scale, and each head its softmax's sum.
    saved.check_others(f"2 * 2/{sp} + 8 heads/{tp}", 4 / sp + 8 / tp)
    numbers = 4 * common.TOKENS * D + (2 * D if sp > 1 else 0)  # as if all were all-reduced
    formula = {"tp": "2 f + 2 g", "tp + sequence": "2 f + 2 g + 2 LayerNorms"}.get(layout, "")
    sent = sum(meter.sent.values())
    meters.expect("ideal bytes sent", sent, formula, 4 * numbers * 2 * (tp - 1) / tp)
    mine = [my_shard(name, full) for name, full in expected.items()]
    common.check("gradient shards", common.gradients(w.values()), mine)
common.finish()

# The real version: `model_parallel.apply_tp` on `model.Block`. That block has RMSNorm, which on a
# CPU saves two tensors in fp32. So there, at its default size, the block saves 11% more than our
# count in fp32, and 33% more in bf16. A GPU's RMSNorm is one kernel, and saves only what ours does.
# Megatron keeps only 1/N of `normed` too, and all-gathers it again in backward.
#
# Now take Llama 3 8B on 8 GPUs, with D = 4,096, H = 14,336 and 32 blocks. (It has fewer heads in k
# and v, but model.py repeats those.) Activations take 2 bytes, as in lesson 23, so with sequences
# of 8,192 tokens we multiply by 2 x 8,192 x 32 blocks. The weights, gradients and Adam stay in
# fp32, and add 16 x 8.03e9 / 8 = 16 GB. The logits come on top. For a rank:
#
#                      sequences   numbers for each token and block    activations   in all
#     FSDP             8           8 D + 4 H              = 90,112     47 GB         63 GB
#     with recompute   8           D + (8 D + 4 H) / 32   =  6,912      4 GB         20 GB
#     tp               1           4 D + (4 D + 4 H) / 8  = 25,600     13 GB         29 GB
#     tp + sequence    1           2 D + (6 D + 4 H) / 8  = 18,432     10 GB         26 GB
#
# Recompute keeps each block's input, and the rest of just one block. Mind how many sequences the 8
# GPUs run at once. For 8, tp would need 8 x 10 GB, so it pays only if one sequence is too large.
#
# Try: replace `dist.all_reduce(w[name].grad)` with `pass`. Each rank's LayerNorms then learn from
# its own tokens alone, so their copies drift apart, and the check fails.
