"""train.py checks where it will write, and never writes over anyone's work."""

import errno
import fcntl
import json
import math
import os
import re
import stat

import pytest
from helpers import (
    long_run,
    main,
    metrics,
    small,
)
from launch import ROOT, finish, launch

import checkpoint
import device
from chores import output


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
