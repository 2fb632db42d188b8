"""Lesson 14. Resharding a checkpoint: save on N ranks, and go on with M. After lessons 6 and 9.

    torchrun --nproc-per-node 4 lessons/14_resharding.py

A long run stops many times, and may start again on another number of machines. Its state is too
large to gather on one rank. So each rank writes its own shards, and an index says how they are cut.
A new rank reads just the files that overlap its own shard (Wan et al. 2024, arXiv:2407.20143).
In lesson 8, to "reshard" was to free a full weight, but here it is to cut anew. For 24 rows:

    saved by N = 4     [ file 0: 0-5 ][ file 1: 6-11 ][ file 2: 12-17 ][ file 3: 18-23 ]
    loaded by M = 3    [   rank 0: 0-7    ][    rank 1: 8-15    ][    rank 2: 16-23    ]

The weights are not enough. Adam's two moments have a number for each parameter, so they are cut in
the same way. Its count of steps is the same everywhere, and also tells us which batch comes next.

A rank writes 12/N bytes per parameter: 4 for a weight and 8 for its moments. To load, it holds only
the files that overlap its shard. It sends no tensor to save or to load: the ranks share a folder.
Assumes that both N and M divide each weight's rows, so that the index needs just the number N.
"""

import math

import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import common, meters
from torch import Tensor, nn

rank, N = common.start()
M = N - 1
common.require(N in (2, 3, 4), "both N and N - 1 must divide 24 rows")
folder = common.shared_folder()


def build(ranks: int) -> tuple[nn.Module, list[Tensor], torch.optim.Adam]:
    model = common.make_model()
    shards = [weight.data.chunk(ranks)[rank] for weight in model.parameters()]  # as in lesson 6
    return model, shards, torch.optim.Adam(shards)


def train(step: int, group: dist.ProcessGroup | None, ranks: int) -> None:
    # Lesson 6's step, in short. It all-gathers first, because a rank loads only its own shards.
    for weight, shard in zip(model.parameters(), shards, strict=True):
        dist.all_gather(list(weight.data.chunk(ranks)), shard, group)
    inputs, labels = (tensor.chunk(ranks)[rank] for tensor in common.batch(step))
    loss = F.cross_entropy(model(inputs), labels)
    for shard, full in zip(shards, torch.autograd.grad(loss, [*model.parameters()]), strict=True):
        shard.grad = torch.empty_like(shard)
        dist.reduce_scatter(shard.grad, list(full.chunk(ranks)), dist.ReduceOp.AVG, group)
    optimizer.step()


def save() -> None:
    # A shard is a view, and torch.save would write all the memory that it views, so we clone it.
    mine = [{"weight": shard.clone(), **optimizer.state[shard]} for shard in shards]
    torch.save(mine, folder / f"{rank}.pt")
    dist.barrier()  # waits for all ranks. Only then may the index say that the files are there.
    if rank == 0:
        (folder / "index").write_text(str(N))


def load() -> int:
    """Fills this rank's shards and Adam's state for them. Returns the number of steps taken."""
    saved_by = int((folder / "index").read_text())
    # Rank 1 of 3 needs the second third of the rows. That starts in file 1 of 4, and ends in 2.
    first, last = rank * saved_by // M, math.ceil((rank + 1) * saved_by / M) - 1
    files = {n: torch.load(folder / f"{n}.pt") for n in range(first, last + 1)}
    for i, shard in enumerate(shards):
        state = {"step": files[first][i]["step"]}
        for name in ("weight", "exp_avg", "exp_avg_sq"):
            pieces = []
            for n, file in files.items():
                # In the picture, rank 1's first row is row 2 of file 1, and row -4 of file 2.
                start = rank * len(shard) - n * len(file[i][name])
                pieces.append(file[i][name][max(0, start) : start + len(shard)])
            state[name] = torch.cat(pieces)
        shard.copy_(state.pop("weight"))
        optimizer.state[shard] = state
    return int(state["step"])


model, shards, optimizer = build(N)
train(0, None, N)
with meters.measuring(meters.Meter()) as saving:
    save()
saving.check_sent({"barrier": 0})  # and it carries no data
meters.expect("bytes per parameter in a file", meters.saved(folder / f"{rank}.pt"), "12/N", 12 / N)
dist.barrier()  # here the job ends, and a new one starts. We pretend that the last rank is gone.
survivors = dist.new_group(list(range(M)))  # all ranks must call this, even those that it omits
loading, got, expected = meters.Meter(), [], []
if rank < M:
    model, shards, optimizer = build(M)
    with meters.measuring(loading):
        steps_taken = load()
    for step in range(steps_taken, common.STEPS):
        train(step, survivors, M)
    got = common.gradients(shards)
    expected = [full.chunk(M)[rank] for full in common.one_process(common.make_model())]
loading.check_sent({})
meters.expect_at_most(f"files opened, of {N}", len(loading.files_read), "", 2)
meters.expect_at_most("bytes in the largest tensor", loading.largest, "24 * 48 * 4 / M", 4608 / M)
common.check(f"gradient shards on {M} ranks", got, expected)
common.finish()

# The real version: `checkpoint.save` and `checkpoint.load`, on torch.distributed.checkpoint. Its
# index has each piece's offsets, so FSDP can load what DDP saved, say, a piece at a time.
#
# Try: replace `optimizer.state[shard] = state` with `pass`. The run goes on with no error, but Adam
# has forgotten its moments, so its next update differs, and the check fails.
