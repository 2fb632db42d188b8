"""Tensor and expert parallelism: splitting the computation itself, where FSDP splits its storage.

Tensor parallelism (TP) gives several ranks the same tokens, and splits a pair of matmuls among them
so that nothing is sent between the two matmuls. The first is split by output features ("colwise"),
and the second by input features ("rowwise"). Each rank then has a partial sum of the result, which
one all-reduce completes. Backward needs one more, for the gradient of the pair's input. (The names
are for the W in x @ W. nn.Linear stores W transposed, so "colwise" splits its weight by rows.)

Between such pairs, all those ranks repeat the same work, such as norms. With sequence parallelism,
each keeps only its part of the sequence there. The all-reduce then becomes a reduce-scatter after a
pair, and an all-gather before the next.

The embedding and the head can be split too, by the vocabulary. With long sequences that saves the
most of all, since the loss can then be taken with no rank holding all the logits (lesson 18).

Expert parallelism (EP) is for a mixture of experts, and gives each rank some of the experts. Their
weights stay where they are: an all-to-all sends each token to its expert, and another sends the
answer back. A `mesh` here is a row of ranks, such as `tp` or `ep` from parallel.py's meshes.

    import time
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
    time.sleep(0.2)  # gloo's threads can abort a process that exits while they are tidying up
"""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Placement,
    Replicate,
    Shard,
    distribute_tensor,
)
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    PrepareModuleOutput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

__all__ = ["apply_ep", "apply_tp", "sharded_logits", "summed_cross_entropy"]

# Tensor parallelism


def apply_tp(
    model: nn.Module,
    mesh: DeviceMesh,
    plan: Mapping[str, str | ParallelStyle],
    *,
    sequence_parallel: bool = False,
    check: bool = True,
) -> None:
    """Applies `plan`, which maps name patterns to torch's parallel styles or to these roles:

        "colwise"     the first matmul of a pair
        "rowwise"     the second
        "enter"       a module whose one input feeds colwise matmuls, such as attention
        "split"       a module after which the sequence (dim 1) is split: the embedding
        "join"        a module that needs the whole sequence in each input: the head
        "tokenwise"   a module with weights that sees only this rank's tokens: a norm, a router
        "headwise"    a module with weights that sees only this rank's heads: a norm of the queries
        "vocabulary"  the embedding or the head, in place of "split" or "join", to shard its rows

    Each role causes these collectives:

                      plain TP                     with sequence_parallel
                      forward      backward        forward          backward
        "enter"       -            all-reduce      all-gather       reduce-scatter
        "colwise"     -            -               -                -
        "rowwise"     all-reduce   -               reduce-scatter   all-gather
        "split"       -            -               -                all-gather
        "join"        -            -               all-gather       -
        "tokenwise"   -            -               -                all-reduce*
        "headwise"    -            all-reduce*     -                all-reduce*

    In Megatron's terms, "enter" is f and "rowwise" ends with g. Plain TP also works with no
    "enter", but then each colwise matmul has its own all-reduce in backward. An all-reduce* is of
    the module's weight gradients, and waits until FSDP2 or the optimizer uses them. With the role
    "vocabulary", an embedding sends as "rowwise" does, and a head as "enter". `sharded_logits`
    has the rest. A vocabulary so small that some rank would get none of it stays whole.

    A weight with no role is copied to every rank, and nothing sums its gradient. That is right only
    if it sees all the tokens and all the heads. If it doesn't, you must sum it yourself, and its
    first backward warns of that, unless `check` is off or the whole model is under torch.compile.

    Two things are yours to check: that the mesh's size divides the number of attention heads, and
    that no colwise matmul is several fused into one, such as q, k and v, or gate and up.
    """
    # A placement says how a tensor lies on the mesh: sharded along a dim, or copied to every rank.
    # A style declares the placements that a module takes and gives, and torch runs the collectives.
    between = Shard(1) if sequence_parallel else Replicate()  # activations between the pairs
    styles: dict[str, ParallelStyle] = {
        "colwise": ColwiseParallel(),
        "rowwise": RowwiseParallel(output_layouts=between),
        # In plain TP this only labels the input as replicated. In backward, the colwise matmuls
        # give partial sums for its gradient, and torch all-reduces those to match the label.
        "enter": PrepareModuleInput(input_layouts=between, desired_input_layouts=Replicate()),
        "split": PrepareModuleOutput(output_layouts=Replicate(), desired_output_layouts=between),
        # Its input may be [tokens, features], with no dim 1 for the sequence. Since it treats each
        # token alone, we can always declare dim 0 as the sharded one.
        "tokenwise": SequenceParallel(sequence_dim=0, use_local_output=True),
    }
    styles["headwise"] = styles["tokenwise"]  # either way, each rank has some of the input's rows

    def join(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tuple(DTensor.from_local(x, mesh, [between]).full_tensor() for x in inputs)

    names = _names_of_parameters(model)
    for pattern, planned in plan.items():
        for name, module in _match(model, pattern).items():
            role = _role_of(name, module, planned, mesh)
            if role in ("split", "join", "tokenwise") and not sequence_parallel:
                continue
            if role == "join":
                module.register_forward_pre_hook(join)
            elif role == "vocabulary":
                split = _split_embedding if isinstance(module, nn.Embedding) else _split_head
                split(module, mesh, between)
            else:
                style = styles[role] if isinstance(role, str) else role
                # With no source rank, each rank cuts its shard from its own copy: nothing is sent.
                parallelize_module(module, mesh, style, src_data_rank=None)
    _restore_parameters(model, names)
    if check:
        _watch_weights_with_no_role(model, mesh, plan, sequence_parallel)


# A split vocabulary


@contextmanager
def sharded_logits(model: nn.Module) -> Iterator[None]:
    """In here, a head with the role "vocabulary" gives a DTensor of this rank's logits alone.

    Anywhere else it gives all the logits, as sampling needs. So to save their memory, write:

        with sharded_logits(model):
            logits = model(inputs)
        summed_cross_entropy(logits, labels).backward()
    """
    heads = [module for module in model.modules() if vars(module).get("_joins_logits")]
    for head in heads:
        vars(head)["_joins_logits"] = False
    try:
        yield
    finally:
        for head in heads:
            vars(head)["_joins_logits"] = True


def summed_cross_entropy(logits: Tensor, labels: Tensor, ignore_index: int = -100) -> Tensor:
    """F.cross_entropy in fp32, summed over the tokens. `logits` may be from `sharded_logits`.

    A token's loss is the log-sum-exp of its logits, less its label's logit. Each rank works out
    both for its own logits, and one all-reduce shares those two numbers. Backward sends nothing.
    """
    labels = labels.flatten()
    if not isinstance(logits, DTensor):
        flat = logits.flatten(0, -2).float()
        return F.cross_entropy(flat, labels, ignore_index=ignore_index, reduction="sum")
    mesh, is_valid = logits.device_mesh, labels != ignore_index
    mine = logits.to_local().flatten(0, -2).float()  # [tokens, this rank's ids]
    rows, is_mine = _locate(labels.where(is_valid, 0), logits.size(-1), mesh)
    labels_logit = mine[torch.arange(len(rows), device=rows.device), rows].where(is_mine, 0)
    largest = mine.detach().amax(1)  # by hand, as torch's logsumexp holds one more copy of `mine`
    log_sum = (mine - largest[:, None]).exp_().sum(1).log() + largest
    both = torch.stack([labels_logit, log_sum])[..., None]  # [2, tokens, 1]
    labels_logits, log_sums = _join(both, mesh.size(), mesh)  # each is [tokens, ranks]
    return (log_sums.logsumexp(1) - labels_logits.sum(1)).where(is_valid, 0).sum()


def _split_embedding(module: Any, mesh: DeviceMesh, between: Placement) -> None:
    shard = distribute_tensor(module.weight.detach(), mesh, [Shard(0)], src_data_rank=None)
    module.weight = nn.Parameter(shard)
    own, padding = _own_ids(module.num_embeddings, mesh), module.padding_idx
    padding = padding - own.start if padding in own else None

    def forward(ids: Tensor) -> Tensor:
        rows, is_mine = _locate(ids, module.num_embeddings, mesh)
        found = F.embedding(rows, module.weight.to_local(), padding)
        # One rank has each token's vector, and the others have zeros. So their sum is the answer.
        partial = DTensor.from_local(found.where(is_mine[..., None], 0), mesh, [Partial()])
        return partial.redistribute(placements=[between]).to_local()

    module.forward = forward


def _split_head(module: Any, mesh: DeviceMesh, between: Placement) -> None:
    style = ColwiseParallel(input_layouts=between, use_local_output=False)
    parallelize_module(module, mesh, style, src_data_rank=None)

    def join_if_asked(head: Any, _inputs: Any, logits: DTensor) -> Tensor:
        return _join(logits.to_local(), logits.size(-1), mesh) if head._joins_logits else logits

    module._joins_logits = True
    module.register_forward_hook(join_if_asked)


def _own_ids(size: int, mesh: DeviceMesh) -> range:
    """As `torch.chunk` cuts them: 10 ids on 4 ranks are 3 + 3 + 3 + 1."""
    each = math.ceil(size / mesh.size())
    return range(size)[mesh.get_local_rank() * each :][:each]


def _locate(ids: Tensor, size: int, mesh: DeviceMesh) -> tuple[Tensor, Tensor]:
    """Each id's row in this rank's shard, and whether it is this rank's. If not, row 0 will do."""
    own = _own_ids(size, mesh)
    is_mine = (ids >= own.start) & (ids < own.stop)
    rows = torch.where(is_mine, ids - own.start, 0)
    # An id that no rank has gets a row out of range, so that torch raises its usual error.
    return rows.where((ids >= 0) & (ids < size), size), is_mine


def _join(mine: Tensor, size: int, mesh: DeviceMesh) -> Tensor:
    """Joins the ranks' shards along the last dim, as a sum of copies that are padded with zeros."""
    # An all-gather would send half as much, but DTensor's crashes under gloo on a GPU.
    own = _own_ids(size, mesh)
    padded = F.pad(mine, (own.start, size - own.stop))
    return DTensor.from_local(padded, mesh, [Partial()]).full_tensor()


# Expert parallelism


def apply_ep(model: nn.Module, mesh: DeviceMesh, pattern: str) -> None:
    """Gives each rank of `mesh` an equal share of the experts in the modules that match `pattern`.

    Such a module is one of two kinds:

    - Its weights are stacked, one expert to each index of dim 0. It is called as
      `module(tokens, counts)`, with the rows of `tokens` sorted by expert and `counts` a list.
    - It is a ModuleList, and the model calls every member in order, as `expert(tokens)`, and uses
      the answer, even if it has zero rows. Each call has its own all-to-alls, so the ranks take
      turns: this is slower.

    An expert's gradient comes out as the sum over the mesh, not the mean. Follow this step with
    `apply_expert_fsdp` in parallel.py, whose docstring works out what to divide that sum by.
    """
    for name, experts in _match(model, pattern).items():
        if isinstance(experts, nn.ModuleList):
            _divide_list(name, experts, mesh)
        else:
            _divide_stack(name, experts, mesh)


@torch.compiler.disable  # the shapes depend on the data
def _exchange(
    tokens: Tensor,
    counts: list[int],
    run_own_experts: Callable[[Tensor, list[int]], Tensor],
    group: dist.ProcessGroup,
) -> Tensor:
    """Takes each row of `tokens` to its expert and returns the answers in the same order.

    Say two ranks have the experts (a, b) and (c, d), and "c0" is rank 0's tokens for expert c:

                        rank 0          rank 1
        tokens          a0 b0 c0 d0     a1 b1 c1 d1
        all-to-all      a0 b0 a1 b1     c0 d0 c1 d1     sorted by sender
        regroup         a0 a1 b0 b1     c0 c1 d0 d1     sorted by expert, ready to run

    The answers take the same steps in reverse. So forward has three all-to-alls (the counts, the
    tokens and the answers), and backward has two (the gradients of the answers and of the tokens).
    """
    # 1. Exchange the counts, so that each rank knows how many rows will arrive.
    leaving = torch.tensor(counts).to(tokens.device, non_blocking=True)
    arriving = torch.empty_like(leaving)
    dist.all_to_all_single(arriving, leaving, group=group)
    per_rank = len(counts) // group.size()
    by_receiver = _as_table(counts, per_rank)  # [rank][its expert]
    by_sender = _as_table(arriving.tolist(), per_rank)  # [rank][my expert]
    by_expert = [list(column) for column in zip(*by_sender, strict=True)]  # [my expert][rank]
    send_sizes = [sum(row) for row in by_receiver]
    receive_sizes = [sum(row) for row in by_sender]

    # 2. Send the tokens, run this rank's experts on what arrives, and send the answers back.
    arrived = _AllToAll.apply(tokens, send_sizes, receive_sizes, group)
    answers = run_own_experts(_regroup(arrived, by_sender), [sum(row) for row in by_expert])
    return _AllToAll.apply(_regroup(answers, by_expert), receive_sizes, send_sizes, group)


def _as_table(values: list[int], width: int) -> list[list[int]]:
    return [values[start : start + width] for start in range(0, len(values), width)]


def _regroup(rows: Tensor, sizes: list[list[int]]) -> Tensor:
    """`rows` is in pieces of `sizes[i][j]` rows, sorted by i. Returns them sorted by j."""
    pieces = rows.split([size for row in sizes for size in row])
    width = len(sizes[0])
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
        ctx.send_sizes, ctx.receive_sizes, ctx.group = send_sizes, receive_sizes, group
        received = rows.new_empty(sum(receive_sizes), *rows.shape[1:])
        dist.all_to_all_single(received, rows.contiguous(), receive_sizes, send_sizes, group)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        sent_back = _AllToAll.apply(gradient, ctx.receive_sizes, ctx.send_sizes, ctx.group)
        return sent_back, None, None, None


def _divide_stack(name: str, experts: nn.Module, mesh: DeviceMesh) -> None:
    """Shards each weight along dim 0, and puts `_exchange` around the module's forward."""
    places = []  # (module, attribute) of each weight
    for path, module in experts.named_modules(prefix=name):
        for attribute, weight in list(module.named_parameters(recurse=False)):
            _check_divides(mesh, "ep", len(weight), f"experts in {path}")
            shard = distribute_tensor(weight.detach(), mesh, [Shard(0)], src_data_rank=None)
            setattr(module, attribute, nn.Parameter(shard, weight.requires_grad))
            places.append((module, attribute))
    forward, group = experts.forward, mesh.get_group()

    def run_own_experts(tokens: Tensor, counts: list[int]) -> Tensor:
        # The module is single-process code, and should see this rank's experts as plain tensors,
        # not as DTensors. Python looks in vars(module) before torch looks for a parameter, so an
        # entry there stands in for the parameter during this call.
        for module, attribute in places:
            vars(module)[attribute] = getattr(module, attribute).to_local()
        try:
            return forward(tokens, counts)
        finally:
            for module, attribute in places:
                del vars(module)[attribute]

    experts.forward = lambda tokens, counts: _exchange(tokens, counts, run_own_experts, group)


# Experts in a ModuleList


def _divide_list(name: str, experts: nn.ModuleList, mesh: DeviceMesh) -> None:
    """Keeps this rank's experts. A call to any expert then sends its tokens to the owner."""
    _check_divides(mesh, "ep", len(experts), f"experts in {name}")
    group = mesh.get_group()
    per_rank = len(experts) // group.size()
    for index in range(len(experts)):
        owner = index // per_rank
        if owner != group.rank():
            experts[index] = nn.Identity()  # a placeholder, so that the others keep their names
        _run_at_owner(experts[index], owner, group)
    # These weights are plain tensors, so nothing on them says that other ranks hold other experts.
    # accumulate.py reads this attribute, to take the gradient's norm over all the experts.
    vars(experts)["ep_mesh"] = mesh


def _run_at_owner(expert: nn.Module, owner: int, group: dist.ProcessGroup) -> None:
    forward = expert.forward

    def forward_at_owner(tokens: Tensor) -> Tensor:
        # Behind frozen layers the tokens need no gradient, and a placeholder has no weights. Only
        # the owner would then run the all-to-alls of backward, so we make every rank need them.
        if torch.is_grad_enabled() and not tokens.requires_grad:
            tokens = tokens.detach().requires_grad_()
        counts = [0] * group.size()
        counts[owner] = len(tokens)
        return _exchange(tokens, counts, lambda rows, _: forward(rows), group)

    expert.forward = forward_at_owner


# Machinery, and guards for the arguments


def _match(model: nn.Module, pattern: str) -> dict[str, nn.Module]:
    """The modules whose names match. A `*` never crosses a dot."""
    parts, found = pattern.split("."), {}
    for name, module in model.named_modules():
        path = name.split(".")
        if len(path) == len(parts) and all(map(fnmatchcase, path, parts)):
            found[name] = module
    if not found:
        raise ValueError(f"{pattern!r} matches no module, so check it against named_modules()")
    return found


def _names_of_parameters(model: nn.Module) -> dict[Tensor, list[str]]:
    """A tied parameter, such as an embedding that is also the head, has two names."""
    names: dict[Tensor, list[str]] = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[parameter].append(name)
    return names


def _restore_parameters(model: nn.Module, names: dict[Tensor, list[str]]) -> None:
    """A style makes new parameters, which unties them and may unfreeze them. This undoes both."""
    for old, (first, *others) in names.items():
        shared = model.get_parameter(first).requires_grad_(old.requires_grad)
        for name in others:
            other = model.get_parameter(name)
            if getattr(shared, "placements", None) != getattr(other, "placements", None):
                raise ValueError(f"{first} and {name} are tied, so the plan must shard them alike")
            path, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(path), attribute, shared)


def _role_of(
    name: str, module: Any, role: str | ParallelStyle, mesh: DeviceMesh
) -> str | ParallelStyle:
    """Refuses a role that the module can't take. Keeps a tiny vocabulary whole."""
    roles = ["colwise", "rowwise", "enter", "split", "join", "tokenwise", "headwise", "vocabulary"]
    if isinstance(role, str) and role not in roles:
        raise ValueError(f"{name} has the role {role!r}, so take one of {roles}")
    if role in ("colwise", "rowwise") and isinstance(module, nn.Linear):
        features = module.out_features if role == "colwise" else module.in_features
        _check_divides(mesh, "tp", features, f"features of {name}")
    if role != "vocabulary":
        return role
    is_embedding = type(module).forward is nn.Embedding.forward
    has_options = is_embedding and (module.max_norm or module.scale_grad_by_freq or module.sparse)
    if has_options or not (is_embedding or isinstance(module, nn.Linear)):
        raise ValueError(f'{name} is no plain nn.Embedding or nn.Linear, so take "split" or "join"')
    size, ranks = len(module.weight), mesh.size()
    if (ranks - 1) * math.ceil(size / ranks) >= size:  # the last rank would get no row
        return "split" if is_embedding else "join"
    return role


def _check_divides(mesh: DeviceMesh, axis: str, count: int, what: str) -> None:
    size = mesh.size()
    if count % size != 0:
        choices = [n for n in range(1, size) if count % n == 0 and size % n == 0]
        raise ValueError(
            f"{axis} {size} does not divide the {count} {what}, so take {axis} in {choices}"
        )


# Guard: weights that the plan has missed
#
# A plan doesn't say where in forward a weight is used. A position embedding with no role is right
# if it is added before the sequence is split, and wrong if it is added after. The gradient tells:
# if each rank has seen only some of the tokens or heads, the ranks' gradients differ.


def _watch_weights_with_no_role(
    model: nn.Module, mesh: DeviceMesh, plan: Mapping[str, Any], sequence_parallel: bool
) -> None:
    """Compares the ranks' gradients after each backward, until each suspect has had one."""
    suspects = _suspects(model, plan, sequence_parallel)

    def compare() -> None:
        divided = [one for one in model.modules() if "ep_mesh" in vars(one)]  # lists of experts
        experts = {module for one in divided for module in one.modules()}
        for name, (module, attribute) in list(suspects.items()):
            if module in experts or _compare_copies(name, getattr(module, attribute).grad, mesh):
                del suspects[name]

    def when_backward_starts(_gradient: Tensor) -> None:
        # A callback runs when backward ends. One that it queues runs later still, after FSDP2's.
        queue = torch.autograd.Variable._execution_engine.queue_callback  # has no public name
        queue(lambda: queue(compare))

    def after_forward(_module: nn.Module, _inputs: Any, output: Any) -> None:
        if not torch.compiler.is_compiling() and suspects:
            for tensor in _tensors_in(output):
                if tensor.requires_grad:
                    tensor.register_hook(when_backward_starts)

    if suspects:
        model.register_forward_hook(after_forward)


def _suspects(
    model: nn.Module, plan: Mapping[str, Any], sequence_parallel: bool
) -> dict[str, tuple[nn.Module, str]]:
    """The weights that the plan leaves plain, and that may see only some tokens or heads."""
    exposed = set(model.modules()) if sequence_parallel else set()
    sees_all: set[nn.Module] = set()
    for pattern, role in plan.items():
        for name, module in _match(model, pattern).items():
            if role == "colwise" or isinstance(role, ColwiseParallel):  # its parent has the heads
                exposed.update(model.get_submodule(name.rpartition(".")[0]).modules())
            elif role in ("split", "join", "vocabulary"):
                sees_all.update(module.modules())
    suspects = {}
    for name, weight in model.named_parameters():
        path, _, attribute = name.rpartition(".")
        module = model.get_submodule(path)
        if module in exposed and module not in sees_all and not isinstance(weight, DTensor):
            suspects[name] = (module, attribute)
    return suspects


def _compare_copies(name: str, gradient: Tensor | None, mesh: DeviceMesh) -> bool:
    """All-gathers the ranks' gradients, and warns if they differ.

    It can't raise, since the caller may be about to sum them, or may have split the weight by hand.
    Returns whether that settles the matter for this weight. Zeros, or no gradient, prove nothing.
    """
    if gradient is None:
        return False
    if isinstance(gradient, DTensor):  # FSDP2 has sharded the weight since
        tp_ranks_in_its_mesh = torch.isin(mesh.mesh, gradient.device_mesh.mesh).sum()
        if tp_ranks_in_its_mesh > 1:  # as for experts, whose gradients FSDP2 sums over those ranks
            return True
        gradient = gradient.to_local()
    if gradient.numel() == 0:
        return True
    copies = DTensor.from_local(gradient.to_dense()[None], mesh, [Shard(0)]).full_tensor()
    size = copies.norm().item()
    if (copies - copies[0]).norm() > 0.01 * size:  # far more than rounding
        warnings.warn(
            f"the gradient of {name} differs between the tp ranks. If it sees only some tokens or "
            'heads, put it in a module with the role "tokenwise" or "headwise", or sum it yourself '
            "and pass check=False. Otherwise give the ranks the same input and dropout seed.",
            stacklevel=1,
        )
    return 0 < size < math.inf


def _tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Mapping):
        value = list(value.values())
    elif is_dataclass(value):
        value = [getattr(value, field.name, None) for field in fields(value)]
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []
