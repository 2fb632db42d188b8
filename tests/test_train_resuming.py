"""train.py keeps its held-out data apart, and a resume loses neither its work nor its place."""

import re
import shutil
import socket

import numpy as np
import pytest
import torch
from helpers import POINTER, TINY, Operators, flip, losses, main, metrics, reseal
from launch import finish, launch, start

import checkpoint
import data
import train
from model import ModelConfig, Transformer

NEWER_SETTINGS = ("sequences_seen", "sequences_in_epoch", "validation_data", "is_text")


def alone(argv):
    return launch(1, main, argv)[0]


def as_an_earlier_release_saved_it(path, without=(), **changes):
    settings = checkpoint.read_manifest(path)["settings"] | changes
    for name in (*NEWER_SETTINGS, *without):
        settings.pop(name, None)
    reseal(path, settings=settings)


def texts(folder, *names):
    folder.mkdir(exist_ok=True)
    for name in names:
        (folder / name).write_text(f"words of {name} " * 9)
    return folder


# Held-out data


def test_the_run_says_which_files_went_where(tmp_path):
    for name in ["val", *(f"train_{number}" for number in range(9))]:
        np.full(40, 1, np.uint16).tofile(tmp_path / f"{name}.bin")
    (tmp_path / "prepare.py").touch()
    out = alone(f"--steps 1 --data {tmp_path} --vocab-size 9")
    assert "9 files, 360 tokens" in out
    assert re.search(r"trains on train_0.bin, .*train_5.bin and 3 more\n", out)
    assert "validates on val.bin\n" in out and "leaves out prepare.py\n" in out


def test_a_resume_remembers_the_validation_data(tmp_path):
    texts(tmp_path, "a.txt", "b.txt", "c.txt")
    argv = f"--lr 0 --resume --out {tmp_path}/run --steps"
    alone(f"{argv} 1 --data {tmp_path}/a.txt --validation-data {tmp_path}/b.txt")
    assert f"validates on {tmp_path}/b.txt" in alone(f"{argv} 2")
    out = alone(f"{argv} 3 --validation-data {tmp_path}/c.txt")
    assert "validation data was" in out and "order" not in out
    first, second, third = (row["validation_loss"] for row in metrics(tmp_path / "run"))
    assert first == second != third


def test_an_earlier_run_on_a_folder_with_held_out_files_resumes(tmp_path):
    folder = texts(tmp_path / "text", "a.txt", "b.txt", "c.txt")
    alone(f"--steps 1 --data {folder} --out {tmp_path}/run")  # it takes all three as one corpus
    as_an_earlier_release_saved_it(tmp_path / "run" / "step-00000001")
    (folder / "b.txt").rename(folder / "b_test.txt")
    (folder / "c.txt").rename(folder / "val.txt")
    argv = f"--resume {tmp_path}/run --steps 2"
    for out in launch(2, main, argv)[0], alone(f"{argv} --data {folder}"):
        assert out.count("text is now split otherwise") == 1 and "step 2" in out, out

    (folder / "a.txt").write_text("other words " * 9)
    assert "is not the data that the checkpoint was trained on" in alone(argv)


# Losing no work


def test_a_checkpoint_that_does_not_record_its_data_asks_for_it(tmp_path):
    texts(tmp_path, "a.txt")
    for name, flag in [("own", f"--data {tmp_path}/a.txt"), ("built-in", "")]:
        alone(f"--steps 1 --keep 1 --out {tmp_path}/{name} {flag}")
        as_an_earlier_release_saved_it(tmp_path / name / "step-00000001", without=["data_path"])
    argv = f"--steps 2 --resume --out {tmp_path}"
    assert alone(f"{argv}/own").endswith("so give its --data\n")
    assert (tmp_path / "own" / "step-00000001").exists()
    for out in alone(f"{argv}/own --data {tmp_path}/a.txt"), alone(f"{argv}/built-in"):
        assert "step 2" in out and "data was" not in out


def test_a_finished_run_with_no_data_does_not_go_back_and_train(tmp_path):
    texts(tmp_path, "a.txt")
    alone(f"--steps 2 --save-every 1 --data {tmp_path}/a.txt --out {tmp_path}/run")
    (tmp_path / "a.txt").unlink()
    flip(tmp_path / "run" / "step-00000002" / "state.pt")
    out = alone(f"--resume --eval-batches 0 --out {tmp_path}/run --export {tmp_path}/a.pt")
    assert out.endswith("so give --data\n") and not (tmp_path / "a.pt").exists(), out


def test_a_resume_that_finds_nothing_replaces_no_export(tmp_path):
    argv = f"--steps 1 --export {tmp_path}/a.pt --out {tmp_path}"
    assert "exported" in alone(f"{argv}/run --resume --seed 1")
    good = (tmp_path / "a.pt").read_bytes()
    for _ in range(2):
        assert re.fullmatch(r"error: .*rnu has no checkpoint.*\n", alone(f"{argv}/rnu --resume"))
    assert (tmp_path / "a.pt").read_bytes() == good
    assert "exported" in alone(f"{argv}/other")  # a run that is meant to be new may replace it


def test_weights_that_are_lfs_pointers_are_named(tmp_path):
    alone(f"--steps 1 --out {tmp_path}")
    for file in (tmp_path / "a.pt", tmp_path / "step-00000001" / "state.pt"):
        file.write_bytes(POINTER)
    for argv in ("--init-from {}/a.pt", "--resume {}", "--resume {}/step-00000001"):
        assert ".pt is a Git LFS pointer" in alone(argv.format(tmp_path))


@pytest.mark.parametrize(
    ("argv", "advice"),
    [
        ("", "so start anew with a lower --lr"),
        ("--dtype bfloat16", "so start anew with a lower --lr or with --dtype float32"),
        (
            "--save-every 1 --keep 1",
            "ruined too, so start anew in another --out, with a lower --lr",
        ),
        ("--save-every 1", "ruined too, so --resume an earlier checkpoint, .* with a lower --lr"),
    ],
)
def test_a_run_that_has_diverged_gets_advice_that_works(tmp_path, argv, advice):
    argv = f"{argv} --resume --out {tmp_path}"
    if "--save-every" in argv:
        alone(f"{argv} --steps 1")
    assert re.search(f"non-finite since .*{advice}\n$", alone(f"{argv} --steps 20 --lr 1e30"))
    if "earlier" in advice:
        assert "non-finite" in alone(f"{argv} --lr 1e-3")
        assert "error" not in alone(
            f"{argv} --lr 1e-3 --steps 20 --resume {tmp_path}/step-00000001"
        )
        assert np.isfinite(losses(tmp_path)).all()


# Keeping the place in the data


def first_tokens_and_output(argv):
    """The first token of each sequence that a run trains on."""
    real, seen = train.Job.step, []

    def step(job, number, batch):
        seen.extend(batch["inputs"][:, 0].tolist())
        return real(job, number, batch)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(train.Job, "step", step)
        return seen, main(argv)


@pytest.mark.parametrize("is_earlier", [False, True])
def test_other_batch_sizes_go_on_through_the_same_epoch(tmp_path, is_earlier):
    np.save(file := tmp_path / "a.npy", np.arange(400))
    argv, seen = f"--data {file} --vocab-size 400 --resume --out {tmp_path}/run", []
    for steps, size in [(2, 4), (4, 7), (5, 1), (7, 12)]:
        command = f"{argv} --steps {steps} --batch-size {size}"
        tokens, out = launch(2, first_tokens_and_output, command)[0]
        seen += tokens
        assert "order" not in out
        if is_earlier and steps == 2:
            as_an_earlier_release_saved_it(tmp_path / "run" / "step-00000002")
    assert seen == data.load_corpus(file, 8, 400).batch(1, 47, seed=0)["inputs"][:, 0].tolist()
    assert sorted(seen) == list(range(0, 376, 8)) and metrics(tmp_path / "run")[-1]["epoch"] == 1


def test_another_length_keeps_the_share_of_the_epoch(tmp_path):
    alone(f"--steps 3 --out {tmp_path}")
    out = alone(f"--steps 4 --seq-len 32 --batch-size 1 --resume --out {tmp_path}")
    assert "the order of the data is new" in out
    epochs = [row["epoch"] for row in metrics(tmp_path)]  # every step has had 32 tokens
    assert epochs == pytest.approx([epochs[0] * step for step in (1, 2, 3, 4)], rel=1e-3)


def test_a_longer_schedule_gives_both_learning_rates(tmp_path):
    argv = f"--out {tmp_path} --resume --warmup 0 --lr 3e-3"
    launch(1, main, f"{argv} --steps 2")
    out = launch(1, main, f"{argv} --steps 6")[0]
    assert "learning rate was 3.0e-04 and is now 1.7e-03" in out
    assert [row["lr"] for row in metrics(tmp_path)[1:3]] == pytest.approx([3e-4, 1.65e-3])


# The flags that a resume takes from its checkpoint


def bare_main(*argv):
    return main(" ".join(map(str, argv)), tiny="")


def test_resume_takes_the_shape_and_a_finished_run_takes_no_step(tmp_path):
    a, b = tmp_path / "a", tmp_path / "b"
    launch(2, main, f"--steps 4 --save-every 2 --experts 2 --tie-embeddings --out {a}")
    flags = ("--steps", 4, "--batch-size", 4, "--sample-tokens", 0, "--ep", 2, "--out", b)
    out = launch(2, bare_main, "--resume", a / "step-00000002", *flags)[0]
    assert "warning" not in out
    np.testing.assert_allclose(losses(b), losses(a)[2:], rtol=1e-5)

    before = metrics(a)
    for where in (["--resume", a], ["--resume", "--out", a]):
        out = launch(1, bare_main, *where, "--prompt", "Olé", "--sample-tokens", 3)[0]
        assert "step-00000004" in out and "sample      Olé" in out
        assert "grad norm" not in out and "warning" not in out
    assert metrics(a) == before


def test_resume_takes_the_data_and_a_run_on_tokens_takes_numbers(tmp_path):
    np.arange(300, dtype=np.uint16).tofile(file := tmp_path / "train.bin")
    launch(1, main, f"--steps 1 --data {file} --vocab-size 300 --out {tmp_path}/a")
    argv = ("--resume", tmp_path / "a", "--sample-tokens", 1)
    out = launch(1, bare_main, *argv, "--steps", 2)[0]
    assert "train.bin, 281 tokens of 16 bits" in out and "data was" not in out
    assert "must be numbers" in launch(1, bare_main, *argv, "--prompt", "Hi")[0]
    assert re.search(r"sample +299 \d+\n", launch(1, bare_main, *argv, "--prompt", 299)[0])

    reseal(tmp_path / "a" / "step-00000001", settings={"vocab_size": 300})  # as older code wrote it
    assert "give its --data" in launch(1, bare_main, *argv)[0]


def test_a_bare_resume_goes_on_with_the_saved_run(tmp_path):
    argv = "--steps 7 --lr 3e-4 --warmup 3 --weight-decay 0.3 --clip 0.2 --seed 5 --dropout 0.1"
    argv += " --experts 2 --balance 0.5 --dtype bfloat16 --micro-batch-size 1 --eval-every 3"
    launch(2, main, f"{argv} --save-every 2 --keep 4 --save-form full --out {tmp_path}")
    unbroken, last = metrics(tmp_path), checkpoint.read_manifest(tmp_path / "step-00000007")
    for path in checkpoint.list_checkpoints(tmp_path)[:3]:
        shutil.rmtree(path)
    out = launch(2, bare_main, "--resume --sample-tokens 4 --out", tmp_path)[0]
    untimed = {"seconds": 0, "tflops": 0, "peak_memory": 0}
    assert [row | untimed for row in metrics(tmp_path)] == [row | untimed for row in unbroken]
    assert out.count("saved") == 3 and "warning" not in out
    settings = checkpoint.read_manifest(tmp_path / "step-00000007")["settings"]
    assert settings == last["settings"] | {"resume": ""}

    # A given flag wins, and the layout is the new launch's.
    argv = "--resume --steps 8 --keep 1 --eval-batches 0 --strategy ddp --sample-tokens 0 --out"
    assert "validation" not in launch(3, bare_main, argv, tmp_path)[0]
    assert [path.name for path in tmp_path.glob("step-*")] == ["step-00000008"]
    out = launch(1, bare_main, "--steps 9 --eval-every 1 --sample-tokens 0 --resume", tmp_path)[0]
    assert "fsdp2" in out and "validation" in out and "saved" not in out


def test_data_that_has_changed_must_be_named_again(tmp_path):
    (file := tmp_path / "a.txt").write_text("some words " * 9)
    launch(1, main, f"--steps 1 --data {file} --out {tmp_path}/a")
    file.write_text("other words " * 9)
    argv = f"--steps 2 --resume {tmp_path}/a"
    assert re.match("error: .*a.txt is not the data", launch(1, main, argv)[0])
    assert "step 2" in launch(1, main, f"{argv} --data {file}")[0]


def test_an_export_says_what_model_it_is(tmp_path):
    shape, file = "--heads 4 --kv-heads 4 --experts 2 --top-k 1 --hidden 8", tmp_path / "a.pt"
    launch(2, main, f"--steps 1 {shape} --export {file}")
    for forgotten, asked in [("--heads 4 --kv-heads 4", "--heads 4"), ("--top-k 1", "--top-k 1")]:
        [out] = launch(1, main, f"--steps 1 {shape.replace(forgotten, '')} --init-from {file}")
        assert out == f"error: {file} is a model with {asked}, so add that\n"
    assert "step 1" in launch(1, main, f"--steps 1 {shape} --init-from {file}")[0]
    torch.save(dict(torch.load(file)), file)  # as the earlier releases wrote it
    assert "step 1" in launch(1, main, f"--steps 1 {shape} --init-from {file}")[0]


@pytest.mark.parametrize("name", ["a.txt", "a.bin --vocab-size 300", "a.bin --vocab-size 98"])
def test_a_finished_run_exports_without_its_data(tmp_path, name):
    (file := tmp_path / name.split()[0]).write_bytes(b"a\0" * 99 if "bin" in name else b"a" * 99)
    launch(1, main, f"--steps 2 --data {tmp_path}/{name} --out {tmp_path}/a --export {tmp_path}/1")
    file.unlink()
    argv = f"--resume {tmp_path}/a/step-00000002 --export {tmp_path}/2"
    assert "cannot read" in launch(1, main, f"{argv} --steps 3")[0]
    out = launch(2, bare_main, argv, "--steps 2 --strategy ddp --sample-tokens 0")[0]
    assert "exported" in out and "validation" not in out and "warning" not in out, out
    first, second = (torch.load(tmp_path / n) for n in "12")
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert first._metadata == second._metadata


def test_a_checkpoint_with_two_groups_says_why_flat_parameters_cannot_take_it(tmp_path):
    launch(2, main, f"--steps 1 --out {tmp_path}")
    flat = "--strategy fsdp1 --no-use-orig-params --weight-decay 0"
    assert "needs use_orig_params" in launch(2, main, f"--resume {tmp_path} {flat}")[0]


# Ending as an unbroken run does


def test_resuming(tmp_path):
    a, b = tmp_path / "a", tmp_path / "b"
    argv = "--steps 6 --warmup 1 --save-every 3 --dtype float16 --dropout 0.1"
    argv += " --batch-size 1 --seq-len 1"  # one token's gradient is sure to overflow
    launch(2, main, f"{argv} --out {a} --export {a}.pt --resume")
    unbroken, loss_scale = metrics(a), checkpoint_extra(a)
    assert unbroken[2]["loss_scale"] < 2**16  # so there is a scale to restore
    assert "has checkpoints, so use a bare --resume" in launch(2, main, f"{argv} --out {a}")[0]
    assert "has dim 16, not 32" in launch(2, main, f"{argv} --out {a} --resume --dim 32")[0]
    assert "past --steps 5" in launch(2, main, f"{argv} --out {a} --resume --steps 5")[0]
    assert "cannot be read" in launch(2, main, f"{argv} --out {a} --resume {a}/step-00000004")[0]
    assert "cannot write to" in launch(2, main, f"--out {a}.pt/below")[0]
    assert metrics(a) == unbroken

    (a / "step-00000006" / "__1_0.distcp").unlink()
    with open(a / "metrics.jsonl", "a") as log:
        log.write('{"step": 7, "lo')
    out = launch(2, main, f"{argv} --out {a} --resume --export {b}.pt")[0]
    assert "passing over step-00000006" in out and "warning" not in out
    untimed = {"seconds": 0, "tflops": 0, "peak_memory": 0}
    assert [row | untimed for row in metrics(a)] == [row | untimed for row in unbroken]
    torch.testing.assert_close(torch.load(f"{b}.pt"), torch.load(f"{a}.pt"), rtol=0, atol=0)
    assert checkpoint_extra(a) == loss_scale

    (tmp_path / "other.txt").write_text("other words " * 50)
    changes = f"--batch-size 2 --data {tmp_path}/other.txt"
    out = launch(2, main, f"{argv} --out {b} --resume {a}/step-00000003 {changes}")[0]
    assert "batch size was 1 and is now 2" in out and "data was" in out
    assert "has checkpoints" in launch(2, main, f"{argv} --out {a} --resume {b}/step-00000006")[0]


def checkpoint_extra(folder):
    return torch.load(folder / "step-00000006" / "state.pt")["extra"]["loss_scale"]


@pytest.mark.parametrize("strategy", ["ddp", "zero1", "zero2"])
def test_strategies_that_rearrange_their_buckets_resume_bit_for_bit(tmp_path, strategy):
    argv = f"--strategy {strategy} --dim 64 --steps 4 --clip 0.1 --save-every 2 --out {tmp_path}"
    launch(3, main, f"{argv} --export {tmp_path}/a.pt")
    launch(3, main, f"{argv} --export {tmp_path}/b.pt --resume {tmp_path}/step-00000002")
    a, b = (torch.load(tmp_path / name) for name in ("a.pt", "b.pt"))
    torch.testing.assert_close(a, b, rtol=0, atol=0)


def test_a_run_on_token_files_resumes_bit_for_bit_across_an_epochs_end(tmp_path):
    (shards := tmp_path / "shards").mkdir()
    for index, part in enumerate(torch.arange(200).chunk(3)):
        np.save(shards / f"{index}.npy", part.numpy())
    argv = f"--steps 6 --batch-size 5 --seq-len 8 --save-every 3 --out {shards}/run"
    out = launch(2, main, f"{argv} --data {shards} --vocab-size 200 --export {tmp_path}/a.pt")[0]
    assert "3 files, 185 tokens of 64 bits" in out and "epoch 1.30" in out
    launch(2, main, f"{argv} --resume {shards}/run/step-00000003 --export {tmp_path}/b.pt")
    a, b = (torch.load(tmp_path / name) for name in ("a.pt", "b.pt"))
    torch.testing.assert_close(a, b, rtol=0, atol=0)


def resumed_losses(ranks, argv, saved):
    """In a folder of its own, so that none of the first run's losses can pass for this run's."""
    out = launch(ranks, main, f"{argv} --resume {saved} --out {saved.parent}/resumed")[0]
    assert f"resumed     {saved}" in out, out
    return losses(saved.parent / "resumed")


def weights_drawn(argv):
    with Operators() as seen:
        main(argv)
    return seen.names.count("aten::normal_")


@pytest.mark.parametrize("layout", ["--strategy single", "--strategy fsdp1 --tie-embeddings"])
def test_a_resume_draws_no_weight(tmp_path, layout):
    argv = f"{layout} --out {tmp_path} --resume --steps"
    fresh, resumed = (launch(1, weights_drawn, f"{argv} {steps}")[0] for steps in (1, 2))
    assert fresh > resumed == 0 and len(losses(tmp_path)) == 2


def test_another_world_size_goes_on_with_the_same_batches(tmp_path):
    argv = "--steps 5 --warmup 0"
    launch(4, main, f"{argv} --save-every 3 --save-form full --out {tmp_path} --replicas 2")
    got = resumed_losses(2, f"{argv} --strategy zero2", tmp_path / "step-00000003")
    np.testing.assert_allclose(got, losses(tmp_path)[3:], rtol=1e-5, strict=True)


def test_exported_weights_open_anywhere_and_start_a_run(tmp_path):
    first, second = tmp_path / "new" / "first.pt", tmp_path / "second.pt"
    launch(4, main, f"--steps 2 --tp 2 --export {first}")
    weights = torch.load(first, weights_only=True)
    Transformer(ModelConfig(dim=16, heads=2, layers=1)).load_state_dict(weights)
    launch(3, main, f"--steps 1 --lr 0 --strategy fsdp1 --init-from {first} --export {second}")
    torch.testing.assert_close(torch.load(second), weights, rtol=0, atol=0)


@pytest.fixture
def port():
    """While we hold this port, Linux hands it to nobody, but torchrun may still ask for it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def test_two_nodes_and_a_resume_on_one(tmp_path, port):
    argv = f"{TINY} --steps 4 --save-every 2 --out {tmp_path}"
    cluster = f"--nnodes 2 --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    nodes = [
        start("torchrun", *f"{cluster} --node-rank {n} train.py {argv} --replicas 2".split())
        for n in (0, 1)
    ]
    outputs = [finish(node)[0] for node in nodes]
    assert "replicas 2 x shard 2" in outputs[0] and "mesh" not in outputs[1]
    got = resumed_losses(2, "--steps 4", tmp_path / "step-00000002")
    np.testing.assert_allclose(got, losses(tmp_path)[2:], rtol=1e-5, strict=True)
