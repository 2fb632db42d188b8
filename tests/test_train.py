"""train.py as people run it."""

import contextlib
import dataclasses
import io
import json
import os
import pty
import re
import signal
import socket
import termios
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import TINY, Operators, losses, main, metrics, parse, wait_for_steps
from launch import CPU, ROOT, finish, launch, run, start
from torch.distributed.run import get_args_parser

import accumulate
import checkpoint
import data
import device
import measure
import train
from chores import flags, report
from model import ModelConfig, Transformer

TWO_RANKS = ("torchrun", "--nproc-per-node", 2, "train.py")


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


def refusal(argv):
    with pytest.raises(ValueError) as caught:
        train.build_job(parse(f"--layers 1 {argv}".split()), CPU)
    return str(caught.value)


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        ("--strategy single", "one process, not 4"),
        ("--strategy fsdp1 --replicas 2 --grad-sync replicas-last", "no --grad-sync replicas-last"),
        ("--strategy fsdp1 --replicas 4", "shard size 1"),
        ("--strategy fsdp1 --offload", "only from an accelerator"),
        ("--strategy fsdp1 --offload --grad-sync every", "latest reduction"),
        ("--strategy fsdp1 --replicas 2 --fsdp1-sharding full_shard", "has no replicas"),
        ("--strategy fsdp1 --fsdp1-sharding some", "no sharding 'some'"),
        ("--strategy fsdp1 --no-use-orig-params", "--weight-decay 0"),
        ("--strategy ddp --tp 2", "--tp 2 does not apply to ddp.*fsdp2"),
        ("--strategy zero3 --experts 4 --ep 2", "--ep 2 does not apply to zero3"),
        ("--strategy ddp --find-unused --recompute reentrant", "--recompute full"),
        ("--replicas 3", r"replicas 3 does not divide 4 ranks.*\[1, 2, 4\]"),
        ("--replicas 2 --experts 4 --ep 4", r"ep 4 does not divide 4 ranks.*\[1, 2\]"),
        ("--tp 4", "--tp 4 does not divide 2 key-value heads, so try --tp 2"),
        ("--tp 2 --hidden 33", "33 hidden"),
        ("--tp 2 --sequence-parallel --seq-len 7", "7 tokens"),
        ("--experts 6 --ep 4", r"ep 4 does not divide the 6 experts.*\[1, 2\]"),
        ("--experts 4 --ep 2 --hidden 33", "width of 33.*multiple of 2"),
        ("--ep 2", "without --experts"),
        ("--keep 2", "without --out"),
        ("--resume", "path, or --out"),
        ("--steps 0", "at least 1"),
        ("--lr nan", "finite"),
        ("--dim wide", "invalid int"),
        ("--strategy hsdp", "use --replicas 2"),
        ("--replica 2", r"no flag --replica; did you mean --replicas\?"),
        ("--micro_batch_size=2", r"did you mean --micro-batch-size\?"),
        ("--zzz 2", "--zzz 2 is not understood"),
        ("--init-from absent.pt", "No such file"),
    ],
)
def test_what_cannot_work_is_refused(argv, cause):
    for message in launch(4, refusal, argv):
        assert re.search(cause, message) and "\n" not in message


def test_a_refusal_under_torchrun_is_one_line():
    _, errors = run(*TWO_RANKS, "--replicas", 3, ok=False)
    assert errors.count("error: replicas 3 does not divide 2 ranks") == 1
    assert 'train.py", line' not in errors
    assert any("does not divide 2 ranks" in line for line in errors.splitlines()[-4:])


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


@pytest.mark.parametrize("steps", [5, 50])
def test_a_loss_that_stays_non_finite_stops_the_run(tmp_path, steps):
    for out in launch(2, main, f"--lr 1e30 --steps {steps} --out {tmp_path}"):
        assert "error: the loss or its gradient has been non-finite since step" in out
    assert len(metrics(tmp_path)) < 15 and metrics(tmp_path)[-1]["grad_norm"] is None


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


def test_a_token_file_trains(tmp_path):
    np.arange(1000, dtype=np.uint16).tofile(tmp_path / "train.bin")
    argv = f"--steps 1 --data {tmp_path}/train.bin --vocab-size"
    assert re.search(r"loss 6\.[89].*sample +0( \d+){4}", launch(1, main, f"{argv} 1000")[0], re.S)
    assert "token 999, outside" in launch(1, main, f"{argv} 999")[0]


def with_a_short_scan(argv):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(data, "MAX_SCANNED_TOKENS", 100)
        return main(argv)


def test_a_bad_token_in_the_held_out_data_is_found_before_training(tmp_path):
    # Found in the last step's validation, it would end the run just before the save.
    np.array([1] * 950 + [999] * 50, np.uint16).tofile(file := tmp_path / "train.bin")
    [out] = launch(1, with_a_short_scan, f"--steps 2 --data {file} --vocab-size 300")
    assert "token 999, outside" in out and "step 1" not in out, out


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


def test_two_nodes_and_a_resume_on_one(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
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
