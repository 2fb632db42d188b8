"""The loss in chunks, and tensor parallelism for the embedding, the head and the loss."""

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
import train
from chores import report
from model import TP_PLAN, TP_PLAN_MLP, ModelConfig, Transformer

PLAN = {"0": "vocabulary", "1": "vocabulary"}


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_loss_in_chunks_equals_torchs(monkeypatch, dtype, overwrite):
    monkeypatch.setattr(model_parallel, "_LOGITS_IN_A_CHUNK", 4 * 11)  # 4 + 4 + 4 + 3 tokens
    torch.manual_seed(0)
    labels = torch.randint(11, (3, 5))
    # Confident tokens, whose gradient at the label is a small difference of large terms.
    leaf = (torch.randn(3, 5, 11) + 8 * F.one_hot(labels, 11)).to(dtype).requires_grad_()
    labels[0, 1:3] = -100
    exact, torchs = (
        F.cross_entropy(one.mT, labels, reduction="sum") for one in (leaf.double(), leaf.float())
    )
    logits = leaf.clone()
    ours = model_parallel.summed_cross_entropy(logits, labels, overwrite=overwrite)
    truth, *gradients = (torch.autograd.grad(3 * one, leaf)[0] for one in (exact, torchs, ours))
    torchs_error, our_error = ((one - truth).float().norm() for one in gradients)
    assert ours.item() == pytest.approx(torchs.item(), rel=1e-5)
    assert our_error <= 2 * torchs_error + torch.finfo(dtype).eps * truth.float().norm()
    assert torch.equal(logits, leaf) != overwrite


def test_labels_that_are_not_integers_are_refused():
    with pytest.raises(ValueError, match="integer ids"):
        model_parallel.summed_cross_entropy(torch.zeros(2, 3), torch.tensor([0.5, 1.5]))


def test_overwriting_logits_that_backward_still_needs_is_an_error():
    logits = torch.randn(4, 5, requires_grad=True).tanh()
    loss = model_parallel.summed_cross_entropy(logits, torch.arange(4), overwrite=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def peak_over_the_logits(argv):
    job = build(f"--vocab-size 4096 --seq-len 512 --dim 8 --heads 2 --dtype bfloat16 {argv}")
    ids = torch.arange(1024).view(2, 512)
    with pytest.MonkeyPatch.context() as patch, measure.Allocations() as made:
        patch.setattr(model_parallel, "_LOGITS_IN_A_CHUNK", 2**16)
        job.summed_loss({"inputs": ids, "labels": ids}).backward()
    return made.peak / (2 * 1024 * 4096 / job.config.tp)


@pytest.mark.parametrize("argv", ["", "--strategy ddp", "--strategy zero3", "--tp 2"])
def test_a_step_holds_the_logits_once(argv):
    assert 1 < launch(2, peak_over_the_logits, argv)[0] < 1.5


def compiled_operators(argv):
    graphs = []
    torch.compiler.reset()
    with pytest.MonkeyPatch.context() as patch:
        compile, backend = torch.compile, lambda graph, _: graphs.append(graph) or graph
        patch.setattr(torch, "compile", lambda function, **_: compile(function, backend=backend))
        job = build(f"--compile {argv}")
    ids = torch.arange(16).view(2, 8)
    job.step(1, {"inputs": ids, "labels": ids})
    return "".join(graph.print_readable(print_output=False) for graph in graphs)


@pytest.mark.parametrize("argv", ["--experts 4", "--experts 4 --tp 2 --ep 2"])
def test_compile_covers_the_loss_and_the_routing(argv):
    code = launch(2, compiled_operators, argv)[0]
    assert ".amax(" in code and ".argsort(" in code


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
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model_parallel, "_LOGITS_IN_A_CHUNK", 3 * size)
        loss = model_parallel.summed_cross_entropy(logits, labels, -1, overwrite=tied)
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


EDITS = {
    "a slice of the ids": lambda logits: logits[..., :13],
    "a slice of the tokens": lambda logits: logits[:, 1:],
    "a division in place": lambda logits: logits.div_(2),
    "log_softmax": lambda logits: logits.log_softmax(-1),
    "a soft cap": lambda logits: 3 * torch.tanh(logits / 3),
    "none, but the second rank has only -inf": lambda logits: logits,
}


def with_edited_logits(name):
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Embedding(16, 6), nn.Linear(6, 16))
    if "-inf" in name:
        plain[1].bias.data[8:] = -torch.inf
    model, ids, losses = copy.deepcopy(plain), torch.arange(16).view(4, 4), []
    model_parallel.apply_tp(model, parallel.build_meshes("cpu", tp=2).tp, PLAN)
    for one in (plain, model):
        with model_parallel.sharded_logits(one):
            logits = EDITS[name](one(ids))
        losses.append(model_parallel.summed_cross_entropy(logits, ids[:, : logits.size(1)] % 7))
        losses[-1].backward()
    torch.testing.assert_close(*losses, rtol=1e-5, atol=0)
    return max(measure.compare_gradients(model, plain).values())


@pytest.mark.parametrize("name", EDITS)
def test_edited_logits_give_one_processs_loss(name):
    assert max(launch(2, with_edited_logits, name)) < 1e-5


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
    edited = logits.clone()
    edited[..., 6:] -= 1e4
    with pytest.raises(ValueError, match="changed in place"):
        model_parallel.summed_cross_entropy(edited / 2, torch.tensor([[0]]))
    for wrong in (torch.tensor([[8]]), torch.tensor([[-1]])):  # on every rank, so none hangs
        with pytest.raises(IndexError):
            model(wrong)
        for one in (logits, logits.full_tensor()):
            with pytest.raises(RuntimeError, match="out of bounds"):
                model_parallel.summed_cross_entropy(one, wrong)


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
    loss = train.validate(job, corpus)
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
    all_the_logits = 2 * 32768 * 128256
    assert json.loads(out.splitlines()[-1])["peak"]["total"] < 0.6 * all_the_logits
