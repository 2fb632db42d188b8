"""What train.py cannot do gets one clear sentence, with the cause and the fix."""

import os
import re

import numpy as np
import pytest
import torch
from helpers import TINY, TWO_RANKS, main, metrics, parse
from launch import CPU, ROOT, launch, run, run_script

import data
import device
import train
from chores import errors, flags


@pytest.mark.parametrize("flag", ["--out", "--export", "--data", "--init-from"])
@pytest.mark.parametrize(("path", "cause"), [("", "is empty"), ("s3://bucket/run", "is a URL")])
def test_an_empty_path_or_a_url_is_refused(flag, path, cause):
    with pytest.raises(ValueError, match=f"{flag} .*{cause}"):
        parse([flag, path])


def with_data_of_their_own(folder):
    (file := folder / f"{device.rank()}.txt").write_text(f"rank {device.rank()} " * 9)
    return main(f"--steps 1 --data {file}")


def test_ranks_that_would_get_different_text_are_refused(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")  # nothing writes to it, so opening it would hang
    for out in launch(2, main, f"--data {pipe}"):
        assert "is a pipe" in out
    for out in launch(2, with_data_of_their_own, tmp_path):
        assert out.startswith("error: the ranks have read different data")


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


@pytest.mark.parametrize("steps", [5, 50])
def test_a_loss_that_stays_non_finite_stops_the_run(tmp_path, steps):
    for out in launch(2, main, f"--lr 1e30 --steps {steps} --out {tmp_path}"):
        assert "error: the loss or its gradient has been non-finite since step" in out
    assert len(metrics(tmp_path)) < 15 and metrics(tmp_path)[-1]["grad_norm"] is None


def with_a_short_scan(argv):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(data, "MAX_SCANNED_TOKENS", 100)
        return main(argv)


def test_a_bad_token_in_the_held_out_data_is_found_before_training(tmp_path):
    # Found in the last step's validation, it would end the run just before the save.
    np.array([1] * 950 + [999] * 50, np.uint16).tofile(file := tmp_path / "train.bin")
    [out] = launch(1, with_a_short_scan, f"--steps 2 --data {file} --vocab-size 300")
    assert "token 999, outside" in out and "step 1" not in out, out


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
