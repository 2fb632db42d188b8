"""Every exercise fails for its own reason until it is solved, and a failure teaches."""

import json
import re
import subprocess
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
    "padded_data": "DIFFERENT .* tokens 0 to 23 +2.5",
    "memory_grows": "other tensors .* BUT EXPECTED .* still refers to a tensor",
    "second_machine": "2.0 times too large",
    "with_dropout": "DIFFERENT .* by no constant factor",
    "no_specialists": "DIFFERENT .*bytes sent by all-reduce",
    "stuck": "at line .* of stuck.py has waited 12 seconds",
    "flat_loss": "DIFFERENT from one process",
    "full_disk": "in a file: 6, BUT EXPECTED at most 12/N = 3",
    "second_step": "DIFFERENT from one process",
    "after_a_restart": "DIFFERENT from one process",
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
    elif name == "capstone":
        assert re.search("memory.*: 51.* BUT EXPECTED", verdict) and "DIFFERENT" not in verdict
    else:
        assert re.search(rf"Line \d+ of {name}.py:\n +{re.escape(STUB)}\nNotImpl", verdict), verdict


def test_no_other_program_can_take_the_port_on_which_the_ranks_meet(mark):
    start = "rank, N = common.start()"
    take_the_port = (
        "import contextlib, os, socket\n"
        "with contextlib.suppress(OSError):\n"
        "    other = socket.create_server(('127.0.0.1', int(os.environ['MASTER_PORT'])))\n"
    )
    assert mark("ddp", start, take_the_port + start, solved=True) == ""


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
            "uneven_ring",
            [
                body(
                    "padded = torch.zeros(N, math.ceil(tensor.numel() / N))",
                    "padded.view(-1)[: tensor.numel()] = tensor.flatten()",
                    "for hop in range(2 * (N - 1)):",
                    "    arriving = torch.empty_like(padded[0])",
                    "    receiving = dist.irecv(arriving, (rank - 1) % N)",
                    "    dist.send(padded[(rank - hop) % N], (rank + 1) % N)",
                    "    receiving.wait()",
                    "    mine = padded[(rank - hop - 1) % N]",
                    "    mine.add_(arriving) if hop < N - 1 else mine.copy_(arriving)",
                    "tensor.view(-1).copy_(padded.view(-1)[: tensor.numel()])",
                )
            ],
        ),
        (
            "tree_broadcast",
            [
                body(
                    "me = (rank - source) % N",
                    "if me:",
                    "    dist.recv(tensor)",
                    "for child in {0: [1, 2, 4], 1: [3, 5], 2: [6]}.get(me, []):",
                    "    dist.isend(tensor, (child + source) % N).wait()",
                )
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
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_right_answer_passes(name, edits, mark):
    assert mark(name, *(text for new in edits for text in (STUB, new))) == ""


def test_a_ring_may_save_its_last_hop(mark):
    edits = ["out, log_sum = torch", "own = k, v\n        out, log_sum = torch"]
    edits += ["k, v = pass_on(k, v)\n", "k, v = pass_on(k, v) if hop < N - 1 else own\n"]
    assert mark("ring_attention", *edits, solved=True) == ""


REDUCE_SCATTER = "dist.reduce_scatter(mean, list(weight.grad.chunk(N)), dist.ReduceOp.AVG)"
HOOK = "in_flight.append(dist.all_reduce(weight.grad, op=dist.ReduceOp.AVG, async_op=True))"
MY_ROWS = "mean = weight.grad.chunk(N)[rank].clone()"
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
        (
            "overlap",
            HOOK,
            "in_flight.append(dist.all_reduce(weight.grad / N, async_op=True))",
            r"gradient of model\[0\].up.*4 ranks that hold it differ.*a temporary copy",
        ),
        (
            "overlap",
            HOOK,
            "in_flight.append(dist.all_reduce(weight.grad, async_op=True)); weight.grad /= N",
            r"line \d+ of overlap.py writes to a tensor that the all-reduce of .* in flight",
        ),
        ("zero1", "AVG)", "AVG, async_op=True); mean = mean + 0", "reads a tensor that the red"),
        ("zero2", "shard.grad + mean", "mean", "No other rank .* 0 to 11 +0.0.* 12 to 23 +1.0"),
        ("zero2", "    shard.grad = mean if", f"    {MY_ROWS}; shard.grad = mean if", "23 +4.0"),
        ("ddp", ", dist.ReduceOp.AVG", "", "agree with one another.*a sum where a mean belongs"),
        ("ddp", "ReduceOp.AVG)", "ReduceOp.AVG); weight.grad /= N", "4.0 times too small"),
        ("ddp", "ReduceOp.AVG)", "ReduceOp.AVG); weight.grad *= 1.02", r"1.02 times .* one\.\n\n"),
        ("grouped_heads", "grad, group=", "grad, dist.ReduceOp.AVG, group=", "model.key.*small"),
        ("grouped_heads", "if kv_heads < N:", "if False:", "model.key.*differ.*its own part"),
        ("clip_on_a_mesh", " / copies", "", r"times the right one\.\n.*counted more than once"),
        ("clip_on_a_mesh", "shard *= ", "shard = shard * ", r"nothing wrote to them\.\n\nFor a"),
        ("clip_on_a_mesh", "if norm > max_norm", "if True", r"times the right one\.\n\nFor a"),
        ("zero1", "weight.grad = None", "pass", "sum of all the steps' .* never cleared"),
        ("zero3", " * weight.element_size()", "", "out of bounds.*takes bytes, not elements"),
        (
            "padded_data",
            "all_reduce(real_tokens)",
            "all_reduce(real_tokens, dist.ReduceOp.AVG)",
            "can't be cast.*AVG can't take integers",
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


def test_swapping_the_backwards_of_f_and_g_is_not_blamed_on_a_missing_mean(mark):
    edits = ["return sum_over_ranks(gradient)", "return gradient"]
    edits += ["return gradient  # after g", "return sum_over_ranks(gradient)  #"]
    verdict = mark("tensor_parallel", *edits, solved=True)
    assert "adds up a tensor's equal copies" in verdict and "a mean" not in verdict


def method(*lines):
    return "\n        ".join(lines)


SAVE = "ctx.save_for_backward(q, k, v, out, log_sum); return out"
LAZY_RING = ("out, log_sum = torch.zeros_like(q)", "        out, log_sum = torch.zeros_like(q)")


def ring(*lines):
    """An edit of the solution, which puts these lines before its own."""
    return [LAZY_RING[0], method(*lines, SAVE) + "\n" + LAZY_RING[1]]


# What a clever but lazy student would write: each gives the right gradients, on the main input.
# The exercise, the claim that turns it down, and edits of the solution.
LAZY = [
    ("start_and_finish", "waiting later", "async_op=True)\n", "async_op=True); work.wait()\n"),
    ("placements", "all-gather over shard", "norm().full_tensor().item()\n",
     "full_tensor().norm()\n"),
    ("placements", "all-reduce over replicas, then", "[Partial(), Shard(0)]",
     "[Replicate(), Partial()]"),
    ("ddp", "by all-gather", "dist.all_reduce(weight.grad, dist.ReduceOp.AVG)",
     "dist.all_gather(list(every := torch.empty(N, *weight.shape)), weight.grad); "
     "weight.grad = every.mean(0)"),
    ("overlap", "overlap a matmul", HOOK, f"{HOOK}; in_flight.pop().wait()"),
    ("uneven_ring", "largest send", "    pieces = tensor",
     "    " + body("leaving = tensor.clone()", "for _ in range(N - 1):",
     "    sending = dist.isend(leaving, (rank + 1) % N)",
     "    dist.recv(leaving := tensor.clone(), (rank - 1) % N); sending.wait(); tensor += leaving",
     "return", "pieces = tensor")),
    ("uneven_ring", "anything but send", "    pieces = tensor",
     "    if tensor.numel() == 1: return dist.all_reduce(tensor)\n    pieces = tensor"),
    ("tree_broadcast", "latencies", "    have_it = 1",
     "    " + body("if me: return dist.recv(tensor, source)",
     "for one in [dist.isend(tensor, (rank + k) % N) for k in range(1, N)]: one.wait()",
     "return", "have_it = 1")),
    ("tree_broadcast", "latencies", "    have_it = 1",
     "    " + body("if me: dist.recv(tensor)", "for child in (2 * me + 1, 2 * me + 2):",
     "    if child < N: dist.send(tensor, (child + source) % N)", "return", "have_it = 1")),
    ("buckets", "in the largest", "if is_last or not has_room", "if is_last"),
    ("buckets", "all-reduces: 8", "if is_last or not has_room", "if True"),
    ("buckets", "overlap a matmul", "waiting.clear()", "waiting.clear(); work.wait()"),
    ("zero2", "after backward", "shard.grad = mean if",
     "mean = weight.grad.chunk(N)[rank].copy_(mean); shard.grad = mean if",
     "shard.grad + mean", "shard.grad.add_(mean)"),
    ("zero3", "by all-gather", "    output.register_hook(lambda gradient: unshard(block))",
     "    output.register_hook(lambda _: [*map(refill, block.parameters(), kept)] and None)",
     "    for weight in block.parameters():\n        reshard",
     "    kept = [weight.data.clone() for weight in block.parameters()]\n"
     "    refill = lambda w, full: (w.untyped_storage().resize_(w.nbytes), w.data.copy_(full))\n"
     "    for weight in block.parameters():\n        reshard"),
    ("clip_on_a_mesh", "of a single number", "    dist.all_reduce(squares)\n", "",
     "        squares += shard.square().sum() / copies",
     "        dist.all_reduce(one := shard.square().sum() / copies); squares += one"),
    ("recompute", "FLOPs", "output = ctx.block(x)",
     "ctx.block(x); torch.set_rng_state(rng_state); output = ctx.block(x)"),
    ("tensor_parallel", "by all-reduce", "return gradient  #",
     "return sum_over_ranks(gradient) / N  #"),
    ("grouped_heads", "this rank's key", "    pieces = N if",
     "    if name != 'query': return full\n    pieces = N if",
     "    attended = F",
     "    k, v = (t[:, [rank * t.size(1) // N]] for t in (k, v))\n    attended = F",
     "if kv_heads < N:", "if True:", ", group=neighbours[N // kv_heads]", ""),
    ("all_to_all", "all-to-alls", "        return arrived",
     "        dist.all_to_all_single(torch.empty(0), torch.empty(0))\n        return arrived"),
    ("ring_attention", "held in forward", *ring(
        "scores, values = [], []", "for hop in range(N):",
        "    scores.append(causal_scores(q, k, hop)); values.append(v); k, v = pass_on(k, v)",
        "log_sum = torch.cat(scores, 1).logsumexp(1, keepdim=True)",
        "out = sum((one - log_sum).exp() @ value for one, value in zip(scores, values))")),
    ("ring_attention", "huge scores", *ring(
        "out, total = 0, 0", "for hop in range(N):",
        "    exps = causal_scores(q, k, hop).exp(); total = total + exps.sum(1, keepdim=True)",
        "    out = out + exps @ v; k, v = pass_on(k, v)",
        "out, log_sum = out / total, total.log()")),
    ("ring_attention", "huge scores", *ring(
        "out, total, top = 0, 0, causal_scores(q, k, 0).amax(1, keepdim=True)",
        "for hop in range(N):",
        "    exps = (causal_scores(q, k, hop) - top).exp(); total = total + exps.sum(1, True)",
        "    out = out + exps @ v; k, v = pass_on(k, v)",
        "out, log_sum = out / total, total.log() + top")),
    ("sync_modes", "for each weight", 'if mode == "last" and not is_last', "if False"),
    ("premul_sum", r"PREMUL_SUM\(2\)", "input * factor", "input / 96"),
    ("premul_sum", "the input", "input * factor", "input.mul_(factor)"),
    ("premul_sum", "the MAX", "input, op=op", "input, op=dist.ReduceOp.SUM"),
    ("loss_scale", "the loss scale", "labels) * scale)", "labels))", "mean / scale", "mean"),
    ("load_shards", "NameError", 'int((folder / "index").read_text())', "N"),
    ("load_shards", "files opened", "    files = {",
     '    [torch.load(one, mmap=True) for one in folder.glob("*.pt")]\n    files = {'),
    ("split_loss", "far larger", "dist.ReduceOp.MAX)", "dist.ReduceOp.AVG)"),
    ("prefetch", "in flight at each", "(i, i + 1) if", "range(i, len(shards)) if"),
    ("prefetch", "full weights", "started.pop(i)", "started[i]"),
]  # fmt: skip


@pytest.mark.parametrize("case", LAZY, ids=lambda case: f"{case[0]} {case[1]}")
def test_a_lazy_answer_is_turned_down(case, mark):
    name, claim, *edits = case
    verdict = mark(name, *edits, solved=True)
    assert re.search(claim, verdict) and "DIFFERENT" not in verdict, verdict


def test_every_function_to_write_has_a_lazy_answer():
    to_write = {name for name, one in EXERCISES.items() if one.kind == "write it"}
    assert {name for name, *_ in LAZY} | {"zero1"} == to_write  # whose is in the test above


# Other layouts for the capstone. Each goes after the learner's loop, and so replaces it.

END = "# ----------------------------------------- to here"
TENSOR_PARALLEL = """
CUT = {"query": 1, "key": 1, "value": 1, "gate": 1, "up": 1, "out": 0, "down": 0}
def cut(name):
    return CUT.get(name.rpartition(".")[2])
def summed(x):
    dist.all_reduce(x := x.clone())
    return x
class f(torch.autograd.Function):
    forward, backward = staticmethod(lambda _, x: x), staticmethod(lambda _, x: summed(x))
class g(torch.autograd.Function):
    forward, backward = staticmethod(lambda _, x: summed(x)), staticmethod(lambda _, x: x)
def setup():
    global optimizer
    for name, full in initial_weights():
        mine = full if cut(name) is None else full.chunk(N, cut(name))[rank]
        weights[name] = mine.clone().requires_grad_()
    optimizer = torch.optim.Adam(weights.values())
def block(x, w):
    x = x + g.apply(attention(f.apply(F.layer_norm(x, [D], w["attention_norm"])), w))
    return x + g.apply(mlp(f.apply(F.layer_norm(x, [D], w["mlp_norm"])), w))
def step(ids, labels):
    optimizer.zero_grad()
    for some, their_labels in zip(ids.chunk(MICRO), labels.chunk(MICRO)):
        x = weights["embedding"][some]
        for index in range(BLOCKS):
            x = run(block, x, of_block(index, weights))
        (F.cross_entropy((x @ weights["head"]).transpose(1, 2), their_labels) / MICRO).backward()
    optimizer.step()
def full_gradients():
    parts = {name: common.gather(weight.grad) for name, weight in weights.items()}
    return {n: one[0] if cut(n) is None else torch.cat(one, cut(n)) for n, one in parts.items()}
"""
ZERO = """
shards = {}
def reshard(some):
    for weight in some if STAGE == 3 else []:
        weight.untyped_storage().resize_(0)
def unshard(some, stage):
    for weight in some if STAGE == stage else []:
        weight.untyped_storage().resize_(weight.nbytes)
        dist.all_gather(list(weight.data.chunk(N)), shards[weight])
def reduce_scatter(weight):
    shards[weight].grad = torch.empty_like(shards[weight])
    dist.reduce_scatter(shards[weight].grad, list(weight.grad.chunk(N)), dist.ReduceOp.AVG)
    weight.grad = None
    reshard([weight])
def setup():
    global optimizer
    for name, full in initial_weights():
        shard = full.data.chunk(N)[rank]
        weights[name], shards[full] = full.requires_grad_(), shard.clone() if STAGE == 3 else shard
        full.register_post_accumulate_grad_hook(reduce_scatter)
        reshard([full])
    optimizer = torch.optim.Adam(shards.values())
def step(ids, labels):
    optimizer.zero_grad()
    unshard([weights["embedding"], weights["head"]], 3)
    x = weights["embedding"][ids.chunk(N)[rank]]
    for w in (of_block(index, weights) for index in range(BLOCKS)):
        unshard(w.values(), 3)
        x = run(plain_block, x, w)
        reshard(w.values())
        x.register_hook(lambda _, w=w: unshard(w.values(), 3))
    F.cross_entropy((x @ weights["head"]).transpose(1, 2), labels.chunk(N)[rank]).backward()
    optimizer.step()
    unshard(weights.values(), 2)
def full_gradients():
    return {name: torch.cat(common.gather(shards[w].grad)) for name, w in weights.items()}
"""
PIPELINE = """
def setup():
    global optimizer
    mine = (f"{rank}.", *["embedding"] * (rank == 0), *["head"] * (rank == 3))
    weights.update((n, w.requires_grad_()) for n, w in initial_weights() if n.startswith(mine))
    optimizer = torch.optim.Adam(weights.values())
def receive(source):
    dist.recv(x := torch.empty(1, 48, D), source)
    return x
def step(ids, labels):
    optimizer.zero_grad()
    ids, labels, alive = list(ids.chunk(4)), list(labels.chunk(4)), []
    for action in ORDER:
        if action == "F":
            x = receive(rank - 1).requires_grad_() if rank else weights["embedding"][ids.pop(0)]
            y = plain_block(x, of_block(rank, weights))
            if rank == 3:
                y = F.cross_entropy((y @ weights["head"]).transpose(1, 2), labels.pop(0)) / 4
            else:
                dist.send(y.detach(), rank + 1)
            alive.append((x, y))
        else:
            x, y = alive.pop(0)
            y.backward(None if rank == 3 else receive(rank + 1))
            if rank:
                dist.send(x.grad, rank - 1)
    optimizer.step()
def full_gradients():
    everyones = common.gather({name: weight.grad for name, weight in weights.items()})
    return {name: one for some in everyones for name, one in some.items()}
"""
PLAIN = "run = lambda block, *args: block(*args)\n"
RECOMPUTE = "run = lambda *args: torch.utils.checkpoint.checkpoint(*args, use_reentrant=False)\n"


@pytest.mark.parametrize(
    ("code", "over"),
    [
        pytest.param(f"MICRO = 4\n{PLAIN}{TENSOR_PARALLEL}", [], id="tp, micro-batches"),
        pytest.param(f"STAGE = 2\n{RECOMPUTE}{ZERO}", [], id="zero2, recompute"),
        pytest.param(f"MICRO = 1\n{PLAIN}{TENSOR_PARALLEL}", ["memory"], id="tp"),
        pytest.param(f"MICRO = 1\n{RECOMPUTE}{TENSOR_PARALLEL}", ["traffic"], id="tp, recompute"),
        pytest.param(f"STAGE = 3\n{PLAIN}{ZERO}", ["memory"], id="zero3"),
        pytest.param(f"ORDER = 'FFFFBBBB'\n{PIPELINE}", ["memory"], id="a pipeline"),
        pytest.param(f"ORDER = 'FB' * 4\n{PIPELINE}", ["time"], id="one stage at a time"),
    ],
)
def test_the_capstone_takes_several_pairs_of_techniques_but_no_single_one(code, over, mark):
    verdict = mark("capstone", END, code + END)
    assert re.findall(r"^(\w+),.* BUT EXPECTED", verdict, re.M) == over, verdict
    assert bool(verdict) == bool(over) and "DIFFERENT" not in verdict


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("common.check(", "print("),
        ("meter.check_sent(", "False and meter.check_sent("),
        ("meter.steps()", "range(3)"),
        ("8 + 8 / N", "99"),
        ("rank, N = common", "raise SystemExit\nrank, N = common"),
    ],
)
def test_a_file_without_its_checks_does_not_pass(old, new, mark):
    assert "is gone, was changed or didn't run" in mark("zero1", old, new, solved=True)


def test_nothing_in_a_bug_hunt_gives_the_place_away():
    for name in SYMPTOMS:
        fresh, solved = (practice.text_of(EXERCISES[name], one) for one in (False, True))
        assert fresh != solved and "Try:" not in fresh and "Lesson " not in fresh.split('"""')[1]
        assert not re.search(r"#.*\b(bug|fault|fix|todo)\b", fresh, re.IGNORECASE)


def test_the_text_around_a_function_to_write_does_not_have_its_answer():
    assert "does nothing" not in practice.text_of(EXERCISES["tensor_parallel"], solved=False)
    assert "dist.all_reduce" not in practice.text_of(EXERCISES["ddp"], solved=False)


def test_a_file_runs_by_itself_and_one_rank_stops_at_a_breakpoint(tmp_path):
    path = practice.start("zero2", tmp_path, solved=True)
    pause = "    if rank == 2 and step == 0 and not vars(common).get('seen'):\n"
    pause += "        common.seen = True; breakpoint()\n    assert weight.grad is not None"
    text = path.read_text().replace("    assert weight.grad is not None", pause)
    path.write_text(
        text.replace("rank, N = common", "common.watchdog.PATIENCE = 2\nrank, N = common")
    )
    typed = (
        "p rank * 111, weight.shape\nimport time; time.sleep(4)\ncontinue\n"  # past the patience
    )
    out = subprocess.run(
        [sys.executable, path.name],
        cwd=tmp_path,
        input=typed,
        text=True,
        capture_output=True,
        timeout=120,
    )
    assert out.returncode == 0, out.stdout + out.stderr
    assert "(rank 2) (222, torch.Size([48, 24]))" in out.stdout and "equal to one" in out.stdout
    path.write_text(text)
    assert practice.check(path)  # which passes over it

    formula = practice.start("all_reduce_bytes", tmp_path, solved=True)
    assert run("python", formula, cwd=tmp_path)[0] == "56000000000.0\n"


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
        mine = [one for one in EXERCISES.values() if one.lesson == number]
        names = [f"`{one.name}`" + "*" * one.is_new for one in mine]
        assert names and named[str(number)] == ", ".join(names)
    assert f"{len(EXERCISES)} exercises" in (ROOT / "README.md").read_text()
    assert marking.PATIENCE < marking.SILENCE <= 20
