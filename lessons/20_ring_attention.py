"""Lesson 20. Context parallelism by ring attention: split one long sequence over the ranks.

    torchrun --nproc-per-node 4 lessons/20_ring_attention.py

One sequence's activations may not fit on a device, so each rank takes a chunk of its tokens. Most
layers treat each token alone, and work as in DDP. But in attention, a token's query needs the keys
and values of all earlier tokens. So the queries stay, and the keys and values (kv) go round a ring
of ranks (Liu et al. 2023, arXiv:2310.01889). Future tokens, in brackets, are masked:

              at the start   after 1 hop   after 2 hops
    rank 0    kv 0           (kv 2)        (kv 1)
    rank 1    kv 1           kv 0          (kv 2)
    rank 2    kv 2           kv 1          kv 0

Softmax divides each exp(score) by their sum over all keys, but a rank sees one chunk at a time. So
it keeps the sum so far, as a log lest it overflow, and rescales its output by old sum / new sum.
Say the first key has exp(score) 1 and value 10, so the output is 10. The next has exp(score) 3 and
value 2. The sum grows from 1 to 4, and the output becomes 10 x 1/4 + 2 x 3/4 = 4.

Backward goes round again. Each rank adds a term to a key's gradient, and passes both on together.

A rank holds all the weights, its own chunk's activations, and one visiting chunk of kv.
It sends kv at each hop, their gradients too in backward, and DDP's all-reduce for the weights.
Assumes one sequence, one head and equal chunks.
"""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import common, meters
from torch import Tensor

rank, N = common.start()
common.require(N > 1 and common.TOKENS % N == 0, "a ring needs 2 or more equal chunks of 96 tokens")
SCALE = common.WIDTH**-0.5
POSITIONS = torch.arange(common.TOKENS).chunk(N)  # where each rank's tokens are in the sequence


def pass_on(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Sends the tensors to the next rank in the ring, and returns those of the rank before."""
    leaving = torch.stack(tensors)
    arriving = torch.empty_like(leaving)
    # We use isend, as in lesson 4. If every rank waited in dist.send, none would receive.
    sending: Any = dist.isend(leaving, (rank + 1) % N)
    dist.recv(arriving, (rank - 1) % N)
    sending.wait()
    return arriving.unbind()


def causal_scores(q: Tensor, k: Tensor, hop: int) -> Tensor:  # [my queries, visiting keys]
    owner = (rank - hop) % N
    key_is_later = POSITIONS[owner][None, :] > POSITIONS[rank][:, None]
    return (SCALE * q @ k.T).masked_fill(key_is_later, -torch.inf)


class RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out, log_sum = torch.zeros_like(q), torch.full((len(q), 1), -torch.inf)
        for hop in range(N):
            scores = causal_scores(q, k, hop)
            new_log_sum = torch.logaddexp(log_sum, scores.logsumexp(dim=1, keepdim=True))
            # Rescale what we have to the new sum, and add this chunk's share of the softmax.
            out = (log_sum - new_log_sum).exp() * out + (scores - new_log_sum).exp() @ v
            log_sum = new_log_sum
            k, v = pass_on(k, v)
        ctx.save_for_backward(q, k, v, out, log_sum)  # after N hops, k and v are our own again
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor, Tensor]:  # d_x is x's gradient
        q, k, v, out, log_sum = ctx.saved_tensors
        d_q, d_k, d_v = torch.zeros_like(q), torch.zeros_like(k), torch.zeros_like(v)
        # Call the softmax's result probs. Its backward needs sum(probs * d_probs) over all keys.
        # Since out = probs @ v, that equals sum(d_out * out), for which we need no other rank.
        weighted_sum = (d_out * out).sum(dim=1, keepdim=True)
        for hop in range(N):
            probs = (causal_scores(q, k, hop) - log_sum).exp()  # recomputed, as in lesson 12
            d_probs = d_out @ v.T  # from out = probs @ v, as is d_v below
            d_scores = probs * (d_probs - weighted_sum)  # softmax's backward
            d_q = d_q + SCALE * d_scores @ k  # from scores = SCALE * q @ k.T, as is d_k
            d_k = d_k + SCALE * d_scores.T @ q
            d_v = d_v + probs.T @ d_out
            k, v, d_k, d_v = pass_on(k, v, d_k, d_v)  # after N hops, they are home
        return d_q, d_k, d_v


model = common.Attention()
optimizer = torch.optim.Adam(model.parameters())
meter = meters.Meter(model, optimizer)
for step in meter.steps():
    x, labels = (tensor.chunk(N)[rank] for tensor in common.batch(step))
    optimizer.zero_grad()
    q, k, v = model.qkv(x).chunk(3, dim=1)
    F.cross_entropy(RingAttention.apply(q, k, v), labels).backward()
    dist.all_reduce(model.qkv.weight.grad, dist.ReduceOp.AVG)
    optimizer.step()

kept = 7 * x.nbytes + 4 * len(x)  # q, k, v, then k and v back home, the output, and the log-softmax
meters.expect_at_most("bytes of activations", max(meter.activations), "7 chunks + log-sums", kept)
ddp = ("the weights * 2 (N-1)/N", model.qkv.weight.nbytes * 2 * (N - 1) / N)
meter.check_sent({"send": ("N hops * (2 + 4) chunks", N * 6 * x.nbytes), "all-reduce": ddp})
# One more forward, with scores in the thousands, and so wide that only the chunks take up memory.
whole = torch.randn(3, common.TOKENS, 100 * common.WIDTH, generator=torch.manual_seed(0)) * 10
q, k, v = whole.chunk(N, dim=1)[rank].clone()
with meters.measuring(meters.Meter(budget=10 * q.nbytes)) as meter:
    out = RingAttention.apply(q, k, v)
meter.check_budget("bytes held in forward", "10 chunks, for any N")
right = F.scaled_dot_product_attention(whole[0], whole[1], whole[2], is_causal=True, scale=SCALE)
error = common.error([out], [right.chunk(N)[rank]])
meters.expect_at_most("the error with huge scores", error, "", 0.01)
expected = common.one_process(common.Attention())
common.check("gradients", common.gradients(model.parameters()), expected)
common.finish()

# The real version: torch's experimental `context_parallel`; this project has only the lesson. By
# default it has no ring, but all-gathers the keys and values. `set_rotate_method("alltoall")` makes
# it pass them round as we do. It gives each rank early and late tokens, to even out the work.
#
# Try: replace `(rank - hop) % N` with `rank`. Each visiting chunk is then masked as if it were our
# own, so tokens see the future, and the check fails.
