"""Lesson 13. Wrapping: torch's own FSDP, and why it may save little memory. After lesson 11.

    torchrun --nproc-per-node 4 lessons/13_wrapping.py

torch has lesson 8 built in, twice (Zhao et al. 2023, arXiv:2304.11277). You must still say what a
unit is: the weights that are unsharded together. Each module that you wrap becomes a unit. If you
wrap only the model, it is one unit, and all of it is unsharded at once. Here is what is full (#):

                               one unit        a unit for each block
    while block 1 runs         # # # #         # - - -
    while block 2 runs         # # # #         - # - -

Between steps, both hold just 16/N bytes per parameter, so all looks well. Only the peak tells.

FSDP1 joins a unit's weights into one flat parameter, and shards that. FSDP2 shards each weight by
rows, as lesson 11's DTensor with the placement Shard(0). A block's weights are `up` and `down`:

               rank 0                                   rank 1
    FSDP1      [ all of up, flattened ]                 [ all of down, flattened ]
    FSDP2      top half of up, top half of down         bottom half of up, bottom half of down

A rank holds its shards, and at the peak one unit's full weights and gradients. If the unit is the
whole model, those are 8 bytes per parameter, however many ranks there are.
It sends what lesson 8 does. But FSDP keeps the outermost unit full from forward to backward, so a
lone unit is all-gathered only once. (With a unit for each block, our outermost one is empty.)
Assumes that N divides each weight's rows.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from support import common, meters
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor

rank, N = common.start()
common.require(N > 1 and common.WIDTH % N == 0, "N must be over 1, and divide 24 rows")
mesh = init_device_mesh("cpu", (N,))  # all the ranks, in one row
full_gradients = common.one_process(common.make_model())


def fsdp1(module: nn.Module) -> nn.Module:
    """Returns a wrapper. Left alone, it would "prefetch": unshard the next unit early as well."""
    return FullyShardedDataParallel(module, device_id=torch.device("cpu"), backward_prefetch=None)


def fsdp2(module: nn.Module) -> nn.Module:
    fully_shard(module, mesh=mesh)  # changes the module in place, by adding lesson 8's hooks
    return module


def my_part(wrap: Callable, tensors: int) -> list[Tensor]:
    """What this rank should hold of one process's gradients."""
    if wrap is fsdp2:
        return [gradient.chunk(N)[rank] for gradient in full_gradients]
    flat = torch.cat([gradient.flatten() for gradient in full_gradients])
    return [unit.chunk(N)[rank] for unit in flat.chunk(tensors)]  # it has one for each unit


def train(wrap: Callable, units: int) -> None:
    model = common.make_model()
    if units == 4:
        for index, block in enumerate(model):
            model[index] = wrap(block)
    model = wrap(model)  # always, and last: it takes whatever weights are in no unit yet
    optimizer = torch.optim.Adam(model.parameters())  # after wrapping, so that it gets the shards

    first = next(model.parameters())
    common.say(f"\n{wrap.__name__.upper()} with {units} unit(s)")
    common.say(f"the first parameter: {type(first).__name__} of shape {list(first.shape)}")
    if isinstance(first, DTensor):
        common.say(f"which holds a shard of shape {list(first.to_local().shape)}")
    meter = meters.Meter(model, optimizer)
    for step in meter.steps():
        inputs, labels = (tensor.chunk(N)[rank] for tensor in common.batch(step))
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), labels).backward()
        optimizer.step()

    at_rest = sum(meter.held_at_update.values()) / common.PARAMETERS
    meters.expect("bytes held per parameter, at the update", at_rest, "16/N", 16 / N)
    full = meter.peak["weights"] / common.PARAMETERS - 4 / N
    meters.expect("bytes of full weights per parameter, at the peak", full, "4/units", 4 / units)
    peak = meter.peak["all"] / common.PARAMETERS
    meters.expect_at_most("and of everything", peak, "16/N + 8/units", 16 / N + 8 / units)
    meter.check_sent({"reduce-scatter": 1, "all-gather": 1 if units == 1 else 2})
    meter.check_flops("6/N", 6 / N)
    gradients = common.gradients(model.parameters())
    shards = [one.to_local() if isinstance(one, DTensor) else one for one in gradients]
    common.check("gradient shards", shards, my_part(wrap, len(shards)))


for wrap in (fsdp1, fsdp2):
    train(wrap, units=1)
    train(wrap, units=4)
common.finish()

# The real version: `parallel.apply_fsdp2` and `parallel.apply_fsdp1`, which find the blocks for
# you, and refuse a weight that two units share. Our meter leaves out the collectives' buffers,
# such as that of a prefetched unit, so a real peak is higher. Use FSDP2 for new code: its
# parameters keep their shapes.
#
# Try: replace `model[index] = wrap(block)` with `pass`. Training works as before, and the bytes at
# the update are the same. But the peak is that of one unit, and the check fails.
