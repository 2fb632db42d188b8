"""Tensor parallelism for the embedding, the head and the loss."""

import copy
import json
import warnings

import pytest
import torch
import torch.nn.functional as F
from helpers import parse
from launch import CPU, ROOT, assert_same, launch, run_script
from torch import nn

import checkpoint
import data
import measure
import model_parallel
import parallel
import report
import train
from model import TP_PLAN, TP_PLAN_MLP, ModelConfig, Transformer

PLAN = {"0": "vocabulary", "1": "vocabulary"}


def against_one_process(size, tp, sequence_parallel, tied, offset=0):
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Embedding(size, 6, padding_idx=size - 2), nn.Linear(6, size))
    with torch.no_grad():
        plain[1].bias += offset
    if tied:
        plain[1].weight = plain[0].weight
    model, meshes = copy.deepcopy(plain), parallel.build_meshes("cpu", tp=tp)
    model_parallel.apply_tp(model, meshes.tp, PLAN, sequence_parallel=sequence_parallel)
    parallel.apply_fsdp2(model, meshes.data, blocks=[])
    ids = torch.arange(4 * size).view(size, 4) % size
    labels = ids.roll(1).masked_fill(ids == 1, -1)

    expected = F.cross_entropy(plain(ids).mT, labels, ignore_index=-1, reduction="sum")
    expected.backward()
    with model_parallel.sharded_logits(model):
        logits = model(ids)
    loss = model_parallel.summed_cross_entropy(logits, labels, ignore_index=-1)
    loss.backward()
    assert logits.to_local().size(-1) <= -(-size // tp)
    torch.testing.assert_close(loss, expected, rtol=1e-5, atol=0)
    errors = [*measure.compare_gradients(model, plain).values()]

    # Outside `sharded_logits`, an ordinary loss on all the logits is right too.
    model.zero_grad()
    F.cross_entropy(model(ids).mT, labels, ignore_index=-1, reduction="sum").backward()
    errors += measure.compare_gradients(model, plain).values()
    assert_same(checkpoint.gather_state(model)["model"] or plain.state_dict(), plain.state_dict())
    return max(errors)


@pytest.mark.parametrize(
    ("ranks", "size", "tp", "sequence_parallel", "tied"),
    [
        (2, 8, 2, False, False),
        (4, 7, 2, True, True),
        (4, 10, 4, True, False),
        (8, 13, 4, False, True),
    ],
)
def test_a_split_vocabulary_equals_one_process(ranks, size, tp, sequence_parallel, tied):
    assert max(launch(ranks, against_one_process, size, tp, sequence_parallel, tied)) < 1e-5


def test_logits_whose_exp_would_overflow():
    # In fp32, a logit of 200 is only good to 200 x 6e-8, which is 1e-5 by itself.
    assert max(launch(2, against_one_process, 8, 2, False, False, 200)) < 1e-4


class Scaled(nn.Embedding):
    def forward(self, ids):
        return 2 * super().forward(ids)


def bad_input():
    mesh = parallel.build_meshes("cpu", tp=4).tp
    for module in (Scaled(8, 4), nn.Embedding(8, 4, max_norm=1)):
        with pytest.raises(ValueError, match='so take "split" or "join"'):
            model_parallel.apply_tp(nn.Sequential(module), mesh, {"0": "vocabulary"})
    model = nn.Sequential(nn.Embedding(8, 4), nn.Linear(4, 8))
    model_parallel.apply_tp(model, mesh, PLAN)
    with model_parallel.sharded_logits(model):
        logits = model(torch.zeros(1, 1, dtype=torch.long))
    for wrong in (torch.tensor([[8]]), torch.tensor([[-1]])):  # on every rank, so none hangs
        with pytest.raises(IndexError):
            model(wrong)
        with pytest.raises(IndexError):
            model_parallel.summed_cross_entropy(logits, wrong)


def test_bad_modules_and_ids_raise():
    launch(4, bad_input)


def build(argv):
    return train.build_job(parse(f"--dim 32 --layers 1 --seq-len 8 {argv}".split()), CPU)


def full_logits():
    job, model = build("--tp 2 --sequence-parallel"), Transformer(ModelConfig(dim=32, layers=1))
    plan = TP_PLAN | TP_PLAN_MLP
    model_parallel.apply_tp(model, job.meshes.tp, plan, sequence_parallel=True)
    ids = torch.arange(8)[None]
    job.step(1, {"inputs": ids, "labels": ids})
    return [(type(run(ids)[0]), run(ids)[0].shape) for run in (model, job.model, job.forward)]


def test_whoever_does_not_ask_for_shards_gets_all_the_logits():
    assert launch(2, full_logits)[0] == [(torch.Tensor, (1, 8, 256))] * 3


def validate_and_sample(argv):
    job, corpus = build(f"--sample-tokens 12 --batch-size 3 {argv}"), data.load_corpus(None, 8, 259)
    loss = report.validate(job.config, corpus, job.model, job.batch_loss)
    return loss, report.sample(job.config, corpus, job.model, job.forward)


def test_validation_and_sampling_equal_one_processs():
    loss, text = launch(1, validate_and_sample, "--vocab-size 259")[0]
    got = launch(4, validate_and_sample, "--vocab-size 259 --tp 2 --sequence-parallel")
    assert got == [(pytest.approx(loss, rel=1e-5), text)] * 4


def first_step(argv):
    ids = torch.arange(16).view(2, 8) % 5
    job = build(f"--vocab-size 5 --kv-heads 4 {argv}")
    with warnings.catch_warnings(action="error"):
        metrics = job.step(1, {"inputs": ids, "labels": ids})
    return metrics["loss"], metrics["grad_norm"]


@pytest.mark.parametrize("argv", ["--tp 4", "--tp 4 --sequence-parallel"])
def test_a_vocabulary_too_small_to_split_stays_whole(argv):
    assert launch(4, first_step, argv)[0] == pytest.approx(launch(1, first_step, "")[0])


def steps(folder, numbers, is_split):
    with pytest.MonkeyPatch.context() as patch:
        if not is_split:  # as an earlier release had it
            patch.setitem(TP_PLAN, "embed", "split")
            patch.setitem(TP_PLAN, "head", "join")
        job = build("--vocab-size 67 --tp 2")
    if path := checkpoint.find_latest(folder):
        checkpoint.load(path, job.model, job.optimizer)
    ids = torch.arange(32).view(4, 8)
    losses = [job.step(step, {"inputs": ids, "labels": 2 * ids})["loss"] for step in numbers]
    checkpoint.save(folder, numbers[-1], job.model, job.optimizer)
    return losses


def test_checkpoints_move_between_a_whole_and_a_split_vocabulary(tmp_path):
    unbroken = launch(4, steps, tmp_path / "a", range(1, 7), False)[0]
    losses = []
    for numbers, is_split in (([1, 2], False), ([3, 4], True), ([5, 6], False)):
        losses += launch(4, steps, tmp_path / "b", numbers, is_split)[0]
    assert losses == pytest.approx(unbroken, rel=1e-5)


def test_long_sequences_fit():
    argv = "dry-run --json --ranks 64 --batch-size 8 --tp 8 --sequence-parallel --recompute full "
    argv += "--dtype bfloat16 --dim 4096 --layers 2 --heads 32 --kv-heads 8 --hidden 14336 "
    argv += "--vocab-size 128256 --seq-len 32768"
    codes, out = run_script(1, ROOT / "explain.py", *argv.split())
    assert codes == [0], out
    all_the_logits = 4 * 32768 * 128256  # a loss on them would hold that three times
    assert json.loads(out.splitlines()[-1])["peak"]["total"] < 0.6 * all_the_logits
