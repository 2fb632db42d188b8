"""cost.py against hand-worked cases, torch's counters and measured runs; and its commands."""

import json
import math
import re
import runpy
import shlex
from dataclasses import replace

import pytest
import torch
from helpers import parse
from launch import CPU, ROOT, launch, run_script
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import cost
import data
import device
import explain
import measure
import train
from chores import flags, hf_config, report
from model import ModelConfig, Transformer

H100 = cost.CLUSTERS["h100"]
LLAMA_8B = cost.Shape(32, 4096, 14336, 32, 8, vocab_size=128256, seq_len=8192)
FLAGS_1B = "--dim 2048 --layers 16 --heads 32 --kv-heads 8 --hidden 8192 --vocab-size 128256"
FLAGS_8B = "--dim 4096 --layers 32 --heads 32 --kv-heads 8 --hidden 14336 --vocab-size 128256"
FLAGS_70B = "--dim 8192 --layers 80 --heads 64 --kv-heads 8 --hidden 28672 --vocab-size 128256"


def answer(command):
    return explain.answer(explain.parse(shlex.split(command)))[0]


def text(command):
    found, show = explain.answer(explain.parse(shlex.split(command)))
    return show(found)


# The formula

# A block has 7,000 + 20 parameters, and the root 2,010. A token costs 10 x 48,000 + 6,000 FLOPs.
SMALL = cost.Shape(layers=10, dim=10, hidden=220, heads=1, kv_heads=1, vocab_size=100, seq_len=50)
IDEAL = cost.Cluster(
    **{"peak_flops": 24.3e6, "peak_flops_fp32": 1, "memory": 1, "memory_bandwidth": 1e30},
    **{"ranks_per_node": 2, "link_bandwidth": 1e6, "network_bandwidth": 1e5},
    **{"efficiency": 1, "passes": 0, "launch": 0, "latency": 0, "overlap": 1},
)  # so one sequence takes one second


def test_hand_worked_steps():
    def step(cluster=IDEAL, **layout):
        return cost.estimate(SMALL, cost.Layout(**layout), cluster)

    alone = step(ranks=1, batch_size=3)
    assert (alone.seconds, alone.mfu, alone.tokens_per_second) == pytest.approx((3, 1, 50))
    assert step(ranks=1, batch_size=1, recompute="full").mfu == pytest.approx(486 / (486 + 160))
    assert step(replace(IDEAL, launch=0.5), ranks=1, batch_size=1).idle == pytest.approx(5.5 - 1)

    # In one node, the blocks' all-reduces take 0.28 s, and hide. The root's is exposed.
    assert step(ranks=2, batch_size=2, zero_stage=0).exposed == pytest.approx({"data": 0.00804})
    # Two nodes add the network. The blocks now take 11 times as long, and backward hides 2/3 s.
    exposed = 11 * 4 * 72_210 / 1e6 - 2 / 3
    assert step(ranks=4, batch_size=4, zero_stage=0).exposed == pytest.approx({"data": exposed})
    late = step(replace(IDEAL, latency=0.1), ranks=4, batch_size=4, zero_stage=0)
    assert late.exposed == pytest.approx({"data": exposed + 11 * 0.1})
    # Only the last micro-batch has an all-reduce, and only its backward can hide that.
    twice = step(ranks=4, batch_size=8, micro_batch_size=1, zero_stage=0)
    assert twice.seconds == pytest.approx(2 + exposed)

    # 42 all-gathers and 42 reduce-scatters, each of which sends half of 50 x 10 x 2 bytes.
    split = step(ranks=2, batch_size=1, tp=2)
    assert (split.computation, split.exposed["tp"]) == pytest.approx((0.5, 0.042))
    # A rank with no sequence runs a masked one.
    assert step(ranks=2, batch_size=3).computation == pytest.approx(2)


@pytest.mark.parametrize(
    ("ranks", "zero_stage", "tp", "micro_batch_size", "measured"),
    [(16, 0, 4, 2, 6864), (16, 0, 8, 1, 3595), (64, 1, 2, 1, 6337), (128, 0, 16, 2, 1516)],
)
def test_runs_from_the_ultra_scale_playbook(ranks, zero_stage, tp, micro_batch_size, measured):
    shape = replace(LLAMA_8B, kv_heads=32, vocab_size=131072, seq_len=4096)
    layout = cost.Layout(ranks, 256, zero_stage, tp, micro_batch_size)
    assert cost.estimate(shape, layout, H100).tokens_per_second == pytest.approx(measured, rel=0.1)


def test_the_docs_give_the_true_distance_from_torchtitan():
    page = (ROOT / "docs" / "performance.md").read_text()
    for peak in (835e12, 989e12):  # theirs was between the NVL card's and the SXM's
        card = replace(H100, peak_flops=peak, memory_bandwidth=2.4e12)
        few, many = (
            cost.estimate(LLAMA_8B, cost.Layout(ranks, 2 * ranks, recompute="selective"), card)
            for ranks in (8, 128)
        )
        excess = few.tokens_per_second / 5762 - 1, many.tokens_per_second / 5605 - 1
        assert "{:.0%} and {:.0%}".format(*excess) in page


def test_the_docs_give_the_true_distance_from_torchtitan_on_a100s():
    """The runs are from torchtitan's docs/performance.md of 2024. We leave out the two that
    recompute only some of the layers, which cost.py can't estimate."""
    llama2_13b = cost.Shape(40, 5120, 13824, 40, 40, vocab_size=32000, seq_len=4096)
    llama2_70b = cost.Shape(80, 8192, 28672, 64, 8, vocab_size=32000, seq_len=4096)
    llama3_70b = replace(llama2_70b, vocab_size=128256, seq_len=8192)
    runs = [  # the model, a rank's sequences, recompute, and a rank's tokens a second
        (llama2_13b, 2, "none", 2162),
        (llama2_13b, 2, "selective", 1904),
        (llama2_70b, 1, "selective", 355),
        (llama2_70b, 2, "full", 353),
        (LLAMA_8B, 1, "selective", 2973),
        (llama3_70b, 1, "full", 331),
    ]
    errors = []
    for shape, sequences, recompute, measured in runs:
        layout = cost.Layout(64, 64 * sequences, recompute=recompute)
        estimate = cost.estimate(shape, layout, cost.CLUSTERS["a100"])
        errors.append(estimate.tokens_per_second / measured - 1)
    page = (ROOT / "docs" / "performance.md").read_text()
    assert f"From {-min(errors):.0%} too low to {max(errors):.0%} too high" in page


def test_the_docs_give_the_scores_of_the_published_runs():
    _, out = run_script(1, ROOT / "scripts" / "score_cost.py")
    assert f"```text\n{out}```" in (ROOT / "docs" / "performance.md").read_text()
    runs, error = re.search(r"^all +(\d+) +(\d+%)", out, re.M).groups()
    for words in (explain.ACCURACY, (ROOT / "README.md").read_text()):
        assert re.search(f"On {runs} published FSDP runs .* median error was {error}", words)


def test_a_last_node_that_is_not_full_changes_little():
    for tp in (1, 2):
        layouts = [cost.Layout(ranks, ranks, tp=tp) for ranks in range(56, 72, tp)]
        speeds = [cost.estimate(LLAMA_8B, one, H100).tokens_per_second for one in layouts]
        assert min(speeds) > 0.98 * max(speeds)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: replace(SMALL, experts=8), "experts"),
        (lambda: replace(SMALL, layers=0), "layers must be a positive"),
        (lambda: replace(H100, memory=math.nan), "memory must be a positive"),
        (lambda: replace(H100, efficiency=55), "write 55% as 0.55"),
        (lambda: replace(H100, overlap=70), "write 55% as 0.55"),
        (lambda: replace(H100, ranks_per_node=4.5), "ranks_per_node must be a whole number"),
        (lambda: cost.Layout(8, 8, tp=3), "does not divide 8 ranks"),
        (lambda: cost.Layout(8, 8, micro_batch_size=0), "micro_batch_size must be at least 1"),
        (lambda: cost.Layout(8, 8, zero_stage=4), "zero_stage must be one of"),
        (lambda: cost.Layout(8, 8, zero_stage=1, replicas=2), "take zero_stage 3"),
    ],
)
def test_what_cannot_be_estimated_is_refused(make, words):
    with pytest.raises(ValueError, match=words):
        make()


# Memory and bytes


@pytest.mark.parametrize(
    ("argv", "gigabytes"),
    [("--strategy single", 12), ("", 10), ("--recompute selective", 7), ("--recompute full", 3)],
)
def test_memory_agrees_with_the_peaks_measured_on_an_h100(argv, gigabytes):
    argv += " --ranks 1 --dim 1024 --layers 12 --heads 16 --seq-len 2048 --batch-size 8"
    assert round(answer(f"time {argv}")["memory"]["total"] / 1e9) == gigabytes


def test_an_8b_model_fits_under_plain_fsdp():
    argv = f"--ranks 64 {FLAGS_8B} --seq-len 8192 --batch-size 512"
    layouts = [one["layout"] for one in answer(f"choose {argv}")["layouts"]]
    assert "--strategy fsdp2 --micro-batch-size 1" in layouts and "--recompute" not in str(layouts)


@pytest.mark.parametrize(
    "argv",
    [
        f"{FLAGS_1B} --layers 4 --tie-embeddings --seq-len 4096 --ranks 8 --batch-size 8",
        f"{FLAGS_8B} --layers 6 --seq-len 2048 --ranks 16 --replicas 2 --batch-size 32 "
        "--micro-batch-size 1 --recompute selective",
        f"{FLAGS_70B} --layers 6 --seq-len 1024 --ranks 256 --batch-size 256 --recompute full",
        f"{FLAGS_8B} --layers 6 --seq-len 32768 --ranks 64 --batch-size 8 --recompute full "
        "--tp 8 --sequence-parallel",
        f"{FLAGS_8B} --seq-len 8192 --ranks 8 --batch-size 8",
    ],
    ids=["1B", "8B wide", "70B wide", "tp", "8B"],
)
def test_memory_and_bytes_agree_with_a_dry_run(argv):
    dry, estimate = answer(f"dry-run {argv}"), answer(f"time {argv}")
    assert dry["estimate"] == estimate["memory"]["total"]
    if "32768" in argv:  # with so few blocks, what lives within one is much of the peak
        assert 0.85 < dry["estimate"] / dry["peak"]["total"] < 0.9
        assert "within one block" in dry["note"]
    else:
        assert dry["estimate"] == pytest.approx(dry["peak"]["total"], rel=0.1)
        assert dry["note"].endswith("of this peak.")
    for name, size in dry["sent"].items():
        assert estimate["sent"].get(name, 0) == pytest.approx(size, abs=dry["sent"]["total"] / 1e3)


def test_the_docs_give_the_peaks_of_llama_8b_as_score_memory_finds_them():
    script = runpy.run_path(str(ROOT / "scripts" / "score_memory.py"))
    model, *values = next(job for job in script["JOBS"] if job[:2] == ("8B", 8))
    estimate, peak = script["peaks"](model, dict(zip(script["COLUMNS"], values, strict=True)))
    page = (ROOT / "docs" / "performance.md").read_text()
    assert f"estimate is {estimate / 1e9:.0f} GB and the dry run's peak is {peak / 1e9:.0f}" in page


def test_a_dry_run_shows_progress_and_names_what_the_estimate_lacks(capsys):
    argv = "dry-run --ranks 4 --dim 512 --layers 16 --seq-len 8 --batch-size 4"
    assert "prefetch" in answer(f"{argv} --forward-prefetch 16 --backward-prefetch 16")["note"]
    printed = capsys.readouterr()
    assert "dry run" in printed.err and "/64" in printed.err and printed.out == ""
    assert "no estimate for experts" in text(f"{argv} --layers 1 --experts 4")


def real_peak(argv):
    with explain.norms_as_on_a_gpu(), measure.Allocations() as made:
        job = train.build_job(config := parse(argv.split()), CPU)
        batch = torch.ones(config.batch_size, config.seq_len, dtype=torch.long)
        for step in (1, 2):
            job.step(step, {"inputs": batch, "labels": batch})
    return made.peak


@pytest.mark.parametrize("strategy", ["ddp", "zero1", "zero2"])
def test_memory_agrees_with_a_real_run_where_there_is_no_dry_one(strategy):
    argv = f"--strategy {strategy} --dim 256 --layers 8 --vocab-size 2048 --dtype float32"
    argv += " --batch-size 4 --micro-batch-size 1"
    estimate = answer(f"time --ranks 2 {argv}")["memory"]["total"]
    assert estimate == pytest.approx(launch(2, real_peak, argv)[0], rel=0.15)


# FLOPs, and MFU in the log


@pytest.mark.parametrize("changes", [{}, {"tie_embeddings": True, "kv_heads": 1}, {"experts": 4}])
def test_the_flops_equal_torchs_count(changes):
    shape = ModelConfig(dim=32, layers=2, seq_len=16, **changes)
    # The plain kernel multiplies the whole square, and so does what the convention counts.
    # torch counts nothing for a grouped matmul, so we take fp64, in which the experts are a loop.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        Transformer(shape).double()(torch.randint(256, (3, 16)))[0].sum().backward()
    assert 3 * 16 * report.flops_per_token(shape) == counter.get_total_flops()


def logged_steps(folder, more):
    train.main(f"--steps 2 --sample-tokens 0 --recompute full --out {folder} {more}".split())
    return device.memory_report(CPU).peak_allocated


@pytest.mark.parametrize("peak", [None, 0.5])
def test_the_log_has_the_epoch_the_memory_and_a_ranks_flops_without_recompute(tmp_path, peak):
    memory, _ = launch(2, logged_steps, tmp_path, f"--peak-tflops {peak}" if peak else "")
    row = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])
    flops = 16 * 64 * report.flops_per_token(ModelConfig()) / 2
    assert row["tflops"] * 1e12 * row["seconds"] == pytest.approx(flops)
    assert row.get("mfu") == (pytest.approx(row["tflops"] / peak) if peak else None)
    assert row["epoch"] == pytest.approx(2 * 16 / (len(data.load_corpus(None, 64).train) // 64))
    assert 0.8 * memory < row["peak_memory"] <= 1.01 * memory


@pytest.mark.parametrize(
    ("name", "dtype", "peak"),
    [
        ("NVIDIA H100 80GB HBM3", "bfloat16", 989),
        ("NVIDIA A100-SXM4-40GB", "float32", 19.5),
        ("NVIDIA H100 PCIe", "bfloat16", None),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", "bfloat16", None),
    ],
)
def test_mfu_is_logged_where_the_peak_is_known(name, dtype, peak, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: name)
    monkeypatch.setattr(device, "memory_report", lambda _: device.Memory(0, 0, 0, 0))
    config = flags.Config(steps=1, dtype=dtype, out=str(tmp_path))
    with report.step_log(config, torch.device("cuda"), done=0) as log:
        log(dict(step=1, epoch=0, loss=1, grad_norm=1, tokens=1e6, seconds=1, skipped=False))
    row = json.loads((tmp_path / "metrics.jsonl").read_text())
    assert row.get("mfu") == (pytest.approx(row["tflops"] / peak) if peak else None)
    line = capsys.readouterr().out
    assert "TFLOP/s" in line and ("MFU" in line) == bool(peak)


# The commands


def test_time_adds_up_and_gives_the_days():
    found = answer(
        f"time --ranks 64 {FLAGS_8B} --batch-size 12 --tp 8 --recompute full --tokens 1e9"
    )
    assert sum(found["parts"].values()) == pytest.approx(found["seconds"])
    assert {"recompute", "masked sequences", "collectives over tp"} <= set(found["parts"])
    assert found["days"] * 86_400 == pytest.approx(1e9 / (12 * 64) * found["seconds"])
    assert "DOES NOT FIT" in text(f"time --ranks 64 {FLAGS_8B} --strategy ddp")


def test_choose_lists_the_fastest_that_fit_and_time_agrees():
    found = answer(f"choose --ranks 16384 {FLAGS_70B} --seq-len 8192 --batch-size 4096")
    seconds = [one["seconds"] for one in found["layouts"]]
    assert len(seconds) == 5 and seconds == sorted(seconds)
    for one in found["layouts"]:
        again = answer(f"time --ranks 16384 {one['flags']}")
        assert again["fits"] and again["seconds"] == one["seconds"]
    assert json.loads(json.dumps(found))["notes"][1].startswith("It is weak beyond 512 ranks")


def test_choose_keeps_a_flag_and_leaves_the_network_to_the_replicas(tmp_path):
    file = tmp_path / "slow.json"
    file.write_text(json.dumps({"like": "h100", "network_bandwidth": 20e9}), encoding="utf-8-sig")
    argv = f"choose --ranks 64 {FLAGS_8B} --seq-len 8192 --batch-size 512 --recompute full"
    argv += " --micro-batch-size 2"  # with a single micro-batch, FSDP would send no more than HSDP
    layouts = answer(f"{argv} --cluster {file}")["layouts"]
    assert all("--recompute full" in one["flags"] for one in layouts)
    assert "--replicas" in layouts[0]["flags"]
    assert layouts[0]["bottleneck"] == "recompute"
    fsdp = answer(f"{argv} --cluster {file} --replicas 1 --tp 1")["layouts"]
    assert "collectives over shard" in [one["bottleneck"] for one in fsdp]


def test_selective_recompute_pays_only_where_it_hides_the_hosts_work():
    def faster(argv):
        seconds = {
            mode: answer(f"time --ranks 1 {argv} --recompute {mode}")["seconds"]
            for mode in ("full", "selective")
        }
        return min(seconds, key=seconds.get)

    assert faster("--dim 1024 --layers 12 --heads 16 --seq-len 2048 --batch-size 8") == "full"
    assert faster(f"{FLAGS_8B} --seq-len 8192 --batch-size 1") == "selective"


def first_loss(argv):
    job = train.build_job(config := parse(argv.split()), CPU)
    batch = torch.arange(config.batch_size * config.seq_len).view(config.batch_size, -1) % 256
    return job.step(1, {"inputs": batch, "labels": batch})["loss"]


def test_train_py_runs_what_choose_lists():
    layouts = answer("choose --ranks 4 --dim 32 --layers 1 --seq-len 7 --batch-size 3")["layouts"]
    losses = [launch(4, first_loss, one["flags"])[0] for one in layouts]
    assert losses == pytest.approx([losses[0]] * 5)


@pytest.mark.parametrize(
    ("argv", "words"),
    [
        (f"choose --ranks 8 {FLAGS_70B}", "no layout fits .* is the model state, so add ranks"),
        (f"choose --ranks 8 {FLAGS_1B} --seq-len 4000000", "no layout fits .* lower --seq-len"),
        (f"choose --ranks 64 {FLAGS_8B} --strategy ddp --tp 1", "with --strategy ddp, so leave"),
        (
            f"choose --ranks 8 {FLAGS_8B} --seq-len 8192 --batch-size 800 --micro-batch-size 100",
            "with --micro-batch-size 100, so leave that out",
        ),
        (f"choose --ranks 8 {FLAGS_70B} --strategy ddp", "add ranks, and leave out --strategy ddp"),
        (f"choose --ranks 8 --resume {ROOT / 'docs'}", "no checkpoint of train.py in"),
        ("choose --ranks 8 --experts 4", "experts"),
        ("choose --ranks 99999999", "at most 1,048,576"),
        ("time --ranks 8 --offload", "no estimate for"),
        ("time --ranks 8 --tp 8", "does not divide 4 heads, so try --tp 2"),
        ("time --ranks 8 --strategy single", "one process"),
        ("time --ranks 8 --cluster tpu", "take one of h100, h200, a100"),
        (f"time --ranks 8 --cluster {ROOT / 'LICENSE'}", "LICENSE must be JSON"),
    ],
)
def test_the_commands_refuse_with_the_cause(argv, words):
    with pytest.raises(SystemExit, match=f"^error: [^\\n]*{words}"):
        explain.main(argv.split())


def test_each_answer_says_how_far_to_trust_it():
    across = text(f"time --ranks 32 {FLAGS_8B} --kv-heads 32 --tp 16").replace("\n", " ")
    assert "MosaicML's, not ours" in across and "weak where tp spans nodes" in across
    assert "weak" not in text(f"time --ranks 32 {FLAGS_8B} --tp 8")
    assert "this long" not in across
    assert "this long" in answer("time --ranks 8 --seq-len 16384")["notes"][-1]


def test_a_cluster_file_may_have_a_whole_number_as_a_float_but_no_gigabytes(tmp_path):
    def seconds(**fields):
        (tmp_path / "a.json").write_text(json.dumps({"like": "h100"} | fields))
        return answer(f"time --ranks 16 --cluster {tmp_path}/a.json")["seconds"]

    assert seconds(ranks_per_node=4.0) == seconds(ranks_per_node=4) != seconds()
    with pytest.raises(ValueError, match="has memory 80, so give it in bytes"):
        seconds(memory=80)


def test_resume_takes_the_saved_model_and_a_given_flag_wins(tmp_path):
    model = "--dim 32 --layers 1 --seq-len 8 --dtype float32"
    launch(1, train.main, f"{model} --batch-size 2 --steps 1 --out {tmp_path}".split())
    for resume in (f"--resume {tmp_path}", f"--out {tmp_path} --resume"):
        saved = answer(f"time --ranks 2 {resume}")
        assert saved == answer(f"time --ranks 2 {model} --batch-size 2")
        first = answer(f"choose --ranks 2 {resume} --batch-size 16")["layouts"][0]
        again = answer(f"time --ranks 2 {first['flags']}")
        assert again["seconds"] == first["seconds"] and "16 x 8 tokens" in again["job"]


@pytest.mark.parametrize("command", ["time", "choose", "dry-run"])
def test_help_leaves_out_the_flags_that_are_ignored(command, capsys):
    with pytest.raises(SystemExit):
        explain.parse([command, "--help"])
    listed = set(re.findall(r"--[\w-]+", capsys.readouterr().out))
    assert {"--config", "--dim", "--tp", "--batch-size"} <= listed and "--lr" not in listed
    assert explain.parse([command, "--ranks", "2", "--lr", "1"]).lr == 1


def saved_config(folder, family, **changes):
    """A small model's config.json, as transformers writes it."""
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3, "vocab_size": 300}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(family, **sizes | changes)
    config.save_pretrained(folder)
    with torch.device("meta"):
        return folder / "config.json", transformers.AutoModelForCausalLM.from_config(config)


@pytest.mark.parametrize("family", hf_config.LIKE_LLAMA)
def test_a_config_json_gives_a_model_with_the_same_matrices(tmp_path, family):
    changes = {"head_dim": 16, "pad_token_id": 0, "tie_word_embeddings": family == "qwen2"}
    file, theirs = saved_config(tmp_path, family, **changes)
    ours = Transformer(ModelConfig(**hf_config.read_model_config(file, 64, allow_experts=True)))
    counts = [sum(p.numel() for p in one.parameters() if p.ndim > 1) for one in (ours, theirs)]
    assert counts[0] == counts[1]


LLAMA = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
LLAMA |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}


def test_a_config_json_stands_for_the_flags_and_a_given_flag_wins(tmp_path):
    (file := tmp_path / "config.json").write_text(json.dumps(LLAMA), encoding="utf-8-sig")
    job = "--ranks 8 --batch-size 8 --seq-len 512"
    found = answer(f"time {job} --config {file}")
    assert found == answer(f"time {job} {FLAGS_8B}")
    assert found["job"].startswith("8,030,261,248 parameters")
    first = answer(f"choose {job} --config {file}")["layouts"][0]
    assert parse(first["flags"].split()).shape == parse(f"{FLAGS_8B} --seq-len 512".split()).shape
    file.write_text(json.dumps(LLAMA | {"num_key_value_heads": None}))
    shallow = answer(f"time {job} --layers 2 --config {file}")
    assert shallow == answer(f"time {job} {FLAGS_8B} --layers 2 --kv-heads 32")


@pytest.mark.parametrize("argv", ["choose", "time --batch-size 8", "dry-run --seq-len 8"])
def test_a_config_json_needs_the_size_of_a_step(tmp_path, argv):
    (file := tmp_path / "config.json").write_text(json.dumps(LLAMA))
    with pytest.raises(ValueError, match="give --batch-size and --seq-len"):
        answer(f"{argv} --ranks 8 --config {file}")


def test_heads_of_another_width_are_counted_as_the_model_has_them(tmp_path):
    qwen3_4b = {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36}
    qwen3_4b |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
    qwen3_4b |= {"vocab_size": 151936, "tie_word_embeddings": True}
    file, theirs = saved_config(tmp_path, "qwen3", **qwen3_4b)
    job = f"--ranks 8 --batch-size 8 --seq-len 4096 --config {file}"
    extra_norms = 36 * 2 * 128  # of its queries and keys
    found = answer(f"time {job}")
    assert found["job"].startswith(f"{theirs.num_parameters() - extra_norms:,} parameters")
    assert "train.py can't build" in found["notes"][1]
    first = answer(f"choose {job}")["layouts"][0]
    assert answer(f"time --ranks 8 {first['flags']}")["seconds"] == first["seconds"]
    with pytest.raises(ValueError, match=r"head_dim 128, .* so ask `explain\.py time`"):
        answer(f"dry-run {job}")

    theirs.set_attn_implementation("eager")  # which multiplies the whole square, as the count does
    with FlopCounterMode(display=False) as counter:
        tokens, mask = torch.zeros(1, 64).long().to("meta"), torch.zeros(1, 1, 64, 64).to("meta")
        theirs(tokens, attention_mask=mask).logits.sum().backward()
    shape = cost.Shape(36, 2560, 9728, 32, 8, 151936, 64, tie_embeddings=True, head_dim=128)
    assert 64 * cost.flops_per_token(shape) == pytest.approx(counter.get_total_flops(), rel=1e-6)


@pytest.mark.parametrize(
    "change",
    [
        {"head_dim": "wide"},
        {"hidden_act": "gelu"},
        {"sliding_window": 4096},
        {"num_local_experts": 8, "model_type": "mixtral"},
        {"kv_lora_rank": 512},
        {"text_config": {"hidden_size": 8}},
        {"model_type": "gpt_neox"},
        {"hidden_size": None},
        {"intermediate_size": [8, 16]},
        {"tie_word_embeddings": "false"},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_model_of_another_shape_is_refused_with_the_field(tmp_path, change):
    (file := tmp_path / "config.json").write_text(json.dumps(LLAMA | change))
    with pytest.raises(ValueError, match=f"config.json has (no )?{next(iter(change))}"):
        answer(f"time --ranks 8 --batch-size 8 --seq-len 8192 --config {file}")


def test_the_worked_example_is_real_output():
    page = (ROOT / "docs" / "layouts.md").read_text().replace("\\\n", "")
    command, shown = re.search(r"explain.py (choose .*)\n```\n\n```text\n([^`]*)", page).groups()
    assert shown in text(command)
