"""train.py loses nothing to a signal, a closed terminal or a killed rank."""

import os
import pty
import re
import signal
import time
import warnings
from pathlib import Path

import pytest
from helpers import TINY, TWO_RANKS, long_run, losses, main, metrics, wait_for_steps
from launch import CPU, ROOT, finish, launch, run, start

import checkpoint
import device
import train
from chores import report, stopping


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


def signalled(argv, step):
    """A run whose last rank alone gets a SIGTERM in that step."""
    real = train.Job.step

    def with_a_signal(job, number, batch):
        if number == step and device.rank() == device.world_size() - 1:
            signal.raise_signal(signal.SIGTERM)
        return real(job, number, batch)

    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as caught:
        patch.setattr(train.Job, "step", with_a_signal)
        return main(argv), [str(one.message) for one in caught]


def test_a_signal_to_one_rank_validates_logs_and_saves_the_step(tmp_path):
    argv = "--steps 4 --eval-every 2 --resume --out"
    out, _ = launch(2, signalled, f"{argv} {tmp_path}/stopped", 2)[0]
    assert "stopped     by a signal after step 2" in out
    assert [path.name for path in tmp_path.glob("stopped/step-*")] == ["step-00000002"]
    logs = []
    for name in ("stopped", "unbroken"):
        launch(2, main, f"{argv} {tmp_path}/{name}")
        logs.append([(row["loss"], row.get("validation_loss")) for row in metrics(tmp_path / name)])
    assert logs[0] == logs[1] and logs[0][1][1] > 0


def test_a_signal_in_a_step_that_is_not_finite_says_that_nothing_is_saved(tmp_path):
    [(out, warned)] = launch(1, signalled, f"--lr 1e30 --out {tmp_path}", 4)
    assert "step 4 was not finite, so it is not saved" in out and "error" not in out, out
    assert re.search(r"step 4 .*\(skipped\)", out) and warned == []
    assert not list(tmp_path.glob("step-*"))


def workers_of(process):
    children = Path(f"/proc/{process.pid}/task").glob("*/children")
    return sorted(int(pid) for file in children for pid in file.read_text().split())


@pytest.mark.parametrize("kind", [signal.SIGINT, signal.SIGUSR1])
def test_a_signal_to_torchrun_saves_the_step_and_stops(tmp_path, kind):
    command = [*TWO_RANKS]
    if kind == signal.SIGUSR1:  # with the flag that the docs give
        page = (ROOT / "docs" / "checkpoints.md").read_text()
        command[1:1] = re.search(r"--signals-to-handle [\w,]+", page)[0].split()
    process = start(*command, *TINY.split(), "--steps", 10**6, "--out", tmp_path)
    wait_for_steps(tmp_path, 3, process)
    process.send_signal(kind)
    out, _ = finish(process, ok=False)  # torchrun reports a failure all the same
    last = metrics(tmp_path)[-1]["step"]
    assert f"after step {last}" in out
    assert [path.name for path in tmp_path.glob("step-*")] == [f"step-{last:08d}"]


def test_torchrun_restarts_recover_from_a_killed_worker(tmp_path):
    argv = f"{TINY} --steps 30 --save-every 2 --keep 2 --resume --out"
    launch(2, main, f"{argv} {tmp_path}/unbroken")
    command = ("torchrun", "--max-restarts", 1, *TWO_RANKS[1:], *argv.split())
    process = start(*command, tmp_path / "killed")
    wait_for_steps(tmp_path / "killed", 5, process)
    os.kill(workers_of(process)[-1], signal.SIGKILL)
    assert "resumed" in finish(process)[0]
    assert losses(tmp_path / "killed") == losses(tmp_path / "unbroken")


def test_kills_at_random_moments_lose_nothing():
    out, _ = run("python", "scripts/kill_test.py", "--kills", 1)
    assert "1 of 1 killed runs" in out
