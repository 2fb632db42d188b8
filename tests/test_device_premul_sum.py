"""gloo lacks PREMUL_SUM just as older HCCL does, so the patch is tested on the real thing."""

import warnings

import pytest
import torch
import torch.distributed as dist
from launch import CPU, launch

import device
import train
from chores import flags


def premul(factor):
    return dist._make_nccl_premul_sum(factor)  # the spelling that every supported torch has


def every_form():
    def mine(size=1):
        return torch.full((size,), [2.0, 6.0][dist.get_rank()])

    def all_reduce(*args, **kwargs):
        work = dist.all_reduce(tensor := mine(), *args, **kwargs)
        return tensor.item() if work is None else work.wait() and tensor.item()

    original = dist.all_reduce
    device.patch_premul_sum()
    device.patch_premul_sum()
    assert (all_reduce(), all_reduce(dist.ReduceOp.MAX)) == (8, 6)
    for op in (premul(0.25), premul(torch.tensor([0.25]))):
        assert all_reduce(op) == all_reduce(op=op) == all_reduce(op, async_op=True) == 2
        for name in ("reduce_scatter_single", "reduce_scatter_tensor", "_reduce_scatter_base"):
            if hasattr(dist, name):
                with warnings.catch_warnings(action="ignore"):
                    getattr(dist, name)(out := torch.empty(1), source := mine(2), op)
                assert out == 2 and torch.equal(source, mine(2))
        dist.reduce_scatter(out := torch.empty(1), input_list=(parts := [mine(), mine()]), op=op)
        assert out == 2 and parts == [mine(), mine()]

    dist.all_reduce(large := torch.tensor([60000.0], dtype=torch.half), premul(0.5))
    assert large == 60000

    # Rank 1 joins only after rank 0's call has returned, so a call that blocked would hang.
    side, tensor = dist.new_group(), mine()
    if dist.get_rank() == 1:
        dist.barrier(side)
    work = dist.all_reduce(tensor, premul(0.25), async_op=True)
    if dist.get_rank() == 0:
        dist.barrier(side)
    assert work.wait() and tensor == 2

    device.unpatch_premul_sum()
    return dist.all_reduce is original


def test_the_patch_handles_every_form_and_can_be_undone():
    assert launch(2, every_form) == [True, True]


def unpatched_step():
    job = train.build_job(flags.Config(dim=32, layers=1, experts=4, ep=2), CPU)
    device.unpatch_premul_sum()
    job.step(1, dict.fromkeys(("inputs", "labels"), torch.ones(4, 8, dtype=torch.long)))


def test_expert_fsdp_fails_without_the_patch():
    # test_parallel.py shows that the same layout equals one process with it.
    with pytest.raises(AssertionError, match="PREMUL_SUM"):
        launch(4, unpatched_step)
