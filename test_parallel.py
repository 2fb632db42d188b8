"""The proof that the layout never changes the maths.

This file assumes lessons 1 to 15. A layout is a way to spread training over ranks, such as DDP, or
FSDP2 with two replicas. The first test is the whole idea, for one layout. `check` then makes the
same comparison for any layout, through train.py's own code and on awkward data.
"""

import pytest
import torch
import torch.nn.functional as F
from helpers import LOW_PRECISION, MOE, STRATEGIES, in_layout, job_with_sgd, one_process
from launch import assert_same, launch

import device
import parallel
from measure import Collectives
from model import ModelConfig, Transformer


def test_two_ranks_under_fsdp2_get_the_gradients_of_one_process():
    # One plain process takes the whole batch.
    model, inputs, labels = same_start()
    logits, _ = model(inputs)
    F.cross_entropy(logits.flatten(0, 1), labels.flatten()).backward()

    # Two real processes each run the function below. `launch` returns what each of them returned.
    for gradients in launch(2, half_the_batch_under_fsdp2):
        for name, parameter in model.named_parameters():
            # The ranks add numbers up in another order, so the last bits differ. "Equal" means that
            # the difference is at most 1e-5 of the gradient, in L2 norm. The 1e-8 allows for a
            # gradient of zero. fp32 rounds to about 1e-7, and a lost token is off by 1e-2 or so.
            difference = (gradients[name] - parameter.grad).norm()
            assert difference <= 1e-5 * parameter.grad.norm() + 1e-8, name


def half_the_batch_under_fsdp2():
    model, inputs, labels = same_start()
    parallel.apply_fsdp2(model, parallel.build_meshes("cpu").data)
    inputs, labels = inputs.chunk(2)[device.rank()], labels.chunk(2)[device.rank()]
    logits, _ = model(inputs)
    # Averaging the ranks' mean losses is right here, because both halves have equally many tokens.
    F.cross_entropy(logits.flatten(0, 1), labels.flatten()).backward()
    # Each rank now has half the rows of each mean gradient. full_tensor() all-gathers them.
    return {name: parameter.grad.full_tensor() for name, parameter in model.named_parameters()}


def same_start():
    """The same small model and batch, in whichever process calls this."""
    torch.manual_seed(0)
    inputs, labels = torch.randint(256, (2, 4, 8))  # each is 4 sequences of 8 tokens
    return Transformer(ModelConfig(dim=32, layers=2)), inputs, labels


# The same comparison, for any layout
#
# `one_process` takes two steps with nothing but torch, and `in_layout` takes them with train.py.
# Both are at the top of tests/helpers.py, since the tests on GPUs use them too.
#
# The sizes are awkward on purpose. A batch has 7 sequences, so the ranks get unequal shares of it.
# The embedding has 67 rows, so they get unequal shards. The sequences have different amounts of
# padding, and two are nothing but padding.
#
# The optimizer is SGD. Adam divides a gradient by its own size, so under Adam, a gradient that is
# wrong by a constant factor would still give the right weights.


def check(ranks, layout, scene=None, tolerance=1e-5):
    """`layout` is train.py's flags. With no --strategy, it is FSDP2.

    A `scene` sets up a special case. With "idle experts", both sides send no token to some of the
    experts. With "wrong scale", the layout's side alone multiplies its gradients by 1.0001.
    """
    results = launch(ranks, in_layout, layout, scene)
    got = results[0]  # rank 0 has gathered the full tensors
    shape, balance = got["model"]  # the settings of the model that those flags ask for
    expected = one_process(shape, balance, scene)

    # Both sides start from exactly the same weights.
    torch.testing.assert_close(got["start"], expected["start"], rtol=0, atol=0)
    check_routes(results, expected)
    # The first step's gradients are equal. `assert_same` has the formula of the first test.
    assert_same(got["gradients"], expected["gradients"], tolerance)
    # In each step, all ranks report the same loss and gradient norm, and those are one process's.
    assert all(result["steps"] == got["steps"] for result in results), "the ranks disagree"
    torch.testing.assert_close(got["steps"], expected["steps"], rtol=tolerance, atol=0)
    # Both sides end with the same weights.
    assert_same(got["end"], expected["end"], tolerance)


def check_routes(results, expected):
    """For a mixture of experts (lesson 18), in which each token goes to its best-scoring experts.

    If two scores are nearly equal, rounding can send a token to another expert. The gradients would
    then differ, though the layout has no bug. This check tells such bad luck from a real failure.
    """
    routes = {}
    for result in results:  # each rank knows the routes of its own sequences
        routes |= result["routes"]
    assert routes == expected["routes"]


# You can stop here. Next come lists of layouts for `check`, then proof that `check` can fail, and
# last a count of what each layout sends.
#
# Every layout. `python train.py --help` explains the flags.


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_every_strategy(ranks, strategy):
    variant = "--tie-embeddings" if ranks in (1, 3) else "--layers 3"
    check(ranks, f"--strategy {strategy} {variant}")


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (1, "--strategy single --micro-batch-size 3"),
        (2, "--strategy ddp --grad-sync every --find-unused --sync-buffers"),
        (3, "--strategy zero1 --grad-sync every"),
        (3, "--strategy zero2 --grad-sync last"),
        (3, "--strategy zero3 --grad-sync last"),
        (2, "--strategy zero3 --no-reshard-after-forward --recompute full"),
        (3, "--strategy fsdp1 --grad-sync last --fsdp1-prefetch post"),
        (3, "--strategy fsdp1 --fsdp1-sharding shard_grad_op --no-limit-all-gathers"),
        (2, "--strategy fsdp1 --fsdp1-sharding no_shard --fsdp1-prefetch none"),
        (2, "--strategy fsdp1 --fsdp1-sharding hybrid_shard --micro-batch-size 3"),
        (3, "--strategy fsdp1 --no-use-orig-params --tie-embeddings"),
        (4, "--strategy fsdp1 --replicas 2"),
        (4, "--strategy fsdp1 --replicas 2 --fsdp1-sharding _Hybrid_Shard_Zero2 --grad-sync last"),
        (3, "--grad-sync last --no-reshard-after-forward"),
        (2, "--offload --forward-prefetch 2 --backward-prefetch 1 --layers 3"),
        (3, "--replicas 3"),
        (4, "--replicas 2 --grad-sync every"),
        (4, "--replicas 2 --grad-sync replicas-last --offload --backward-prefetch 2 --layers 3"),
        (4, "--replicas 2 --grad-sync last --forward-prefetch 1"),
        (8, "--replicas 2 --tie-embeddings"),  # more ranks than sequences
    ],
)
def test_every_option(ranks, layout):
    check(ranks, layout)


@pytest.mark.parametrize("mode", ["full", "selective", "reentrant"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_recompute(strategy, mode):
    check(2, f"--strategy {strategy} --recompute {mode} --tie-embeddings")


# torch.compile's usual backend, inductor, takes a minute to generate its kernels, so only
# tests/test_train.py runs it. This backend traces the model in the same way, but generates none.
COMPILE = "--compile --compile-backend aot_eager"


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_compile(strategy):
    recompute = {"zero2": "reentrant", "zero3": "full", "fsdp2": "selective"}.get(strategy, "none")
    check(2, f"--strategy {strategy} {COMPILE} --recompute {recompute}")


@pytest.mark.parametrize(("dtype", "tolerance"), LOW_PRECISION)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_low_precision(strategy, dtype, tolerance):
    check(2, f"--strategy {strategy} --dtype {dtype}", tolerance=tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), LOW_PRECISION)
@pytest.mark.parametrize("strategy", ["fsdp1", "fsdp2"])
def test_low_precision_reduction(strategy, dtype, tolerance):
    check(2, f"--strategy {strategy} --dtype {dtype} --reduce-dtype {dtype}", tolerance=tolerance)


def test_fsdp1_accumulates_tied_16_bit_gradients_without_sharding():
    layout = "--strategy fsdp1 --fsdp1-sharding no_shard --tie-embeddings --dtype bfloat16"
    check(2, layout, tolerance=dict(LOW_PRECISION)["bfloat16"])


@pytest.mark.parametrize("scene", [None, "idle experts"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_experts_under_every_strategy(strategy, scene):
    check(2, f"{MOE} --strategy {strategy} --micro-batch-size {1 if scene else 4}", scene)


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (2, "--tp 2"),
        (4, "--tp 2 --sequence-parallel --tie-embeddings --grad-sync last"),
        (4, "--tp 2 --replicas 2 --recompute selective"),
        (2, f"{MOE} --ep 2 {COMPILE} --recompute selective --forward-prefetch 1"),
        (2, f"--tp 2 --sequence-parallel {COMPILE} --recompute full"),
        (2, f"{MOE} --tp 2"),
        (4, f"{MOE} --ep 2"),
        (4, f"{MOE} --ep 4 --top-k 1"),
        (4, f"{MOE} --ep 2 --force-sum --offload --grad-sync last --recompute reentrant"),
        (2, f"{MOE} --ep 2 --force-sum --recompute selective"),
        (4, f"{MOE} --ep 2 --tp 2"),
        (4, f"{MOE} --ep 2 --tp 2 --sequence-parallel --forward-prefetch 1 --backward-prefetch 2"),
        (4, f"{MOE} --ep 2 --replicas 2"),
        (2, f"{MOE} --ep 2 --tp 2 --sequence-parallel {COMPILE} --recompute full"),
        (8, f"{MOE} --ep 2 --tp 2 --replicas 2 --grad-sync every"),
        (8, f"{MOE} --ep 2 --tp 2 --replicas 2 --grad-sync last --recompute full"),
        (8, f"{MOE} --ep 2 --tp 2 --replicas 2 --sequence-parallel --tie-embeddings"),
    ],
)
def test_tensor_and_expert_parallelism(ranks, layout):
    check(ranks, layout)


@pytest.mark.parametrize("layout", ["--ep 2", "--ep 4 --recompute full", "--ep 2 --hidden 10"])
def test_ranks_whose_experts_get_no_tokens(layout):
    check(4, f"{MOE} {layout}", "idle experts")


@pytest.mark.parametrize(("dtype", "tolerance"), LOW_PRECISION)
@pytest.mark.parametrize("layout", ["--replicas 2", "--sequence-parallel"])
def test_experts_in_low_precision(layout, dtype, tolerance):
    # 16 bits round so coarsely that a token might go to other experts than in one process. But MOE
    # has 4 experts, so with --top-k 4, every token goes to all of them.
    layout += f" {MOE} --top-k 4 --tp 2 --ep 2 --dtype {dtype} --reduce-dtype {dtype}"
    check(4, layout, tolerance=tolerance)


@pytest.mark.parametrize(
    "layout", ["--strategy ddp", f"--strategy zero2 {COMPILE}", f"{COMPILE} --recompute selective"]
)
def test_idle_experts_in_bfloat16(layout):
    tolerance = dict(LOW_PRECISION)["bfloat16"]
    check(2, f"{MOE} {layout} --dtype bfloat16", "idle experts", tolerance)


# Controls: the comparison must be able to fail


@pytest.mark.parametrize(
    ("layout", "scene", "culprit"),
    [
        ("--strategy ddp", "wrong scale", "embed.weight"),
        ("--strategy fsdp2", "wrong scale", "embed.weight"),
        # An expert sees the tokens of both ranks, so its gradient must be divided by 2. FSDP alone
        # would divide by the number of ranks that have this expert, which is 1.
        (f"{MOE} --ep 2 --expert-divide-factor 1", None, "experts.gate"),
    ],
)
def test_control_a_wrong_scale_is_caught(layout, scene, culprit):
    with pytest.raises(AssertionError, match=f"{culprit} is off by"):
        check(2, layout, scene)


# What each layout sends


def count_collectives(layouts):
    counts = {}
    for layout in layouts:
        job = job_with_sgd(layout)
        batch = {key: torch.ones(12, 8, dtype=torch.long) for key in ("inputs", "labels")}
        with Collectives() as log:
            job.step(1, batch)
        kinds = ("all-gather", "reduce-scatter", "all-reduce", "all-to-all")
        counts[layout] = tuple(log.counts()[kind] for kind in kinds)
    return counts


def test_collectives_in_each_sync_mode():
    # Each of 4 ranks gets 3 of the 12 sequences, and runs them as 3 micro-batches.
    #
    # Under FSDP, the model has 3 units: its 2 blocks, and the root, which is all the other weights.
    # In one micro-batch, a block is all-gathered twice: for forward and for backward. The root
    # stays unsharded in between, so it needs only one. That makes 3 x (2 + 2 + 1) = 15. zero.py
    # keeps the last block unsharded too, which makes 3 x (2 + 1 + 1) = 12.
    #
    # Under DDP and ZeRO stages 1 and 2, all the gradients fit in one bucket, so each sync is a
    # single collective.
    #
    # The columns are all-gathers, reduce-scatters, all-reduces and all-to-alls.
    expected = {
        "--strategy ddp --grad-sync every": (0, 0, 3, 0),
        "--strategy ddp": (0, 0, 1, 0),
        "--strategy zero1": (1, 1, 0, 0),
        "--strategy zero2": (1, 3, 0, 0),
        "--strategy zero3": (12, 9, 0, 0),
        "--strategy zero3 --grad-sync last": (12, 3, 0, 0),
        "--strategy zero3 --no-reshard-after-forward": (9, 9, 0, 0),
        "--strategy fsdp1 --replicas 2": (15, 9, 9, 0),
        "--strategy fsdp1 --replicas 2 --grad-sync last": (15, 3, 3, 0),
        "--replicas 2 --grad-sync every": (15, 9, 9, 0),
        "--replicas 2": (15, 9, 3, 0),
        "--replicas 2 --grad-sync last": (15, 3, 3, 0),
        "--no-reshard-after-forward": (9, 9, 0, 0),
    }
    assert launch(4, count_collectives, list(expected))[0] == expected
