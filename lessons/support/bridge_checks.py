"""The checks of lesson 15. They stand apart, so that the lesson is a script that you can keep."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

import device
from model import ModelConfig, Transformer
from support import common, diagnosis, meters

CPU = torch.device("cpu")


def check_all(
    build: Callable,
    train: Callable,
    shape: ModelConfig,
    corpus: Any,
    batch_size: int,
    micro_batch_size: int,
    max_norm: float,
) -> None:
    _, N = common.start()
    common.require(N in (2, 4, 8), "N must be over 1, and share out the batch and the rows evenly")
    folder = common.shared_folder()
    batches = [corpus.batch(step, batch_size, seed=0) for step in (1, 2, 3, 4)]
    with meters.measuring(meters.Meter()) as alone:
        plain, norms = _one_process(shape, batches, max_norm)
    sizes = [weight.nbytes for weight in plain.parameters()]

    common.say(f"a first run, of a model whose weights take {sum(sizes):,} bytes")
    with meters.measuring(meters.Meter(budget=sum(sizes) / N + 3 * max(sizes))) as building:
        model, optimizer = build(CPU)
    building.check_budget("bytes held while building", "its shards + room for 3 full matrices")
    train(model, optimizer, CPU, 1, folder)

    common.say("\na second run, as after a crash")
    train(*build(CPU), CPU, 2, folder)

    common.say("\na third run")
    model, optimizer = build(CPU)
    got: list[Any] = []  # the gradients at each update, after which the step clears them
    optimizer.register_step_pre_hook(lambda *_: got.append(common.gradients(model.parameters())))
    with meters.measuring(meters.Meter(model, optimizer)) as meter:
        train(model, optimizer, CPU, 4, folder)
    common.say("")
    each = math.ceil(batch_size / N / micro_batch_size)
    meters.expect("micro-batches run", len(meter.activations), f"2 steps * {each}", 2 * each)
    share = (sum(meter.sizes("matmul")) / 2) / (sum(alone.sizes("matmul")) / 4)
    meters.expect_at_most("FLOPs, over one process's", share, "(6 + 2 to recompute)/6N", 4 / 3 / N)
    held = 4 * sum(meter.held_at_update.values()) / sum(sizes)
    meters.expect("bytes held per parameter, at the update", held, "16/N", 16 / N)
    saved = [_saved_bytes(one, batches[0]["inputs"][:micro_batch_size]) for one in (model, plain)]
    meters.expect_at_most("activations, over those with no recompute", saved[0] / saved[1], "", 0.2)
    common.say(
        f"the limit of {max_norm} clipped {sum(norm > max_norm for norm in norms)} of 4 steps"
    )
    full = [one.full_tensor() if hasattr(one, "full_tensor") else one for one in got[-1]]
    common.check("clipped gradients of step 4", full, common.gradients(plain.parameters()))
    common.finish()


def _one_process(shape: ModelConfig, batches: list, max_norm: float) -> tuple[nn.Module, list]:
    model, materialize = device.deferred(lambda: Transformer(shape), CPU, seed=0)
    materialize(model)
    optimizer, norms = torch.optim.Adam(model.parameters()), []
    for batch in batches:
        optimizer.zero_grad()
        logits, _ = model(batch["inputs"])
        F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten()).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), max_norm).item())
        optimizer.step()
    diagnosis.learn_origins(model)
    return model, norms


def _saved_bytes(model: nn.Module, inputs: torch.Tensor) -> int:
    with (saved := meters.Saved()):
        model(inputs)
    return saved.total()
