"""Lesson 12. Recompute, or activation checkpointing: drop activations, and make them again.

    torchrun --nproc-per-node 4 lessons/12_recompute.py

Backward needs the activations that forward made inside each block. In a deep model, even those of
one micro-batch may not fit. So we save only each block's input. When backward reaches a block, we
run its forward again, use the activations and drop them (Chen et al. 2016, arXiv:1604.06174).
Here is what forward saves, where x is a block's input and #### is what the block made inside:

                 block 1    block 2    block 3    block 4
    plain        x####      x####      x####      x####
    recompute    x          x          x          x

The second forward must repeat the first exactly, so dropout must draw the same mask again. For
that we also save the random generator's state, which is 5 kB.

A rank holds an input and a generator state for each block, and one block's activations in backward.
It sends nothing: each rank here does the same work alone. The price is a second forward.
Assumes a block with one input and one output, on the CPU, whose forward changes no state.
"""

from typing import Any

import torch
import torch.nn.functional as F
from support import common, meters
from torch import Tensor, nn

common.start()


# An autograd function is an operation whose backward we write ourselves. We run it with `.apply`.
# Its backward is given the gradient of the output, and returns one for each argument of forward.
class Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, block: nn.Module, x: Tensor) -> Tensor:
        ctx.block = block  # ctx carries things from forward to backward
        ctx.save_for_backward(x, torch.get_rng_state())
        return block(x)  # autograd is off in here, so the block saves nothing

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[None, Tensor | None]:
        x, rng_state = ctx.saved_tensors
        x = x.detach().requires_grad_()  # so that the small backward below stops at x
        # We rewind the random generator. Afterwards, fork_rng puts it back to where it is now.
        with torch.random.fork_rng(devices=[]), torch.enable_grad():  # no GPUs
            torch.set_rng_state(rng_state)
            output = ctx.block(x)
        # A backward can start from any tensor, not just a loss, if it is given that one's gradient.
        output.backward(output_gradient)  # fills .grad for the block's weights, and for x
        return None, x.grad


def forward_with_recompute(x: Tensor) -> Tensor:
    x.requires_grad_()  # autograd calls our backward only if an input requires a gradient
    for block in model:
        x = Recompute.apply(block, x)
    return x


model = common.make_model(dropout=0.5)
optimizer = torch.optim.Adam(model.parameters())
meter = meters.Meter(model, optimizer)
for step in meter.steps():
    inputs, labels = common.batch(step)
    optimizer.zero_grad()
    loss = F.cross_entropy(forward_with_recompute(inputs), labels)
    loss.backward()
    optimizer.step()

for how, forward in (("plain", model), ("with recompute", forward_with_recompute)):
    with (saved := meters.Saved()):
        forward(inputs)
    common.say(f"saved for backward, {how}: {saved.total() / 1000:.0f} kB")
x, inside = 96 * 24 * 4, 96 * 3 * 48 * 4  # bytes in a block's input, and in what it makes inside
after_forward, peak = meter.activations[0], max(meter.activations)
meters.expect_at_most("bytes of activations after forward", after_forward, "4 inputs", 4 * x)
meters.expect_at_most("and in backward", peak, "5 inputs + one block's ####", 5 * x + inside)
meter.check_sent({})
meter.check_flops("6 + a second forward", 8)
expected = common.one_process(common.make_model(dropout=0.5))
common.check("gradients", common.gradients(model.parameters()), expected)
common.finish()

# The real version: `parallel.apply_recompute`, which calls torch.utils.checkpoint. That takes any
# arguments and also rewinds a GPU's generator. Its "selective" mode keeps the results of matmuls
# and of attention. In Megatron that word means nearly the opposite: attention alone is recomputed.
#
# Try: replace `torch.set_rng_state(rng_state)` with `pass`. The second forward draws other masks,
# so backward gives the gradient of a loss that we never computed, and the check fails.
