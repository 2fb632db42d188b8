"""Lesson 22. PREMUL_SUM: supplying a reduction that a backend lacks. After lesson 13.

    torchrun --nproc-per-node 4 lessons/22_premul_sum.py

FSDP averages gradients: it sums over the N ranks that share a weight, and divides by N (Zhao et al.
2023, arXiv:2304.11277). To divide by something else, FSDP2 has a "divide factor". Experts need it,
as they get tokens from more ranks than share their weights. Our reason is simpler: each rank's loss
is the sum over its tokens, so we must divide by the batch's 96 tokens.

A separate division would be one more pass over the gradients, so FSDP2 leaves it to the collective.
The op AVG can only divide by N. To divide by 96, it asks for PREMUL_SUM(1/96): multiply, then sum.

                      rank 0 has    rank 1 has    result
    SUM               2             6             8
    AVG               2             6             8 / 2 = 4
    PREMUL_SUM(1/4)   2             6             2/4 + 6/4 = 2

A backend is the library that carries the collectives. NVIDIA's NCCL has this op. Ours, gloo, lacks
it, and so did older HCCL, for Huawei's Ascend. To run code that was written for NCCL, we patch the
reduce-scatter that FSDP2 calls: we multiply, at the cost of that pass, and then ask for a SUM.

Such a patch can miss, and nothing says so when you apply it. A Python function may have several
names, and replacing one leaves the others as they were. Say that the reduce-scatter is NAME:

    FSDP2 looks up   torch.distributed.NAME  -----------------> the function
    it is defined as torch.distributed.distributed_c10d.NAME ---^

NAME has changed with torch's version, too. On NCCL, a patch that missed even passes every test, as
the backend does the work. So count the calls that your patch really handles.

A rank holds 16/N bytes per parameter at the update, and sends just what it does in lesson 13.
Assumes that N divides each weight's rows, and a caller that passes its arguments by name.
"""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import common, meters
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

rank, N = common.start()
common.require(N > 1 and common.WIDTH % N == 0, "N must be over 1, and divide 24 rows")
mesh = init_device_mesh("cpu", (N,))
NAME = (
    "reduce_scatter_single" if hasattr(dist, "reduce_scatter_single") else "reduce_scatter_tensor"
)
original = getattr(dist, NAME)
handled: list[Any] = []  # each PREMUL_SUM that the patch has met


def patched(output: Tensor, input: Tensor, op: Any, **options: Any) -> Any:
    if op == dist.ReduceOp.PREMUL_SUM:  # a quirk of torch: with the sides swapped, this is False
        handled.append(op)
        _, factor = op.__getstate__()  # the 1/96, which in torch 2.13 is also op.factor
        # Multiply first, as the real op does. A sum that came first could overflow.
        return original(output, input * factor, op=dist.ReduceOp.SUM, **options)
    return original(output, input, op=op, **options)


def train() -> tuple[list[Any], meters.Meter]:
    model = common.make_model()
    for unit in [*model, model]:
        fully_shard(unit, mesh=mesh).set_gradient_divide_factor(common.TOKENS)
    optimizer = torch.optim.Adam(model.parameters())
    meter = meters.Meter(model, optimizer)
    for step in meter.steps():
        inputs, labels = (tensor.chunk(N)[rank] for tensor in common.batch(step))
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), labels, reduction="sum").backward()
        optimizer.step()
    return common.gradients(model.parameters()), meter


common.must_raise("with no patch", train, "PREMUL_SUM")

setattr(dist.distributed_c10d, NAME, patched)
common.must_raise("with the patch where the function is defined", train, "PREMUL_SUM")
meters.expect("calls that this patch handled", len(handled), "0", 0)

setattr(dist, NAME, patched)
gradients, meter = train()
common.say("with the patch where FSDP2 looks it up: it trains")
meters.expect("calls that this patch handled", len(handled), "3 steps * 4 blocks", 12)
meter.check_sent({"reduce-scatter": 1, "all-gather": 2})
at_rest = sum(meter.held_at_update.values()) / common.PARAMETERS
meters.expect("bytes held per parameter, at the update", at_rest, "16/N", 16 / N)

# The largest fp16 number is 65,504, so the sum of these would be infinite.
large, result = torch.full((N,), 49_152.0).half(), torch.empty(1).half()
patched(result, large, op=handled[0])
meters.expect("PREMUL_SUM(1/96) of 49,152 on each rank", result.item(), "512 N", 512 * N)
full = [gradient.full_tensor() for gradient in gradients]  # all-gathers each DTensor
common.check("gradients", full, common.one_process(common.make_model()))
common.finish()

# The real version: `device.patch_premul_sum`, which replaces the all-reduce and the reduce-scatter
# under all of their names. It leaves `reduce` and the coalesced collectives, which FSDP2 doesn't
# call. In your own code, FSDP2's `set_force_sum_reduction_for_comms(True)` avoids the op.
#
# Try: replace `input * factor` with `input`. The patch then just drops the factor. Gradients are 96
# times too large, with no error from torch, and the check fails.
