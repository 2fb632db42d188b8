"""The process groups that `parallel.build_meshes` makes."""

import pytest
import torch.distributed as dist
from helpers import parse
from launch import run_script
from torch.testing._internal.distributed.fake_pg import FakeStore

import explain


@pytest.mark.parametrize(
    ("layout", "groups"),
    [
        ("", 0),
        ("--tp 2", 2),
        ("--tp 2 --experts 4", 2),  # the experts shard over all ranks, and that group exists
        ("--tp 2 --replicas 2", 4),  # its three axes, and the first two as one
        ("--tp 2 --replicas 2 --experts 4", 6),
        ("--tp 2 --replicas 2 --experts 4 --ep 2", 7),
    ],
)
def test_a_layout_makes_only_the_groups_that_it_uses(layout, groups):
    dist.init_process_group("fake", store=FakeStore(), rank=3, world_size=8)
    try:
        job = explain.job_with_no_memory(parse(layout.split()))
        assert len(dist.distributed_c10d._world.pg_map) - 1 == groups
        batch_ranks = dist.get_process_group_ranks(job.meshes.batch_group)
        assert batch_ranks == job.meshes.data.mesh.flatten().tolist()
    finally:
        dist.destroy_process_group()


def test_every_group_has_the_jobs_timeout(tmp_path):
    (tmp_path / "late.py").write_text(
        "import os, time, torch, device, parallel\n"
        "with device.process_group(torch.device('cpu'), timeout=4):\n"
        "    meshes = parallel.build_meshes('cpu', replicas=2, tp=2, ep=2)\n"
        "    groups = [meshes.batch_group]\n"
        "    for mesh in (meshes.data, meshes.tp, meshes.expert_data, meshes.ep):\n"
        "        groups += mesh.get_all_groups()\n"
        "    for group in groups:\n"
        "        assert group._get_backend(torch.device('cpu')).options._timeout.seconds == 4\n"
        "    while device.rank() > 0 and not os.path.exists(__file__ + '.ended'):\n"
        "        time.sleep(0.05)\n"
        "    try:\n"
        "        device.all_reduce(1, group=meshes.tp.get_group())\n"
        "    finally:\n"
        "        open(__file__ + '.ended', 'w').close()\n"
    )
    codes, out = run_script(4, tmp_path / "late.py")
    assert codes[0] == 1 and "Timed out waiting 4000ms" in out and "Assertion" not in out, out
