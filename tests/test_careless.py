"""A careless command, or a hostile machine, costs train.py no work and gets one clear sentence."""

import errno
import fcntl
import json
import math
import os
import pty
import re
import shutil
import signal
import stat
import time

import numpy as np
import pytest
import torch
from helpers import TINY, flip, losses, main, metrics, parse, reseal, small, wait_for_steps
from launch import CPU, ROOT, finish, launch, run_script, start

import checkpoint
import device
import explain
from chores import (
    errors,
    flags,
    output,
    report,
    stopping,
)

# Paths


def test_export_replaces_only_weights_or_nothing(tmp_path):
    text, weights = tmp_path / "notes.txt", tmp_path / "weights.pt"
    text.write_text("my only copy " * 9)
    weights.touch()
    for _ in range(2):
        assert (
            "exported"
            in launch(1, main, f"--steps 1 --export {weights} --out {tmp_path}/a --resume")[0]
        )
    os.mkfifo(tmp_path / "pipe")
    for name, cause in [
        ("notes.txt", "no earlier weights"),
        ("pipe", "no earlier weights"),
        ("a/step-00000001/state.pt", "no earlier weights"),
        ("b", "is a folder"),
        ("new/", "is a folder"),
        ("b/metrics.jsonl", "the run's log"),
        ("x" * 250, "too long"),
        ("notes.txt/below", "cannot export"),
    ]:
        argv = f"--data {text} --out {tmp_path}/b --export {tmp_path}/{name}"
        out = launch(1, main, argv)[0]
        assert cause in out and "step 1" not in out, name
    assert text.read_text() == "my only copy " * 9


@pytest.mark.parametrize("flag", ["--out", "--export", "--data", "--init-from"])
@pytest.mark.parametrize(("path", "cause"), [("", "is empty"), ("s3://bucket/run", "is a URL")])
def test_an_empty_path_or_a_url_is_refused(flag, path, cause):
    with pytest.raises(ValueError, match=f"{flag} .*{cause}"):
        parse([flag, path])


def test_checkpoints_refuse_a_url():
    with pytest.raises(checkpoint.CheckpointError, match="is a URL"):
        checkpoint.save("gs://bucket/run", 1, *small())


def with_folders_of_their_own(root):
    (home := root / str(device.rank())).mkdir()
    os.chdir(home)
    try:
        with pytest.raises(checkpoint.CheckpointError, match="not all ranks see"):
            checkpoint.save("run", 1, *small())
        return main("--out run"), os.listdir("run")
    finally:
        os.chdir(ROOT)


def test_an_out_that_the_ranks_do_not_share_is_found_out(tmp_path):
    for out, left in launch(2, with_folders_of_their_own, tmp_path):
        assert "rank 1 has another run" in out and "step" not in out and left == []


def on_a_mount_that_renames_no_folder(folder):
    def rename(old, new, real=os.rename):
        if os.path.isdir(old) or new.name == "a.pt":
            raise OSError(errno.ENOSYS, "Function not implemented")
        real(old, new)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "rename", rename)
        patch.setattr(os, "replace", rename)
        out, left = main(f"--steps 1 --out {folder}"), os.listdir(folder)
        with pytest.raises(checkpoint.CheckpointError, match="its files are in"):
            checkpoint.save(folder, 1, *small())  # which has not checked first
        assert main(f"--export {folder}/a.pt").startswith("error: cannot export")
    return out, left


def test_a_mount_that_cannot_rename_a_folder_is_found_out(tmp_path):
    [(out, left)] = launch(1, on_a_mount_that_renames_no_folder, tmp_path)
    assert "can't be renamed there" in out and "step 1" not in out and left == []
    assert checkpoint.load(tmp_path / ".step-00000001.partial", *small()).step == 1


def test_a_run_inside_its_data_folder_does_not_read_its_own_files(tmp_path):
    (tmp_path / "a.txt").write_text("some words " * 9)
    argv = f"--data {tmp_path} --export {tmp_path}/a.pt"
    launch(2, main, f"{argv} --steps 1 --out {tmp_path}/run")
    for resume in (f"--resume {tmp_path}/run/step-00000001", f"--resume --out {tmp_path}/run"):
        out = launch(2, main, f"{argv} --steps 2 {resume}")[0]
        assert "step 2" in out and "data was" not in out, out
    assert "would read its own files" in launch(2, main, f"{argv} --out {tmp_path}")[0]


def with_data_of_their_own(folder):
    (file := folder / f"{device.rank()}.txt").write_text(f"rank {device.rank()} " * 9)
    return main(f"--steps 1 --data {file}")


def test_ranks_that_would_get_different_text_are_refused(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")  # nothing writes to it, so opening it would hang
    for out in launch(2, main, f"--data {pipe}"):
        assert "is a pipe" in out
    for out in launch(2, with_data_of_their_own, tmp_path):
        assert out.startswith("error: the ranks have read different data")


# Two runs, signals and a closed terminal


def long_run(folder, **options):
    process = start(
        "python", "train.py", *TINY.split(), "--steps", 10**6, "--out", folder, **options
    )
    wait_for_steps(folder, 2, process)
    return process


def test_a_second_run_is_refused_until_the_first_is_killed(tmp_path):
    first = long_run(tmp_path)
    try:
        for out in launch(2, main, f"--steps 2 --out {tmp_path} --resume"):
            assert "another run is using it" in out
    finally:
        first.kill()
        finish(first, ok=False)
    out = launch(2, main, f"--steps 2 --out {tmp_path} --resume")[0]
    assert "afresh" in out and "set aside" in out and "saved" in out


def test_a_file_system_with_no_locks_and_no_folder_sync_still_works(tmp_path, monkeypatch, capsys):
    def fail(code):
        raise OSError(code, os.strerror(code))

    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            fail(errno.EINVAL)

    monkeypatch.setattr(fcntl, "flock", lambda *_: fail(errno.ENOLCK))
    monkeypatch.setattr(os, "fsync", fsync)
    with output.lock_folder(tmp_path):
        path = checkpoint.save(tmp_path, 1, *small())
    assert checkpoint.find_latest(tmp_path) == path and "cannot lock" in capsys.readouterr().out


@pytest.mark.parametrize("make_stdout", [os.pipe, pty.openpty])
def test_a_closed_stdout_and_a_hangup_lose_nothing(tmp_path, make_stdout):
    ours, theirs = make_stdout()
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # in case the tests run under nohup
    try:
        process = long_run(tmp_path, stdout=theirs, env={"PYTHONUNBUFFERED": ""})
    finally:
        signal.signal(signal.SIGHUP, before)
    os.close(ours)
    os.close(theirs)
    wait_for_steps(tmp_path, len(metrics(tmp_path)) + 2 * report.PLAIN_EVERY, process)
    process.send_signal(signal.SIGHUP)
    assert "Error" not in finish(process)[1]
    assert checkpoint.find_latest(tmp_path).name == f"step-{metrics(tmp_path)[-1]['step']:08d}"


def test_slurms_warning_is_heard_and_nohup_is_respected():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with stopping.on_signals(CPU) as vote_to_stop:
            assert signal.getsignal(signal.SIGUSR1) != signal.SIG_DFL  # which would end the tests
            signal.raise_signal(signal.SIGHUP)
            assert not vote_to_stop()
            signal.raise_signal(signal.SIGUSR1)
            assert vote_to_stop()
    finally:
        signal.signal(signal.SIGHUP, before)


def test_ctrl_c_while_torch_loads_gives_no_traceback():
    process = start("python", "train.py")
    while "libtorch" not in (ROOT / f"/proc/{process.pid}/maps").read_text():
        assert process.poll() is None
        time.sleep(0.01)
    process.send_signal(signal.SIGINT)
    assert finish(process, ok=False) == ("", "")


# Checkpoints and metrics


def test_keep_does_not_count_a_damaged_checkpoint(tmp_path):
    paths = [checkpoint.save(tmp_path, step, *small()) for step in (1, 2, 3)]
    flip(paths[2] / "__0_0.distcp")
    checkpoint.save(tmp_path, 4, *small(), keep=2)
    assert [int(name[5:]) for name in sorted(os.listdir(tmp_path))] == [2, 3, 4]
    checkpoint.save(tmp_path, 5, *small(), keep=2)
    assert [int(name[5:]) for name in sorted(os.listdir(tmp_path))] == [4, 5]


def test_weights_that_blow_up_never_replace_good_ones(tmp_path):
    argv = f"--out {tmp_path} --keep 1 --save-every 1 --resume --export {tmp_path}/a.pt"
    launch(2, main, f"{argv} --steps 1")
    exported = (tmp_path / "a.pt").read_bytes()
    for out in launch(2, main, f"{argv} --steps 2 --lr 1e42"):  # the loss before it is finite
        assert "is not finite, so the earlier weights stay" in out
    assert [path.name for path in checkpoint.list_checkpoints(tmp_path)] == ["step-00000001"]

    model, optimizer = small()
    next(model.parameters()).data[0] = math.nan
    with pytest.raises(checkpoint.CheckpointError, match="not finite"):
        checkpoint.export(tmp_path / "a.pt", model)
    assert (tmp_path / "a.pt").read_bytes() == exported
    with pytest.warns(UserWarning, match="not finite"):
        checkpoint.export(tmp_path / "new.pt", model)
    with pytest.warns(UserWarning, match="not finite"):
        checkpoint.save(tmp_path / "new", 1, model, optimizer)


def test_a_longer_schedule_gives_both_learning_rates(tmp_path):
    argv = f"--out {tmp_path} --resume --warmup 0 --lr 3e-3"
    launch(1, main, f"{argv} --steps 2")
    out = launch(1, main, f"{argv} --steps 6")[0]
    assert "learning rate was 3.0e-04 and is now 1.7e-03" in out
    assert [row["lr"] for row in metrics(tmp_path)[1:3]] == pytest.approx([3e-4, 1.65e-3])


def test_a_manifest_is_judged_by_its_content(tmp_path):
    path = checkpoint.save(tmp_path, 1, *small())
    manifest = path / "manifest.json"
    manifest.write_bytes(manifest.read_bytes().replace(b"\n", b"\r\n"))
    assert checkpoint.load(path, *small()).step == 1
    manifest.write_bytes(manifest.read_bytes().replace(b'"step": 1', b'"step": 2'))
    with pytest.raises(checkpoint.CheckpointError, match="is damaged"):
        checkpoint.load(path, *small())


def test_metrics_have_the_validation_loss_and_what_is_cut_is_kept(tmp_path):
    argv = f"--steps 5 --eval-every 2 --save-every 2 --out {tmp_path}"
    printed = re.findall(r"validation  loss ([\d.]+)", launch(2, main, argv)[0])
    rows = metrics(tmp_path)
    logged = {
        row["step"]: f"{row['validation_loss']:.3f}" for row in rows if len(row) > len(rows[0])
    }
    assert len(rows) == 5 and logged == dict(zip((2, 4, 5), printed, strict=True))
    for number in (1, 2):
        before = metrics(tmp_path)
        out = launch(2, main, f"{argv} --resume {tmp_path}/step-00000002")[0]
        aside = tmp_path / f"metrics.jsonl.cut-{number}"
        assert f"3 later lines of metrics.jsonl, in {aside}" in out
        assert [json.loads(line) for line in aside.read_text().splitlines()] == before[2:]


# Using a finished run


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


# Refusals


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        ("--dim 100000 --layers 100", "needs at least .* GB of cpu memory.*--recompute"),
        ("--batch-size 16000000 --seq-len 65536", "needs at least"),
        ("--batch-size 1000000000", "at most 16,777,216"),
        ("--vocab-size 2000000000", "at most"),
        ("--layers 10000000", "at most"),
    ],
)
def test_absurd_sizes_are_refused_at_once(argv, cause):
    assert re.search(f"^error: .*{cause}", launch(1, main, argv)[0])


def test_a_dry_run_has_a_limit():
    with pytest.raises(ValueError, match="at most"):
        explain.dry_run(flags.Config(), 10**10)


@pytest.mark.parametrize(
    "argv",
    [
        "--init-method nowhere",
        "--init-method tcp://127.0.0.1",
        "--backend cpu:nope",
        "--backend mpi",
        "--init-method file:///no/such/folder/store",
    ],
)
def test_a_bad_way_to_connect_gets_one_sentence(argv):
    codes, out = run_script(1, ROOT / "train.py", *TINY.split(), *argv.split())
    assert codes == [1] and "Traceback" not in out and "check --init-method, --backend" in out, out


@pytest.mark.parametrize(
    ("mishap", "sentence"),
    [
        ("torch.empty(2**50)", "ran out of memory, so lower --micro-batch-size"),
        ("rank_1_is_stuck()", "timed out, so .* --timeout"),
    ],
)
def test_a_mishap_in_a_step_gets_one_sentence(tmp_path, mishap, sentence):
    (tmp_path / "mishap.py").write_text(
        "import os, time, torch, train\n"
        "def rank_1_is_stuck():\n"
        "    while train.device.rank() == 1 and not os.path.exists(__file__ + '.ended'):\n"
        "        time.sleep(0.05)\n"
        f"train.seed_dropout = lambda *_: {mishap}\n"
        "try:\n"
        "    train.main()\n"
        "finally:\n"
        "    open(__file__ + '.ended', 'w').close()\n"
    )
    codes, out = run_script(2, tmp_path / "mishap.py", *TINY.split(), "--timeout", 3)
    assert codes == [1, 1] and "Traceback" not in out and re.search(sentence, out), out


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("in whatever words"),
        RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 8 bytes."),
    ],
)
def test_a_lack_of_memory_is_known_on_any_system(error):
    with pytest.raises(SystemExit, match="ran out of memory"), errors.error_exits():
        raise error
