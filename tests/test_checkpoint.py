import functools
import os
import pickle
import resource
import shutil
import signal
from pathlib import Path

import pytest
import torch
from helpers import flip, parse, reseal, small
from launch import CPU, assert_same, launch
from torch import nn

import accumulate
import checkpoint
import data
import device
import parallel
import train
import zero
from checkpoint import CheckpointError
from model import ModelConfig, Transformer

BASE = "--dim 32 --layers 1 --hidden 24 --seq-len 8 --vocab-size 257 --batch-size 5 --experts 4"
BASE += " --tie-embeddings --dropout 0.1 --weight-decay 0"
LAYOUTS = [
    (1, "--strategy single"),
    (2, "--strategy ddp --recompute full --compile --compile-backend eager"),
    (3, "--strategy zero1"),
    (2, "--strategy zero2"),
    (3, "--strategy zero3"),
    (3, "--strategy fsdp1 --recompute reentrant"),
    (2, "--strategy fsdp1 --no-use-orig-params --fsdp1-sharding shard_grad_op"),
    (2, "--strategy fsdp1 --fsdp1-sharding no_shard"),
    (4, "--strategy fsdp1 --replicas 2"),
    (3, "--offload"),
    (4, "--tp 2 --ep 2 --sequence-parallel"),
    (4, "--ep 2 --replicas 2"),
    (4, "--ep 4"),
]


def build(layout):
    return train.build_job(parse(f"{BASE} {layout}".split()), CPU)


def advance(job, *steps):
    for step in steps:
        job.step(step, data.load_corpus(None, 8).batch(step, 5, seed=0))
    with (
        torch.no_grad(),
        torch.compiler.set_stance("force_eager"),
    ):
        job.forward(torch.ones(1, 8, dtype=torch.long))  # it leaves some wrappers' weights gathered
    return checkpoint.gather_state(job.model, job.optimizer)


def assert_identical(got, expected):
    for part in ("model", "optimizer"):
        torch.testing.assert_close(got[part], expected[part], rtol=0, atol=0)
    assert got["hyperparameters"] == expected["hyperparameters"]


def save_and_resume(layout, folder, sharded):
    job = build(layout)
    saved = advance(job, 1, 2)
    path = checkpoint.save(folder, 2, job.model, job.optimizer, sharded=sharded)
    unbroken = advance(job, 3, 4)
    job = build(layout)
    checkpoint.load(path, job.model, job.optimizer)
    return path, saved, unbroken, advance(job, 3, 4)


def load_each(layout, paths):
    job, states = build(layout), []
    advance(job, 1)  # so that there is something to overwrite
    for path in paths:
        checkpoint.load(path, job.model, job.optimizer)
        states.append(checkpoint.gather_state(job.model, job.optimizer))
    return states


@pytest.fixture(scope="module")
def saved_in(tmp_path_factory):
    @functools.cache
    def save(index):
        ranks, layout = LAYOUTS[index % len(LAYOUTS)]
        folder = tmp_path_factory.mktemp("layout")
        return launch(ranks, save_and_resume, layout, folder, index % 4 != 2)[0]

    return save


@pytest.mark.parametrize("index", range(len(LAYOUTS)), ids=[name for _, name in LAYOUTS])
def test_a_resumed_run_ends_bit_for_bit_like_an_unbroken_one(saved_in, index):
    _, saved, unbroken, resumed = saved_in(index)
    assert_identical(resumed, unbroken)
    bare = Transformer(ModelConfig(layers=1, experts=4, tie_embeddings=True))
    assert saved["model"].keys() == bare.state_dict().keys()
    assert len(saved["optimizer"]) == 3 * len(list(bare.parameters()))


@pytest.mark.parametrize("index", range(len(LAYOUTS)), ids=[name for _, name in LAYOUTS])
def test_other_layouts_checkpoints_load_bit_for_bit(saved_in, index):
    # So each layout reads three others' checkpoints, and three others read its own.
    sources = [saved_in((index + offset) % len(LAYOUTS)) for offset in (1, 4, 7)]
    ranks, layout = LAYOUTS[index]
    states = launch(ranks, load_each, layout, [source[0] for source in sources])[0]
    for state, source in zip(states, sources, strict=True):
        assert_identical(state, source[1])


def with_two_optimizers(layout, folder, saved=None):
    job = build(f"{layout} --dropout 0")
    make = torch.optim.SGD
    if "zero2" in layout:
        make = functools.partial(zero.ZeroOptimizer, optimizer_class=make, stage=2)
    named = list(job.model.named_parameters())
    optimizers = [
        make([p for name, p in named if "attention." in name], lr=0.3, momentum=0.5),
        make([p for name, p in named if "attention." not in name], lr=0.1, momentum=0.9),
    ]
    if saved:
        optimizers[1].param_groups[0]["lr"] = 0
        checkpoint.load(saved, job.model, optimizers)
    for step in (2,) if saved else (1, 2):
        micro_batches = job.micro_batches(data.load_corpus(None, 8).batch(step, 5, seed=0))
        accumulate.train_step(job.model, optimizers, micro_batches, job.summed_loss, max_norm=0.2)
        if step == 1:
            saved = checkpoint.save(folder, step, job.model, optimizers)
    return saved, checkpoint.gather_state(job.model, optimizers)


@pytest.mark.parametrize(
    ("saving", "loading"), [("fsdp2", "zero2"), ("zero2", "zero3"), ("zero3", "ddp")]
)
def test_two_optimizers_resume_from_one_checkpoint_in_another_layout(tmp_path, saving, loading):
    path, unbroken = launch(2, with_two_optimizers, f"--strategy {saving}", tmp_path)[0]
    _, resumed = launch(3, with_two_optimizers, f"--strategy {loading}", tmp_path, path)[0]
    assert {one["lr"] for one in resumed["hyperparameters"].values()} == {0.1, 0.3}
    for part in ("model", "optimizer"):
        assert_same(resumed[part], unbroken[part])


def test_two_optimizers_under_fsdp1_are_refused(tmp_path):
    with pytest.raises(AssertionError, match=r"CheckpointError: FSDP1 .* only one optimizer"):
        launch(2, with_two_optimizers, "--strategy fsdp1", tmp_path)


def test_an_optimizer_with_parameters_beyond_the_model_is_refused(tmp_path):
    body, head = both = nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 2)])
    optimizer = torch.optim.AdamW(both.parameters())
    for model, given in [
        (body, optimizer),
        (both, [optimizer, torch.optim.SGD(head.parameters())]),
    ]:
        with pytest.raises(CheckpointError, match="pass one module that holds each once"):
            checkpoint.save(tmp_path, 1, model, given)
    assert checkpoint.load(checkpoint.save(tmp_path, 1, both, optimizer), both, optimizer).step == 1


def statistics_after_loading(folder, strategy):
    model, loaded = (nn.Sequential(*(nn.BatchNorm1d(2) for _ in range(4))) for _ in range(2))
    if strategy == "ddp":
        model = parallel.apply_ddp(model)
    else:
        apply = getattr(parallel, f"apply_{strategy}")
        model = apply(model, parallel.build_meshes("cpu").data) or model
    for buffer in model.buffers():
        buffer.fill_(7 + device.rank())
    checkpoint.load(checkpoint.save(folder, 1, model, None), loaded)
    return {value for buffer in loaded.buffers() for value in buffer.flatten().tolist()}


@pytest.mark.parametrize("strategy", ["ddp", "fsdp1", "fsdp2"])
def test_every_saved_buffer_is_rank_0s(tmp_path, strategy):
    assert launch(3, statistics_after_loading, tmp_path, strategy) == [{7}] * 3


def resume_after_freezing(folder, strategy, sharded):
    def frozen(job):
        for name, parameter in job.model.named_parameters():
            parameter.requires_grad_("layers.0" not in name and not name.startswith("norm"))
        return job

    unbroken = build(f"--strategy {strategy} --layers 2")
    advance(unbroken, 1)
    saved = advance(frozen(unbroken), 2)
    path = checkpoint.save(folder, 2, unbroken.model, unbroken.optimizer, sharded=sharded)
    resumed = frozen(build(f"--strategy {strategy} --layers 2"))
    advance(resumed)  # a forward, which leaves the root unsharded
    checkpoint.load(path, resumed.model, resumed.optimizer)
    loaded = checkpoint.gather_state(resumed.model, resumed.optimizer)
    return (loaded, saved), (advance(resumed, 3), advance(unbroken, 3))


@pytest.mark.parametrize("strategy", ["zero2", "zero3", "fsdp1", "fsdp2"])
def test_a_run_that_froze_a_layer_resumes(tmp_path, strategy):
    for got, expected in launch(2, resume_after_freezing, tmp_path, strategy, "2" in strategy)[0]:
        assert_identical(got, expected)
        assert got["optimizer"]["layers.0.mlp_norm.weight.step"] == 1


def save_shards_in_extra(folder):
    job = build("")
    with pytest.raises(CheckpointError, match=r"sharded tensor.*another out_dir"):
        checkpoint.save(folder, 1, job.model, job.optimizer, extra=[job.model.state_dict()])
    return os.listdir(folder)


def test_shards_in_extra_are_refused(tmp_path):
    assert launch(2, save_shards_in_extra, tmp_path) == [[], []]


def load_weights(layout, path):
    job = build(layout)
    return checkpoint.load(path, job.model).step, checkpoint.gather_state(job.model, job.optimizer)


@pytest.mark.parametrize(("index", "layout"), [(0, "--ep 2"), (2, "--strategy fsdp1")])
def test_with_no_optimizer_the_weights_load_alone(saved_in, index, layout):
    path, saved, _, _ = saved_in(index)
    step, state = launch(2, load_weights, layout, path)[0]
    torch.testing.assert_close(state["model"], saved["model"], rtol=0, atol=0)
    assert (step, state["optimizer"]) == (2, {})


@pytest.mark.parametrize("sharded", [True, False])
@pytest.mark.parametrize(("saved_steps", "live_steps"), [(2, 0), (0, 2), (1, 2)])
def test_loading_restores_everything_from_any_state(tmp_path, sharded, saved_steps, live_steps):
    source, target = small(steps=saved_steps), small(steps=live_steps)
    extra = {"rng": torch.get_rng_state(), "note": ["text", 1.5, None]}
    path = checkpoint.save(tmp_path, 7, *source, sharded=sharded, extra=extra, settings={"a": 1})
    assert len(source[1].state) == (2 if saved_steps else 0), "saving changed the optimizer"
    assert sharded or sorted(os.listdir(path)) == ["manifest.json", "state.pt"]
    loaded = checkpoint.load(path, *target)
    assert (loaded.step, loaded.settings, loaded.extra["note"]) == (7, {"a": 1}, extra["note"])
    assert torch.equal(loaded.extra["rng"], extra["rng"])
    assert_identical(checkpoint.gather_state(*target), checkpoint.gather_state(*source))
    assert all(parameter.grad is None for parameter in target[0].parameters())


class EagerSGD(torch.optim.Optimizer):
    """Makes its state when it is built, and never in a step, as Adagrad does in torch 2.11."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["total"] = torch.zeros_like(parameter)

    @torch.no_grad()
    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            parameter -= self.param_groups[0]["lr"] * self.state[parameter]["total"]
            self.state[parameter]["total"] += parameter.grad


def resume_with(kind, folder):
    def build():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 4))
        parallel.apply_fsdp2(model, parallel.build_meshes("cpu").data)
        return model, kind(model.parameters(), lr=0.1)

    def step(model, optimizer):
        model(torch.ones(3)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        return checkpoint.gather_state(model, optimizer)

    unbroken, resumed = build(), build()
    step(*unbroken)
    checkpoint.load(checkpoint.save(folder, 1, *unbroken), *resumed)
    return step(*resumed), step(*unbroken)


@pytest.mark.parametrize("kind", [torch.optim.Adagrad, EagerSGD])
def test_an_optimizer_that_makes_its_state_at_once_resumes(tmp_path, kind):
    assert_identical(*launch(2, resume_with, kind, tmp_path)[0])


def test_a_checkpoint_that_does_not_fit_is_refused_and_changes_nothing(tmp_path):
    path = checkpoint.save(tmp_path, 1, *small(), settings={"dim": 3})
    renamed, (other, _) = small(), small()
    renamed[0]["spare"] = renamed[0].pop("idle")
    for pair, require, cause in [
        (small(width=4, steps=2), {}, r"used.\w+ is \[3.*not \[4"),
        (renamed, {}, "lacks spare"),
        ((other, torch.optim.SGD(other.parameters())), {}, "which this optimizer lacks"),
        (small(steps=2), {"dim": 4}, "has dim 3, not 4"),
    ]:
        before = checkpoint.gather_state(*pair)
        with pytest.raises(CheckpointError, match=cause):
            checkpoint.load(path, *pair, require=require)
        assert_identical(checkpoint.gather_state(*pair), before)


def truncate(file):
    file.write_bytes(file.read_bytes()[:-2])


@pytest.mark.parametrize("damage", [flip, truncate, Path.unlink])
@pytest.mark.parametrize("name", ["manifest.json", "state.pt", ".metadata", "__0_0.distcp"])
def test_damage_is_named_and_passed_over(tmp_path, name, damage):
    pair, reports = small(), []
    older, newer = (checkpoint.save(tmp_path, step, *pair) for step in (1, 2))
    damage(newer / name)
    with pytest.raises(CheckpointError, match=name):
        checkpoint.load(newer, *pair)
    assert checkpoint.find_latest(tmp_path, reports.append) == older
    assert len(reports) == 1 and newer.name in reports[0] and name in reports[0]
    damage(older / name)
    with pytest.raises(CheckpointError, match="every checkpoint"):
        checkpoint.find_latest(tmp_path, reports.append)
    checkpoint.save(tmp_path, 2, *pair)  # the damaged step can be saved again
    assert checkpoint.find_latest(tmp_path) == newer


def test_newer_checkpoints_get_a_clear_message(tmp_path):
    path = checkpoint.save(tmp_path, 1, *small())
    (path / ".metadata").write_bytes(b"ctorch.distributed.checkpoint.metadata\nNovelty\n.")
    reseal(path, torch="9.1.0")
    with pytest.raises(CheckpointError, match=r"newer torch 9\.1\.0"):
        checkpoint.load(path, *small())
    reseal(path, format=2)
    with pytest.raises(CheckpointError, match="has format 2"):
        checkpoint.find_latest(tmp_path)


class Marker:
    """Makes a folder if it is ever unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("where", ["metadata", "state", "tensor"])
def test_loading_runs_no_code(tmp_path, where):
    path, marker = checkpoint.save(tmp_path, 1, *small()), Marker(tmp_path / "ran")
    metadata = pickle.loads((path / ".metadata").read_bytes())
    if where == "metadata":
        metadata.planner_data = marker
    elif where == "state":
        torch.save(torch.load(path / "state.pt") | {"extra": marker}, path / "state.pt")
    else:
        torch.save(marker, path / "__0_0.distcp")
        for entry in metadata.storage_data.values():
            entry.offset, entry.length = 0, (path / "__0_0.distcp").stat().st_size
    (path / ".metadata").write_bytes(pickle.dumps(metadata))
    reseal(path)
    with pytest.raises(CheckpointError, match="could run code"):
        checkpoint.load(path, *small())
    assert not marker.path.exists()
    with pytest.raises(CheckpointError, match="could not be loaded safely"):
        checkpoint.save(tmp_path, 2, *small(), extra=marker)


def test_pruning_spares_the_new_checkpoint_and_all_that_is_not_ours(tmp_path):
    out, pair = tmp_path / "out", small()
    for step in (2, 3, 4, 9):
        checkpoint.save(out, step, *pair)
    (out / "step-00000000").mkdir()
    (out / "step-00000001").symlink_to(checkpoint.save(tmp_path / "elsewhere", 1, *pair))
    (out / "step-00000002" / "notes.txt").write_text("mine")
    (out / ".step-00000008.partial").mkdir()
    checkpoint.save(out, 5, *pair, keep=2)
    assert [int(name[5:]) for name in sorted(os.listdir(out))] == [0, 1, 2, 4, 5, 9]
    checkpoint.save(out, 5, *pair, keep=1)
    assert [int(name[5:]) for name in sorted(os.listdir(out))] == [0, 1, 2, 5, 9]


@pytest.mark.parametrize("sharded", [True, False])
def test_all_is_on_the_disk_before_a_checkpoint_gets_its_name(tmp_path, monkeypatch, sharded):
    """Or a power cut could leave a checkpoint of empty files, with the older one pruned."""
    final, before, after = tmp_path / "step-00000001", set(), set()

    def fsync(descriptor, real=os.fsync):
        real(descriptor)
        (after if final.exists() else before).add(os.fstat(descriptor).st_ino)

    monkeypatch.setattr(os, "fsync", fsync)
    assert checkpoint.save(tmp_path, 1, *small(), sharded=sharded) == final
    assert [path for path in (final, *final.iterdir()) if path.stat().st_ino not in before] == []
    assert tmp_path.stat().st_ino in after  # which saves the name


def save_to_a_full_disk(folder, sharded):
    job = build("")
    checkpoint.save(folder, 1, job.model, job.optimizer)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if device.rank() == int(sharded):  # one rank that writes
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises(CheckpointError) as caught:
            checkpoint.save(folder, 2, job.model, job.optimizer, keep=1, sharded=sharded)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    return str(caught.value)


@pytest.mark.parametrize("sharded", [True, False])
def test_a_failed_write_fails_on_all_ranks_and_loses_nothing(tmp_path, sharded):
    first, second = launch(2, save_to_a_full_disk, tmp_path, sharded)
    assert first == second and "cannot save" in first
    assert "disk may be full" in first or "too large" in first
    assert os.listdir(tmp_path) == [checkpoint.find_latest(tmp_path).name] == ["step-00000001"]


def save_step(folder, step, dies):
    job = build("")
    if dies and device.rank() == 1:  # the kernel kills it in the middle of its file
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
    return checkpoint.save(folder, step, job.model, job.optimizer, keep=1)


def test_a_rank_that_dies_while_saving_leaves_the_older_checkpoint(tmp_path):
    older = launch(2, save_step, tmp_path, 2, False)[0]
    with pytest.raises((EOFError, AssertionError)):
        launch(2, save_step, tmp_path, 4, True)
    assert (tmp_path / ".step-00000004.partial").exists()
    assert checkpoint.find_latest(tmp_path) == older
    launch(2, save_step, tmp_path, 4, False)
    assert os.listdir(tmp_path) == ["step-00000004"]


def test_a_kill_between_the_two_renames_of_a_repeated_step_loses_nothing(tmp_path):
    path = checkpoint.save(tmp_path, 1, *small())
    aside = shutil.move(path, f"{path}.replaced")
    assert checkpoint.find_latest(tmp_path) == Path(aside)
    checkpoint.save(tmp_path, 1, *small())
    assert os.listdir(tmp_path) == [path.name]


FIXTURE = Path(__file__).parent / "format-1"


def load_fixture(name, strategy):
    argv = f"--strategy {strategy} --dim 4 --heads 2 --layers 1 --hidden 4 --tie-embeddings"
    job = train.build_job(parse(argv.split()), CPU)
    loaded = checkpoint.load(FIXTURE / name / "step-00000002", job.model, job.optimizer)
    return loaded, checkpoint.gather_state(job.model, job.optimizer)


@pytest.mark.parametrize(("name", "strategy"), [("sharded", "zero2"), ("full", "fsdp2")])
def test_format_1_always_loads(name, strategy):
    # Written by torch 2.11 on 2 ranks. Never regenerate these files: they are the promise.
    loaded, state = launch(3, load_fixture, name, strategy)[0]
    assert (loaded.step, loaded.settings["dim"]) == (2, 4)
    assert_identical(state, torch.load(FIXTURE / "full" / "step-00000002" / "state.pt"))


def test_checkpoints_refuse_a_url():
    with pytest.raises(checkpoint.CheckpointError, match="is a URL"):
        checkpoint.save("gs://bucket/run", 1, *small())


def test_keep_does_not_count_a_damaged_checkpoint(tmp_path):
    paths = [checkpoint.save(tmp_path, step, *small()) for step in (1, 2, 3)]
    flip(paths[2] / "__0_0.distcp")
    checkpoint.save(tmp_path, 4, *small(), keep=2)
    assert [int(name[5:]) for name in sorted(os.listdir(tmp_path))] == [2, 3, 4]
    checkpoint.save(tmp_path, 5, *small(), keep=2)
    assert [int(name[5:]) for name in sorted(os.listdir(tmp_path))] == [4, 5]


def test_a_manifest_is_judged_by_its_content(tmp_path):
    path = checkpoint.save(tmp_path, 1, *small())
    manifest = path / "manifest.json"
    manifest.write_bytes(manifest.read_bytes().replace(b"\n", b"\r\n"))
    assert checkpoint.load(path, *small()).step == 1
    manifest.write_bytes(manifest.read_bytes().replace(b'"step": 1', b'"step": 2'))
    with pytest.raises(checkpoint.CheckpointError, match="is damaged"):
        checkpoint.load(path, *small())
