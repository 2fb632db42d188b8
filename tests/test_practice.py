"""Every exercise fails for its own reason until it is solved, and a failure teaches."""

import json
import re
import sys

import pytest
from launch import ROOT, run

sys.path.append(str(ROOT / "lessons"))
import practice
from exercises import marking

pytestmark = pytest.mark.lessons

EXERCISES = practice.EXERCISES
STUB = 'raise NotImplementedError("yours to write")'

# What the verdict must say of each planted fault.
SYMPTOMS = {
    "padded_data": "DIFFERENT .* not off by a constant factor",
    "norm_grows": "4.0 times too large, and there are 4 ranks",
    "memory_grows": "other tensors .* BUT EXPECTED .* still refers to a tensor",
    "second_machine": "2.0 times too large",
    "with_dropout": "DIFFERENT .* not off by a constant factor",
    "no_specialists": "DIFFERENT .*bytes sent by all-reduce",
    "stuck": "at line .* of stuck.py has waited 12 seconds",
    "flat_loss": "DIFFERENT from one process",
    "full_disk": "in a file: 6, BUT EXPECTED at most 12/N = 3",
    "second_step": "DIFFERENT from one process",
    "norm_shrinks": "2.0 times too small",
}


@pytest.fixture
def mark(tmp_path, capsys):
    """Starts an exercise, replaces each old text in `edits` by the new one after it, and checks."""

    def mark(name, *edits, solved=False):
        path = tmp_path / f"{name}.py"
        path.unlink(missing_ok=True)
        text = practice.start(name, tmp_path, solved).read_text()
        for old, new in zip(edits[::2], edits[1::2], strict=True):
            assert old in text, old
            text = text.replace(old, new, 1)
        path.write_text(text)
        is_right = practice.check(path)
        out = capsys.readouterr().out
        assert not re.search("Traceback|frame #", out) and ("RIGHT" in out) == is_right, out
        return out.partition("NOT YET.")[2]  # nothing, if it is right

    return mark


@pytest.mark.parametrize("name", EXERCISES)
def test_a_solution_passes(name, mark):
    assert mark(name, solved=True) == ""


@pytest.mark.parametrize("name", EXERCISES)
def test_a_fresh_exercise_fails_for_its_own_reason(name, mark):
    verdict = mark(name)
    if EXERCISES[name].kind == practice.BUG:
        assert re.search(SYMPTOMS[name], verdict, re.S), verdict
    else:
        assert re.search(rf"Line \d+ of {name}.py:\n +{re.escape(STUB)}\nNotImpl", verdict), verdict


def body(*lines):
    return "\n    ".join(lines)


@pytest.mark.parametrize(
    ("name", "edits"),
    [
        (
            "ddp",
            [
                body(
                    "flat = torch.cat([w.grad.flatten() for w in model.parameters()]) / N",
                    "dist.all_reduce(flat)",
                    "for w, piece in zip(model.parameters(), flat.chunk(8)):",
                    "    w.grad = piece.view_as(w)",
                )
            ],
        ),
        (
            "zero1",
            [
                body(
                    "shards[weight].grad = torch.zeros_like(shards[weight])",
                    "dist.reduce_scatter(shards[weight].grad, list(weight.grad.chunk(N)))",
                    "shards[weight].grad /= N",
                    "weight.grad = None",
                ),
                body(
                    "pieces = [torch.empty_like(shards[weight]) for _ in range(N)]",
                    "dist.all_gather(pieces, shards[weight])",
                    "weight.data.copy_(torch.cat(pieces))",
                ),
            ],
        ),
        (
            "zero3",
            [
                body(
                    "mine = torch.cat([shards[w].flatten() for w in block.parameters()])",
                    "table = torch.empty(N, len(mine))",
                    "dist.all_gather(list(table), mine)",
                    "for w, columns in zip(block.parameters(), table.chunk(2, dim=1)):",
                    "    w.untyped_storage().resize_(4 * w.numel())",
                    "    w.data.copy_(columns.reshape(w.shape))",
                ),
                "weight.untyped_storage().resize_(0)",
                body(
                    "output.grad_fn.register_prehook(lambda _: unshard(block))",
                    "reshard(block.up), reshard(block.down)",
                ),
            ],
        ),
        (
            "split_loss",
            [
                body(
                    "top = logits.detach().amax(1)",
                    "dist.all_reduce(top, dist.ReduceOp.MAX)",
                    "log_sum = g.apply((logits - top[:, None]).exp().sum(1)).log() + top",
                    "is_mine, rows = locate(labels)",
                    "chosen = g.apply(logits.gather(1, rows[:, None])[:, 0] * is_mine)",
                    "return (log_sum - chosen).mean()",
                )
            ],
        ),
    ],
    ids=["a flat buffer", "another order", "one all-gather for a block", "a log-sum-exp"],
)
def test_another_right_answer_passes(name, edits, mark):
    assert mark(name, *(text for new in edits for text in (STUB, new))) == ""


def test_a_ring_may_save_its_last_hop(mark):
    edits = ["out, log_sum = torch", "own = k, v\n        out, log_sum = torch"]
    edits += ["k, v = pass_on(k, v)\n", "k, v = pass_on(k, v) if hop < N - 1 else own\n"]
    assert mark("ring_attention", *edits, solved=True) == ""


REDUCE_SCATTER = "dist.reduce_scatter(mean, list(weight.grad.chunk(N)), dist.ReduceOp.AVG)"
CUT = "dist.all_reduce(weight.grad, dist.ReduceOp.AVG); mean.copy_(weight.grad.chunk(N)[rank])"


@pytest.mark.parametrize(
    ("name", "old", "new", "words"),
    [
        ("zero1", REDUCE_SCATTER, CUT, "by all-reduce.*doesn't allow that collective"),
        ("zero2", "weight.grad = None", "weight.grad.zero_()", "full tensor outlives backward"),
        (
            "zero3",
            "        reshard(weight)\n    # The",
            "        pass\n    # The",
            "freed too late",
        ),
        ("tensor_parallel", "sum_over_ranks(gradient)", "gradient", "DIFFERENT.*expected.*got"),
        ("zero1", "shard.grad = mean", "pass", "nothing has set `.grad`"),
        ("zero1", "shard = shards[weight]", "shard = shards[weight", r"Line \d+ .*SyntaxError"),
        ("zero2", "shard = shards[weight]", "shard = shards[1 / (rank - 2) and weight]", "ZeroDiv"),
        ("zero1", "shard.grad = mean", "import ctypes; ctypes.string_at(0)", "string_at.*crashed"),
        ("zero1", "shard.grad = mean", "while True: pass", "while True.*a loop that never ends"),
        ("zero1", "shard.grad = mean", "rank or dist.barrier()", "out of step"),
        (
            "zero3",
            "output.register_hook(",
            "(",
            "used while its memory was freed",
        ),
        ("split_loss", "amax(dim=1)", "max().repeat(96)", "subtracts its own largest logit"),
        (
            "loss_scale",
            "dist.reduce_scatter(mean, list(weight.grad.float().chunk(N)), dist.ReduceOp.AVG)",
            "dist.reduce_scatter(half := mean.to(dtype), list((weight.grad / N).chunk(N))); "
            "mean = half.float()",
            "wrong number of bits",
        ),
        ("does_it_fit", "room >= 0", "room > 0", r"5e\+09.*expected  1\n    got       None"),
        ("all_reduce_bytes", "2 * 4 *", "4 *", "expected.*got.*0.5 times the right one"),
        ("does_it_fit", "math.ceil", "math.floor", r"does_it_fit\(.*expected  1\n    got       0"),
        ("step_traffic", "return within,", "return", r"expected  \(.*got"),
    ],
)
def test_a_failure_teaches(name, old, new, words, mark):
    verdict = mark(name, old, new, solved=True)
    assert re.search(words, verdict, re.S), verdict
    assert verdict.count("Line ") <= 1


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("common.check(", "print("),
        ("meter.check_sent(", "False and meter.check_sent("),
        ("meter.steps()", "range(3)"),
        ("8 + 8 / N", "99"),
        ("import common\n", "raise SystemExit\n"),
    ],
)
def test_a_file_without_its_checks_does_not_pass(old, new, mark):
    assert "is gone, was changed or didn't run" in mark("zero1", old, new, solved=True)


def test_nothing_in_a_bug_hunt_gives_the_place_away():
    for name in SYMPTOMS:
        fresh, solved = (practice.text_of(EXERCISES[name], one) for one in (False, True))
        assert fresh != solved and "Try:" not in fresh
        assert not re.search(r"#.*\b(bug|fault|fix|todo)\b", fresh, re.IGNORECASE)


def test_the_commands_from_another_folder(tmp_path):
    def command(*words, ok=True):
        return run("python", ROOT / "lessons" / "practice.py", *words, cwd=tmp_path, ok=ok)

    listed = json.loads(command("list", "--json")[0])
    assert [one["name"] for one in listed] == list(EXERCISES)
    assert command("hint", "zero1")[0].startswith("Both collectives")
    command("start", "zero1", "my work", "--solution")
    file = tmp_path / "my work" / "zero1.py"
    as_on_windows = file.read_text().replace("\n", "\r\n").encode("utf-8-sig")
    file.write_bytes(as_on_windows)
    assert "exists already" in command("start", "zero1", "my work", ok=False)[1]
    assert file.read_bytes() == as_on_windows
    assert command("check", "my work/zero1.py")[0].endswith("RIGHT: zero1 is solved.\n")
    command("start", "tp_traffic", ".")
    assert "NOT YET" in command("check", "tp_traffic.py", ok=False)[0]
    for words in (["start", "zero4", "."], ["check", "zero2.py"], ["check", "notes.txt"]):
        assert re.fullmatch(r"error: .*\n", command(*words, ok=False)[1])


def test_every_lesson_has_exercises_and_the_reading_path_names_them():
    page = (ROOT / "docs" / "reading-path.md").read_text()
    named = dict(re.findall(r"### (\d+)\. .*?\*\*Exercises?:\*\* (.*?)\.\n", page, re.S))
    for path in (ROOT / "lessons").glob("[0-9]*.py"):
        number = int(path.name[:2])
        names = [f"`{name}`" for name, one in EXERCISES.items() if one.lesson == number]
        assert names and named[str(number)] == ", ".join(names)
    assert f"{len(EXERCISES)} exercises" in (ROOT / "README.md").read_text()
    assert marking.PATIENCE < marking.SILENCE <= 20
