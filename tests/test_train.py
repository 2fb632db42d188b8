"""train.py as people run it."""

import contextlib
import dataclasses
import io
import json
import os
import pty
import re
import termios
import warnings

import numpy as np
import pytest
import torch
from helpers import TINY, TWO_RANKS, losses, main, metrics, parse
from launch import CPU, ROOT, finish, launch, run, start
from torch.distributed.run import get_args_parser

import accumulate
import checkpoint
import data
import measure
import train
from chores import flags, report


def test_the_default_run_learns_and_says_nothing_stray():
    out, errors = run(*TWO_RANKS)
    assert [line for line in errors.splitlines() if not line.startswith("[Gloo]")] == []
    seen = [float(loss) for loss in re.findall(r"loss ([\d.]+)", out)]
    assert 5.3 < seen[0] < 5.8 and seen[-2] < 2.5 and seen[-1] < 2.5
    for word in ("device", "mesh", "units", "parameters", "memory", "validation", "sample"):
        assert len(re.findall(f"^{word} ", out, re.M)) == 1
    assert "tokens/s" in out and "\r" not in out


def test_a_terminal_gets_a_bar_and_python_needs_no_launcher():
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    os.set_blocking(ours, False)
    process = start("python", "train.py", *TINY.split(), "--steps", 3, stdout=theirs)
    finish(process)
    assert re.search(r"100%.*3/3.*loss.*grad norm.*tokens/s", os.read(ours, 2**16).decode())


def test_every_flag_gets_past_torchrun_and_is_in_the_help(capsys):
    with pytest.raises(SystemExit):
        parse(["--help"])
    text = capsys.readouterr().out
    names = set(re.findall(r"--[a-z][a-z\d-]+[a-z\d]\b|--[a-z]{2}\b", text))
    assert {flags.spelling(one.name) for one in dataclasses.fields(flags.Config)} <= names
    assert text.count("(default:") == len(dataclasses.fields(flags.Config))
    for name in names:
        assert get_args_parser().parse_args(["train.py", name]).training_script_args == [name]


def test_inductor_compiles_and_a_failure_names_the_flag(tmp_path):
    argv = ("python", "train.py", *TINY.split(), "--steps", 2, "--compile", "--out")
    no_compiler = {"CXX": str(tmp_path / "absent"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    failing = start(*argv, tmp_path / "failed", env=no_compiler)
    run(*argv, tmp_path / "compiled")
    _, errors = finish(failing, ok=False)
    assert "so drop --compile" in errors and "Traceback" not in errors
    launch(1, main, f"--steps 2 --out {tmp_path}/eager")
    np.testing.assert_allclose(losses(tmp_path / "compiled"), losses(tmp_path / "eager"), rtol=1e-5)


def test_metrics_schedule_evaluation_and_profile(tmp_path):
    argv = "--steps 6 --warmup 2 --lr 0.01 --experts 4 --eval-every 3 --profile"
    out = launch(2, main, f"{argv} --out {tmp_path}")[0]
    rows = metrics(tmp_path)
    assert [row["step"] for row in rows] == [1, 2, 3, 4, 5, 6]
    assert [rows[i]["lr"] for i in (0, 1, 3, 5)] == pytest.approx([0.005, 0.01, 0.0055, 0.001])
    for row in rows:
        assert row["tokens"] == 32 and row["seconds"] > 0 < row["grad_norm"]
        assert 1 <= row["expert_load"] <= 2
    assert out.count("validation") == 2 and "busiest expert" in out
    trace = json.loads((tmp_path / "trace-rank1.json").read_text())
    assert any("FSDP::all_gather" in event.get("name", "") for event in trace["traceEvents"])


def announced_and_measured(layout):
    job = train.build_job(parse(f"--layers 2 {layout}".split()), CPU)
    corpus, measured, sync = data.load_corpus(None, 64), {}, train.sync_mode(job.config)
    with contextlib.redirect_stdout(io.StringIO()) as out:
        report.describe(job.config, corpus, job.meshes, job.model, job.parameter_count, sync)
    job.optimizer.register_step_post_hook(
        lambda *_: measured.update(measure.model_state(job.model, job.optimizer))
    )
    job.step(1, corpus.batch(1, 4, seed=0))
    return out.getvalue(), [size / 1e6 for size in measured.values()], job.parameter_count


@pytest.mark.parametrize(
    "layout",
    [
        *(f"--strategy {name}" for name in ("ddp", "zero1", "zero2", "zero3", "fsdp1", "fsdp2")),
        "--strategy fsdp1 --fsdp1-sharding no_shard",
        "--replicas 2 --grad-sync last",
        "--experts 4 --tp 2 --ep 2",
    ],
)
def test_the_memory_line_is_what_a_step_really_holds(layout):
    out, measured, parameters = launch(4, announced_and_measured, layout)[0]
    line = re.search("^memory.*", out, re.M)[0]
    announced = [float(number) for number in re.findall(r"\d+\.\d", line)]
    expected = [*measured, sum(measured), 16 * parameters / 1e6]
    assert announced == pytest.approx(expected, abs=0.06)  # the line has one decimal
    assert ("full gradients" in out) == ("--grad-sync last" in layout)


def test_no_chore_imports_train_py():
    chores = list(ROOT.glob("chores/*.py"))
    assert chores
    for path in chores:
        assert not re.search(r"^ *(from train |import .*\btrain\b)", path.read_text(), re.M), path


def filters_added_by_a_run():
    main("--steps 1")  # torch adds some of its own, as it imports its parts
    with warnings.catch_warnings():
        warnings.resetwarnings()
        main("--steps 1")
        return list(warnings.filters)


def test_a_run_leaves_no_warning_filter_behind():
    assert launch(1, filters_added_by_a_run) == [[]]


def steps_that_must_be_skipped(layout):
    job = train.build_job(parse(f"{TINY} --warmup 0 {layout}".split()), CPU)
    batch = data.load_corpus(None, 8).batch(1, 4, seed=0)
    before = checkpoint.gather_state(job.model)["model"]
    masked = job.step(1, batch | {"labels": torch.full_like(batch["labels"], -100)})
    job.loss_scale = accumulate.LossScale(2.0**129)  # which overflows fp32
    overflowed = job.step(2, batch)
    torch.testing.assert_close(checkpoint.gather_state(job.model)["model"], before, rtol=0, atol=0)
    job.loss_scale = None
    return [one["skipped"] for one in (masked, overflowed, job.step(3, batch))], overflowed


@pytest.mark.parametrize("strategy", ["zero2", "fsdp2"])
def test_a_step_with_no_tokens_or_an_overflow_changes_nothing(strategy):
    skipped, overflowed = launch(2, steps_that_must_be_skipped, f"--strategy {strategy}")[0]
    assert skipped == [True, True, False] and overflowed["loss_scale"] == 2.0**128


def decay_by_shape():
    job = train.build_job(flags.Config(experts=2), CPU)
    return {(p.ndim, g["weight_decay"]) for g in job.optimizer.param_groups for p in g["params"]}


def test_only_matrices_decay():
    assert launch(1, decay_by_shape)[0] == {(1, 0), (2, 0.1), (3, 0.1)}


def test_validation_and_sample_do_not_depend_on_the_layout():
    argv = "--steps 2 --batch-size 3 --experts 2"
    expected = launch(1, main, f"{argv} --strategy single")[0].partition("validation")[2]
    for layout in ("--tp 2 --ep 2 --sequence-parallel", "--strategy zero3", "--strategy fsdp1"):
        assert launch(4, main, f"{argv} {layout}")[0].partition("validation")[2] == expected != ""


def test_the_balance_loss_counts_in_training_and_not_in_validation(tmp_path):
    for balance in ("0", "1"):
        argv = f"--steps 1 --lr 0 --experts 2 --balance {balance} --out {tmp_path / balance}"
        launch(1, main, argv)
    [without], [with_it] = metrics(tmp_path / "0"), metrics(tmp_path / "1")
    assert with_it["loss"] == pytest.approx(without["loss"] + 1)  # both experts get every token
    assert with_it["validation_loss"] == without["validation_loss"]


def test_a_token_file_trains(tmp_path):
    np.arange(1000, dtype=np.uint16).tofile(tmp_path / "train.bin")
    argv = f"--steps 1 --data {tmp_path}/train.bin --vocab-size"
    assert re.search(r"loss 6\.[89].*sample +0( \d+){4}", launch(1, main, f"{argv} 1000")[0], re.S)
    assert "token 999, outside" in launch(1, main, f"{argv} 999")[0]


def next_random_numbers(argv):
    """After each of two steps on one batch."""
    job = train.build_job(parse(f"{TINY} --dropout 0.1 {argv}".split()), CPU)
    batch = {"inputs": torch.ones(2, 8).long(), "labels": torch.ones(2, 8).long()}
    drawn = []
    for step in (1, 2):
        job.step(step, batch)
        drawn.append(torch.rand(()).item())
    return drawn


@pytest.mark.parametrize(
    ("argv", "streams"), [("--tp 2", [0, 0, 2, 2]), ("--tp 2 --sequence-parallel", [0, 1, 2, 3])]
)
def test_ranks_share_dropout_masks_only_if_they_share_tokens(argv, streams):
    drawn = launch(4, next_random_numbers, argv)
    assert [drawn.index(one) for one in drawn] == streams
    assert all(first != second for first, second in drawn)
