"""Measures what a rank really holds, sends and computes, so that a lesson can check its claims.

A technique never changes the gradients, so equal gradients can't show that it works. These can:

    meter = meters.Meter(model, optimizer)
    for step in meter.steps():                  # like range(common.STEPS)
        ...
    meter.check_held("8 + 8/N", 8 + 8 / N)      # a formula to print, and its value
    meter.check_sent({"all-reduce": 1})         # the whole model goes through one all-reduce

Each check prints what was measured beside the formula. If they differ, the lesson fails at its end.
Memory is the bytes in each tensor's storage, so a view counts as all that it views. A send's bytes
are counted. A collective's are ideal, as lesson 1 explains: (N-1)/N of the full tensor, and twice
that for an all-reduce. Nothing here is timed: clocks.py does that.

No technique is in here. You can stop after the checks.
"""

import sys
import time
import weakref
import zipfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from support import common, watchdog


def expect(what: str, measured: float, formula: str, value: float) -> None:
    """Checks a claim. Every rank must call this."""
    _check(what, measured, formula, value, lambda got: abs(got - value) <= 1e-6 * abs(value))


def expect_at_most(what: str, measured: float, formula: str, value: float) -> None:
    _check(what, measured, formula, value, lambda got: got <= value * (1 + 1e-6), "at most ")


def expect_at_least(what: str, measured: float, formula: str, value: float) -> None:
    _check(what, measured, formula, value, lambda got: got >= value * (1 - 1e-6), "at least ")


class Event(NamedTuple):
    kind: str  # "matmul", "send", "recv" or a collective
    size: float  # in FLOPs, or in bytes of the full tensor
    peer: int = -1  # the other rank of a send or a receive


class Meter(TorchDispatchMode):
    """Watches every operator that torch runs. `groups` gives names to groups of ranks.

    With a `budget` in bytes, it also follows all the tensors that are made, for `check_budget`.
    """

    def __init__(
        self,
        model: nn.Module | None = None,
        optimizer: torch.optim.Optimizer | None = None,
        groups: Mapping[str, Any] | None = None,
        budget: float | None = None,
    ) -> None:
        super().__init__()
        self.model, self.optimizer, self.groups = model, optimizer, groups or {}
        self.peak: Counter[str] = Counter()  # the most bytes at any moment, by part, and of "all"
        self.budget, self.most_alive = budget, 0
        self.largest = 0  # bytes in the largest tensor that was made
        self.files_read: set[str] = set()
        self._weights: weakref.WeakSet[Any] = weakref.WeakSet()  # each storage that has held any
        self._made: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self._sent_from: weakref.WeakSet[Any] = weakref.WeakSet()
        self._receives: dict[dist.Work, dist.ProcessGroup] = {}  # those in flight
        self._is_on = False
        sys.addaudithook(self._note_file)
        self._new_step()

    def _new_step(self) -> None:
        """These describe the latest step alone."""
        self.held: dict[str, int] = {}  # bytes, by part, when its last backward ended
        self.held_at_update: dict[str, int] = {}  # and when the optimizer began its step
        self.activations: list[int] = []  # bytes kept from forward, as each backward began
        self.flops = 0  # of the matmuls of forward and backward
        self.flops_of_update = 0  # and of the optimizer's
        self.calls: Counter[str] = Counter()  # by the kind of collective, and its group's name
        self.sent: dict[str, float] = defaultdict(float)  # bytes, in the same way
        self.events: list[Event] = []
        self.scalars = 0  # calls that carry a single number, which those two leave out
        self.in_flight = 0  # collectives that have started, and that nothing has waited for
        self.in_flight_at_update = 0
        self.overlapped = 0  # collectives that were in flight during a matmul of backward
        self._since_matmul = 0
        self._backwards: set[int] = set()
        self._older = weakref.WeakSet(self._made)

    def steps(self) -> Iterator[int]:
        with measuring(self):
            for step in range(common.STEPS):
                self._new_step()
                yield step

    # The checks

    def check_held(self, formula: str, value: float, peak: tuple[str, float] | None = None) -> None:
        """Bytes per parameter after backward. They are never more, unless `peak` allows for it."""
        sizes = self.held | {"other tensors": self._left_behind()}
        parts = {name: size / common.PARAMETERS for name, size in sizes.items() if size}
        terms = " + ".join(f"{name} {_number(size)}" for name, size in parts.items())
        total = _Sum(sum(parts.values()), terms)
        expect("bytes held per parameter, after backward", total, formula, value)
        highest = self.peak["all"] / common.PARAMETERS
        expect_at_most("bytes held per parameter, at the peak", highest, *peak or (formula, value))

    def check_sent(self, expected: Mapping[str, float | tuple[str, float]]) -> None:
        """For each collective: how many models' worth it carries, or a formula and the bytes sent.

        Any collective that is not listed fails the check.
        """
        ran = {name for names in common.gather(list(self.calls)) for name in names}
        for name in [*expected, *sorted(ran - set(expected))]:
            claim = expected.get(name, ("no such call", 0))
            if claim == 0:
                claim = ("", 0)
            if not isinstance(claim, tuple):
                kind, _, group = name.partition(" over ")
                ranks = dist.get_world_size(self.groups.get(group))
                halves = "2 * " if kind == "all-reduce" else ""
                formula = f"{_number(claim)} * the model * {halves}{ranks - 1}/{ranks}"
                claim = (formula, claim * 4 * common.PARAMETERS * share(kind, ranks))
            unit = "bytes" if name.startswith("send") else "ideal bytes"
            expect(f"{unit} sent by {name}", self.sent[name], *claim)
            if name not in expected:  # a barrier sends no bytes
                expect(f"calls of {name}", self.calls[name], "0", 0)

    def check_flops(self, formula: str, value: float) -> None:
        """For each token, a parameter costs 2 FLOPs in forward, and up to 4 more in backward."""
        each = self.flops / common.PARAMETERS / common.TOKENS
        expect_at_most("forward and backward FLOPs, per parameter and token", each, formula, value)

    def check_budget(self, what: str, formula: str) -> None:
        """The most bytes at any moment, in all the tensors that were made under this meter."""
        assert self.budget is not None
        expect_at_most(what, self.most_alive, formula, self.budget)

    def check_only(self, *kinds: str) -> None:
        """No other kind of collective or send has run, however small."""
        others = [one for one in self.events if one.kind not in (*kinds, "matmul", "recv")]
        expect(f"calls of anything but {' or '.join(kinds)}", len(others), "0", 0)

    def sizes(self, kind: str) -> list[float]:
        return [event.size for event in self.events if event.kind == kind]

    # The machinery

    def start(self) -> None:
        wait = self._wait = dist.Work.wait

        def counted_wait(work: Any, *args: Any, **kwargs: Any) -> bool:
            self.in_flight = max(0, self.in_flight - 1)
            is_done = wait(work, *args, **kwargs)
            if work in self._receives:
                sender = dist.get_global_rank(self._receives.pop(work), work._source_rank())
                self.events.append(Event("recv", 0, sender))
            return is_done

        def before_update(*_: Any) -> None:
            self.in_flight_at_update = self.in_flight
            self.held_at_update = self._sizes()

        dist.Work.wait = counted_wait  # type: ignore[assignment, method-assign]
        if self.optimizer:
            self.optimizer.register_step_pre_hook(before_update)
        self._is_on = True
        self.__enter__()

    def stop(self) -> None:
        self.__exit__(None, None, None)
        self._is_on = False
        dist.Work.wait = self._wait  # type: ignore[method-assign]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(hasattr(one, "to_local") for one in types):
            return NotImplemented  # a DTensor's operator comes back here as plain ones
        backward = torch._C._current_graph_task_id()  # -1 outside any backward
        if backward != -1 and backward not in self._backwards:
            self._backwards.add(backward)
            self._note_backward()
        result = op(*args, **(kwargs or {}))
        if call := watchdog.describe(op, args):
            self._note_collective(*call, result)
        else:
            self._note_operator(op.overloadpacket.__name__, args, result, backward != -1)
        sizes = self._sizes()
        sizes["all"] = sum(sizes.values())
        sizes["hidden"] = _bytes({one for one, how in self._made.items() if how == "gelu"})
        self.peak |= Counter(sizes)  # keeps the larger of each
        if self.budget is not None:
            self._note_all_alive(self.budget)
        return result

    def _note_all_alive(self, budget: float) -> None:
        deadline = time.monotonic() + 3  # as in `_left_behind`, gloo may be slow to let go
        alive = _bytes(set(self._made))
        while self.most_alive <= budget < alive and time.monotonic() < deadline:
            time.sleep(0.01)
            alive = _bytes(set(self._made))
        self.most_alive = max(self.most_alive, alive)

    def _note_operator(self, name: str, args: Any, result: Any, in_backward: bool) -> None:
        inputs, outputs = watchdog.tensors_in(args), watchdog.tensors_in(result)
        if name in ("mm", "addmm", "bmm"):
            flops = 2 * result.numel() * inputs[-1].size(-2)
            self.events.append(Event("matmul", flops))
            if self.held_at_update:  # so the optimizer has begun
                self.flops_of_update += flops
            else:
                self.flops += flops
            if in_backward:
                self.overlapped += min(self.in_flight, self._since_matmul)
            self._since_matmul = 0
        if name in ("randn", "randint"):  # the batch
            return
        is_forward = torch.is_grad_enabled() and any(one.requires_grad for one in inputs)
        how = "gelu" if name == "gelu" else "forward" if is_forward else "other"
        for one in inputs:  # an autograd function's output shows what it is only when it is used
            if one.grad_fn is not None and self._made.get(one.untyped_storage()) == "other":
                self._made[one.untyped_storage()] = "forward"
        old = {one.untyped_storage() for one in inputs}
        for storage in {one.untyped_storage() for one in outputs} - old:
            self.largest = max(self.largest, storage.nbytes())
            if storage.nbytes() > 8 and storage.device.type != "meta":  # more than one number
                self._made[storage] = how

    def _note_collective(
        self, kind: str, group: dist.ProcessGroup, named: dict[str, Any], result: Any
    ) -> None:
        if group is common.reporting_group():
            return
        self.in_flight += 1
        self._since_matmul += 1
        if kind == "recv":  # the sender counts its bytes
            self._receives[watchdog.work_in(result)] = group
            return
        arguments = [watchdog.tensors_in(value) for value in named.values()]
        self._sent_from.update(one.untyped_storage() for some in arguments for one in some)
        size: float = max(sum(one.nbytes for one in some) for some in arguments)  # the full tensor
        peer = dist.get_global_rank(group, named["dst"]) if kind == "send" else -1
        self.events.append(Event(kind, size, peer))
        if kind != "barrier" and max(sum(one.numel() for one in some) for some in arguments) == 1:
            self.scalars += 1
            return
        if rows := named.get("input_split_sizes"):  # an all-to-all with pieces of different sizes
            size = named["input"].nbytes * (1 - rows[group.rank()] / max(1, sum(rows)))
        elif kind != "send":
            size *= share(kind, group.size())
        for name, one in self.groups.items():
            if group is one:
                kind += f" over {name}"
        self.calls[kind] += 1
        self.sent[kind] += 0 if kind.startswith("barrier") else size

    def _note_backward(self) -> None:
        self.activations.append(_bytes(self._not_state() - {*self._older, *self._sent_from}))

        def at_end() -> None:
            self.held = self._sizes()
            others = {one for one in self._not_state() if self._made[one] == "other"}
            self._surely_left = _bytes(others - set(self._sent_from))
            self._maybe_left = weakref.WeakSet(others & set(self._sent_from))

        torch.autograd.Variable._execution_engine.queue_callback(at_end)

    def _left_behind(self) -> int:
        """Bytes that outlived backward and are no model state, such as a copy of a gradient."""
        if not self.held:
            return 0
        deadline = time.monotonic() + 3
        while self._maybe_left and time.monotonic() < deadline:
            time.sleep(0.01)  # gloo's threads let go of a collective's tensors a moment after it
        return self._surely_left + _bytes(set(self._maybe_left))

    def _note_file(self, event: str, args: Any) -> None:
        if self._is_on and event == "open" and args[1] == "r" and str(args[0]).endswith(".pt"):
            self.files_read.add(str(args[0]))

    def _state(self) -> dict[str, set[Any]]:
        if self.model is None or self.optimizer is None:
            return {}
        parts = _state_storages(self.model, self.optimizer)
        self._weights.update(parts["weights"])  # FSDP swaps shards and full weights in the model
        return parts | {"weights": set(self._weights)}

    def _sizes(self) -> dict[str, int]:
        return {part: _bytes(storages) for part, storages in self._state().items()}

    def _not_state(self) -> set[Any]:
        return set(self._made).difference(*self._state().values())


@contextmanager
def measuring(meter: Meter) -> Iterator[Meter]:
    meter.start()
    try:
        yield meter
    finally:
        meter.stop()


class MeshMeter(TorchDispatchMode):
    """In its `with` block, notes each collective that a DTensor runs, and the mesh's axis."""

    def __init__(self, mesh: Any) -> None:
        super().__init__()
        self._axes = {mesh.get_group(axis).group_name: axis for axis in mesh.mesh_dim_names}
        self._seen: list[str] = []

    def check_collectives(self, expected: list[str], times: int = 1) -> None:
        """These ran, in this order, `times` over, and no others did."""
        wanted = (", then ".join(expected) or "none") + (f", {times} times" if times > 1 else "")
        for seen in common.gather(self._seen):
            if seen != expected * times:
                ran = ", then ".join(dict.fromkeys(seen)) or "none"
                common.fail_at_finish(f"collectives: {ran} ({len(seen)}), BUT EXPECTED {wanted}")
                return
        common.say(f"collectives: {wanted}, as expected")

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(hasattr(one, "to_local") for one in types):
            return NotImplemented  # a DTensor's operator comes back here as plain ones
        if call := watchdog.describe(op, args):  # one that was called by hand
            self._note(call[0], call[1])
        elif op.namespace == "_c10d_functional":  # a DTensor's, whose last argument is its group
            for kind in ("all-reduce", "reduce-scatter", "all-gather", "all-to-all", "broadcast"):
                if op.__name__.startswith(kind.replace("-", "_")):
                    self._note(kind, args[-1])
        return op(*args, **(kwargs or {}))

    def _note(self, kind: str, group: Any) -> None:
        name = group if isinstance(group, str) else group.group_name
        self._seen.append(f"{kind} over {self._axes.get(name, 'other ranks')}")


class Saved(torch.autograd.graph.saved_tensors_hooks):
    """In its `with` block, notes each tensor that autograd saves for backward, weights apart."""

    def __init__(self) -> None:
        super().__init__(self._note, lambda tensor: tensor)
        self._names: dict[Any, str] = {}  # by storage

    def name(self, variables: Mapping[str, Any]) -> None:
        """Takes `locals()`, to learn which variable each tensor is."""
        for name, value in variables.items():
            if isinstance(value, Tensor) and value.untyped_storage() in self._names:
                self._names[value.untyped_storage()] = name

    def total(self) -> int:
        return _bytes(set(self._names))

    def check(self, names: str, formula: str, value: float) -> None:
        """Each of these variables was saved, with `value` numbers for each token of the batch."""
        sizes = [self._numbers(name) for name in names.split(", ")]
        expect(f"  {names}", max(sizes, key=lambda size: abs(size - value)), formula, value)

    def check_others(self, formula: str, value: float) -> None:
        expect_at_most("  all the rest", self._numbers(""), formula, value)

    def _numbers(self, name: str) -> float:
        size = _bytes({storage for storage, its in self._names.items() if its == name})
        return size / 4 / common.TOKENS

    def _note(self, tensor: Tensor) -> Tensor:
        if not isinstance(tensor._base if tensor._base is not None else tensor, nn.Parameter):
            self._names.setdefault(tensor.untyped_storage(), "")
        return tensor.detach()


def saved(file: Path) -> float:
    """The bytes per parameter in a file that torch.save wrote, its single numbers apart."""
    with zipfile.ZipFile(file) as archive:  # it has an entry for each storage
        sizes = [one.file_size for one in archive.infolist() if "/data/" in one.filename]
    return sum(size for size in sizes if size > 8) / common.PARAMETERS


def share(kind: str, ranks: int) -> float:
    return (ranks - 1) / ranks * (2 if kind == "all-reduce" else 1)


def _state_storages(model: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, set[Any]]:
    """The memory under the weights, the gradients and the optimizer's state. Views share theirs."""
    weights = [*model.parameters(), *(p for one in optimizer.param_groups for p in one["params"])]
    state = [value for one in optimizer.state.values() for value in one.values()]
    parts = {
        "weights": weights,
        "gradients": [weight.grad for weight in weights if weight.grad is not None],
        type(optimizer).__name__: [one for one in state if isinstance(one, Tensor) and one.ndim],
    }
    return {
        name: {getattr(one, "_local_tensor", one).untyped_storage() for one in tensors}
        for name, tensors in parts.items()  # of a DTensor, we take this rank's shard
    }


def _bytes(storages: set[Any]) -> int:
    return sum(storage.nbytes() for storage in storages)


# Printing


class _Sum(float):
    """A number that prints its terms too."""

    terms: str

    def __new__(cls, total: float, terms: str) -> "_Sum":
        number = super().__new__(cls, total)
        number.terms = terms
        return number


def _number(value: float) -> str:
    text = f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return f"{value.terms} = {text}" if isinstance(value, _Sum) else text


def _check(
    what: str,
    measured: float,
    formula: str,
    value: float,
    holds: Callable[[float], bool],
    bound: str = "",
) -> None:
    rows = common.gather((_number(measured), _number(value), holds(measured)))  # one for each rank

    def column(index: int) -> str:
        """One number if the ranks agree, and otherwise each rank's."""
        texts = [row[index] for row in rows]
        return texts[0] if len(set(texts)) == 1 else f"[{' | '.join(texts)}] by rank"

    expected = column(1) if formula in ("", column(1)) else f"{formula} = {column(1)}"
    if all(row[2] for row in rows):
        common.say(f"{what}: {column(0)}, expected {bound}{expected}")
    else:
        common.fail_at_finish(f"{what}: {column(0)}, BUT EXPECTED {bound}{expected}")
