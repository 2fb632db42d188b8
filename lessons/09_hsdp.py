"""Lesson 9. Hybrid sharded data parallel (HSDP): stage 3 within a machine, DDP between machines.

    torchrun --nproc-per-node 4 lessons/09_hsdp.py
    diff lessons/08_zero3.py lessons/09_hsdp.py

Stage 3 sends at every block, and links between machines are slower than links within one. So HSDP
shards over just the S ranks of one machine. Those ranks are a replica: together they hold one copy
of the model (Zhao et al. 2023, "PyTorch FSDP", arXiv:2304.11277). We pretend to have two machines.

    replica 0     rank 0  ##--   <- stage 3 ->   rank 1  --##
                     | all-reduce                   | all-reduce
    replica 1     rank 2  ##--   <- stage 3 ->   rank 3  --##

This grid is called a mesh. A collective can run on a group of ranks, and only those ranks call it.
Each rank is in two groups, its row and its column. All N ranks still have different tokens.

A rank holds 16/S bytes per parameter. More replicas add speed, but save no memory.
It sends stage 3's traffic within its replica, and all-reduces each gradient shard once in a step.
Assumes two replicas, that S divides each weight's rows, and otherwise the same as lesson 8.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import common, meters
from torch import Tensor, nn

rank, N = common.start()
S = N // 2
common.require(N > 2 and N == 2 * S and 24 % S == 0, "N / 2 must be over 1, and divide 24 rows")
replica, shard_index = divmod(rank, S)
mesh = torch.arange(N).view(2, S)
# Each call makes all the groups in its list, and returns first the one that this rank is in.
within_replica, _ = dist.new_subgroups_by_enumeration(mesh.tolist())
between_replicas, _ = dist.new_subgroups_by_enumeration(mesh.T.tolist())

model = common.make_model()
shards = {weight: weight.data.chunk(S)[shard_index].clone() for weight in model.parameters()}
optimizer = torch.optim.Adam(shards.values())  # Adam updates any tensor that we give a .grad


def reduce_scatter_gradient(weight: nn.Parameter) -> None:
    """Trades this rank's full gradient for its shard of the mean gradient in its replica."""
    assert weight.grad is not None
    shard = shards[weight]
    mean = torch.empty_like(shard)
    dist.reduce_scatter(mean, list(weight.grad.chunk(S)), dist.ReduceOp.AVG, group=within_replica)
    shard.grad = mean if shard.grad is None else shard.grad + mean  # micro-batches add up
    weight.grad = None  # frees the full gradient
    reshard(weight)  # backward has finished with this weight


# Autograd keeps each weight tensor from forward to backward, so we can't just delete it. But a
# tensor is a shape and a storage, which has the bytes. We keep the shape and resize the storage.
def unshard(block: nn.Module) -> None:
    for weight in block.parameters():
        weight.untyped_storage().resize_(weight.numel() * weight.element_size())
        dist.all_gather(list(weight.data.chunk(S)), shards[weight], group=within_replica)


def reshard(weight: nn.Parameter) -> None:
    weight.untyped_storage().resize_(0)


def after_forward(block: nn.Module, inputs: object, output: Tensor) -> None:
    for weight in block.parameters():
        reshard(weight)
    # The output's gradient arrives just before the block's own backward begins.
    output.register_hook(lambda gradient: unshard(block))


for block in model:
    block.register_forward_pre_hook(lambda block, inputs: unshard(block))
    block.register_forward_hook(after_forward)
for weight in model.parameters():
    weight.register_post_accumulate_grad_hook(reduce_scatter_gradient)
    reshard(weight)

meter = meters.Meter(model, optimizer, {"shards": within_replica, "replicas": between_replicas})
for step in meter.steps():
    optimizer.zero_grad()
    inputs, labels = (tensor.chunk(N)[rank] for tensor in common.batch(step))
    for x, y in zip(inputs.chunk(2), labels.chunk(2), strict=True):  # two micro-batches
        loss = F.cross_entropy(model(x), y)
        (loss / 2).backward()  # with no padding, the mean of two means is right
    for shard in shards.values():  # the only use of the slow links, however many micro-batches ran
        dist.all_reduce(shard.grad, dist.ReduceOp.AVG, group=between_replicas)
    optimizer.step()

meter.check_held("16/S", 16 / S, peak=("16/S + a block and its gradients", 16 / S + 2))
stage_3 = {"reduce-scatter over shards": 2, "all-gather over shards": 4}
meter.check_sent(stage_3 | {"all-reduce over replicas": 1 / S})
meter.check_flops("6/N", 6 / N)
expected = [full.chunk(S)[shard_index] for full in common.one_process(common.make_model())]
common.check("gradient shards", common.gradients(shards.values()), expected)
common.finish()

# The real version: `parallel.apply_fsdp2` on a mesh from `parallel.build_meshes`. By default, torch
# all-reduces in every micro-batch. Lesson 21 shows how to make it wait, as we do here.
#
# Try: replace `group=between_replicas` with `group=None`, which means all ranks. That averages
# shards which hold different rows, and the check fails.
