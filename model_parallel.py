"""Tensor and expert parallelism: splitting the computation itself, where FSDP splits its storage.

This file assumes lessons 1 to 18. Its sections on the vocabulary also assume lesson 24.

Tensor parallelism (TP) gives several ranks the same tokens, and splits a pair of matmuls among them
so that nothing is sent between the two matmuls. The first is split by output features ("colwise"),
and the second by input features ("rowwise"). Each rank then has a partial sum of the result, which
one all-reduce completes. Backward needs one more, for the gradient of the pair's input. (The names
are for the W in x @ W. nn.Linear stores W transposed, so "colwise" splits its weight by rows.)

Between such pairs, all those ranks repeat the same work, such as norms. With sequence parallelism,
each keeps only its part of the sequence there. The all-reduce then becomes a reduce-scatter after a
pair, and an all-gather before the next.

The embedding and the head can be split too, by the vocabulary. With long sequences that saves the
most of all, since the loss can then be taken with no rank holding all the logits (lesson 24).
`summed_cross_entropy` is that loss. It works on a few tokens at a time, so it saves memory even if
the vocabulary is not split.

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
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from fnmatch import fnmatchcase
from types import MethodType
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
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

    An all-reduce* is of the gradients of the module's own weights. Each rank has seen only some of
    the tokens or heads, so it has only a part of those gradients. Backward leaves them as DTensors
    with the placement Partial, and the all-reduce runs later, when FSDP2 or the update needs them.

    In Megatron's terms, "enter" is f and "rowwise" ends with g. Plain TP also works with no
    "enter", but then each colwise matmul has its own all-reduce in backward.

    With the role "vocabulary", an embedding sends what "rowwise" does, and a head what "enter"
    does. The head then also joins its logits, unless it runs within `sharded_logits`. A vocabulary
    so small that some rank would get none of it is not split.

    `check` guards against three mistakes. Turn it off if you have seen to them yourself.

    - A weight with no role is copied to every rank, and nothing sums its gradient. That is right
      only if it sees all the tokens and all the heads. So backward raises if its gradients differ.
    - A colwise split must not cut through one of attention's heads.
    - Some models fuse two matmuls, such as gate and up, into one Linear. A colwise split would give
      one rank all of gate and another all of up, where each rank needs a part of both.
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
        # Once the input is labelled as sharded, torch knows that the weights' gradients are partial
        # sums. Nothing else depends on the label, so it needn't name the dim that is really split.
        # We name dim 0, because a router's input is [tokens, features], and has no sequence dim.
        "tokenwise": SequenceParallel(sequence_dim=0, use_local_output=True),
    }
    # A norm works on one vector at a time, be it a token's or a head's. In both roles, a rank has
    # only some of those vectors, so one style serves both.
    styles["headwise"] = styles["tokenwise"]

    def join(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tuple(DTensor.from_local(x, mesh, [between]).full_tensor() for x in inputs)

    if check:
        _check_pairs(model, plan, mesh)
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
    if sequence_parallel:
        _mark_the_split_sequence(model, plan, mesh)
    if check:
        _watch_weights_with_no_role(model, mesh)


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


def _split_embedding(module: Any, mesh: DeviceMesh, between: Placement) -> None:
    shard = distribute_tensor(module.weight.detach(), mesh, [Shard(0)], src_data_rank=None)
    module.weight = nn.Parameter(shard)
    own, padding = _own_ids(module.num_embeddings, mesh), module.padding_idx
    padding = padding - own.start if padding in own else None

    def forward(self: Any, ids: Tensor) -> Tensor:
        rows, is_mine = _locate(ids, self.num_embeddings, mesh)
        found = F.embedding(rows, self.weight.to_local(), padding)
        # One rank has each token's vector, and the others have zeros. So their sum is the answer.
        partial = DTensor.from_local(found.where(is_mine[..., None], 0), mesh, [Partial()])
        return partial.redistribute(placements=[between]).to_local()

    module.forward = MethodType(forward, module)  # a method, so a deep copy uses its own weights


def _split_head(module: Any, mesh: DeviceMesh, between: Placement) -> None:
    style = ColwiseParallel(input_layouts=between, use_local_output=False)
    parallelize_module(module, mesh, style, src_data_rank=None)

    def join_if_asked(head: Any, _inputs: Any, logits: DTensor) -> Tensor:
        if head._joins_logits:
            return _join_shards(logits.to_local(), logits.size(-1), mesh)
        return logits

    module._joins_logits = True
    module.register_forward_hook(join_if_asked)


def _own_ids(size: int, mesh: DeviceMesh) -> range:
    """As `torch.chunk` cuts them: 10 ids on 4 ranks are 3 + 3 + 3 + 1."""
    each = math.ceil(size / mesh.size())
    return range(size)[mesh.get_local_rank() * each :][:each]


def _locate(ids: Tensor, size: int, mesh: DeviceMesh | None) -> tuple[Tensor, Tensor]:
    """Each id's row in this rank's shard, and whether it is this rank's. If not, row 0 will do."""
    own = range(size) if mesh is None else _own_ids(size, mesh)
    is_mine = (ids >= own.start) & (ids < own.stop)
    rows = torch.where(is_mine, ids - own.start, 0)
    # An id that no rank has gets a row out of range, so that torch raises its usual error.
    return rows.where((ids >= 0) & (ids < size), size), is_mine


def _join_shards(mine: Tensor, size: int, mesh: DeviceMesh) -> Tensor:
    """Joins the ranks' shards along the last dim, as a sum of copies that are padded with zeros."""
    # An all-gather would send half as much. But under gloo on a GPU, DTensor's all-gather crashes.
    own = _own_ids(size, mesh)
    padded = F.pad(mine, (own.start, size - own.stop))
    return DTensor.from_local(padded, mesh, [Partial()]).full_tensor()


# The loss, on a whole or a split vocabulary
#
# With a large vocabulary, the logits are a step's largest tensor. F.cross_entropy in fp32 holds
# three more of their shape, at 4 bytes each. So we write its forward and backward by hand, and take
# only a chunk of the tokens to fp32 at a time.

_LOGITS_IN_A_CHUNK = 2**25  # 134 MB in fp32: enough work to hide the launch of each kernel


def summed_cross_entropy(
    logits: Tensor, labels: Tensor, ignore_index: int = -100, *, overwrite: bool = False
) -> Tensor:
    """F.cross_entropy in fp32, summed over the tokens. `logits` may be from `sharded_logits`.

    With `overwrite`, backward writes the logits' gradient over the logits, which halves the memory.
    Pass it if nothing else uses them. If another loss's backward needs them, torch raises "modified
    by an inplace operation". Under torch.compile, `overwrite` has no effect.
    """
    if labels.is_floating_point():
        raise ValueError(f"the labels must be integer ids, not {labels.dtype}")
    mesh, size = None, logits.size(-1)
    overwritten = logits.detach() if overwrite and not torch.compiler.is_compiling() else None
    if isinstance(logits, DTensor):
        _check_no_write_to_a_slice(logits)
        if logits.placements == (Shard(logits.ndim - 1),):
            mesh, logits = logits.device_mesh, logits.to_local()
        else:  # the caller has changed their placement, by taking a slice of them, say
            logits = logits.full_tensor()
    logits = logits.flatten(0, -2)  # [tokens, this rank's ids]
    labels = labels.reshape(len(logits), 1).long()
    is_valid = labels != ignore_index
    columns, is_mine = _locate(labels.where(is_valid, 0), size, mesh)
    losses = _CrossEntropy.apply(logits, columns, is_mine, mesh, overwritten)
    return losses.where(is_valid, 0).sum()


class _CrossEntropy(torch.autograd.Function):
    """A token's loss is the log-sum-exp of its logits, less its label's logit.

    With a split vocabulary, a rank works out three numbers for each token, from its own logits: the
    largest logit, the sum of exp(logit - that largest), and the label's logit if it has that one.
    One collective gives every rank all ranks' three numbers, from which it can finish the loss.
    Backward sends nothing. All tensors but the logits are [tokens, 1].
    """

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        columns: Tensor,
        is_mine: Tensor,
        mesh: DeviceMesh | None,
        overwritten: Tensor | None,  # the logits as the caller has them, if we may overwrite them
    ) -> Tensor:
        # Taking off the largest logit keeps exp in range. A mask may have made all of this rank's
        # logits -inf, and -inf less -inf is NaN. So we clamp the largest to a finite number.
        top = logits.amax(1, keepdim=True).float().clamp(min=torch.finfo(torch.float32).min)
        exp_sum = torch.empty_like(top)
        for chunk in _chunks(logits):
            exp_sum[chunk] = (logits[chunk] - top[chunk]).exp_().sum(1, keepdim=True)
        of_label = logits.gather(1, columns).float().where(is_mine, 0)
        if mesh is not None:
            parts = torch.stack([top, exp_sum, of_label])
            # Each of these three is [tokens, ranks].
            tops, exp_sums, of_labels = _join_shards(parts, mesh.size(), mesh)
            # Each rank took off its own largest logit. We rescale all the sums to the overall one.
            top = tops.amax(1, keepdim=True)
            exp_sum = (exp_sums * (tops - top).exp()).sum(1, keepdim=True)
            of_label = of_labels.sum(1, keepdim=True)
        ctx.save_for_backward(logits, columns, is_mine, top, exp_sum, overwritten)
        return exp_sum.log() + (top - of_label)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None, None]:
        """The gradient is the softmax, less 1 at the label."""
        logits, columns, is_mine, top, exp_sum, overwritten = ctx.saved_tensors
        softmax_at_label = (logits.gather(1, columns) - top).exp() / exp_sum
        at_label = (softmax_at_label - is_mine.float()) * upstream
        if overwritten is None:
            gradient = torch.empty_like(logits)
        else:
            gradient = logits.detach()
            # A tensor's version counts the writes to it, and autograd checks that before another
            # loss's backward reads the tensor. We write to the shard inside a DTensor, which leaves
            # the DTensor's own version as it was. So we add 1 to that version ourselves.
            torch.autograd.graph.increment_version(overwritten)
        factor = upstream / exp_sum
        for chunk in _chunks(logits):
            torch.mul((logits[chunk] - top[chunk]).exp_(), factor[chunk], out=gradient[chunk])
        return gradient.scatter_(1, columns, at_label.to(gradient.dtype)), None, None, None, None


def _chunks(logits: Tensor) -> list[slice]:
    tokens, ids = logits.shape
    if torch.compiler.is_compiling():  # its fused kernels store nothing in fp32 anyway
        return [slice(None)]
    step = math.ceil(_LOGITS_IN_A_CHUNK / ids)
    return [slice(start, start + step) for start in range(0, tokens, step)]


# Expert parallelism


def apply_ep(model: nn.Module, mesh: DeviceMesh, pattern: str) -> None:
    """Gives each rank of `mesh` an equal share of the experts in the modules that match `pattern`.

    Such a module is one of two kinds:

    - Its weights are stacked, one expert to each index of dim 0. It is called as
      `module(tokens, counts)`. The rows of `tokens` are sorted by expert, and `counts`, which is a
      list or a tensor, says how many each has.
    - It is a ModuleList, and the model calls every member in order, as `expert(tokens)`, and uses
      the answer, even if it has zero rows. This is slower, because each call runs just one expert,
      so only that expert's owner computes while the other ranks wait.

    To train the experts, follow this step with `apply_expert_fsdp` in parallel.py, or backward will
    raise. An expert's gradient is a sum over the mesh, and that step turns it into the mean.
    """
    for name, experts in _match(model, pattern).items():
        if isinstance(experts, nn.ModuleList):
            _divide_list(name, experts, mesh)
        else:
            _divide_stack(name, experts, mesh)


@torch.compiler.disable  # the shapes depend on the data
def _exchange(
    tokens: Tensor,
    counts: list[int] | Tensor,
    run_own_experts: Callable[[Tensor, Any], Tensor],
    group: dist.ProcessGroup,
) -> Tensor:
    """Takes each row of `tokens` to its expert and returns the answers in the same order.

    Say two ranks have the experts (a, b) and (c, d), and "c0" is rank 0's tokens for expert c:

                        rank 0          rank 1
        tokens          a0 b0 c0 d0     a1 b1 c1 d1
        all-to-all      a0 b0 a1 b1     c0 d0 c1 d1     sorted by sender
        sort            a0 a1 b0 b1     c0 c1 d0 d1     sorted by expert, ready to run

    The answers take the same steps in reverse. So forward has three all-to-alls (the counts, the
    tokens and the answers), and backward has two (the gradients of the answers and of the tokens).
    """
    # 1. Exchange the counts, so that each rank knows how many rows will arrive. Step 3 needs
    # those sizes as Python numbers, so here the host must wait for the device (lesson 2).
    leaving = torch.as_tensor(counts).to(tokens.device, non_blocking=True)
    leaving = leaving.reshape(group.size(), -1)  # [receiver, its expert]
    arriving = torch.empty_like(leaving)  # [sender, my expert]
    dist.all_to_all_single(arriving, leaving, group=group)
    sent, received = torch.stack([leaving, arriving]).cpu()
    send_sizes, receive_sizes = sent.sum(1).tolist(), received.sum(1).tolist()
    own_counts = arriving.sum(0) if isinstance(counts, Tensor) else received.sum(0).tolist()

    # 2. The rows will arrive in pieces, such as a0 b0 a1 b1. Find the order that sorts them.
    rows = torch.arange(sum(receive_sizes), device=tokens.device)
    ends_of_pieces = arriving.flatten().cumsum(0)
    piece_of_each_row = torch.searchsorted(ends_of_pieces, rows, right=True)
    expert_of_each_row = piece_of_each_row % arriving.size(1)
    # We sort them as floats, since Huawei's Ascend NPUs sort integers slowly.
    order = expert_of_each_row.float().argsort(stable=True)

    # 3. Send the tokens, run this rank's experts on what arrives, and send the answers back.
    arrived = _AllToAll.apply(tokens, send_sizes, receive_sizes, group)
    answers = run_own_experts(arrived.index_select(0, order), own_counts)
    # Undo the sort: answer i belongs to the row that arrived at order[i], so we copy it there.
    answers = torch.empty_like(answers).index_copy_(0, order, answers)
    return _AllToAll.apply(answers, receive_sizes, send_sizes, group)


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
    for path, module, attribute in _places_of_weights(experts):
        weight = getattr(module, attribute)
        _check_divides(mesh, "ep", len(weight), f"experts in {name}.{path}")
        shard = distribute_tensor(weight.detach(), mesh, [Shard(0)], src_data_rank=None)
        setattr(module, attribute, nn.Parameter(shard, weight.requires_grad))
    plain_forward, group = _unbound_forward(experts), mesh.get_group()

    def run_own_experts(self: nn.Module, tokens: Tensor, counts: Any) -> Tensor:
        # The module is single-process code, and should see this rank's experts as plain tensors,
        # not as DTensors. Python looks in vars(module) before torch looks for a parameter, so an
        # entry there stands in for the parameter during this call.
        places = _places_of_weights(self)
        for _, module, attribute in places:
            vars(module)[attribute] = getattr(module, attribute).to_local()
        try:
            return plain_forward(self, tokens, counts)
        finally:
            for _, module, attribute in places:
                del vars(module)[attribute]

    def forward(self: nn.Module, tokens: Tensor, counts: list[int] | Tensor) -> Tensor:
        answers = _exchange(tokens, counts, MethodType(run_own_experts, self), group)
        _check_fsdp_will_average([self], answers)
        return answers

    experts.forward = MethodType(forward, experts)


# Experts in a ModuleList


def _divide_list(name: str, experts: nn.ModuleList, mesh: DeviceMesh) -> None:
    """Keeps this rank's experts. A call to any expert then sends its tokens to the owner."""
    _check_divides(mesh, "ep", len(experts), f"experts in {name}")
    group = mesh.get_group()
    per_rank = len(experts) // group.size()
    own_experts = list(experts)[group.rank() * per_rank :][:per_rank]
    for index in range(len(experts)):
        owner = index // per_rank
        if owner != group.rank():
            experts[index] = nn.Identity()  # a placeholder, so that the others keep their names
        _run_at_owner(experts[index], owner, group, own_experts)
    # These weights are plain tensors, so nothing on them says that other ranks hold other experts.
    # accumulate.py reads this attribute, to take the gradient's norm over all the experts.
    vars(experts)["ep_mesh"] = mesh


def _run_at_owner(
    expert: nn.Module, owner: int, group: dist.ProcessGroup, own_experts: list[nn.Module]
) -> None:
    plain_forward = _unbound_forward(expert)

    def forward(self: nn.Module, tokens: Tensor) -> Tensor:
        # Behind frozen layers the tokens need no gradient, and a placeholder has no weights. Only
        # the owner would then run the all-to-alls of backward, so we make every rank need them.
        if torch.is_grad_enabled() and not tokens.requires_grad:
            tokens = tokens.detach().requires_grad_()
        counts = [0] * group.size()
        counts[owner] = len(tokens)
        answers = _exchange(tokens, counts, lambda rows, _: plain_forward(self, rows), group)
        _check_fsdp_will_average(own_experts, answers)
        return answers

    expert.forward = MethodType(forward, expert)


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


def _places_of_weights(root: nn.Module) -> list[tuple[str, nn.Module, str]]:
    """Each weight's name, its module, and its attribute there."""
    places = []
    for name, _ in root.named_parameters(remove_duplicate=False):
        path, _, attribute = name.rpartition(".")
        places.append((name, root.get_submodule(path), attribute))
    return places


def _unbound_forward(module: nn.Module) -> Callable[..., Tensor]:
    """The module's present forward, as a function of `self`, which may later be a deep copy."""
    forward: Any = module.forward
    is_method = getattr(forward, "__self__", None) is module
    return forward.__func__ if is_method else lambda _, *inputs: forward(*inputs)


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


def _mark_the_split_sequence(model: nn.Module, plan: Mapping[str, Any], mesh: DeviceMesh) -> None:
    """parallel.py reads `sequence_parts`, to work out what to divide an expert's gradient by."""
    joins = [one for name in plan if plan[name] == "join" for one in _match(model, name).values()]
    sees_it_whole = {inner for module in joins for inner in module.modules()}
    for module in set(model.modules()) - sees_it_whole:
        vars(module)["sequence_parts"] = mesh.size()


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


@torch.compiler.disable
def _check_fsdp_will_average(experts: list[nn.Module], answers: Tensor) -> None:
    """Raises in backward, since a forward alone is right."""

    def refuse(_: Tensor) -> None:
        raise ValueError(
            "an expert's gradient would be a sum over the ep ranks, and not a mean over all ranks, "
            "so call apply_expert_fsdp after apply_ep"
        )

    weights = [w for one in experts if not isinstance(one, FSDPModule) for w in one.parameters()]
    if answers.requires_grad and any(weight.requires_grad for weight in weights):
        answers.register_hook(refuse)


@torch.compiler.disable
def _check_no_write_to_a_slice(logits: Tensor) -> None:
    """A slice of some ids is a gathered copy, so DTensor loses what is written to it."""
    node: Any = logits.grad_fn
    while node and node.next_functions and "FromTorchTensor" not in node.name():  # back to the head
        if "CopySlices" in node.name():
            raise ValueError("a slice of sharded logits was changed in place, so make a new tensor")
        node = node.next_functions[0][0]


def _check_pairs(model: nn.Module, plan: Mapping[str, Any], mesh: DeviceMesh) -> None:
    """Refuses a colwise split that cuts through a head, or between matmuls that are fused."""

    def linears(role: str) -> dict[nn.Linear, str]:
        matches = [_match(model, pattern) for pattern in plan if plan[pattern] == role]
        return {m: name for one in matches for name, m in one.items() if isinstance(m, nn.Linear)}

    colwise, rowwise = linears("colwise"), linears("rowwise")
    for linear, name in colwise.items():
        path, _, attribute = name.rpartition(".")
        parent, width = model.get_submodule(path), linear.out_features
        head_dim = getattr(parent, "head_dim", None)  # its usual name
        if head_dim and re.search(r"(^w?|_)(q|k|v|query|key|value)($|_)", attribute):
            _check_divides(mesh, "tp", width // head_dim, f"heads of {name}")
        # Where the matmuls come in pairs, each rowwise one should take what a colwise one gives.
        given = [one.out_features for one in colwise.keys() & parent.children()]
        taken = [one.in_features for one in rowwise.keys() & parent.children()]
        if len(given) == len(taken) and width not in taken:
            raise ValueError(
                f"{name} seems to be several matmuls in one, as no rowwise matmul takes its width, "
                "so separate them, or order its rows by rank and pass check=False"
            )


# Guard: weights that the plan has missed
#
# A plan doesn't say where in forward a weight is used. A position embedding with no role is right
# if it is added before the sequence is split, and wrong if it is added after. The gradient tells:
# if each rank has seen only some of the tokens or heads, the ranks' gradients differ.


def _watch_weights_with_no_role(model: nn.Module, mesh: DeviceMesh) -> None:
    """Compares the ranks' gradients after each backward, until each weight has had one."""
    settled: set[str] = set()

    def compare(root: nn.Module) -> None:
        divided = [one for one in root.modules() if "ep_mesh" in vars(one)]  # lists of experts
        experts = {weight for one in divided for weight in one.parameters()}
        weights = dict(root.named_parameters())
        for name, weight in weights.items():
            if weight in experts or name in settled or _check_copies(name, weight.grad, mesh):
                settled.add(name)
        if settled.issuperset(weights):
            hook.remove()

    @torch.compiler.disable(reason="this is apply_tp's check, which check=False turns off")
    def after_forward(root: nn.Module, _inputs: Any, output: Any) -> None:
        # A callback runs when backward ends. One that it queues runs later still, after FSDP2's.
        queue = torch.autograd.Variable._execution_engine.queue_callback  # has no public name
        for tensor in _tensors_in(output):
            if tensor.requires_grad:
                tensor.register_hook(lambda _: queue(lambda: queue(lambda: compare(root))))

    hook = model.register_forward_hook(after_forward)


def _check_copies(name: str, gradient: Tensor | None, mesh: DeviceMesh) -> bool:
    """Raises if the ranks' gradients differ. Returns False if they prove nothing, as zeros do."""
    if gradient is None:
        return False
    if isinstance(gradient, DTensor):
        tp_ranks_in_its_mesh = torch.isin(mesh.mesh, gradient.device_mesh.mesh).sum()
        if tp_ranks_in_its_mesh > 1:  # it has a role, or FSDP2 sums it over them, as for experts
            return True
        gradient = gradient.to_local()

    def mean(mine: Tensor) -> Tensor:
        return DTensor.from_local(mine, mesh, [Partial()]).full_tensor() / mesh.size()

    gradient = gradient.to_dense().to(mesh.device_type, torch.float32)
    difference, size = mean(torch.stack([gradient.dist(mean(gradient)), gradient.norm()])).tolist()
    if difference > 0.005 * size:  # far more than rounding
        raise ValueError(
            f"the gradient of {name} differs between the tp ranks. If it sees only some tokens or "
            'heads, put it in a module with the role "tokenwise" or "headwise", or sum it yourself '
            "and pass check=False. Otherwise give the ranks the same input and dropout seed."
        )
    return 0 < size < math.inf or gradient.numel() == 0


def _tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Mapping):
        value = list(value.values())
    elif is_dataclass(value):
        value = [getattr(value, field.name, None) for field in fields(value)]
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []
