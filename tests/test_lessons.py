"""Every lesson runs, and fails after any change that spoils its answer or its point."""

import ast
import functools
import importlib
import re
import shutil
import sys
import time

import pytest
import torch
from launch import ROOT, run, run_script

import cost
from model import Block, ModelConfig

pytestmark = pytest.mark.lessons

FOLDER = ROOT / "lessons"
LESSONS = sorted(path.stem for path in FOLDER.glob("[0-9]*.py"))

# Lines of output, worked out from each lesson's formulas. They show that its checks do run.
PROMISED = {
    "01_collectives": ["rank 2   [3333]", "rank 1   [2, 20, 200, 2000]", "by all-reduce: 48,"],
    "02_host_and_device": ["ideal ms: 50,", "ideal ms: 30,"],
    "03_ddp": ["weights 4 + gradients 4 + Adam 8 = 16", "overlap a matmul: 7,"],
    # 48 hops of 10 microseconds, or 6, and then 55,296 bytes at 10,000 a microsecond.
    "04_ring": [
        "sends: 48,",
        "sends: 6,",
        "by send: 55,296,",
        "microseconds: 485.5,",
        "microseconds: 65.53,",
    ],
    # For each of 4 tokens: 4 x (48 + 48) floats in the blocks, 3 x 24 between, and 24 for the loss.
    "05_accumulation": ["activations: 7,680,", "by all-reduce: 331,776,", "by all-reduce: 55,296,"],
    "06_zero1": [
        "weights 4 + gradients 4 + Adam 2 = 10",
        "ideal bytes sent by reduce-scatter: 27,648,",
    ],
    "07_zero2": ["weights 4 + gradients 1 + Adam 2 = 7", "at the peak: 7.5,"],
    "08_zero3": ["weights 1 + gradients 1 + Adam 2 = 4", "by all-gather: 110,592,"],
    "09_hsdp": ["weights 2 + gradients 2 + Adam 4 = 8", "over replicas: 18,432,"],
    "10_clipping": ["all ranks: 2,", "all ranks: 1,", "all ranks: 1.41,", "number: 0,"],
    "11_dtensor": [
        "rank 1   [0.0, 2.0]",
        "collectives: all-gather over shard,",
        "collectives: none,",
        "norm().item(): [2.236 | 4.472 | 2.236 | 4.472] by rank",
    ],
    # Plain: 4 blocks x 96 tokens x 168 floats. Recompute: 24 floats, and the generator's 5 kB.
    "12_recompute": ["plain: 258 kB", "with recompute: 57 kB", "and token: 8,"],
    "13_wrapping": ["at the peak: 4,", "at the peak: 1,", "of shape [576]", "DTensor of shape"],
    "14_resharding": ["in a file: 3,", "of 4: [2 | 2 | 2 | 0] by rank,", "on 3 ranks: equal"],
    "15_bridge": ["step 4  loss", "micro-batches run: 4,", "at the update: 4,"],
    "16_tensor": ["weights 1 + gradients 1 + Adam 2 = 4", "by all-reduce: 96,768,"],
    "17_activations": ["x, middle: 6,", "attended: 6,", "product: 64,", "product: 16,"],
    "18_experts": ["bytes held: 38,400,"],
    "19_pipeline": [
        "rank 0   FFFFFFFF......BBBBBBBB",
        "rank 0   FFFF...BFBFBFBFB.B.B.B",
        "rank 3   ...FBFBFBFBFBFBFBFB...",
        "are held: [4 | 3 | 2 | 1] by rank,",
    ],
    "20_ring_attention": ["activations: 16,224,", "by send: 55,296,"],
    "21_sync_control": ["over replicas: 55,296,", "at the peak: 2.5,", "at the peak: 4,"],
    "22_premul_sum": ["with no patch: fails", "handled: 0,", "handled: 12,"],
    "23_mixed_precision": ["in bf16: 256,", "weights 3 + gradients 2 + Adam 2 = 7"],
    "24_vocabulary": ["largest tensor: 18,432,"],
    "25_muon": ["in percent: 55.", "weights 4 + gradients 4 + Muon 1 = 9"],
    "26_all_together": ["per parameter: 4,", "over dp: 9,216,"],
    # With 24 tokens, f is 11.52 ms, g is 25.04 and a is 48.08. So 4 (3f + a), and then 6f + 4a.
    "27_time": ["ideal ms: 330.6,", "ideal ms: 261.4,", "BANDWIDTH = 48"],
}

ALL_REDUCE_AND_CUT = (
    "dist.all_reduce(weight.grad, dist.ReduceOp.AVG); mean.copy_(weight.grad.chunk(N)[rank])"
)
REDUCE_SCATTER = "dist.reduce_scatter(mean, list(weight.grad.chunk(N)), dist.ReduceOp.AVG)"
HOOK_OF_DDP = "in_flight.append(dist.all_reduce(weight.grad, op=dist.ReduceOp.AVG, async_op=True))"
MY_TOKENS = "(tensor.chunk(N)[rank] for tensor in common.batch(step))"

# Edits that keep the gradients right but lose the point: the lesson, the claim that must then
# fail, and pairs of an old and a new text.
POINTLESS = [
    (
        "01",
        "by reduce-scatter",
        "dist.reduce_scatter(piece, list(mine.chunk(N)))",
        "piece += summed[rank]",
    ),
    ("02", "waiting later", "compute()  # the all-reduce is", "finish(); finish = compute  #"),
    ("03", "overlap a matmul", HOOK_OF_DDP, "dist.all_reduce(weight.grad, op=dist.ReduceOp.AVG)"),
    ("03", "overlap a matmul", HOOK_OF_DDP, f"{HOOK_OF_DDP}; in_flight.pop().wait()"),
    ("03", "FLOPs", "(inputs.chunk(N)[rank]), labels.chunk(N)[rank]", "(inputs), labels"),
    ("04", "sends", "    ring_all_reduce(bucket)", "    dist.all_reduce(bucket)"),
    (
        "04",
        "microseconds",
        "    ring_all_reduce(bucket)",
        "    [*map(ring_all_reduce, bucket.chunk(2))]",
    ),
    ("05", "activations", "inputs.split(SEQ), labels.split(SEQ)", "[inputs], [labels]"),
    ("05", "by all-reduce", "is_syncing = False", "pass"),
    ("06", "by reduce-scatter", REDUCE_SCATTER, ALL_REDUCE_AND_CUT),
    ("06", "FLOPs", MY_TOKENS, "common.batch(step)"),
    ("07", "after backward", "weight.grad = None", "weight.grad.zero_()"),
    ("07", "other tensors", "weight.grad = None", "weight.kept, weight.grad = weight.grad, None"),
    (
        "07",
        "other tensors",
        "weight.grad = None",
        "weight.kept, weight.grad = weight.grad + 0, None",
    ),
    (
        "07",
        "after backward",
        "weight.register_post_accumulate_grad_hook(reduce_scatter_gradient)",
        "pass",
        "(loss / 2).backward()",
        "(loss / 2).backward(); [*map(reduce_scatter_gradient, model.parameters())]",
    ),
    ("08", "after backward", "weight.untyped_storage().resize_(0)", "pass"),
    (
        "08",
        "at the peak",
        "        reshard(weight)\n    # The output",
        "        pass\n    # The output",
    ),
    ("08", "after backward", "[rank].clone()", "[rank].repeat(N, 1)[: len(weight) // N]"),
    (
        "09",
        "over replicas",
        "    shard.grad = mean if",
        "    dist.all_reduce(mean, dist.ReduceOp.AVG, between_replicas)\n    shard.grad = mean if",
    ),
    (
        "10",
        "of a single number",
        "norm = global_norm(shards, group)",
        "norm = math.hypot(*(global_norm([shard], group) for shard in shards))",
    ),
    ("10", "of a single number", "if dist.get_world_size(group) > 1:", "if True:"),
    ("11", "collectives", "(placements=[Partial(), Shard(0)])", "(placements=[Replicate()] * 2)"),
    ("12", "after forward", "Recompute.apply(block, x)", "block(x)"),
    ("12", "in backward", "for block in model:", "for block in [model]:"),
    ("13", "at the peak", "if units == 4:", "if False:"),
    ("14", "in a file", "shard.clone(),", "shard,"),
    (
        "14",
        "files opened",
        "    files = {",
        '    everything = [torch.load(file) for file in folder.glob("*.pt")]\n    files = {',
    ),
    (
        "15",
        "while building",
        "    model, materialize = device",
        "    whole = Transformer(SHAPE)\n    model, materialize = device",
    ),
    ("15", "no recompute", 'parallel.apply_recompute(model, "full")', "pass"),
    ("15", "at the update", "meshes(where.type)", "meshes(where.type, replicas=2)"),
    ("15", "micro-batches run", "(batch, MICRO_BATCH_SIZE)", "(batch)"),
    ("15", "FLOPs", "accumulate.split_batch(batch, MICRO_BATCH_SIZE)", "[batch, batch]"),
    ("15", "micro-batches run", "latest = checkpoint.find_latest(folder)", "latest = None"),
    ("16", "by all-reduce", "g.apply(hidden @ down)", "g.apply(hidden @ down) + 0 * g.apply(x)"),
    ("16", "after backward", "shard.clone() for shard", "shard for shard"),
    (
        "17",
        "x, middle",
        'middle = x + g.apply(attended @ w["out"])',
        'middle = (x + g.apply(attended @ w["out"])).repeat(sp, 1)[: len(x)]',
    ),
    (
        "17",
        "all the rest",
        "F.scaled_dot_product_attention(q, k, v, is_causal=True)",
        "(q @ k.mT / 3**0.5 + torch.full((96, 96), -torch.inf).triu(1)).softmax(-1) @ v",
    ),
    ("18", "bytes held", "model.experts = torch.nn.ModuleList([expert])", "pass"),
    (
        "19",
        "activations are held",
        '"F" * ahead + "FB" * (M - ahead) + "B" * ahead',
        '"F" * M + "B" * M',
    ),
    ("19", "idle ticks", '"GPipe": "F" * M + "B" * M', '"GPipe": "FB" * M'),
    ("20", "activations", "k, v = pass_on(k, v)", "k, v = vars(ctx)[hop] = pass_on(k, v)"),
    (
        "20",
        "huge scores",
        "scores.logsumexp(dim=1, keepdim=True)",
        "scores.exp().sum(dim=1, keepdim=True).log()",
    ),
    ("21", "over shards", 'if mode == "last" and not is_last:', "if False:"),
    (
        "22",
        "PREMUL_SUM\\(1/96\\)",
        "return original(output, input * factor, op=dist.ReduceOp.SUM, **options)",
        "original(output, input, op=dist.ReduceOp.SUM, **options); output *= factor; return",
    ),
    (
        "23",
        "by reduce-scatter",
        "torch.empty_like(master)",
        "torch.empty_like(master).to(dtype)",
        "weight.grad.float()",
        "(weight.grad / N)",
        "dist.ReduceOp.AVG",
        "dist.ReduceOp.SUM",
        "mean / scale",
        "mean.float() / scale",
    ),
    ("23", "the loss scale", "torch.float16, 5_600_000", "torch.float16, 1"),
    ("23", "the loss scale", "labels) * scale)", "labels))", "mean / scale", "mean"),
    ("23", "master weights", "master.to(dtype))\n", "master.copy_(master.to(dtype)).to(dtype))\n"),
    (
        "24",
        "largest tensor",
        "    largest = logits",
        "    edges = (rank * ROWS, (N - 1 - rank) * ROWS)\n"
        "    whole = g.apply(torch.nn.functional.pad(logits, edges))\n"
        "    return torch.nn.functional.cross_entropy(whole, labels)\n    largest = logits",
    ),
    ("24", "from -1000 to 1000", "logits = logits - largest[:, None]", "pass"),
    ("25", "orthogonalized", "optimizer.step()", "optimizer.step(); [*map(orthogonalize, owners)]"),
    ("25", "by reduce", "dist.reduce(weight.grad, dst=owner)", "dist.all_reduce(weight.grad)"),
    ("26", "within a tp pair", "view(PP, DP, TP)", "view(TP, DP, PP).permute(2, 1, 0)"),
    (
        "26",
        "FLOPs|hidden",
        "tensor.chunk(DP)[replica].chunk(M)",
        "tensor.chunk(M)",
        "common.TOKENS // DP // M",
        "common.TOKENS // M",
    ),
    ("27", "DDP, overlapped", "if not overlap:\n            in_", "if True:\n            in_"),
]


def parts(lesson):
    """The lesson's code, and its closing comment as one line."""
    code, marker, closing = (FOLDER / f"{lesson}.py").read_text().partition("# The real version")
    return code, (marker + closing).replace("\n# ", " ")


def ranks_of(lesson):
    """As in the command at its top."""
    return int(re.search(r"--nproc-per-node (\d+)", parts(lesson)[0])[1])


def passes(ranks, path):
    codes, out = run_script(ranks, path)
    assert codes == [0] * ranks, out
    assert "equal to one process" in out.splitlines()[-1] and "Warning" not in out, out
    return out


def fails(lesson, folder, *edits):
    """Runs the lesson with each old text in `edits` replaced by the new one after it."""
    code, _ = parts(lesson)
    for old, new in zip(edits[::2], edits[1::2], strict=True):
        assert old in code, old
        code = code.replace(old, new)
    shutil.copytree(FOLDER, folder, dirs_exist_ok=True)
    (folder / "changed.py").write_text(code)
    codes, out = run_script(ranks_of(lesson), folder / "changed.py")
    assert set(codes) == {1} and "Traceback" not in out, out
    return out


@pytest.mark.parametrize("lesson", LESSONS)
def test_a_lesson_on_the_ranks_that_it_names(lesson):
    out = passes(ranks_of(lesson), FOLDER / f"{lesson}.py")
    for line in PROMISED[lesson]:
        assert line in out


# Lessons 5 and 27 run on two ranks in tests of their own, below. Lesson 11 takes only four.
@pytest.mark.parametrize("lesson", [one for one in LESSONS if one[:2] not in ("05", "11", "27")])
def test_a_lesson_on_another_number_of_ranks(lesson):
    passes({"09": 6, "21": 8, "26": 4, "10": 6}.get(lesson[:2], 2), FOLDER / f"{lesson}.py")


NO_CAUSE = r"They are off by [\d.]+%, by no constant factor\."
A_SUM = r"Each is 4\.0 times too large.* Likely cause: a sum where a mean belongs\."


def tokens_count(*stretches):
    return "".join(rf"\s+tokens {tokens} +{count}" for tokens, count in stretches)


# How the output ends, after each lesson's "Try".
DIAGNOSES = dict.fromkeys(
    ["01", "04", "06", "12", "14", "15", "16", "19", "20", "24"], NO_CAUSE
) | {
    "02": "waiting later: .* ideal ms: 50, BUT EXPECTED 30",
    "03": A_SUM,
    # The ranks have 6, 18, 21 and 15 of the 60 real tokens, and each supposes that it has 15.
    "05": tokens_count(("0 to 23", 2.5), ("24 to 47", 0.8), ("48 to 71", 0.7), ("72 to 95", 1.0)),
    "07": tokens_count(("60 to 71", 1.0), ("72 to 83", 0.0), ("84 to 95", 1.0)),
    "08": "the sum of all the steps' gradients.* only the tensors that it was given.",
    "09": "a collective's group has ranks that hold different shards.",
    "10": r"Each is 0\.5 times the right one\.",
    "11": r"Each is 0\.7\d* times the right one\.",
    "13": "full weights per parameter, at the peak: 4, BUT EXPECTED 4/units = 1",
    "17": "each still has its own part. Is it never reduced, .*",
    "18": A_SUM,
    "21": "AR for each weight: 3, BUT EXPECTED 1",
    "22": r"Each is 96 times the right one\.",
    "23": "out of step: .* one rank skipped a collective(?s:.*)",
    "25": r"Muon 4 = 12, BUT EXPECTED 8 \+ 4/N = 9",
    "26": r"4\.0 times too small.* it is divided by an extra 4\.",
    "27": r"ZeRO-3, overlapped: .* ideal ms: 438\.7, BUT EXPECTED 312",
}


@pytest.mark.parametrize("lesson", LESSONS)
def test_the_change_to_try_fails_with_a_true_diagnosis(lesson, tmp_path):
    code, closing = parts(lesson)
    old, new = re.search(r"Try: replace `(.+?)` with `(.+?)`", closing).groups()
    assert code.count(old) == 1
    out = fails(lesson, tmp_path, old, new)
    keeps_the_gradients = lesson[:2] in ("02", "13", "21", "23", "25", "27")
    assert ("DIFFERENT from one process" in out) != keeps_the_gradients, out
    # The pattern must reach the end of the output, so that no wrong cause can follow it.
    assert re.search(rf"{DIAGNOSES[lesson[:2]]}\Z", out.rstrip()), out


@pytest.mark.parametrize("case", POINTLESS, ids=lambda case: f"{case[0]} {case[1]}")
def test_right_gradients_without_the_point_fail(case, tmp_path):
    number, claim, *edits = case
    out = fails(LESSONS[int(number) - 1], tmp_path, *edits)
    assert "equal to one process" in out and "DIFFERENT" not in out, out
    assert re.search(f"({claim}).* BUT EXPECTED ", out), out
    assert out.splitlines()[-1].startswith("FAILED, as a claim is not true")


def test_every_lesson_has_such_an_edit():
    assert {number for number, *_ in POINTLESS} == {lesson[:2] for lesson in LESSONS}


def test_a_wrong_gradient_gets_a_likely_cause(tmp_path):
    out = fails("06_zero1", tmp_path, "dist.ReduceOp.AVG", "dist.ReduceOp.SUM")
    assert re.search("DIFFERENT.*4.0 times too large.*a sum where a mean belongs", out, re.S), out


def test_an_all_reduce_that_nothing_waits_for_fails_every_time(tmp_path):
    out = fails("03_ddp", tmp_path, "in_flight.pop().wait()", "in_flight.pop()")
    assert "not waited for at the update: 8, BUT EXPECTED 0" in out


@pytest.mark.parametrize(
    ("lesson", "call", "sentence"),
    [
        ("06_zero1", "all_gather_weight(weight)", "out of step: .* line .* of changed.py"),
        ("09_hsdp", "dist.all_reduce(shard.grad,", "has waited 4 seconds"),  # in a group of two
        ("19_pipeline", "send(x.grad, rank - 1)", "has waited 4 seconds"),
    ],
)
def test_a_call_that_one_rank_skips_ends_with_a_sentence(lesson, call, sentence, tmp_path):
    start = time.monotonic()
    impatient = ("rank, N = common", "common.watchdog.PATIENCE = 4\nrank, N = common")
    out = fails(lesson, tmp_path, call, f"rank == 1 or {call}", *impatient)
    [line] = [line for line in out.splitlines() if "usually means" in line]
    assert re.search(f"{sentence}.* one rank skipped a collective", line)
    assert time.monotonic() - start < 120  # a deadline, and no measure of speed


def test_the_lesson_on_time_passes_on_a_busy_machine(tmp_path):
    shutil.copytree(FOLDER, tmp_path, dirs_exist_ok=True)
    clocks = (FOLDER / "support/clocks.py").read_text()
    late = "time.sleep(0.02 * dist.get_rank() + 0.01 + max(0,"
    (tmp_path / "support/clocks.py").write_text(clocks.replace("time.sleep(max(0,", late))
    out = passes(2, tmp_path / "27_time.py")
    assert min(map(int, re.findall(r"\(\+(\d+)%\)", out))) >= 10  # the wall clock is far off


def test_the_bridge_is_a_script_to_start_from(tmp_path):
    """Beside copies of its six files, with no lessons/, it trains and resumes on other ranks."""
    code, _ = parts("15_bridge")
    assert (FOLDER / "15_bridge.py").read_text().count("\n") < 100
    for name in ("accumulate", "checkpoint", "data", "device", "model", "parallel"):
        shutil.copy(ROOT / f"{name}.py", tmp_path)
    (tmp_path / "mine.py").write_text(code.partition("else:  # in a script of your own")[0])
    first, _ = run("torchrun", "--nproc-per-node", 2, "mine.py", 2, "out", cwd=tmp_path)
    second, _ = run("python", "mine.py", 3, "out", cwd=tmp_path)
    steps = [re.findall(r"step (\d)  loss", out) for out in (first, second)]
    assert steps == [["1", "2"], ["3"]]


def test_the_8b_model_that_is_worked_by_hand_agrees_with_cost_py():
    rows = re.findall(
        r"= +([\d,]+) +(\d+) GB +(\d+) GB", (FOLDER / "17_activations.py").read_text()
    )
    shape = cost.Shape(32, 4096, 14336, 32, 8, vocab_size=128256, seq_len=8192)
    layouts = [
        cost.Layout(8, 8),
        cost.Layout(8, 8, recompute="full"),
        cost.Layout(8, 1, tp=8, sequence_parallel=False),
        cost.Layout(8, 1, tp=8),
    ]
    for (numbers, activations, total), layout in zip(rows, layouts, strict=True):
        by_hand = int(numbers.replace(",", "")) * 2 * 8192 * 32 / 1e9
        state = sum(cost.state_of(shape, layout).values()) / 1e9
        assert (round(by_hand), round(by_hand + state)) == (int(activations), int(total))
        memory = cost.estimate(shape, layout, cost.CLUSTERS["h100"]).memory
        if layout.recompute == "none":  # otherwise its peak comes later, with the gradients
            assert by_hand == pytest.approx(memory["activations"] / 1e9, rel=0.1)


@pytest.mark.parametrize(("dtype", "percent"), [(torch.float32, 11), (torch.bfloat16, 33)])
def test_the_real_block_saves_as_much_more_as_lesson_17_says(dtype, percent):
    config, saved = ModelConfig(), {}
    block = Block(config).to(dtype)
    weights = {weight.untyped_storage() for weight in block.parameters()}
    x = torch.randn(8, 64, config.dim, dtype=dtype, requires_grad=True)

    def note(tensor):
        saved[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        block(x)
    by_the_formula = 8 * 64 * (8 * config.dim + 4 * config.hidden) * x.itemsize
    ratio = sum(size for storage, size in saved.items() if storage not in weights) / by_the_formula
    assert 100 * (ratio - 1) == pytest.approx(percent, abs=1)
    assert f"{percent}% more" in parts("17_activations")[1]


def test_a_mean_of_means_is_far_off():
    out = passes(2, FOLDER / "05_accumulation.py")
    assert int(re.search(r"mean of means: off by (\d+)%", out)[1]) > 10


def test_an_expert_with_no_tokens(tmp_path):
    router = "self.router = nn.Linear(WIDTH, experts, bias=False)"
    shun_expert_0 = "self.router.register_forward_hook(lambda m, x, y: y - 50 * torch.eye(4)[0])"
    shutil.copytree(FOLDER, tmp_path, dirs_exist_ok=True)
    common = (
        (FOLDER / "support/common.py").read_text().replace(router, f"{router}; {shun_expert_0}")
    )
    (tmp_path / "support/common.py").write_text(common)
    assert "rank 0   [0, 0, 0, 0]" in passes(4, tmp_path / "18_experts.py")


@pytest.mark.parametrize(
    ("lesson", "ranks"),
    [
        ("06_zero1", 5),
        ("09_hsdp", 2),
        ("11_dtensor", 2),
        ("19_pipeline", 3),
        ("20_ring_attention", 1),
        ("26_all_together", 2),
    ],
)
def test_a_rank_count_that_cannot_work_gets_one_sentence(lesson, ranks):
    codes, out = run_script(ranks, FOLDER / f"{lesson}.py")
    (sentence,) = [line for line in out.splitlines() if not line.startswith("[Gloo]")]
    assert codes == [1] * ranks and sentence.startswith(f"This lesson can't run on N = {ranks} ")


def test_under_torchrun_and_without_it():
    out, _ = run("torchrun", "--nproc-per-node", 2, "lessons/06_zero1.py")
    assert out.count("weights 4 + gradients 4 + Adam 4 = 12") == 1
    _, errors = run("torchrun", "--nproc-per-node", 1, "lessons/09_hsdp.py", ok=False)
    assert "so try 4" in "".join(errors.splitlines()[-3:])  # not lost above torchrun's traceback
    _, errors = run("python", "lessons/03_ddp.py", ok=False)
    assert errors == "Start this lesson with: torchrun --nproc-per-node 4 lessons/03_ddp.py\n"


@pytest.mark.parametrize("lesson", LESSONS)
def test_a_lesson_stands_on_raw_collectives_and_points_to_real_names(lesson):
    code, closing = parts(lesson)
    nodes = list(ast.walk(ast.parse(code)))
    imports = {a.name for node in nodes if isinstance(node, ast.Import) for a in node.names}
    imports |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    allowed = {"support", "torch", "torch.distributed", "torch.nn.functional"}
    if lesson == "15_bridge":  # its point is the library files
        allowed |= {"accumulate", "checkpoint", "data", "device", "model", "parallel"}
    if lesson[:2] in ("11", "13", "21", "22"):  # these are about torch's own DTensor and FSDP
        allowed |= {f"torch.distributed.{name}" for name in ("device_mesh", "fsdp", "tensor")}
    assert {one for one in imports if one.split(".")[0] not in sys.stdlib_module_names} <= allowed
    for module, path in re.findall(r"`(\w+)\.([\w.]+)`", closing):
        if (ROOT / f"{module}.py").exists():
            functools.reduce(getattr, path.split("."), importlib.import_module(module))
