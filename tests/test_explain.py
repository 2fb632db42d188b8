import contextlib
import io
import json
import re

import pytest
import torch
from helpers import parse
from launch import CPU, ROOT, launch, run_script

import explain
import measure
import train
from chores import flags


def test_every_layout_agrees_with_one_process_and_with_its_formula():
    report = launch(4, explain.compare, CPU)[0]
    assert len(report["layouts"]) == 12
    for name, row in report["layouts"].items():
        assert row["agrees"], name
        predicted = row["predicted"] | {"sent": row["predicted"]["sent_by_backend"]}
        for key, measured in row["measured"].items():
            assert measured == pytest.approx(predicted[key], rel=0.05), (name, key)
    none, full, selective, _ = report["recompute"].values()
    assert none["saved_bytes"] > selective["saved_bytes"] > 4 * full["saved_bytes"]
    assert none["flops"] == selective["flops"] < full["flops"] < 4 / 3 * none["flops"]
    text = explain.show_compare(json.loads(json.dumps(report)))
    assert max(map(len, text.splitlines())) <= 100

    def without_noise(table):  # the error, and the measured half of "sent"
        return re.sub(r"\de-\d\d| +[\d.]+(?=/[\d.]+ +[\d.]+\n)", "", table)

    shown = re.search(r"```text\n(layout .*?)```", (ROOT / "docs/layouts.md").read_text(), re.S)[1]
    assert without_noise(shown) in without_noise(text)


def compare_a_wrong_layout():
    wrong = {"ep": 2, "experts": 2, "expert_divide_factor": 1}
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(io.StringIO()):
        patch.setattr(explain, "layouts", lambda _: {"wrong": wrong})
        try:
            explain.main(["--device", "cpu"])
        except SystemExit as stop:
            return stop.code


def test_a_layout_that_disagrees_fails_the_comparison():
    assert "disagree with one process: wrong" in launch(2, compare_a_wrong_layout)[0]


def traced(argv):
    config = parse(f"--dim 32 --layers 2 --batch-size 8 --micro-batch-size 1 {argv}".split())
    events = explain.trace(config, CPU)
    assert max(map(len, explain.show_trace(events).splitlines())) <= 100
    return " ".join(event["kind"] for event in events if event.get("size", 1e9) > 256)


def test_a_trace_shows_prefetch_and_the_deferred_all_reduce():
    plain, ahead, experts = (
        launch(4, traced, argv)[0]
        for argv in (
            "--replicas 2",
            "--forward-prefetch 1",
            "--experts 2 --ep 2 --forward-prefetch 1",
        )
    )
    assert plain.startswith("micro-batch all-gather all-gather forward all-gather forward")
    assert ahead.startswith("micro-batch all-gather all-gather all-gather forward forward")
    assert experts.startswith("micro-batch" + " all-gather" * 5 + " forward")
    assert [part.count("all-reduce") for part in plain.split("micro-batch")] == [0, 0, 3]


@pytest.mark.parametrize(
    ("argv", "expected"),
    [
        # The root's all-gather comes first. Under zero3, the last block stays unsharded.
        ("--strategy zero3", "GGG F G F F   G B R G B R B R R"),
        ("--strategy fsdp2", "GG F G F G F   GG B R G B R B R R"),
        ("--strategy fsdp2 --backward-prefetch 2", "GG F G F G F   GGG B R B R B R R"),
    ],
)
def test_each_all_gather_starts_as_early_as_its_prefetch_says(argv, expected):
    """In a step of three blocks, G is an all-gather and R a reduce-scatter."""
    letters = {"all-gather": "G", "forward": "F", "backward": "B", "reduce-scatter": "R"}
    kinds = launch(2, traced, f"--layers 3 --batch-size 2 {argv}")[0].split()
    assert "".join(letters.get(kind, "") for kind in kinds) == expected.replace(" ", "")


def gradient_collectives(strategy):
    events = explain.trace(parse(f"--layers 1 --strategy {strategy}".split()), CPU)
    reductions = [e for e in events if e["kind"] != "all-gather" and e.get("size", 0) > 256]
    seen = [(e["kind"], e["axis"], round(e["size"] / 1000), e["carried_as"]) for e in reductions]
    return seen, explain.show_trace(events)


@pytest.mark.parametrize("ranks", [2, 4])
def test_a_trace_names_a_collective_for_what_it_does(ranks):
    # A block has 184,576 parameters and the root 65,664, of 4 bytes each.
    for strategy, carrier in [("zero3", "all-to-all"), ("fsdp2", "all-reduce")]:
        seen, text = launch(ranks, gradient_collectives, strategy)[0]
        assert seen == [("reduce-scatter", "shard", size, carrier) for size in (738, 263)]
        assert f"each reduce-scatter here is carried out as an {carrier}" in text
    for strategy in ("ddp", "fsdp1 --fsdp1-sharding NO_SHARD"):
        seen, text = launch(ranks, gradient_collectives, strategy)[0]
        assert {(kind, axis) for kind, axis, *_ in seen} == {("all-reduce", "data")}
        assert "shard" not in text and "gloo" not in text


def test_a_mistyped_flag_of_a_command_gets_a_suggestion():
    with pytest.raises(SystemExit, match=r"no flag --param; did you mean --params\?"):
        explain.main(["plan", "--ranks", "2", "--params", "1e9", "--param", "5"])


def test_the_plan_gives_the_zero_papers_figures(capsys):
    explain.main(["plan", "--params", "7.5e9", "--ranks", "64", "--json"])
    gigabytes = {k: round(v / 1e9, 1) for k, v in json.loads(capsys.readouterr().out).items()}
    assert gigabytes == {"ddp": 120, "zero1": 31.4, "zero2": 16.6, "zero3": 1.9}


@pytest.mark.parametrize(
    "argv",
    [
        "plan --params many --ranks 2",
        "plan --params nan --ranks 2",
        "plan --params 1e9 --ranks 0",
        "dry-run --ranks 8 --strategy ddp",
        "dry-run --ranks 8 --replicas 3",
        "guess",
    ],
)
def test_bad_arguments_get_one_line(argv):
    with pytest.raises(SystemExit, match=r"^error: [^\n]+$"):
        explain.main(argv.split())
    assert not torch.distributed.is_initialized()


def real_step(argv):
    with explain.norms_as_on_a_gpu(), measure.Allocations() as made:
        job = train.build_job(config := parse(argv.split()), CPU)
        batch = torch.ones(config.batch_size, config.seq_len, dtype=torch.long)
        job.step(1, {"inputs": batch, "labels": batch})
        with measure.Collectives() as log:
            job.step(2, {"inputs": batch, "labels": batch})
    return log.sent(), measure.model_state(job.model, job.optimizer), made.peak


@pytest.mark.parametrize(
    "layout", ["--replicas 2 --batch-size 8", "--tp 2 --ep 2 --experts 4 --top-k 4"]
)
def test_a_dry_run_matches_a_real_one(layout):
    argv = f"--layers 2 --batch-size 4 --micro-batch-size 1 --recompute full {layout}"
    argv += " --dtype float32"
    sent, held, peak = launch(4, real_step, argv)[0]
    codes, out = run_script(
        1, ROOT / "explain.py", "dry-run", "--ranks", 4, "--json", *argv.split()
    )
    assert codes == [0], out
    report = json.loads(out.splitlines()[-1])
    assert report["sent"]["total"] == pytest.approx(sent, rel=0.001)
    assert report["peak"]["total"] == pytest.approx(peak, rel=0.05)
    assert report["peak"]["sharded param"] == held["parameters"]
    assert report["peak"]["optstate"] == held["optimizer"]


def test_the_comparison_makes_each_group_once(tmp_path):
    (tmp_path / "count.py").write_text(
        "import torch, device, explain\n"
        "explain.measure_layout = explain.measure_recompute = lambda _: None\n"
        "with device.process_group(cpu := torch.device('cpu')):\n"
        "    explain.compare(cpu)\n"
        "    assert len(torch.distributed.distributed_c10d._world.pg_map) == 1 + 6\n"
    )
    codes, out = run_script(4, tmp_path / "count.py")  # two axes each for hsdp, tp and ep
    assert codes == [0] * 4, out


def precision_during_the_comparison():
    seen = set()
    torch.set_float32_matmul_precision("high")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            explain, "measure_layout", lambda _: seen.add(torch.backends.cuda.matmul.allow_tf32)
        )
        explain.compare(CPU)
    return seen


def test_the_comparison_turns_tf32_off():
    assert launch(1, precision_during_the_comparison) == [{False}]


def test_a_dry_run_has_a_limit():
    with pytest.raises(ValueError, match="at most"):
        explain.dry_run(flags.Config(), 10**10)
