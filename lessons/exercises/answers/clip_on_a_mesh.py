"""In the lesson, all the gradients were sharded in one way. In a real run they aren't. Here 6 ranks
form a mesh with two axes, named "dp" and "tp" for data and tensor parallelism:

                tp 0      tp 1      tp 2
        dp 0    rank 0    rank 1    rank 2
        dp 1    rank 3    rank 4    rank 5

A gradient may be cut along either axis, both or neither. If it is cut along "tp" alone, it has
three shards, and ranks 0 and 3 hold equal copies of the first. If along neither, all 6 hold all of
it.

Write `clip`. It gets this rank's shard of each gradient, and for each the axes that it is cut
along. It must clip them in place by their global norm, and return that norm as it was before.
You may use just one collective, of a single number.
"""

import math

import torch
import torch.distributed as dist
from support import common, meters
from torch import Tensor

rank, N = common.start()
SIZES = {"dp": 2, "tp": N // 2}  # the ranks along each axis
PLACE = {"dp": rank // SIZES["tp"], "tp": rank % SIZES["tp"]}  # of this rank


def clip(shards: list[Tensor], cut_along: list[tuple[str, ...]], max_norm: float) -> float:
    squares = torch.zeros(())
    for shard, axes in zip(shards, cut_along, strict=True):
        copies = math.prod(size for axis, size in SIZES.items() if axis not in axes)
        squares += shard.square().sum() / copies  # a sum over all ranks counts it that often
    dist.all_reduce(squares)
    norm = math.sqrt(squares)
    if norm > max_norm:
        for shard in shards:
            shard *= max_norm / norm
    return norm


def my_shards(gradients: list[Tensor], cut_along: list[tuple[str, ...]]) -> list[Tensor]:
    shards = []
    for shard, axes in zip(gradients, cut_along, strict=True):
        for dim, axis in enumerate(axes):
            shard = shard.chunk(SIZES[axis], dim)[PLACE[axis]]
        shards.append(shard)
    return shards


dp, tp, both, neither = ("dp",), ("tp",), ("dp", "tp"), ()
cases: list[tuple[str, float, list[tuple[str, ...]]]] = [
    ("all cut along both axes", 0.1, [both] * 8),
    ("each cut in its own way", 0.1, [tp, dp, both, neither, tp, tp, both, dp]),
    ("under the limit", 10.0, [neither, neither, dp, both, tp, neither, both, neither]),
]
for name, max_norm, cut_along in cases:
    common.say(f"\n{name}")
    full = common.one_process(model := common.make_model())
    shards = [shard.clone() for shard in my_shards(full, cut_along)]
    with meters.measuring(meters.Meter()) as meter:
        norm = clip(shards, cut_along, max_norm)
    true_norm = torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm).item()
    meters.expect("the norm, over the true one", round(float(norm) / true_norm, 4), "1", 1)
    meters.expect_at_most("collectives of a single number", meter.scalars, "1", 1)
    meter.check_sent({})
    common.check("clipped gradients", shards, my_shards(full, cut_along))
common.finish()
