"""Tensor and expert parallelism: splitting the computation itself, where FSDP splits its storage.

Tensor parallelism (TP) cuts a pair of matmuls so that nothing is sent between them. The first is
cut by output features ("colwise") and the second by input features ("rowwise"). Each rank then
has a partial sum of the result, and one all-reduce completes it; backward needs one more. With
sequence parallelism, a rank keeps only its stretch of the sequence between such pairs, and the
all-reduce becomes a reduce-scatter on the way out and an all-gather on the way in.

Expert parallelism (EP) gives each rank some of the experts. Weights stay where they are and the
tokens travel: an all-to-all takes each token to its expert, and another brings the answer back.

    import torch
    from torch import nn
    from torch.distributed.device_mesh import init_device_mesh
    from model_parallel import apply_tp

    torch.distributed.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    torch.manual_seed(0)  # the ranks of a tp mesh have the same weights and the same input
    model = nn.Sequential(nn.Linear(8, 24), nn.GELU(), nn.Linear(24, 8))
    apply_tp(model, mesh, {"0": "colwise", "2": "rowwise"})
    model(torch.randn(2, 4, 8)).sum().backward()
    torch.distributed.destroy_process_group()
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    PrepareModuleOutput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

__all__ = ["apply_ep", "apply_tp"]


def apply_tp(
    model: nn.Module,
    mesh: DeviceMesh,
    plan: Mapping[str, str | ParallelStyle],
    *,
    sequence_parallel: bool = False,
) -> None:
    """Applies `plan`, which maps name patterns to torch's parallel styles or to these roles:

    "colwise"   the first matmul of a pair
    "rowwise"   the second
    "enter"     a module whose one input feeds colwise matmuls; naming it lets them share their
                collective, and sequence parallelism needs it

    The other roles do nothing without `sequence_parallel`. The sequence is dim 1.

    "split"     its output is cut along the sequence (the embedding)
    "join"      it needs the whole sequence in each of its inputs (the head)
    "tokenwise" it has weights and sees only this rank's tokens (norms, a router), so their
                gradients must be summed over the mesh

    Other modules run whole on every rank. The caller checks that the mesh divides the heads.
    """
    between = Shard(1) if sequence_parallel else Replicate()  # what flows between the pairs
    styles: dict[str, ParallelStyle | None] = {
        "colwise": ColwiseParallel(),
        "rowwise": RowwiseParallel(output_layouts=between),
        "enter": PrepareModuleInput(input_layouts=between, desired_input_layouts=Replicate()),
        "split": PrepareModuleOutput(output_layouts=Replicate(), desired_output_layouts=between),
        "join": None,
        # Each token is treated alone, so it does no harm to call the cut one of dim 0.
        "tokenwise": SequenceParallel(sequence_dim=0, use_local_output=True),
    }
    ties = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        ties[parameter].append(name)

    def join(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tuple(DTensor.from_local(x, mesh, [between]).full_tensor() for x in inputs)

    for pattern, role in plan.items():
        if isinstance(role, str) and role not in styles:
            raise ValueError(f"{pattern} has the role {role!r}, so take one of {list(styles)}")
        for name, module in _match(model, pattern).items():
            if role in ("split", "join", "tokenwise") and not sequence_parallel:
                continue
            if role in ("colwise", "rowwise") and isinstance(module, nn.Linear):
                width = module.out_features if role == "colwise" else module.in_features
                _check_divides(mesh, "tp", width, f"features of {name}")
            if role == "join":
                module.register_forward_pre_hook(join)
            else:
                style = styles[role] if isinstance(role, str) else role
                parallelize_module(module, mesh, style, src_data_rank=None)

    for first, *others in ties.values():  # each style made a new parameter, which undid the ties
        shared = model.get_parameter(first)
        for name in others:
            cuts = (getattr(p, "placements", None) for p in (shared, model.get_parameter(name)))
            if len(set(cuts)) > 1:
                raise ValueError(f"{first} and {name} are tied, so the plan must cut them alike")
            path, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(path), leaf, shared)


def apply_ep(model: nn.Module, mesh: DeviceMesh, pattern: str) -> None:
    """Divides the experts in each module that `pattern` matches over `mesh`, in equal runs.

    The module is one of two kinds:

    - Its weights are stacked, one expert to each index of dim 0. It is called as
      `module(tokens, counts)`, with the rows of `tokens` sorted by expert and `counts` a list.
    - It is a ModuleList, and the model calls every member in order, on zero rows if need be, as
      `expert(tokens)`. Each call is then its own exchange, so the ranks take turns: this is slower.

    An expert's gradient comes out as the sum over the mesh, not the mean. Follow this step with
    one that averages over all ranks, such as expert FSDP.
    """
    group = mesh.get_group()
    for name, experts in _match(model, pattern).items():
        if isinstance(experts, nn.ModuleList):
            _check_divides(mesh, "ep", len(experts), f"experts in {name}")
            _divide_list(experts, group)
            continue
        for path, module in experts.named_modules(prefix=name):
            for leaf, weight in list(module.named_parameters(recurse=False)):
                _check_divides(mesh, "ep", len(weight), f"experts in {path}")
                mine = distribute_tensor(weight.detach(), mesh, [Shard(0)], src_data_rank=None)
                setattr(module, leaf, nn.Parameter(mine, weight.requires_grad))
        _divide_stack(experts, group)


def _divide_stack(experts: nn.Module, group: dist.ProcessGroup) -> None:
    forward = experts.forward

    def run_own_experts(tokens: Tensor, counts: list[int]) -> Tensor:
        # The module is single-process code, so for this call it sees its shards as plain tensors.
        # An instance attribute hides the parameter of the same name.
        weights: list[tuple[nn.Module, str, Any]] = [
            (module, name, weight)
            for module in experts.modules()
            for name, weight in module.named_parameters(recurse=False)
        ]
        for module, name, weight in weights:
            vars(module)[name] = weight.to_local()
        try:
            return forward(tokens, counts)
        finally:
            for module, name, _ in weights:
                del vars(module)[name]

    experts.forward = lambda tokens, counts: _exchange(tokens, counts, run_own_experts, group)


def _divide_list(experts: nn.ModuleList, group: dist.ProcessGroup) -> None:
    def serve(expert: nn.Module, owner: int) -> None:
        forward = expert.forward

        def forward_at_owner(tokens: Tensor) -> Tensor:
            counts = [len(tokens) if rank == owner else 0 for rank in range(group.size())]
            return _exchange(tokens, counts, lambda rows, _: forward(rows), group)

        expert.forward = forward_at_owner

    for index in range(len(experts)):
        owner = index // (len(experts) // group.size())
        if owner != group.rank():
            experts[index] = nn.Identity()  # gets no rows, and keeps the names of the others
        serve(experts[index], owner)
    # Nothing on these weights says that other ranks hold other experts. A global norm has to know.
    experts.ep_size = group.size()  # type: ignore[assignment]


@torch.compiler.disable
def _exchange(
    tokens: Tensor,
    counts: list[int],
    run: Callable[[Tensor, list[int]], Tensor],
    group: dist.ProcessGroup,
) -> Tensor:
    """Takes each row of `tokens` to its expert and returns the answers in the same order.

    Say two ranks have the experts (a, b) and (c, d), and "c0" is rank 0's tokens for expert c:

                        rank 0          rank 1
        tokens          a0 b0 c0 d0     a1 b1 c1 d1
        all-to-all      a0 b0 a1 b1     c0 d0 c1 d1     sorted by sender
        regroup         a0 a1 b0 b1     c0 c1 d0 d1     sorted by expert, ready to run

    The answers take the same steps in reverse.
    """
    # First the counts travel, so that each rank knows how many rows will arrive.
    leaving = torch.tensor(counts, device=tokens.device)
    arriving = torch.empty_like(leaving)
    dist.all_to_all_single(arriving, leaving, group=group)
    own = len(counts) // group.size()
    sent, by_sender = _rows_of(counts, own), _rows_of(arriving.tolist(), own)  # [rank][expert]
    by_expert = [list(column) for column in zip(*by_sender, strict=True)]  # [expert][rank]
    send_sizes, receive_sizes = list(map(sum, sent)), list(map(sum, by_sender))

    arrived = _AllToAll.apply(tokens, send_sizes, receive_sizes, group)
    answers = run(_regroup(arrived, by_sender), list(map(sum, by_expert)))
    return _AllToAll.apply(_regroup(answers, by_expert), receive_sizes, send_sizes, group)


def _rows_of(values: list[int], width: int) -> list[list[int]]:
    return [values[start : start + width] for start in range(0, len(values), width)]


def _regroup(rows: Tensor, sizes: list[list[int]]) -> Tensor:
    """`rows` is in pieces of `sizes[i][j]` rows, sorted by i. Returns them sorted by j."""
    pieces, width = rows.split([size for line in sizes for size in line]), len(sizes[0])
    return torch.cat([piece for j in range(width) for piece in pieces[j::width]])


class _AllToAll(torch.autograd.Function):
    """Sends `send_sizes[r]` rows to each rank r. Their gradients come back along the same path."""

    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        send_sizes: list[int],
        receive_sizes: list[int],
        group: dist.ProcessGroup,
    ) -> Tensor:
        ctx.way_back = receive_sizes, send_sizes, group
        received = rows.new_empty(sum(receive_sizes), *rows.shape[1:])
        dist.all_to_all_single(received, rows.contiguous(), receive_sizes, send_sizes, group)
        return received

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None]:
        return _AllToAll.apply(*gradients, *ctx.way_back), None, None, None


def _match(model: nn.Module, pattern: str) -> dict[str, nn.Module]:
    """The modules whose names match. A `*` never crosses a dot."""
    parts = pattern.split(".")
    found = {
        name: module
        for name, module in model.named_modules()
        if name.count(".") == len(parts) - 1 and all(map(fnmatchcase, name.split("."), parts))
    }
    if not found:
        raise ValueError(f"{pattern!r} matches no module, so check it against named_modules()")
    return found


def _check_divides(mesh: DeviceMesh, axis: str, count: int, what: str) -> None:
    if count % mesh.size():
        choices = [n for n in range(1, mesh.size()) if count % n == 0 == mesh.size() % n]
        raise ValueError(
            f"{axis} {mesh.size()} does not divide the {count} {what}, so take {axis} in {choices}"
        )
