"""DDP and FSDP in parallel.py, on models other than ours."""

import pytest
import torch
import torch.distributed as dist
from launch import assert_same, launch
from torch import nn

import accumulate
import checkpoint
import model_parallel
import parallel
import zero


def test_blocks_by_class_by_pattern_or_by_guess():
    layer = nn.TransformerEncoderLayer(8, 2, batch_first=True)
    model = nn.TransformerEncoder(layer, 3, norm=nn.LayerNorm(8))
    for choice in (None, "layers.*", nn.TransformerEncoderLayer, ["layers.[01]", "layers.2"]):
        assert parallel.find_blocks(model, choice) == list(model.layers)
    for choice in ("layer", nn.Conv1d, ["layers.*", "blocks.*"]):
        with pytest.raises(ValueError, match="matches no module"):
            parallel.find_blocks(model, choice)
    plain = nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2))
    assert parallel.find_blocks(plain) == [plain[0], plain[2]]
    with pytest.raises(ValueError, match="no list of blocks"):
        parallel.find_blocks(plain[0])


def batch_norm_means(sync_buffers):
    model = nn.ModuleDict({"norm": nn.BatchNorm1d(1), "unused": nn.Linear(1, 1)})
    model.forward = model["norm"].forward
    ddp = parallel.apply_ddp(model, find_unused=True, sync_buffers=sync_buffers)
    for _ in range(2):
        ddp(torch.full((2, 1), float(dist.get_rank()))).sum().backward()
    return model["norm"].running_mean.item()


def test_ddp_options():
    assert launch(2, batch_norm_means, False) == pytest.approx([0, 0.19])
    assert launch(2, batch_norm_means, True) == pytest.approx([0, 0.1])


def refused():
    mesh = parallel.build_meshes("cpu").data
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].weight = model[0].weight
    shares_a_module = nn.Sequential(nn.Sequential(model[0]), nn.Sequential(model[0]))
    attempts = [
        lambda: parallel.apply_fsdp1(shares_a_module, mesh),
        lambda: parallel.apply_fsdp2(shares_a_module, mesh),
        lambda: parallel.apply_fsdp2(model, mesh, blocks=list(model)),
        lambda: zero.apply_zero3(model, [nn.Linear]),
        lambda: zero.apply_zero3(model, [nn.ModuleList(model)]),
        lambda: parallel.apply_fsdp1(model, mesh),
        lambda: parallel.apply_fsdp2(model, mesh),
        lambda: parallel.apply_prefetch(model),
        lambda: model_parallel.apply_tp(model, mesh, {"0": "colwise"}),
        lambda: model_parallel.apply_tp(model, mesh, {"0": "sideways"}),
        lambda: model_parallel.apply_ep(model, mesh, "experts"),
    ]
    messages = []
    for attempt in attempts:
        with pytest.raises(ValueError) as caught:
            attempt()
        messages.append(str(caught.value))
    return messages


def test_wrappers_refuse_what_cannot_work():
    causes = ["share 0.0.weight"] * 2 + ["by class or pattern"] + ["modules that forward calls"] * 2
    causes += ["are tied", "are tied", "needs FSDP2", "the 3 features", "role", "matches no module"]
    for message, cause in zip(launch(2, refused)[0], causes, strict=True):
        assert cause in message


class Tasks(nn.Module):
    """A body, and a head for each task. Two of the heads have the same size."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))
        self.heads = nn.ModuleDict(
            {k: nn.Linear(4, n) for k, n in dict(a=2, b=2, c=5, d=3).items()}
        )

    def forward(self, x, task):
        for layer in self.layers:
            x = layer(x).tanh()
        return (self.heads[task](x) if task in self.heads else x).float().square().mean()


# For each step, for each micro-batch, each rank's task. Nobody has "d", and "-" has no head.
TASKS = [["aaaa", "abab"], ["cba-", "----"], ["bbbb", "bbbb"], ["aaaa", "aaac"]]


def several_tasks(sync=None, dtype=None):
    model = Tasks()
    if sync:
        mesh = parallel.build_meshes("cpu", replicas=2).data
        parallel.apply_fsdp2(model, mesh, blocks="layers.*", dtype=dtype)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.1)
    ranks = [dist.get_rank()] if sync else range(4)
    for step in TASKS:
        for index, tasks in enumerate(step):
            with accumulate.gradient_sync(model, optimizer, sync or "every", is_last=index == 1):
                inputs = {rank: torch.arange(8.0).view(2, 4).add(rank).sin() for rank in ranks}
                (sum(model(x, tasks[rank]) for rank, x in inputs.items()) / len(ranks)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return checkpoint.gather_state(model)["model"]


@pytest.mark.parametrize("sync", ["every", "replicas-last", "last"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(None, 1e-5), (torch.bfloat16, 2**-8)])
def test_ranks_may_use_different_weights_under_fsdp2(sync, dtype, tolerance):
    assert_same(launch(4, several_tasks, sync, dtype)[0], several_tasks(), tolerance)


def used_once_with_a_zero_gradient(sync):
    """Only rank 0's first micro-batch uses head "b"."""
    model = Tasks()
    parallel.apply_fsdp2(model, parallel.build_meshes("cpu").data, blocks="layers.*")
    for index, tasks in enumerate(["ba", "aa"]):
        with accumulate.gradient_sync(model, None, sync, is_last=index == 1):
            (0 * model(torch.ones(1, 4), tasks[dist.get_rank()])).backward()
    return [name for name, head in model.heads.items() if head.weight.grad is not None]


@pytest.mark.parametrize("sync", ["every", "last"])
def test_a_zero_gradient_is_not_taken_for_an_unused_weight_under_fsdp2(sync):
    assert launch(2, used_once_with_a_zero_gradient, sync) == [["a", "b"]] * 2


def with_a_penalty_on_an_unused_shard():
    model = Tasks()
    model.layers[1].spare = nn.Parameter(torch.ones(4))
    parallel.apply_fsdp2(model, parallel.build_meshes("cpu").data, blocks="layers.*")
    penalty = model.layers[1].spare.to_local().sum()
    (penalty + model(torch.ones(1, 4), "a")).backward()
    return model.layers[1].spare.grad.full_tensor().tolist()


def test_a_gradient_that_came_another_way_is_kept_under_fsdp2():
    assert launch(2, with_a_penalty_on_an_unused_shard) == [[1] * 4] * 2


def with_heads_as_blocks():
    parallel.apply_fsdp2(model := Tasks(), parallel.build_meshes("cpu").data, blocks="heads.*")
    model(torch.ones(1, 4), "a").backward()
    with pytest.raises(RuntimeError, match="the ranks ran different blocks"):
        model(torch.ones(1, 4), "ab"[dist.get_rank()]).backward()


def test_ranks_that_run_different_blocks_are_refused_under_fsdp2():
    launch(2, with_heads_as_blocks)


def without_a_private_method(name):
    from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

    def shard(**options):
        model = nn.Sequential(nn.Linear(2, 2))
        parallel.apply_fsdp2(model, parallel.build_meshes("cpu").data, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(FSDPParamGroup, name)
        shard(find_unused=False)
        with pytest.raises(ValueError) as caught:
            shard()
    return str(caught.value)


@pytest.mark.parametrize("name", ["post_backward", "finalize_backward"])
def test_an_fsdp2_with_other_insides_is_refused_with_the_way_out(name):
    for message in launch(2, without_a_private_method, name):
        assert f"has no {name}" in message and "find_unused=False" in message
