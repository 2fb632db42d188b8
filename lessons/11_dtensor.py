"""Lesson 11. DTensor: a shard that knows what it is a part of. After lessons 9 and 10.

    torchrun --nproc-per-node 4 lessons/11_dtensor.py

So far, a shard has been a plain tensor, and we have had to remember how it was cut, and over which
ranks. A DTensor (distributed tensor) remembers that for us. It stands for a full tensor, and has
that tensor's shape, but each rank holds only a "local" tensor. A DTensor also has lesson 9's mesh,
and for each axis of the mesh a placement, which says what the ranks along that axis hold:

    Shard(0)       different pieces, cut along dimension 0. Join them to get the full tensor.
    Replicate()    the same values
    Partial()      tensors of the same shape. Add them up to get the full tensor.

Here is lesson 10's gradient, (1, 2, 2, 4), on its way through HSDP. Ranks 0 and 1 are one replica,
and ranks 2 and 3 the other. We name the mesh's two axes "replicas" (between the replicas) and
"shard" (within one). Every row stands for that same full tensor:

    replicas     shard        rank 0    rank 1    rank 2    rank 3    we get here by
    Partial      Partial      1 0 0 1   0 1 0 1   0 1 1 1   0 0 1 1   backward, on a rank's tokens
    Partial      Shard(0)     1 1       0 2       0 1       2 2       a reduce-scatter over shard
    Replicate    Shard(0)     1 2       2 4       1 2       2 4       an all-reduce over replicas
    Replicate    Replicate    1 2 2 4   1 2 2 4   1 2 2 4   1 2 2 4   an all-gather over shard

`redistribute` takes a DTensor from one row to another. We name the placements that we want, and it
picks the collective. To go back from the last row to the third needs none: a rank drops a half.
HSDP itself stops at the third row. That is how torch's own HSDP holds each weight and gradient.

An operation on a DTensor runs on the local tensors, and works out its result's placements. That is
why torch's own Adam can update shards. It is also a trap. `gradient.norm()` of the third row is a
DTensor with a kind of Partial placement: each rank has the norm of its own shard, and those have
yet to be combined, as the root of the sum of their squares. `.item()` sends nothing, and just reads
the local number. So it gives 2.24 or 4.47, with no error, where the true norm is 5. Call
`.full_tensor()` first, on every rank.

A rank holds its local tensor. It sends something only when a placement has to change.
Assumes 4 ranks, and that 2 divides each weight's rows.
"""

import torch
import torch.nn.functional as F
from support import common, meters
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

rank, N = common.start()
common.require(N == 4, "its mesh is 2 x 2")
# This makes the groups that we made by hand in lesson 9: one for each row, and one for each column.
mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicas", "shard"))

# The table, row by row. `from_local` sends nothing, and takes our word for the placements.
parts = torch.tensor([[1.0, 0, 0, 1], [0, 1, 0, 1], [0, 1, 1, 1], [0, 0, 1, 1]])
small = DTensor.from_local(parts[rank], mesh, [Partial(), Partial()])
rows: list[tuple[list[Placement], list[str]]] = [
    ([Partial(), Shard(0)], ["reduce-scatter over shard"]),
    ([Replicate(), Shard(0)], ["all-reduce over replicas"]),
    ([Replicate(), Replicate()], ["all-gather over shard"]),
    ([Replicate(), Shard(0)], []),
]
for placements, collectives in rows:
    with meters.MeshMeter(mesh) as meter:
        small = small.redistribute(placements=placements)
    common.show(f"\n{placements}, of shape {list(small.shape)}", small.to_local().tolist())
    meter.check_collectives(collectives)

# The trap
of_my_shard = [5**0.5, 20**0.5][rank % 2]
meters.expect("\nnorm().item()", small.norm().item(), "the local norm", of_my_shard)
meters.expect("norm().full_tensor().item()", small.norm().full_tensor().item(), "", 5)


# The same, for our model's gradients
def reduce_like_hsdp(local: Tensor) -> DTensor:
    """From this rank's part of a gradient's sum, to this rank's shard of the whole sum."""
    gradient = DTensor.from_local(local, mesh, [Partial(), Partial()])
    # We shard first, so that the slow link between the replicas carries only a shard.
    gradient = gradient.redistribute(placements=[Partial(), Shard(0)])
    return gradient.redistribute(placements=[Replicate(), Shard(0)])


def norm_of(gradient: DTensor) -> float:
    """The norm of the full tensor, on every rank."""
    return gradient.norm().full_tensor().item()


model, (inputs, labels) = common.make_model(), common.batch(0)
full = torch.autograd.grad(F.cross_entropy(model(inputs), labels), [*model.parameters()])
# As in lesson 5, we divide by all ranks' tokens, so the ranks' gradients add up to the right one.
logits = model(inputs.chunk(N)[rank])
(F.cross_entropy(logits, labels.chunk(N)[rank], reduction="sum") / common.TOKENS).backward()

common.say("\nour model's 8 gradients:")
with meters.MeshMeter(mesh) as meter:
    gradients = [reduce_like_hsdp(local) for local in common.gradients(model.parameters())]
meter.check_collectives(["reduce-scatter over shard", "all-reduce over replicas"], times=8)
shards = [gradient.to_local() for gradient in gradients]
common.check("their shards", shards, [one.chunk(2)[rank % 2] for one in full])

with meters.MeshMeter(mesh) as meter:
    norms = torch.tensor([norm_of(gradient) for gradient in gradients])
meter.check_collectives(["all-reduce over shard"], times=8)  # just as lesson 10's rule says
true_norms = torch.stack([one.norm() for one in full])
common.check("their norms", [norms], [true_norms])
common.finish()

# The real version: after `parallel.apply_fsdp2` or `zero.apply_zero3`, each weight and its gradient
# are DTensors. `accumulate.clip_gradients` reads their placements, to count each square once.
#
# Try: replace `gradient.norm().full_tensor().item()` with `gradient.norm().item()`. Each rank then
# reports the norm of its own shard, which is about 30% too small, and the check fails.
