"""Draws small odd models and odd loops from a seed, and compares each stage with one process."""

import os
import random
from contextlib import nullcontext
from dataclasses import dataclass

import pytest
import torch
from helpers import on_plain_collectives
from launch import DEADLINE, assert_same, launch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

import device
import measure
from zero import ZeroOptimizer, apply_zero3

SEEDS = int(os.environ.get("ZERO_SEEDS", 15))  # for each stage and number of ranks
ODD_SEEDS = [20053, 30039]  # a reentrant recompute of blocks that return an input, or a weight
WIDTH = 5
KINDS = ("all-gather", "reduce-scatter")
QUIRKS = ["none", "view", "dropped", "frozen", "unused", "scalar", "integer"]
QUIRKS += ["side loss", "in place", "returns weight", "buffer"]
RANK_QUIRKS = ["dropped on a rank", "used on a rank"]


@dataclass
class Boxed:
    x: torch.Tensor
    passed_on: torch.Tensor


class Block(nn.Module):
    def __init__(self, quirk, box):
        super().__init__()
        self.quirk, self.box, self.side_loss = quirk, box, 0
        self.linear = nn.Linear(WIDTH, WIDTH).requires_grad_(quirk != "frozen")
        self.gain = nn.Parameter(torch.rand(() if quirk == "scalar" else (WIDTH,)) + 0.5)
        self.gain.requires_grad = quirk != "frozen"
        if quirk == "integer":
            self.table = nn.Parameter(torch.randperm(WIDTH) + 256, requires_grad=False)
        if quirk == "buffer":
            self.register_buffer("offset", torch.randn(WIDTH))

    def forward(self, x, passed_on, rank):
        x = self.compute(x, rank)
        if self.quirk == "returns weight":
            passed_on = self.gain[None]
        return self.box(x, passed_on)

    def compute(self, x, rank):
        if self.quirk == "dropped" or (self.quirk == "dropped on a rank" and rank == 1):
            return x
        if self.quirk == "view":
            return self.linear(x * self.gain)  # for 3-D input, that is a view
        if self.quirk == "side loss":
            self.side_loss = (x * self.gain).square().mean()
        if self.quirk == "integer":
            x = x[..., self.table - 256]
        if self.quirk == "buffer":
            x = x + self.offset
        if self.quirk == "in place":
            return (x * self.gain).add_(self.linear(x))
        y = self.linear(x).tanh()
        if self.quirk == "unused" or (self.quirk == "used on a rank" and rank != 0):
            return x + y
        return x + y * self.gain


BOXES = [lambda *pair: pair, lambda x, passed_on: {"x": x, "passed_on": passed_on}, Boxed]


def unbox(output):
    if isinstance(output, Boxed):
        return output.x, output.passed_on
    return tuple(output.values()) if isinstance(output, dict) else output


class Model(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.recompute = draw.choice([None, None, None, "plain", "reentrant"])
        self.segment = draw.choice([1, 1, 2])  # blocks in each recomputed stretch
        quirks = QUIRKS + RANK_QUIRKS * 2
        if self.recompute:  # it can't return a side loss, and all ranks must recompute alike
            quirks = [quirk for quirk in QUIRKS if quirk != "side loss"]
        count = draw.randint(1, 4)
        self.stem, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 2)
        self.stem.requires_grad_(draw.random() < 0.7)
        self.layers = nn.ModuleList(
            Block(draw.choice(quirks), draw.choice(BOXES)) for _ in range(count)
        )
        tie = draw.random()
        if tie < 0.15:
            self.layers[-1].linear.weight = self.layers[0].linear.weight
        elif tie < 0.3:
            self.layers[-1].linear = self.layers[0].linear
        self.order = list(range(count))
        if draw.random() < 0.4:  # blocks out of order, run twice, or never run
            self.order = draw.choices(self.order, k=draw.randint(1, 5))
        self.head_is_outside = draw.random() < 0.3
        if self.head_is_outside and any(one.quirk == "dropped on a rank" for one in self.layers):
            self.stem.requires_grad_()  # the output must need a gradient on all ranks or on none

    def run_blocks(self, indices, x, passed_on, rank):
        for index in indices:
            layer = self.layers[index]
            x, passed_on = unbox(layer(x, passed_on, rank))
            if layer.quirk == "view":
                x.relu_()
            self.side_losses.append(layer.side_loss)
        return x, passed_on

    def forward(self, x, rank):
        x = self.stem(x)
        passed_on, self.side_losses = x.sin(), []
        for start in range(0, len(self.order), self.segment):
            arguments = (self.order[start : start + self.segment], x, passed_on, rank)
            if self.recompute and x.requires_grad:
                reentrant = self.recompute == "reentrant"
                x, passed_on = checkpoint(self.run_blocks, *arguments, use_reentrant=reentrant)
            else:
                x, passed_on = self.run_blocks(*arguments)
        x = x + passed_on
        return x if self.head_is_outside else self.head(x)

    def loss(self, x, rank):
        y = self(x, rank)
        if self.head_is_outside and torch.is_grad_enabled():
            y = nn.functional.linear(y, self.head.weight, self.head.bias)
        elif self.head_is_outside:  # after a validation, its weights are shards again
            y = self.head(y)
        return y.square().mean() + sum(self.side_losses)


def full(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).clone()


def train(seed, stage):
    """Stage 0 is one plain process, which takes every rank's data. All draw the same loop."""
    draw, size = random.Random(seed), device.world_size()
    ranks = [device.rank()] if stage else range(size)
    torch.manual_seed(seed + 1000 * ranks[0])  # rank 0's model must win
    model = Model(draw)
    settings = {"lr": 0.02, "momentum": draw.choice([0, 0.9]), "weight_decay": 0.01}
    bucket_bytes = draw.choice([1, 100, 2**22])
    reshard_after_forward = draw.random() < 0.6
    if stage == 3:
        apply_zero3(model, model.layers, reshard_after_forward=reshard_after_forward)
    if stage in (1, 2):
        optimizer = ZeroOptimizer(
            model, torch.optim.SGD, stage, bucket_bytes=bucket_bytes, **settings
        )
    else:
        optimizer = torch.optim.SGD(model.parameters(), **settings)
    no_sync = getattr(model, "no_sync", getattr(optimizer, "no_sync", nullcontext))

    def loss():
        generator = torch.Generator().manual_seed(draw.randrange(2**30))
        inputs = torch.randn(size, 2, 3, WIDTH, generator=generator)
        return sum(model.loss(inputs[rank], rank) for rank in ranks) / len(ranks)

    def zero_grad():
        draw.choice([model, optimizer]).zero_grad(set_to_none=draw.random() < 0.7)

    def micro_batch():
        match draw.choice(["plain", "plain", "summed", "apart", "retained", "zeroed", "evaluated"]):
            case "summed":
                (loss() + loss()).backward()
            case "apart" if not model.head_is_outside:
                for one in draw.sample([loss(), loss()], 2):
                    one.backward()
            case "retained" if not model.head_is_outside:
                one = loss()
                one.backward(retain_graph=True)
                one.backward()
            case "zeroed":
                one = loss()
                zero_grad()
                one.backward()
            case "evaluated":
                one = loss()
                evaluate()
                one.backward()
            case _:
                loss().backward()

    def evaluate():
        with draw.choice([torch.no_grad, torch.inference_mode, nullcontext])():
            seen[f"evaluation {len(seen)}"] = device.all_reduce(loss().detach(), "mean")

    seen = {}
    for step in range(3):
        if draw.random() < 0.4:
            evaluate()
        if draw.random() < 0.9:
            zero_grad()
        for _ in range(draw.randint(0, 2)):
            with draw.choice([no_sync, nullcontext])():
                micro_batch()
        micro_batch()
        if draw.random() < 0.5:
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        for name, param in model.named_parameters():
            if param.grad is not None:
                assert isinstance(param.grad, DTensor) == (stage > 0)
                seen[f"step {step} gradient of {name}"] = full(param.grad)
        optimizer.step()
    return seen | {name: full(value) for name, value in model.state_dict().items()}


def compare(stage, seeds):
    """Returns what this rank sent, which must be the same on all ranks."""
    sent = []
    for seed in seeds:
        try:
            with measure.Collectives() as log:
                got = train(seed, stage)
            got, expected = ({k: v * 1.0 for k, v in one.items()} for one in (got, train(seed, 0)))
            assert_same(got, expected)
        except Exception as error:
            error.add_note(f"with seed {seed}")
            raise
        sent.append([(event.kind, event.size) for event in log.events if event.kind in KINDS])
    return sent


@pytest.mark.parametrize("way", ["gloo's", "plain"])
@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_odd_models_in_odd_loops(stage, ranks, way):
    seeds = [*range(ranks * 10_000, ranks * 10_000 + SEEDS), *ODD_SEEDS]
    run = [compare] if way == "gloo's" else [on_plain_collectives, compare]
    first, *others = launch(ranks, *run, stage, seeds, deadline=DEADLINE + 2 * SEEDS)
    assert all(first) and all(other == first for other in others)
