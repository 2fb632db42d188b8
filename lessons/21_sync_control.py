"""Lesson 21. Sync control: which micro-batches reduce their gradients. After lessons 9 and 13.

    torchrun --nproc-per-node 4 lessons/21_sync_control.py

To sync is to average the gradients over the ranks. HSDP does that in two phases: a reduce-scatter
(RS) among the S ranks of a replica, and then an all-reduce (AR) of the shard between the replicas.
A sum can be taken in any order, so the AR, or both, can wait for the last of M micro-batches
(Zhao et al. 2023, arXiv:2304.11277). That gives three modes, with the same result. For M = 3:

    mode             micro-batch 1   2        3        gradients add up     and take
    every            RS AR           RS AR    RS AR    in the shard         4/S bytes per parameter
    replicas-last    RS              RS       RS AR    in the shard         4/S
    last             -               -        RS AR    in full              4

"replicas-last" is lesson 9's way, and spares the slow links for free. "last" spares the fast ones
too, but holds full gradients, which undoes much of the sharding. "every" is FSDP2's default.

A rank holds the table's gradients. In the first two modes, one weight's is also full for a moment.
It sends the table's collectives for each weight. All-gathers are alike in all modes, so to keep
this short, our weights stay full, as in lesson 7, and are all-gathered once after the update.
Assumes two replicas, that S divides each weight's rows, and that no token is padding.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import common, meters
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

rank, N = common.start()
S, M = N // 2, 3
common.require(N in (4, 8), "N must be 4 or 8, for two replicas and equal micro-batches")
mesh = init_device_mesh("cpu", (2, S), mesh_dim_names=("replicas", "shards"))  # lesson 9's grid
within_replica, between_replicas = mesh.get_group("shards"), mesh.get_group("replicas")
groups = {"shards": within_replica, "replicas": between_replicas}
expected = [full.chunk(S)[rank % S] for full in common.one_process(common.make_model())]


def reduce_gradient(weight: nn.Parameter) -> None:
    """The hook that backward calls for each weight. The loop below sets `mode` and `is_last`."""
    if mode == "last" and not is_last:
        return  # the full gradient stays in `.grad`, where the next backward will add to it
    assert weight.grad is not None
    shard = shards[weight]
    mean = torch.empty_like(shard)
    dist.reduce_scatter(mean, list(weight.grad.chunk(S)), dist.ReduceOp.AVG, group=within_replica)
    weight.grad = None
    if mode == "every":  # all-reduce this micro-batch's gradient, before adding it
        dist.all_reduce(mean, dist.ReduceOp.AVG, group=between_replicas)
    shard.grad = mean if shard.grad is None else shard.grad + mean
    if mode != "every" and is_last:  # all-reduce the sum of all the micro-batches' gradients
        dist.all_reduce(shard.grad, dist.ReduceOp.AVG, group=between_replicas)


for mode, scatters, reduces in [("every", M, M), ("replicas-last", M, 1), ("last", 1, 1)]:
    model = common.make_model()
    shards = {weight: weight.data.chunk(S)[rank % S] for weight in model.parameters()}
    optimizer = torch.optim.Adam(shards.values())
    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(reduce_gradient)
    meter = meters.Meter(model, optimizer, groups)
    for step in meter.steps():
        optimizer.zero_grad()
        inputs, labels = (tensor.chunk(N)[rank].chunk(M) for tensor in common.batch(step))
        for index in range(M):
            is_last = index == M - 1
            (F.cross_entropy(model(inputs[index]), labels[index]) / M).backward()
        optimizer.step()
        for weight, shard in shards.items():
            dist.all_gather(list(weight.data.chunk(S)), shard, group=within_replica)

    common.say(f"\nmode {mode}")
    meters.expect("RS for each weight", meter.calls["reduce-scatter over shards"] / 8, "", scatters)
    meters.expect("AR for each weight", meter.calls["all-reduce over replicas"] / 8, "", reduces)
    sent = {"reduce-scatter over shards": scatters, "all-reduce over replicas": reduces / S}
    meter.check_sent(sent | {"all-gather over shards": 1})
    peak = ("4", 4) if mode == "last" else ("4/S + one weight of 8 in full", 4 / S + 4 / 8)
    gradients = meter.peak["gradients"] / common.PARAMETERS
    meters.expect("bytes of gradients per parameter, at the peak", gradients, *peak)
    meter.check_held("4 + 12/S", 4 + 12 / S, peak=("4 + 8/S + gradients", 4 + 8 / S + peak[1]))
    meter.check_flops("6/N", 6 / N)

    common.say("FSDP2, with the setter for this mode, reduces just as much:")
    model = common.make_model()
    fsdp = fully_shard(model, mesh=mesh)  # it returns the model, which now has FSDP2's methods
    with meters.measuring(meters.Meter(groups=groups)) as meter:
        for index in range(M):
            is_last = index == M - 1
            if mode == "replicas-last":
                fsdp.set_requires_all_reduce(is_last)
            if mode == "last":
                fsdp.set_requires_gradient_sync(is_last)  # False puts off both phases
            # On a GPU, FSDP2 reduces in the background, and only a "last" backward waits for that.
            fsdp.set_is_last_backward(is_last or mode == "every")
            model(inputs[index]).sum().backward()
    meter.check_sent(sent | {"all-gather over shards": M})
    common.check("our gradient shards", common.gradients(shards.values()), expected)
common.finish()

# The real version: `accumulate.gradient_sync`, which calls those setters, and puts them back
# afterwards. DDP and FSDP1 have only lesson 5's `no_sync`, which is the mode "last".
#
# Try: replace `mode != "every" and is_last` with `mode != "every"`. Averaging an average changes
# nothing, so the gradients stay right. But the slow links carry 3 times as much, and a check fails.
