"""parallel.py and model_parallel.py on models other than ours."""

import copy
import dataclasses

import pytest
import torch
import torch.distributed as dist
from helpers import ListOfExperts, parse
from launch import CPU, assert_same, gradients_seen, launch, run_script
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor.parallel import ColwiseParallel
from torch.testing._internal.distributed.fake_pg import FakeStore

import accumulate
import checkpoint
import device
import measure
import model_parallel
import parallel
import train
import zero
from chores import flags
from model import EXPERTS, TP_PLAN, TP_PLAN_MLP, ModelConfig, Transformer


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


@pytest.mark.parametrize("mode", ["full", "selective", "reentrant"])
def test_recompute_keeps_dropout_masks_and_survives_a_frozen_input(mode):
    torch.manual_seed(0)
    plain = Transformer(ModelConfig(dim=32, layers=2, dropout=0.5))
    plain.embed.requires_grad_(False)
    wrapped = copy.deepcopy(plain)
    parallel.apply_recompute(wrapped, mode)
    gradients, calls = [], []
    for model in (plain, copy.deepcopy(wrapped)):
        model.layers[0].attention.register_forward_pre_hook(lambda *_: calls.append(1))
        torch.manual_seed(1)
        model(torch.arange(16).view(2, 8))[0].square().sum().backward()
        gradients.append({name: p.grad for name, p in model.layers.named_parameters()})
    assert_same(*gradients)
    assert len(calls) == 3  # once in the plain model, and twice with recompute


def test_recompute_keeps_a_forward_that_was_assigned():
    block = nn.ModuleDict({"inner": nn.Linear(2, 2)})
    block.forward = block["inner"].forward
    parallel.apply_recompute(nn.Sequential(block), "full", blocks="0")
    assert torch.equal(block(torch.ones(2)), block["inner"](torch.ones(2)))


def test_reentrant_recompute_with_a_frozen_first_block():
    plain = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 2))
    model = copy.deepcopy(plain)
    parallel.apply_recompute(model, "reentrant")
    for one in (plain, model):
        one(torch.ones(2)).square().sum().backward()
    assert max(measure.compare_gradients(model, plain).values()) == 0


@pytest.mark.parametrize("mode", ["full", "selective", "reentrant"])
@pytest.mark.parametrize("compiled", [False, True])
def test_recompute_updates_batch_norms_statistics_once(mode, compiled):
    plain = nn.Sequential(nn.Sequential(nn.Linear(2, 2, bias=False), nn.BatchNorm1d(2), nn.Tanh()))
    model = copy.deepcopy(plain)
    if compiled and mode != "selective":
        parallel.apply_compile(model, backend="aot_eager")
    parallel.apply_recompute(model, mode)
    if compiled and mode == "selective":
        parallel.apply_compile(model, backend="aot_eager")
    for one in (plain, model):
        one(torch.arange(6.0).view(3, 2).sin()).square().sum().backward()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    assert max(measure.compare_gradients(model, plain).values()) < 1e-4


def compiled_calls(layout):
    calls = []

    def backend(graph, _):
        return lambda *args: (calls.append(1), graph(*args))[1]

    torch._dynamo.register_backend(backend, name := f"counting{id(calls)}{layout}")
    argv = f"--dim 32 --layers 2 {layout} --compile".split()
    job = train.build_job(parse([*argv, "--compile-backend", name]), CPU)
    job.forward(torch.ones(1, 8, dtype=torch.long))
    return len(calls)


@pytest.mark.parametrize("mode", ["full", "selective", "reentrant"])
@pytest.mark.parametrize("layout", ["", "--experts 4 --ep 2"])
def test_compiled_graphs_really_run_under_recompute(layout, mode):
    assert launch(2, compiled_calls, f"{layout} --recompute {mode}")[0] >= 2


def matmuls(layout):
    job = train.build_job(parse(f"--dim 32 --layers 1 {layout}".split()), CPU)
    for _ in range(2):  # the first pass compiles
        with torch.profiler.profile() as trace:
            job.forward(torch.ones(1, 8, dtype=torch.long))[0].sum().backward()
    return sum(event.name == "aten::mm" for event in trace.events())


def test_selective_recompute_runs_no_matmul_twice():
    layout = "--compile --compile-backend aot_eager --recompute"
    none, selective, full = (
        launch(1, matmuls, f"{layout} {m}")[0] for m in ("none", "selective", "full")
    )
    assert none == selective < full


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


def collectives_by_role(sequence_parallel):
    """The collectives in forward and in backward, for a model with one module in each role."""
    pair = nn.Sequential(nn.Linear(4, 8, bias=False), nn.Linear(8, 4, bias=False))
    model = nn.Sequential(nn.Embedding(5, 4), nn.RMSNorm(4), pair, nn.Linear(4, 5))
    plan = {"0": "split", "1": "tokenwise", "2": "enter", "2.0": "colwise", "2.1": "rowwise"}
    mesh = parallel.build_meshes("cpu", tp=2).tp
    model_parallel.apply_tp(
        model, mesh, plan | {"3": "join"}, sequence_parallel=sequence_parallel, check=False
    )
    with measure.Collectives() as forward:
        loss = model(torch.zeros(2, 4, dtype=torch.long)).sum()
    with measure.Collectives() as backward:
        loss.backward()
    with measure.Collectives() as update:
        torch.optim.SGD(model.parameters()).step()
    return [[event.kind for event in log.events] for log in (forward, backward, update)]


def test_each_role_causes_the_collectives_that_apply_tp_lists():
    assert launch(2, collectives_by_role, False)[0] == [["all-reduce"], ["all-reduce"], []]
    assert launch(2, collectives_by_role, True)[0] == [
        ["all-gather", "reduce-scatter", "all-gather"],  # enter, rowwise, join
        ["all-gather", "reduce-scatter", "all-gather"],  # rowwise, enter, split
        ["all-reduce"],  # tokenwise
    ]


def with_a_gain(where, fsdp):
    """Adds a weight that the plan doesn't know, and returns the refusal, or else the error."""

    def make():
        torch.manual_seed(0)
        model = Transformer(ModelConfig(dim=16, layers=1))
        owner = model.layers[0] if where == "block" else model
        owner.gain = nn.Parameter(torch.ones(16))
        # The hook that splits the sequence will be added to the embedding after this one.
        before = {"block": model.layers[0].mlp_norm, "root": model.layers[0].attention_norm}
        if where in before:
            before[where].register_forward_pre_hook(lambda _, x: x[0] * owner.gain)
        else:
            model.embed.register_forward_hook(lambda _, __, y: y * owner.gain)
        return model

    plain, model, meshes = make(), make(), parallel.build_meshes("cpu", tp=2)
    plan = TP_PLAN | TP_PLAN_MLP | {"embed": "split", "head": "join"}
    model_parallel.apply_tp(model, meshes.tp, plan, sequence_parallel=True)
    if fsdp:
        parallel.apply_fsdp2(model, meshes.data)
    for scale in (0, 1, 1):  # a gradient of zeros, as behind a layer that starts at zero
        for one in (plain, model):
            try:
                (scale * one(torch.arange(16).view(2, 8))[0].square().sum()).backward()
            except ValueError as error:
                return str(error)
    assert fsdp or not model._forward_hooks  # the check has ended
    return max(measure.compare_gradients(model, plain).values())


@pytest.mark.parametrize("fsdp", [False, True])
def test_a_weight_with_no_role_is_right_or_refused(fsdp):
    assert max(launch(4, with_a_gain, "before the split", fsdp)) < 1e-5
    for where, name in [("block", "layers.0.gain"), ("root", "gain")]:
        for message in launch(4, with_a_gain, where, fsdp):
            assert f"gradient of {name} differs" in message


@dataclasses.dataclass
class Output:
    y: torch.Tensor


def with_a_norm_of_the_heads(check, compiled=False):
    torch.manual_seed(0)
    heads = [nn.Unflatten(-1, (-1, 2)), nn.LayerNorm(2), nn.Flatten(-2)]
    model = nn.Sequential(nn.Sequential(nn.Linear(4, 8)), *heads, nn.Linear(8, 4))
    model.register_forward_hook(lambda _, __, y: Output(y))
    plan = {"0.0": ColwiseParallel(), "4": "rowwise"}
    model_parallel.apply_tp(model, parallel.build_meshes("cpu", tp=2).tp, plan, check=check)
    run = torch.compile(model, backend="eager", fullgraph=not check) if compiled else model
    try:
        run(torch.ones(3, 4)).y.square().sum().backward()
    except ValueError as error:
        return str(error).partition(" between")[0]


@pytest.mark.parametrize("compiled", [False, True])
def test_the_check_of_a_plan_sees_torchs_styles_and_can_be_turned_off(compiled):
    refusal = "the gradient of 2.weight differs"
    assert launch(2, with_a_norm_of_the_heads, True, compiled) == [refusal] * 2
    assert launch(2, with_a_norm_of_the_heads, False, compiled) == [None] * 2


def summing_a_gradient_by_hand():
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(4, 8), nn.PReLU(), nn.Linear(8, 4))
    model, mesh = copy.deepcopy(plain), parallel.build_meshes("cpu", tp=2).tp
    model_parallel.apply_tp(model, mesh, {"0": "colwise", "2": "rowwise"}, check=False)
    for one in (plain, model):
        one(torch.arange(12.0).view(3, 4).sin()).square().sum().backward()
    dist.all_reduce(model[1].weight.grad)
    return max(measure.compare_gradients(model, plain).values())


def test_a_program_may_sum_a_gradient_over_tp_itself():
    assert max(launch(2, summing_a_gradient_by_hand)) < 1e-5


def copy_of_a_split_model(kind):
    """The copy's output before and after the original's weights change, and the original's."""
    torch.manual_seed(0)
    meshes, x = parallel.build_meshes("cpu", tp=2, ep=2), torch.arange(16).view(4, 4) % 4
    if kind == "list":
        model_parallel.apply_ep(model := ListOfExperts(), meshes.ep, "experts")
        x = x.T.float()
    else:
        model = Transformer(ModelConfig(dim=16, layers=1, experts=4))
        model_parallel.apply_tp(model, meshes.tp, TP_PLAN)
        model_parallel.apply_ep(model, meshes.ep, EXPERTS)
        parallel.apply_recompute(model, "full", blocks=EXPERTS)
    reference = copy.deepcopy(model)
    with torch.no_grad():
        before = model(x)[0]
        for weight in model.parameters():
            weight *= 2
        return before, reference(x)[0], model(x)[0]


@pytest.mark.parametrize("kind", ["list", "stack"])
def test_a_deep_copy_of_a_split_model_has_its_own_weights(kind):
    for before, of_the_copy, after in launch(2, copy_of_a_split_model, kind):
        assert torch.equal(before, of_the_copy) and not torch.equal(before, after)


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


def list_of_experts(ep, replicas=1):
    model, materialize = device.deferred(ListOfExperts, CPU)
    if ep:
        meshes = parallel.build_meshes("cpu", replicas=replicas, ep=ep)
        model_parallel.apply_ep(model, meshes.ep, "experts")
        parallel.apply_expert_fsdp(model, meshes.expert_data, "experts", force_sum=True)
        parallel.apply_fsdp2(model, meshes.data, blocks="layers.*")
    materialize(model)
    return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def step_list_of_experts(folder, ep=0, replicas=1):
    model, optimizer = list_of_experts(ep, replicas)
    x = torch.arange(32.0).view(8, 4).sin()
    x[:, 0] = torch.tensor([0, 0, 1, 3, 3, 3, 0, 1])  # expert 2 is idle, and each rank skips some
    micro_batches = accumulate.split_batch({"x": x, "labels": torch.zeros(8)}, 2)
    result = accumulate.train_step(
        model, optimizer, micro_batches, lambda b: model(b["x"]).square().sum()
    )
    checkpoint.save(folder, ep, model, optimizer)
    return result.grad_norm, checkpoint.gather_state(model, optimizer)


class OwnStack(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.weight = kind, nn.Parameter(torch.arange(1.0, 5))

    def forward(self, tokens, counts):
        assert type(counts) is self.kind
        return tokens * self.weight.repeat_interleave(torch.as_tensor(counts))[:, None]


def own_stack_of_experts(kind):
    model = nn.Sequential(OwnStack(kind))
    meshes = parallel.build_meshes("cpu", ep=2)
    model_parallel.apply_ep(model, meshes.ep, "0")
    parallel.apply_expert_fsdp(model, meshes.expert_data, "0")
    counts = [[1, 2, 0, 1], [2, 1, 1, 0]][dist.get_rank()]
    tokens = torch.tensor([[1.0], [10], [100], [1000]])
    answers = model[0](tokens, counts if kind is list else torch.tensor(counts))
    answers.sum().backward()
    return answers.flatten().tolist(), model[0].weight.grad.to_local().tolist()


@pytest.mark.parametrize("kind", [list, torch.Tensor])
def test_a_programs_own_experts_get_their_counts_as_it_gave_them(kind):
    expected = [([1, 20, 200, 4000], [6, 105]), ([1, 10, 200, 3000], [500, 500])]
    assert launch(2, own_stack_of_experts, kind) == expected


def behind_a_frozen_layer():
    x = torch.arange(32.0).view(8, 4).sin()
    x[:, 0] = torch.tensor([0, 2, 1, 3, 3, 3, 0, 1])
    (plain, _), (model, _) = list_of_experts(ep=0), list_of_experts(ep=2)
    for one, rows in [(plain, x), (model, x.chunk(2)[dist.get_rank()])]:
        one.layers.requires_grad_(False)
        one(rows).square().mean().backward()
    return measure.compare_gradients(model, plain)


def test_a_list_of_experts_behind_frozen_layers():
    for errors in launch(2, behind_a_frozen_layer):
        assert len(errors) == 18 and max(errors.values()) < 1e-5


def load_list_of_experts(path):
    checkpoint.load(path, *(pair := list_of_experts(ep=4)))
    return checkpoint.gather_state(*pair)


@pytest.mark.parametrize(("ep", "replicas"), [(2, 1), (4, 1), (2, 2)])
def test_a_module_list_of_experts(tmp_path, ep, replicas):
    expected_norm, expected = step_list_of_experts(tmp_path)
    results = launch(4, step_list_of_experts, tmp_path, ep, replicas)
    assert [norm for norm, _ in results] == pytest.approx([expected_norm] * 4, rel=1e-5)
    assert_same(gradients_seen(results[0][1]), gradients_seen(expected))
    loaded = launch(4, load_list_of_experts, tmp_path / f"step-{ep:08d}")[0]
    for part in ("model", "optimizer"):
        torch.testing.assert_close(loaded[part], results[0][1][part], rtol=0, atol=0)


def reductions_of_experts(layout):
    """The ops that FSDP2 asks the backend for, and whether it was given a hook to run."""
    ops, hooks = [], []
    name = (
        "reduce_scatter_single"
        if hasattr(dist, "reduce_scatter_single")
        else "reduce_scatter_tensor"
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(FSDPModule, "set_all_reduce_hook", lambda *_: hooks.append(1))
        job = train.build_job(parse(f"--dim 32 --layers 1 --experts 4 {layout}".split()), CPU)
        real = getattr(dist, name)
        patch.setattr(dist, name, lambda *a, **k: (ops.append(k["op"]), real(*a, **k))[1])
        job.forward(torch.ones(1, 8, dtype=torch.long))[0].sum().backward()
    return any(op == dist.ReduceOp.PREMUL_SUM for op in ops), bool(hooks)


def test_experts_avoid_bf16_premul_sum_and_a_second_stream():
    assert launch(4, reductions_of_experts, "--ep 2")[0] == (True, False)
    assert launch(4, reductions_of_experts, "--ep 2 --reduce-dtype bfloat16")[0] == (False, False)
    assert launch(4, reductions_of_experts, "--ep 4")[0] == (False, False)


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
        job = train.build_job(parse(layout.split()), torch.device("cpu"), dry_run=True)
        assert len(dist.distributed_c10d._world.pg_map) - 1 == groups
        batch_ranks = dist.get_process_group_ranks(job.meshes.batch_group)
        assert batch_ranks == job.meshes.data.mesh.flatten().tolist()
    finally:
        dist.destroy_process_group()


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


@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune"])
def test_cuda_graphs_are_refused_under_accumulation(mode):
    cuda, argv = torch.device("cuda"), f"--compile --compile-mode {mode} --micro-batch-size".split()
    flags.check_layout(parse([*argv, "16"]), 1, "cuda")
    flags.check_layout(parse([*argv, "8"]), 1, "cpu")
    with pytest.raises(ValueError, match="max-autotune-no-cudagraphs"):
        train.build_job(parse([*argv, "8"]), cuda)


@pytest.mark.parametrize("recompute", ["full", "reentrant"])
def test_cuda_graphs_are_refused_under_recompute(recompute):
    argv = ["--compile", "--compile-mode", "reduce-overhead"]
    flags.check_layout(parse([*argv, "--recompute", "selective"]), 1, "cuda")
    with pytest.raises(ValueError, match="can't be recomputed"):
        flags.check_layout(parse([*argv, "--recompute", recompute]), 1, "cuda")


def refusal_on_cuda(argv):
    try:
        flags.check_layout(parse(argv.split()), device.world_size(), "cuda")
    except ValueError as error:
        return str(error)


@pytest.mark.parametrize(
    "argv",
    ["--export a.pt", "--strategy zero2 --out a --save-form full", "--tp 2 --sequence-parallel"],
)
def test_gloo_on_cuda_is_refused_where_it_would_gather_a_dtensor(argv):
    assert "gloo can't gather" in launch(2, refusal_on_cuda, f"--backend gloo {argv}")[0]
    for allowed in (argv, "--backend gloo --out a", "--backend gloo --strategy ddp --export a.pt"):
        assert launch(2, refusal_on_cuda, allowed)[0] is None
