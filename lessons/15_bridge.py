"""Lesson 15. The bridge: a real transformer, with the library files. After lesson 14.

    torchrun --nproc-per-node 4 lessons/15_bridge.py

So far we have built each technique by hand. The folder above has them in a form fit for real use.
Here they train model.py's transformer on text. This is the core of train.py, and it is set
up as large trainers are (Liang et al. 2024, "TorchTitan", arXiv:2410.06511):

    once         meta model -> recompute -> shard -> materialize -> optimizer -> load
    each step    global batch -> my micro-batches -> forward, backward -> clip -> update

Two things are new. First, a large model fits on no rank, so we can't build it and then shard it.
`device.deferred` records how `__init__` would have set each weight, and gives us a model on torch's
"meta" device, where a tensor has a shape but no memory. We shard that model. To "materialize" it is
then to replay the record, one weight at a time, and to keep only this rank's shard of each.

Second, the data must resume too. Now and then we save lesson 14's checkpoint: the shards of the
weights and of Adam's state, and the step. A batch depends on the step alone, so that is enough.

As it stands, this file takes four steps, starts again twice on the way, and checks all that. To
train for real, on GPUs if you have them, add the last step and a folder. If the folder has a
checkpoint already, the run resumes from it, on any number of ranks:

    torchrun --nproc-per-node 2 lessons/15_bridge.py 200 runs/mine
"""

import sys
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

sys.path.append(str(Path(__file__).resolve().parents[1]))  # or copy the six files beside this one
import accumulate
import checkpoint
import data
import device
import parallel
from model import ModelConfig, Transformer

SHAPE = ModelConfig(dim=64, layers=4, seq_len=32)
BATCH_SIZE, MICRO_BATCH_SIZE = 16, 2  # sequences in a step over all ranks, and in one forward
MAX_NORM, SAVE_EVERY = 1.0, 100
corpus = data.load_corpus(None, SHAPE.seq_len)  # Python's own help text, or the path of your data


def build(where: torch.device) -> tuple[nn.Module, torch.optim.Optimizer]:
    model, materialize = device.deferred(lambda: Transformer(SHAPE), where, seed=0)
    parallel.apply_recompute(model, "full")  # lesson 12, for each block
    meshes = parallel.build_meshes(where.type)  # for HSDP, add replicas=2
    # Lesson 13, with a unit for each block. The "data" mesh is the ranks that split the batch.
    parallel.apply_fsdp2(model, meshes.data)
    materialize(model)  # the values depend on the seed alone, and not on the number of ranks
    return model, torch.optim.Adam(model.parameters())  # only now, so that it gets the shards


def train(model: nn.Module, optimizer: Any, where: torch.device, steps: int, folder: Path) -> None:
    def summed_loss(micro: Any) -> Tensor:  # a sum and no mean, as in lesson 5
        logits, _ = model(micro["inputs"])  # the second result is only for models with experts
        return F.cross_entropy(logits.flatten(0, 1), micro["labels"].flatten(), reduction="sum")

    latest = checkpoint.find_latest(folder)
    done = checkpoint.load(latest, model, optimizer).step if latest else 0
    if latest and device.is_main():
        print(f"resumed from {latest}")
    for step in range(done + 1, steps + 1):
        batch = corpus.batch(step, BATCH_SIZE, seed=0)  # the same on every rank
        mine = device.to_device(accumulate.split_batch(batch, MICRO_BATCH_SIZE), where)
        # This runs each micro-batch, divides by all ranks' tokens, clips (lesson 10) and updates.
        # It sends no gradient itself: FSDP's hooks reduce-scatter those in each backward.
        result = accumulate.train_step(model, optimizer, mine, summed_loss, max_norm=MAX_NORM)
        if device.is_main():
            print(f"step {step}  loss {result.loss:.3f}  gradient norm {result.grad_norm:.2f}")
        if step % SAVE_EVERY == 0 or step == steps:
            checkpoint.save(folder, step, model, optimizer, keep=2)  # each rank writes its shards


if len(sys.argv) == 2:
    sys.exit("Give both the last step and a folder, such as: 200 runs/mine")
elif len(sys.argv) > 2:
    where = device.pick_device()  # this rank's GPU, or else the CPU
    with device.process_group(where):  # connects the ranks, as common.start did
        model, optimizer = build(where)
        train(model, optimizer, where, steps=int(sys.argv[1]), folder=Path(sys.argv[2]))
else:  # in a script of your own, delete this branch
    from support import bridge_checks

    bridge_checks.check_all(build, train, SHAPE, corpus, BATCH_SIZE, MICRO_BATCH_SIZE, MAX_NORM)

# The real version: train.py, where `train.build_model` is our `build`, and `train.train` our loop.
# It adds the other layouts, 16 bits (lesson 23), a learning-rate schedule and validation.
#
# Try: replace `load(latest, model, optimizer)` with `load(latest, model)`. The run goes on with no
# error, but Adam has forgotten its moments, so its next update differs, and the check fails.
