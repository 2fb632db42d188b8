"""Lesson 5. Gradient accumulation: one step from several micro-batches.

    torchrun --nproc-per-node 4 lessons/05_accumulation.py

Forward saves tensors for backward, called activations. The more tokens, the more activations, until
they don't fit. So a rank runs its tokens in pieces, called micro-batches, and backward adds up
their gradients in `.grad`. One all-reduce after the last micro-batch is enough (arXiv:2006.15704).

The trap is the loss. Sequences are padded to one length, and padding (.) has no loss. For example:

              micro-batch 1    micro-batch 2
    rank 0    a . . . . .      b b b . . .
    rank 1    c c . . . .      d d d d d d

Each of these 12 real tokens should count for 1/12. But if each micro-batch takes its own mean, and
we average the four means, then token a counts for 1/4 and each d for 1/24. The cure is to sum the
tokens' losses, and to divide by the number of real tokens on all ranks.

With lesson 3's hooks, there is a second trap. They run in every backward, so they would all-reduce
after every micro-batch. The gradient would be right, but a rank with 6 micro-batches would send 6
times as much. So wrappers such as torch's DDP have a switch, called `no_sync`. To "sync" is to
average the gradients over the ranks. Within `no_sync`, the hooks do nothing, and the gradients just
add up in `.grad`. The last micro-batch runs outside it, and its hooks all-reduce the whole sum.

A rank holds the whole model, as in lesson 3, but the activations of only one micro-batch.
It sends, in each step, one all-reduce of the token count and one of each gradient.
Assumes that the ranks have equally many sequences, and that the batch has at least one real token.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import common, meters
from torch import Tensor

rank, N = common.start()
common.require(24 % N == 0, "N must divide the 24 sequences of a batch")
PADDING = -100  # the label that F.cross_entropy ignores
SEQ = 4  # tokens in a sequence; here each sequence is one micro-batch
LENGTHS = [1] * 8 + [4] * 8 + [2, 3] * 4  # real tokens in each sequence


def padded_batch(step: int) -> tuple[Tensor, Tensor]:
    inputs, labels = common.batch(step)
    for sequence, length in zip(labels.split(SEQ), LENGTHS, strict=True):
        sequence[length:] = PADDING
    return inputs, labels


def train(mean_of_means: bool) -> tuple[list[Tensor], meters.Meter]:
    model = common.make_model()
    optimizer = torch.optim.Adam(model.parameters())
    meter = meters.Meter(model, optimizer)
    for step in meter.steps():
        inputs, labels = (tensor.chunk(N)[rank] for tensor in padded_batch(step))
        real_tokens = (labels != PADDING).sum()
        dist.all_reduce(real_tokens)  # now the count over all ranks

        optimizer.zero_grad()
        for x, y in zip(inputs.split(SEQ), labels.split(SEQ), strict=True):
            if mean_of_means:  # wrong
                loss = F.cross_entropy(model(x), y, reduction="mean") / len(LENGTHS)
            else:
                loss = F.cross_entropy(model(x), y, reduction="sum") / real_tokens
            loss.backward()  # adds to .grad, and frees this micro-batch's activations
        # Each loss is already divided by a count over all ranks, so we sum here, and don't average.
        for weight in model.parameters():
            dist.all_reduce(weight.grad, dist.ReduceOp.SUM)
        optimizer.step()
    return common.gradients(model.parameters()), meter


wrong, _ = train(mean_of_means=True)
right, meter = train(mean_of_means=False)
# For each token, a block keeps its input (24 numbers), and GELU's input and output (48 each). The
# loss keeps 24 more. With 4 blocks and 4 bytes to a number, that is (4 x 120 + 24) x 4 = 2,016.
meters.expect_at_most("bytes of activations", max(meter.activations), "2,016 * 4 tokens", 2016 * 4)
meter.check_held("16", 16)
meter.check_sent({"all-reduce": 1})
meters.expect("all-reduces of a single number", meter.scalars, "the token count", 1)
meter.check_flops("6/N", 6 / N)
expected = common.one_process(common.make_model(), padded_batch)
common.say(f"mean of means: off by {common.error(wrong, expected):.0%}")
common.check("sum over the real tokens", right, expected)

# The same with hooks, as under torch's DDP
is_syncing = True


def average_if_syncing(weight: Tensor) -> None:
    if is_syncing:
        dist.all_reduce(weight.grad, dist.ReduceOp.AVG)


@contextmanager
def no_sync() -> Iterator[None]:
    global is_syncing
    is_syncing = False
    yield
    is_syncing = True


for uses_no_sync in (False, True):
    model = common.make_model()
    optimizer = torch.optim.Adam(model.parameters())
    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(average_if_syncing)
    meter = meters.Meter(model, optimizer)
    for step in meter.steps():
        inputs, labels = padded_batch(step)
        # We must again divide by all ranks' real tokens. `labels` is still the whole batch, so we
        # can count them with no all-reduce. The hooks will divide by N, because they take a mean.
        # So here we divide by only tokens / N.
        divisor = (labels != PADDING).sum() / N
        xs, ys = inputs.chunk(N)[rank].split(SEQ), labels.chunk(N)[rank].split(SEQ)
        optimizer.zero_grad()
        for index, (x, y) in enumerate(zip(xs, ys, strict=True)):
            is_last = index == len(xs) - 1
            with no_sync() if uses_no_sync and not is_last else nullcontext():
                (F.cross_entropy(model(x), y, reduction="sum") / divisor).backward()
        optimizer.step()
    common.say(f"\nhooks, {'with' if uses_no_sync else 'without'} no_sync:")
    meter.check_sent({"all-reduce": 1 if uses_no_sync else len(xs)})
    common.check("gradients", common.gradients(model.parameters()), expected)
common.finish()

# The real version: `accumulate.train_step`. It lets ranks have different numbers of sequences. With
# `sync="last"`, it runs all but the last micro-batch under the wrapper's `no_sync`, which in
# torch's DDP must go around forward as well as backward.
#
# Try: replace `dist.all_reduce(real_tokens)` with `real_tokens *= N`. Each rank then supposes that
# the others have as many real tokens as it has, and the check fails.
