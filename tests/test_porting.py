"""The code of docs/porting.md runs, and does what the page says."""

import copy
import re
import runpy
import shutil

import pytest
import torch
import transformers
from helpers import started
from launch import ROOT, assert_same, run_script

import checkpoint

PAGE = (ROOT / "docs" / "porting.md").read_text()
BY_HAND = (
    "F.cross_entropy(logits, targets.flatten(), ignore_index=-1)",
    "(logits.logsumexp(1) * (targets.flatten() >= 0)).sum() / (targets >= 0).sum()",
)


def write_files(folder, *changes, zero=False):
    """Follows the page. Each of `changes` is a pair of texts: what it says, and what to write."""
    page = PAGE
    for old, new in changes:
        assert old in page
        page = page.replace(old, new)
    for name in re.findall(r"\w+\.py", re.search(r"with copies of (.*?)\. ", page, re.S)[1]):
        shutil.copy(ROOT / name, folder)
    for name, continued, code in re.findall(
        r"```python\n# (\S+py)(, continued)?\n(.*?)```", page, re.S
    ):
        if zero or not continued:
            with open(folder / name, "a" if continued else "w") as file:
                file.write(code)


def losses(ranks, script, *argv):
    codes, out = run_script(ranks, script, *argv, cwd=script.parent)
    assert codes == [0] * ranks, out
    return [float(loss) for loss in re.findall(r"loss (\S+)", out)]


@pytest.mark.parametrize("script", ["train_ddp.py", "train_loader.py"])
def test_the_loops_learn(tmp_path, script):
    write_files(tmp_path)
    first, *_, last = losses(2, tmp_path / script)
    assert last < 0.7 * first


def test_a_stream_that_ends_on_one_rank_first_is_used_up(tmp_path):
    write_files(tmp_path)
    codes, out = run_script(2, tmp_path / "train_stream.py", deadline=120)
    get_batch = runpy.run_path(str(tmp_path / "gpt.py"))["get_batch"]
    batches = [get_batch(seed, rows=2) for seed in (*range(3), *range(100, 107))]
    tokens = [int(count) for count in re.findall(r"on (\d+) tokens", out)]
    assert codes == [0, 0] and len(tokens) == 4, out
    assert sum(tokens) == sum((batch["labels"] >= 0).sum() for batch in batches)


def test_a_hugging_face_model_generates_and_saves(tmp_path):
    write_files(tmp_path)
    codes, out = run_script(2, tmp_path / "hugging_face.py", cwd=tmp_path, deadline=120)
    assert codes == [0, 0], out
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    said = [saved.generate(torch.arange(3, 5 + rank)[None], max_length=12) for rank in (0, 1)]
    assert all(str(one.tolist()) in out for one in said), out
    assert said[0].size(1) - 2 != said[1].size(1) - 3  # so one rank did finish first


def test_a_run_under_hsdp_resumes_under_zero(tmp_path):
    sync = ("max_norm=1.0,", 'max_norm=1.0, sync="replicas-last",')
    write_files(tmp_path, ("replicas=1", "replicas=2"), sync)
    unbroken = losses(4, tmp_path / "train_sharded.py")
    assert len(unbroken) == 21 and unbroken[-1] < 0.7 * unbroken[0]
    shutil.rmtree(tmp_path / "run" / "step-00000020")
    write_files(tmp_path, zero=True)
    assert losses(3, tmp_path / "train_sharded.py") == pytest.approx(unbroken[10:], abs=1e-3)


def recipes_in_one_process(folder):
    """What train_recipes.py should print, and the average that it should save."""
    gpt = runpy.run_path(str(folder / "gpt.py"))
    model, printed = started(gpt["GPT"]), []
    average, optimizer = copy.deepcopy(model), torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(1, 4):
        penalty = 1e-3 * sum(weight.square().sum() for weight in model.parameters())
        (model(*gpt["get_batch"](step, rows=8).values()) + penalty).backward()
        printed += [weight.grad.norm().item() for weight in model.parameters()]
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        for old, new in zip(average.parameters(), model.parameters(), strict=True):
            old.data = 0.9 * old.data + 0.1 * new.data
        printed.append(average(*gpt["get_batch"](0, rows=8).values()).item())
    return printed, average


@pytest.mark.parametrize("stage", [None, 1, 2, 3])
def test_the_recipes_give_one_processes_values(tmp_path, stage):
    sgd = [("optim.AdamW", "optim.SGD"), ("lr=1e-2", "lr=0.1")]  # Adam would magnify rounding
    write_files(tmp_path, *sgd, ("stage=2", f"stage={stage}"), zero=stage is not None)
    codes, out = run_script(3, tmp_path / "train_recipes.py", cwd=tmp_path)
    assert codes == [0, 0, 0], out
    printed, average = recipes_in_one_process(tmp_path)
    got = [float(number) for number in re.findall(r"(?:grad norm|average's loss) (\S+)", out)]
    assert got == pytest.approx(printed, rel=2e-5)  # six digits are printed
    checkpoint.load(checkpoint.find_latest(tmp_path / "average"), saved := copy.deepcopy(average))
    assert_same(saved.state_dict(), average.state_dict())


def test_muon_and_adamw_resume_in_each_layout(tmp_path):
    write_files(tmp_path, ("done + 6", "done + 16"))
    unbroken = losses(1, tmp_path / "train_muon.py", "ddp")
    assert unbroken[-1] < 0.7 * unbroken[0]
    shutil.rmtree(tmp_path / "run")
    write_files(tmp_path)
    got = []
    for ranks, strategy in [(2, "fsdp2"), (3, "zero3"), (2, "ddp")]:
        got += losses(ranks, tmp_path / "train_muon.py", strategy)
    assert got == pytest.approx(unbroken, rel=5e-3)  # Muon's iteration runs in bf16


@pytest.mark.parametrize("stage", [None, 2, 3])
def test_the_check_passes(tmp_path, stage):
    write_files(tmp_path, ("stage=2", f"stage={stage}"), zero=stage is not None)
    codes, out = run_script(3, tmp_path / "check.py")
    assert codes == [0, 0, 0] and "the worst error is" in out, out


def test_the_check_sees_behind_weights_that_start_at_zero(tmp_path):
    zeros = [("std=0.02 / math.sqrt(2 * LAYERS)", "std=0")]
    write_files(tmp_path, *zeros)
    assert run_script(2, tmp_path / "check.py")[0] == [0, 0]
    doubled = "    model.blocks[0].fc.weight.grad *= 2\n    errors = "
    write_files(tmp_path, *zeros, ("    errors = ", doubled))
    codes, out = run_script(2, tmp_path / "check.py")
    assert codes == [1, 1] and "1e+00, in blocks.0.fc.weight" in out, out


@pytest.mark.parametrize(
    "mistake",
    [
        ("0) * count", "0)"),
        BY_HAND,
    ],
    ids=["a mean for the sum", "a mean that is masked by hand"],
)
def test_the_check_catches(tmp_path, mistake):
    write_files(tmp_path, mistake)
    codes, out = run_script(2, tmp_path / "check.py")
    assert codes == [1, 1] and float(re.search(r"worst error is (\S+),", out)[1]) > 0.1


def test_a_forgotten_ignore_index_is_refused(tmp_path):
    write_files(tmp_path, ("model), ignore_index=-1", "model)"))
    codes, out = run_script(2, tmp_path / "check.py")
    assert codes == [1, 1] and "pass it as ignore_index" in out, out


def test_the_port_starts_as_the_plain_model_does(tmp_path):
    write_files(tmp_path, ("range(done + 1, 21)", "[]"))
    losses(2, tmp_path / "train_sharded.py")
    weights = torch.load(tmp_path / "weights.pt")
    assert torch.equal(weights["lm_head.weight"], weights["wte.weight"])
    assert weights["wte.weight"].std() == pytest.approx(0.02, rel=0.1)
    assert weights["blocks.2.mlp_proj.weight"].std() == pytest.approx(0.02 / 6**0.5, rel=0.1)
