"""Lesson 24. A split vocabulary: the embedding, the head and the loss. After lesson 16.

    torchrun --nproc-per-node 4 lessons/24_vocabulary.py

A language model starts by looking up each token's id in an embedding. It ends with a head, which
gives a logit for every id. For a batch of 32,000 tokens and a vocabulary of 128,000 ids, that is
16 GB of logits, which lesson 16 would leave whole on every rank. So we give each rank 1/N of the
ids, and their rows of both matrices (Shoeybi et al. 2019, "Megatron-LM", arXiv:1909.08053):

             +-- ids 0-95:    its row, or zeros --+              +-- logits 0-95    --+
    an id ---+                                    +- g - x - f --+                    +-- the loss
             +-- ids 96-191:  its row, or zeros --+              +-- logits 96-191  --+

g and f are lesson 16's. In a real model, all the blocks come between them, where we have just x.
All-gathering the logits would bring the 16 GB back. But look at what a token's loss needs:

    loss = log(the sum of exp(logit) over all ids) - the label's logit

Each rank can sum over its own ids, and one rank has the label's logit. So two all-reduces of one
number for each token are enough. A third finds each token's largest logit, which we subtract from
all of its logits, so that exp can't overflow. That changes neither the loss nor its gradient.

A rank holds 16/N bytes per parameter, and no tensor with more than 1/N of the logits.
It sends all-reduces of x in g and in f, and of three numbers for each token, but never the logits.
Assumes that N divides the vocabulary, and that no token is padding.
"""

import math
from typing import Any

import torch
import torch.distributed as dist
from support import common, meters
from torch import Tensor

rank, N = common.start()
common.require(N <= 8 and common.VOCABULARY % N == 0, "N must be at most 8, and divide 192 ids")
ROWS = common.VOCABULARY // N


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


def locate(ids: Tensor) -> tuple[Tensor, Tensor]:
    """Whether each id is this rank's, and its row here. For the others, any row will do."""
    return ids // ROWS == rank, ids % ROWS


def embed(ids: Tensor) -> Tensor:  # [tokens] -> [tokens, WIDTH]
    is_mine, rows = locate(ids)
    return g.apply(embedding[rows] * is_mine[:, None])


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:  # logits: [tokens, ROWS]
    largest = logits.detach().amax(dim=1)  # a constant, so its all-reduce needs no backward
    dist.all_reduce(largest, dist.ReduceOp.MAX)
    logits = logits - largest[:, None]
    sum_of_exps = g.apply(logits.exp().sum(dim=1))
    is_mine, rows = locate(labels)
    labels_logit = g.apply(logits[torch.arange(len(labels)), rows] * is_mine)
    return (sum_of_exps.log() - labels_logit).mean()


shards = torch.nn.ParameterList(w.data.chunk(N)[rank].clone() for w in common.Bigram().parameters())
embedding, head = shards  # both are [ROWS, WIDTH]
optimizer = torch.optim.Adam(shards)
meter = meters.Meter(shards, optimizer)
for step in meter.steps():
    ids, labels = common.batch_of_ids(step)  # the whole batch, on every rank
    optimizer.zero_grad()
    x = embed(ids)
    cross_entropy(f.apply(x) @ head.T, labels).backward()
    optimizer.step()

meter.check_held("16/N", 16 / N)
meters.expect("bytes in the largest tensor", meter.largest, "the logits / N", 96 * 192 * 4 / N)
sent = (2 * x.nbytes + 3 * 96 * 4) * 2 * (N - 1) / N
meter.check_sent({"all-reduce": ("(x twice + 3 numbers a token) * 2 (N-1)/N", sent)})
extreme = torch.linspace(-1000, 1000, 96)[:, None].repeat(1, ROWS)  # exp would give 0 or inf
loss = round(cross_entropy(extreme, labels).item(), 2)  # each token finds all ids equally likely
meters.expect("the loss of logits from -1000 to 1000", loss, "log(192)", round(math.log(192), 2))
expected = [
    full.chunk(N)[rank] for full in common.one_process(common.Bigram(), common.batch_of_ids)
]
common.check("gradient shards", common.gradients(shards), expected)
common.finish()

# The real version: the role "vocabulary" in `model_parallel.apply_tp`, which train.py uses under
# --tp, and `model_parallel.summed_cross_entropy`. That joins our three all-reduces into one.
# torch has the same idea as `loss_parallel`, under which F.cross_entropy takes split logits.
#
# Try: replace `dist.all_reduce(largest, dist.ReduceOp.MAX)` with `pass`. The ranks then subtract
# different numbers, so their sums no longer belong together, and the check fails.
