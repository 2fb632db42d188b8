"""Checkpoints that load on any number of ranks, and that survive a kill at any moment.

This file assumes lessons 1, 6, 11, 13 and 14. As in lesson 14, each rank writes the shards that it
holds, and an index says where each shard lies in the full tensor. To load, a rank reads whichever
parts of those files overlap the shards that it holds now:

    rows of head.weight    0  1  2  3  4  5
    saved by 2 ranks      [file 0 ][file 1 ]
    loaded by 3 ranks     [ r0 ][ r1 ][ r2 ]       rank 1 reads a row from each file

The package torch.distributed.checkpoint, or DCP, does that writing and reading for us. It learns
from each DTensor which rows this rank has. Of a tensor that every rank has in full, as under
DDP, it writes just one copy. All ranks must see the same folder, since DCP sends no tensor between
them. A checkpoint is a folder such as this one:

    step-00000010/
        __0_0.distcp, __1_0.distcp    DCP's files, one from each rank
        .metadata                     DCP's index
        state.pt                      small things, such as the learning rate
        manifest.json                 the step, and the size and checksum of each file above

The main functions are `save`, `load` and `find_latest`. They have collectives in them, so every
rank must call them. Only `list_checkpoints` and `read_manifest` may be called by one rank alone.

    import torch
    import checkpoint

    model = torch.nn.Linear(4, 4)  # or a model under DDP, FSDP or ZeRO
    optimizer = torch.optim.AdamW(model.parameters())
    checkpoint.save("run", 10, model, optimizer, keep=2, extra={"best": 1.5})
    if path := checkpoint.find_latest("run"):
        loaded = checkpoint.load(path, model, optimizer)
        assert (loaded.step, loaded.extra) == (10, {"best": 1.5})
"""

import functools
import gc
import json
import os
import pickle
import re
import shutil
import tempfile
import warnings
import zlib
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint import state_dict as dsd
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset  # no public name
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils._pytree import tree_leaves  # no public name

__all__ = [
    "CheckpointError",
    "Loaded",
    "check_writable",
    "export",
    "find_latest",
    "gather_state",
    "list_checkpoints",
    "load",
    "save",
]

FORMAT = 1  # the version of the folder's format
MANIFEST = "manifest.json"
STATE = "state.pt"
T = TypeVar("T")
_Optimizers = Optimizer | Sequence[Optimizer] | None  # one optimizer, a list of several, or none


class CheckpointError(RuntimeError):
    """Raised on every rank, with the file or field that is at fault."""


@dataclass(frozen=True)
class Loaded:
    step: int
    settings: dict[str, Any]
    extra: Any


# Saving and loading
#
# Both work on this rank's "local state", which is a dict of three parts:
#
#     "model"           {"head.weight": a tensor, ...}
#     "optimizer"       {"head.weight.exp_avg": a tensor, "head.weight.step": a tensor, ...}
#     "param_groups"    the optimizer's settings, such as the learning rate
#
# Each tensor that is sharded is a DTensor. The keys are the names in the plain model, with nothing
# that a wrapper has added: DDP's "module.head.weight" is "head.weight" here. So a checkpoint
# has the same keys under every wrapper, and one wrapper can load what another has saved.
#
# `_local_state` gets this dict from torch's `get_model_state_dict` and `get_optimizer_state_dict`.
# Those two remove what a wrapper has added to the names. They also turn FSDP1's flat parameters
# into one DTensor for each weight. (FSDP2 and zero.py give DTensors in the first place.)


def save(
    out_dir: str | Path,
    step: int,
    model: nn.Module,
    optimizer: _Optimizers,
    keep: int | None = None,
    *,
    sharded: bool = True,
    settings: Mapping[str, Any] | None = None,
    extra: Any = None,
) -> Path:
    """Writes a checkpoint, such as `out_dir/step-00000003`, and returns its path.

    keep        How many checkpoints to keep, counting this one but not any that is damaged. We
                delete the older ones. By default, we delete none.
    sharded     If False, we use no DCP. Rank 0 gathers the full tensors, and puts them in state.pt.
    settings    The run's settings, such as its flags. They go into the manifest, as JSON.
    extra       Anything else to keep, in plain values and tensors, such as a scheduler's state.
                Only rank 0's `extra` is stored, so it can't hold shards.

    A checkpoint with an inf or a NaN in its weights would put the older checkpoints at risk:
    `find_latest` would choose it over them, and `keep` might delete them. So we refuse to save such
    weights if `out_dir` has any older checkpoint. If it has none, we only warn.
    """
    final = Path(out_dir) / f"step-{step:08d}"
    context = f"cannot save {final}"  # any error's message begins with this
    _check_can_save(out_dir, step, keep, settings, extra, context)
    _check_finite(model, context, has_earlier=lambda: bool(list_checkpoints(out_dir)))

    # A job can be killed halfway through a save. So we write into a folder with a temporary name,
    # for which `find_latest` doesn't look. It gets its real name only once it is complete. If we
    # are killed before that, the next save removes what we have left.
    with _temporary_folder(final, context) as folder, _plain_errors_from_dcp(context):
        # 1. Each rank writes its own shards. DCP gets only the tensors. The other values, such as
        # the learning rate, are left for rank 0 to write.
        state = _local_state(model, optimizer)
        if sharded:
            tensors, for_rank_0 = _split_off_tensors(state, model)
            # `sync_files` waits until the bytes are on the disk, and not just in a cache.
            dcp.save(tensors, storage_writer=dcp.FileSystemWriter(folder, sync_files=True))
        else:
            for_rank_0 = state

        # 2. Rank 0 writes what is left to state.pt. With `sharded=False`, all of the state is left,
        # so the ranks first gather its shards into full tensors on rank 0.
        _gather_and_write_state(folder, for_rank_0, optimizer, extra, context)

        # 3. Rank 0 writes the manifest. With its checksums, `load` can tell if a file is damaged.
        _write_manifest(folder, step, sharded, settings, context)

    # 4. Give the folder its real name. A rename happens either completely or not at all.
    _rename_on_rank_0(folder, final, context)
    # 5. Only now, when the new checkpoint is safe, may older ones go.
    if keep:
        _delete_older_checkpoints(final, keep)
    return final


def load(
    path: str | Path,
    model: nn.Module,
    optimizer: _Optimizers = None,
    *,
    require: Mapping[str, Any] | None = None,
    new_schedule: bool = False,
) -> Loaded:
    """Restores the weights, and the optimizer's state and settings, however they were sharded.

    Shard the model and build its optimizer first, so that each rank reads only its own shards.
    Without `optimizer`, we load only the weights. If the checkpoint is damaged or doesn't fit, we
    raise an error before any weight changes.

    require         Settings that must equal those that `save` was given, such as {"layers": 4}.
    new_schedule    Pass True if you mean to start a new learning-rate schedule, from its step 0.

    If you use a learning-rate scheduler, note that we don't restore it. Save its state in `extra`,
    and load that state yourself after this function has returned. Otherwise, its schedule would
    start again from step 0. That is usually a mistake, so it makes the optimizer's next step raise
    an error, unless you pass `new_schedule=True`.
    """
    path = Path(path)
    manifest = _verify_checksums(path)
    _check_settings(path, manifest, require)
    context = _context_for_loading(path, manifest)
    # This reads state.pt, and DCP's index, which tells us the name and shape of each saved tensor.
    saved = _read_all_but_the_shards(path, manifest, optimizer, context)

    with _including_frozen_parameters(model, saved), _plain_errors_from_dcp(context):
        # 1. Get this job's own local state, to load into. Its DTensors will tell DCP which rows
        # this rank needs. A new Adam has no moments until its first step, so we also make tensors
        # for the moments.
        state = _local_state_to_load_into(model, optimizer, saved, context)

        # 2. Each rank reads those parts of the files that overlap its own shards. As in `save`, DCP
        # gets only the tensors of `state`. It fills them in place.
        if manifest["sharded"]:
            tensors = _tensors_that_dcp_saved(state, saved)
            # DCP's index is a Python pickle. To load a pickle can run any code that someone has
            # hidden in it, so we use a reader of our own, which refuses to do that.
            dcp.load(tensors, storage_reader=_ReaderThatRunsNoCode(path))

        # 3. Fill in the rest of `state` from state.pt.
        _copy_the_rest(saved, into=state)

        # 4. Write `state` into the model and the optimizer. We need this step because some values
        # in `state`, such as the learning rate, are copies. Filling a copy doesn't change the
        # original.
        _set_local_state(model, optimizer, state)

    if not new_schedule:
        _check_schedules_at_next_step(optimizer, saved, path)
    return Loaded(manifest["step"], manifest["settings"], saved["extra"])


def find_latest(out_dir: str | Path, report: Callable[[str], Any] = warnings.warn) -> Path | None:
    """The newest checkpoint that is not damaged, or None if `out_dir` has no checkpoint.

    If all its checkpoints are damaged, we raise an error. To return None would have the caller
    start its training from the beginning, with nobody noticing the loss.
    """
    # Only rank 0 lists the folder, so that all ranks are sure to go through the same checkpoints.
    context = f"cannot read {out_dir}"
    newest_first = run_on_rank_0_and_broadcast(context, lambda: list_checkpoints(out_dir))
    for path in newest_first:
        try:
            _verify_checksums(path)
            return path
        except _Damaged as error:
            if _is_main():
                report(f"passing over {path.name}: {error}")
    if newest_first:
        raise CheckpointError(f"every checkpoint in {out_dir} is damaged; restore or move them")
    return None


# Failing together
#
# Say that rank 0 writes state.pt, and the disk is full. If rank 0 alone raised an error, the other
# ranks would go on to their next collective, and wait there for rank 0. So an error on one rank
# must be raised on all. DCP sees to that for its own files. For our files, the helpers of `save`
# and `load` do their reading and writing through the two functions below.
#
# Both functions are collectives. So every rank must call them, even the second one, in which only
# rank 0 has any work.


def run_and_all_gather(context: str, action: Callable[[], T]) -> list[T]:
    """Runs `action` on each rank, and returns all ranks' results. If any fails, all ranks raise."""
    outcome: Any
    try:
        outcome = action()
    except Exception as error:
        outcome = _as_checkpoint_error(error, context)  # we don't raise it yet, but send it
    _, size = _rank_and_size()
    outcomes = [outcome] * size
    if size > 1:
        dist.all_gather_object(outcomes, outcome)  # an all-gather of any Python objects
    for outcome in outcomes:
        if isinstance(outcome, CheckpointError):
            raise outcome
    return outcomes


def run_on_rank_0_and_broadcast(context: str, action: Callable[[], T]) -> T:
    """Runs `action` on rank 0 alone. Every rank waits, and gets rank 0's result or its error."""

    def do_nothing() -> None:
        pass

    results: list[Any] = run_and_all_gather(context, action if _is_main() else do_nothing)
    return results[0]  # all ranks take rank 0's result, so the all-gather serves as a broadcast


# You can stop here. Next come three more functions to call, then the steps of `save` and `load` in
# detail, and last what makes them safe.


# Listing, exporting and gathering

_NAME = re.compile(r"step-(\d{8,})(\.replaced)?")


def list_checkpoints(out_dir: str | Path) -> list[Path]:
    """The folders that are named as checkpoints, newest first. One rank alone may call this."""
    steps = {}
    for path in sorted(Path(out_dir).glob("step-*")):
        match = _NAME.fullmatch(path.name)
        if match and path.is_dir():
            steps[path] = int(match[1])
    return sorted(steps, key=lambda path: -steps[path])


def export(
    path: str | Path, model: nn.Module, *, settings: Mapping | None = None, extra: Any = None
) -> None:
    """Writes the full weights as a plain state dict, which the unwrapped model can load.

    `settings` says what model they are for, and `extra` anything else, both in plain values. They
    are not among the keys, but in `_metadata`, an attribute that torch's own state dicts have too.
    """
    _check_not_url(path)
    path = Path(path)
    _check_finite(model, f"cannot export {path}", lambda: path.exists() and path.stat().st_size > 0)
    weights: Any = OrderedDict(gather_state(model)["model"])
    weights._metadata = {"settings": dict(settings or {}), "extra": extra}

    def write() -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            _write(temporary_path(path), lambda file: torch.save(weights, file))
            temporary_path(path).replace(path)
            _sync_folder(path.parent)
        finally:
            temporary_path(path).unlink(missing_ok=True)

    run_on_rank_0_and_broadcast(f"cannot export {path}", write)


def gather_state(model: nn.Module, optimizer: _Optimizers = None) -> dict[str, Any]:
    """Full CPU tensors on rank 0, and empty dicts elsewhere, whatever the layout.

    The result has "model", "optimizer" (with keys like "head.weight.exp_avg") and
    "hyperparameters" (for each parameter, the settings of its group).
    """
    return _gather(_local_state(model, optimizer))


# This rank's state, under the plain model's names


def _local_state(model: nn.Module, optimizer: _Optimizers) -> dict[str, Any]:
    return _collect_state(model, optimizer, _existing_optimizer_state)


def _collect_state(
    model: nn.Module, optimizer: _Optimizers, get_optimizer_state: Callable[..., Any]
) -> dict[str, Any]:
    _reshard(model)
    _check_parameters(model, _as_list(optimizer))
    with _quiet():
        by_optimizer = [get_optimizer_state(model, one) for one in _as_list(optimizer)]
        weights = dsd.get_model_state_dict(model)
    flat, groups = {}, []  # `flat` has keys like "head.weight.exp_avg"
    for named in by_optimizer:
        groups += named["param_groups"]
        for name, fields in named["state"].items():
            for field, value in fields.items():
                flat[f"{name}.{field}"] = value
    return {"model": weights, "optimizer": flat, "param_groups": groups}


def _as_list(optimizer: _Optimizers) -> list[Optimizer]:
    if optimizer is None:
        return []
    return list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]


def _parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [one for group in optimizer.param_groups for one in group["params"]]


def _reshard(model: nn.Module) -> None:
    """After a forward, FSDP2 can be left with full weights in place of the shards."""
    for module in model.modules():
        if reshard := getattr(module, "reshard", None):
            reshard()


def _existing_optimizer_state(model: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
    if not optimizer.state:  # it has taken no step, so we want just its groups
        return _new_optimizer_state(model, optimizer) | {"state": {}}
    return dsd.get_optimizer_state_dict(model, optimizer)


def _complete_optimizer_state(model: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
    """State for every parameter that trains, even for one that has had no step."""
    optimizer.zero_grad()  # torch makes no new state while there are gradients
    training = [one for one in _parameters_of(optimizer) if one.requires_grad]
    is_complete = all(optimizer.state.get(one) for one in training)
    if all(run_and_all_gather("cannot load", lambda: is_complete)):
        return dsd.get_optimizer_state_dict(model, optimizer)
    return _new_optimizer_state(model, optimizer)


def _new_optimizer_state(model: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
    """Asked for the state of an optimizer that has none, torch makes some, by a step at rate 0.

    That state must not stay in the optimizer, or Adam's count of steps would be off by one.
    """
    real, optimizer.state = optimizer.state, defaultdict(dict)
    try:
        return dsd.get_optimizer_state_dict(model, optimizer)
    finally:
        optimizer.state = real


def _set_local_state(model: nn.Module, optimizer: _Optimizers, state: dict[str, Any]) -> None:
    """The reverse of `_local_state`."""
    fields: dict[str, Any] = defaultdict(dict)
    for key, value in state["optimizer"].items():
        name, _, field = key.rpartition(".")
        fields[name][field] = value
    groups_left = iter(state["param_groups"])
    # A parameter that has never had a gradient has no state, which "strict" would reject.
    options = dsd.StateDictOptions(strict=False)
    with _quiet():
        for one in _as_list(optimizer):
            groups = [next(groups_left) for _ in one.param_groups]
            names = [name for group in groups for name in group["params"] if name in fields]
            named: Any = {"state": {name: fields[name] for name in names}, "param_groups": groups}
            # Finding no state, torch would first make some, and we would briefly hold it twice.
            for parameter in _parameters_of(one):
                one.state.setdefault(parameter, {})
            dsd.set_optimizer_state_dict(model, one, named, options=options)
        dsd.set_model_state_dict(model, state["model"])


# Saving, in detail


def _split_off_tensors(state: dict[str, Any], model: nn.Module) -> tuple[dict, dict]:
    """Returns the tensors that DCP is to write, and a local state that has all the rest.

    DCP would store a value that is not a tensor with Python's pickle, and loading a pickle can run
    code that is hidden in it. So such values go into state.pt, which we read with
    `torch.load(weights_only=True)`. That accepts only plain values and tensors.

    Of a tensor that is not sharded, DCP writes one copy, and may take it from any rank. But buffers
    such as BatchNorm's statistics differ between ranks, and should all be rank 0's. So those count
    among the rest.
    """
    weights: set[str] = set()
    for name, _ in model.named_parameters(remove_duplicate=False):
        weights |= dsd._get_fqns(model, name)  # its name in the plain model
    tensors: dict[str, Any] = {"model": {}, "optimizer": {}}
    rest: dict[str, Any] = {"model": {}, "optimizer": {}, "param_groups": state["param_groups"]}
    for part in ("model", "optimizer"):
        for key, value in state[part].items():
            is_buffer = part == "model" and key not in weights
            if isinstance(value, DTensor) or (isinstance(value, Tensor) and not is_buffer):
                tensors[part][key] = value
            else:
                rest[part][key] = value
    return tensors, rest


def _gather_and_write_state(
    folder: Path, state: dict[str, Any], optimizer: _Optimizers, extra: Any, context: str
) -> None:
    gathered = _gather(state) | {"extra": extra}
    gathered["schedule_steps"] = [_schedule_steps(one) for one in _as_list(optimizer)]
    run_on_rank_0_and_broadcast(context, lambda: _write_state(folder / STATE, gathered))


def _write_manifest(
    folder: Path, step: int, sharded: bool, settings: Mapping[str, Any] | None, context: str
) -> None:
    manifest = {"format": FORMAT, "torch": str(torch.__version__), "step": step, "sharded": sharded}
    manifest["settings"] = dict(settings or {})
    manifest["files"] = _list_files(folder, context)

    def write() -> None:
        _write(folder / MANIFEST, lambda file: file.write(_sealed(manifest)))

    run_on_rank_0_and_broadcast(context, write)


# Loading, in detail


def _context_for_loading(path: Path, manifest: dict[str, Any]) -> str:
    context = f"cannot load {path}"
    if torch.__version__ < manifest["torch"].partition("+")[0]:  # this compares as versions
        context += f", which the newer torch {manifest['torch']} wrote (try that version)"
    return context


def _read_all_but_the_shards(
    path: Path, manifest: dict[str, Any], optimizer: _Optimizers, context: str
) -> dict[str, Any]:
    saved: dict[str, Any] = {}  # we don't return this from the lambda, which would send it
    run_and_all_gather(context, lambda: saved.update(_read_state(path, manifest["sharded"])))
    if not _as_list(optimizer):
        saved["optimizer"] = {}
    return saved


def _read_state(path: Path, sharded: bool) -> dict[str, Any]:
    """What was saved. A tensor in DCP's files appears as a meta tensor: a shape with no values."""
    try:
        saved = torch.load(path / STATE, map_location="cpu", weights_only=True, mmap=not sharded)
    except pickle.UnpicklingError:
        raise ValueError(f"{STATE} holds objects that could run code") from None
    if sharded:
        entries: Any = _ReaderThatRunsNoCode(path).read_metadata().state_dict_metadata
        for key, entry in entries.items():
            part, _, name = key.partition(".")
            saved[part][name] = torch.empty(entry.size, device="meta")
    return saved


def _local_state_to_load_into(
    model: nn.Module, optimizer: _Optimizers, saved: dict[str, Any], context: str
) -> dict[str, Any]:
    """A local state with the keys that were saved, and with the saved settings in its groups."""
    state = _collect_state(model, optimizer, _complete_optimizer_state)
    _check_fit(saved, state, context)
    # A parameter that had had no gradient when it was saved has no saved state, and must get none.
    optimizer_state = {k: v for k, v in state["optimizer"].items() if k in saved["optimizer"]}
    rank, _ = _rank_and_size()
    groups = run_and_all_gather(context, lambda: _restored_groups(saved, state))[rank]
    return {"model": state["model"], "optimizer": optimizer_state, "param_groups": groups}


def _tensors_that_dcp_saved(state: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
    return {
        part: {key: one for key, one in state[part].items() if _is_in_dcps_files(saved[part][key])}
        for part in ("model", "optimizer")
    }


def _is_in_dcps_files(saved_value: Any) -> bool:
    return isinstance(saved_value, Tensor) and saved_value.is_meta  # as `_read_state` marks them


def _copy_the_rest(saved: dict[str, Any], into: dict[str, Any]) -> None:
    for part in ("model", "optimizer"):
        for key, target in into[part].items():
            value = saved[part][key]
            if not isinstance(value, Tensor):
                into[part][key] = value
            elif not _is_in_dcps_files(value):
                _copy_own_shard(target, value)


def _copy_own_shard(target: Tensor, full: Tensor) -> None:
    """Slices `full` where it lies, so that only the shard goes to the device."""
    if isinstance(target, DTensor):
        mesh, placements = target.device_mesh, target.placements
        sizes, starts = compute_local_shape_and_global_offset(target.shape, mesh, placements)
        full = full[tuple(slice(at, at + size) for at, size in zip(starts, sizes, strict=True))]
        target = target.to_local()
    target.copy_(full)


def _restored_groups(saved: dict[str, Any], state: dict[str, Any]) -> list[dict[str, Any]]:
    """This optimizer's groups, with the settings that their parameters were saved with."""
    groups = []
    for group in state["param_groups"]:
        names = group["params"]
        for name in names:
            if name not in saved["hyperparameters"]:
                raise ValueError(f"its optimizer did not have {name}")
        settings = [saved["hyperparameters"][name] for name in names]
        for name, one in zip(names, settings, strict=True):
            if one != settings[0]:
                raise ValueError(
                    f"its optimizer had other groups, with different settings for {names[0]} and "
                    f"{name}, so group them as it did (under FSDP1, that needs use_orig_params)"
                )
        groups.append(group | settings[0] if names else group)
    return groups


@contextmanager
def _including_frozen_parameters(model: nn.Module, saved: dict[str, Any]) -> Iterator[None]:
    """torch's helpers pass over frozen parameters, but one that used to train has saved state."""
    _reshard(model)
    with_state = {key.rpartition(".")[0] for key in saved["optimizer"]}
    frozen = []
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad and dsd._get_fqns(model, name) & with_state:  # bare names
            parameter.requires_grad_(True)
            frozen.append(parameter)
    try:
        yield
    finally:
        for parameter in frozen:
            parameter.requires_grad_(False)


# Gathering full tensors on rank 0


def _gather(state: dict[str, Any]) -> dict[str, Any]:
    """From every rank's `_local_state` to full CPU tensors on rank 0."""
    parts = {
        "model": state["model"],
        "optimizer": state["optimizer"],
        "hyperparameters": _hyperparameters(state["param_groups"]),
    }
    entries = {(part, key): value for part in parts for key, value in parts[part].items()}

    # Usually every rank has every key. But if a list of experts is divided among the ranks, each
    # has only its own experts' keys. So an entry's owner is the first rank that has it.
    owners: dict[tuple[str, str], int] = {}
    for owner, keys in enumerate(run_and_all_gather("cannot gather", lambda: list(entries))):
        for key in keys:
            owners.setdefault(key, owner)

    # Each full tensor leaves the device before the next one is made, or sent.
    rank, _ = _rank_and_size()
    kept = {}
    for key, value in entries.items():
        if isinstance(value, DTensor):
            value = _full_tensor(value)  # a collective, so all ranks do it
        if owners[key] == rank:
            kept[key] = value.detach().to("cpu", copy=True) if torch.is_tensor(value) else value
    gathered: dict[str, Any] = {part: {} for part in parts}
    for (part, name), owner in owners.items():
        if rank == 0 and owner == 0:
            gathered[part][name] = kept[part, name]
        elif rank == 0:
            box = [None]
            dist.recv_object_list(box, src=owner)
            gathered[part][name] = box[0]
        elif rank == owner:
            dist.send_object_list([kept.pop((part, name))], dst=0)
    return gathered


_KERNEL_CHOICES = ("fused", "foreach", "capturable")  # these depend on the machine: not saved


def _hyperparameters(param_groups: list[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """For each parameter's name, the settings of its group, such as the learning rate."""
    by_name: dict[str, Any] = {}
    for group in param_groups:
        settings = {}
        for key, value in group.items():
            if key not in ("params", "param_names", *_KERNEL_CHOICES):
                # A schedule may give a numpy number, which a safe load would refuse.
                settings[key] = value.item() if isinstance(value, np.generic) else value
        by_name |= dict.fromkeys(group["params"], settings)
    return by_name


def _full_tensor(shard: Any) -> Tensor:
    """All-gathers a DTensor, one mesh axis at a time, since torch warns about doing all at once."""
    shard = shard.to(shard.device_mesh.device_type)  # an offloaded shard can't be sent from the CPU
    placements = list(shard.placements)
    for axis in range(len(placements) - 1):
        placements[axis] = Replicate()
        shard = shard.redistribute(placements=tuple(placements))
    return shard.full_tensor()


# From here on, all is about safety.
#
# Surviving a kill: write under a temporary name, sync to the disk, and rename


@contextmanager
def _temporary_folder(final: Path, context: str) -> Iterator[Path]:
    """Makes the folder that a save writes into, and removes it again if the save fails."""
    folder = temporary_path(final)

    def begin() -> None:
        for leftover in folder.parent.glob(".step-*.partial"):  # from saves that were killed
            if _NAME.fullmatch(leftover.stem.removeprefix(".")):
                shutil.rmtree(leftover)
        folder.mkdir(parents=True)

    run_on_rank_0_and_broadcast(context, begin)
    try:
        yield folder
    except CheckpointError:
        shutil.rmtree(folder, ignore_errors=True)  # on each rank, in case they don't share it
        raise


def temporary_path(path: Path) -> Path:
    """The name that `path` has while it is being written or removed."""
    return path.with_name(f".{path.name}.partial")


def _list_files(partial: Path, context: str) -> dict[str, dict[str, Any]]:
    """Every file that any rank has written, with its checksum. Rank 0 must see them all."""
    by_rank = run_and_all_gather(context, lambda: [file.name for file in partial.glob("*")])
    names = sorted({name for of_one_rank in by_rank for name in of_one_rank})
    files = _checksums(partial, names, context)
    seen = run_on_rank_0_and_broadcast(
        context, lambda: [name for name in names if (partial / name).is_file()]
    )
    for name in names:
        if name not in files or name not in seen:
            raise CheckpointError(
                f"{context}: not all ranks see its {name}, so use a file system that they all share"
            )
    return files


def _rename_on_rank_0(partial: Path, final: Path, context: str) -> None:
    context += f", but its files are in {partial}"
    run_on_rank_0_and_broadcast(context, lambda: _publish(partial, final))


def _publish(partial: Path, final: Path) -> None:
    _sync_folder(partial)
    # A folder can't be renamed over another. So if this step was saved before, the old folder first
    # moves to a name that `find_latest` still knows, in case we are killed between the two renames.
    # Anything else that has the name may be somebody's work, so we set it aside and keep it.
    replaced = final.with_suffix(".replaced")
    if _is_ours(final):
        _remove(replaced)
        final.rename(replaced)
    elif os.path.lexists(final):
        aside = tempfile.mkdtemp(prefix="set-aside-", dir=final.parent)
        final.rename(Path(aside, final.name))
    partial.rename(final)
    _sync_folder(final.parent)
    _remove(replaced)


def _write(path: Path, fill: Callable[[Any], Any]) -> None:
    with open(path, "wb") as file:
        fill(file)
        file.flush()
        os.fsync(file.fileno())


def _sync_folder(folder: Path) -> None:
    """Syncing a file saves its content. Its name is saved only by syncing its folder."""
    with suppress(OSError):  # Windows can't, nor can some network mounts
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _delete_older_checkpoints(newest: Path, keep: int) -> None:
    """Deletes what is older than the last `keep` undamaged ones. Later steps are left alone."""

    def list_older() -> list[Path]:
        found = list_checkpoints(newest.parent)
        return [path for path in found[found.index(newest) + 1 :] if _is_ours(path)]

    context = f"saved {newest} but cannot prune"
    older, kept = run_on_rank_0_and_broadcast(context, list_older), 1
    if len(older) < keep:
        return
    for path in older:
        if kept < keep:
            with suppress(_Damaged):
                _verify_checksums(path)
                kept += 1
        else:
            run_on_rank_0_and_broadcast(context, functools.partial(_remove, path))


def _remove(path: Path) -> None:
    if _is_ours(path):
        shutil.rmtree(path.rename(temporary_path(path)))  # so it is never seen half gone


def _is_ours(path: Path) -> bool:
    """Whether `path` is a folder that `save` wrote, with nothing added to it."""
    try:
        listed = {MANIFEST, *read_manifest(path)["files"]}
        return not path.is_symlink() and listed.issuperset(os.listdir(path))
    except CheckpointError:
        return False


# Finding damage, or a checkpoint that doesn't fit, before anything is loaded


class _Damaged(CheckpointError):
    """The one kind of error after which `find_latest` tries an older checkpoint."""


def _verify_checksums(path: Path) -> dict[str, Any]:
    """Checks every file against the manifest, and returns the manifest."""
    manifest = run_on_rank_0_and_broadcast(f"cannot read {path}", lambda: read_manifest(path))
    found = _checksums(path, list(manifest["files"]), f"cannot read {path}")
    for name, expected in manifest["files"].items():
        if name not in found:
            raise _Damaged(f"{path / name} is missing")
        size = found[name]["bytes"]
        if size != expected["bytes"]:
            raise _Damaged(f"{path / name} has {size} bytes where it had {expected['bytes']}")
        if found[name] != expected:
            raise _Damaged(f"{path / name} is damaged: its checksum has changed")
    return manifest


def _checksums(folder: Path, names: list[str], context: str) -> dict[str, dict[str, Any]]:
    """The size and CRC-32 of those files that exist. The ranks share the reading."""

    def describe(name: str) -> dict[str, Any]:
        crc = 0
        with open(folder / name, "rb") as file:
            while chunk := file.read(2**20):
                crc = zlib.crc32(chunk, crc)
            return {"bytes": file.tell(), "crc32": f"{crc:08x}"}

    rank, size = _rank_and_size()
    mine = names[rank::size]
    found: dict[str, dict[str, Any]] = {}
    for share in run_and_all_gather(
        context, lambda: {n: describe(n) for n in mine if (folder / n).is_file()}
    ):
        found |= share
    return dict(sorted(found.items()))


def _sealed(manifest: dict[str, Any]) -> bytes:
    """The manifest's text, which ends with a checksum of the rest of it."""
    body = {key: value for key, value in manifest.items() if key != "crc32"}
    body = json.loads(json.dumps(body))  # as it will be when read back: all keys are strings
    seal = f"{zlib.crc32(json.dumps(body).encode()):08x}"
    return json.dumps(body | {"crc32": seal}, indent=1).encode() + b"\n"


def read_manifest(path: Path) -> dict[str, Any]:
    """A checkpoint's step, settings and list of files. It doesn't look at those files."""
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
        if manifest["format"] > FORMAT:
            raise CheckpointError(
                f"{path / MANIFEST} has format {manifest['format']}, and this code reads up to "
                f"{FORMAT}, so use a newer checkpoint.py"
            )
        # We check the content and not the bytes, which Git on Windows changes to CRLF.
        if manifest["crc32"] == json.loads(_sealed(manifest))["crc32"]:
            return manifest
    except OSError as error:
        raise _Damaged(f"{path / MANIFEST} cannot be read: {error.strerror}") from None
    except (ValueError, KeyError, TypeError):  # it isn't JSON, or isn't a manifest
        pass
    raise _Damaged(f"{path / MANIFEST} is damaged")


def _check_can_save(
    out_dir: str | Path,
    step: int,
    keep: int | None,
    settings: Mapping[str, Any] | None,
    extra: Any,
    context: str,
) -> None:
    """Refuses bad arguments now, before the long part of a save begins."""
    if step < 0 or (keep is not None and keep < 1):
        raise ValueError(f"step must be at least 0 and keep at least 1, not {step} and {keep}")
    _check_not_url(out_dir)
    run_and_all_gather(context, lambda: _check_unsharded(extra))
    run_on_rank_0_and_broadcast(context, lambda: json.dumps(dict(settings or {})))


def _check_unsharded(extra: Any) -> None:
    """Only rank 0's `extra` is stored, so every rank would get back rank 0's shard."""
    for item in tree_leaves(extra):
        is_spread = isinstance(item, DTensor) and item.device_mesh.size() > 1
        if is_spread and not all(placement.is_replicate() for placement in item.placements):
            raise ValueError(
                "`extra` holds a sharded tensor, so pass its full_tensor(); or pass a list of "
                "optimizers; or, for a second model, call save again with another out_dir"
            )


def _check_finite(model: nn.Module, context: str, has_earlier: Callable[[], bool]) -> None:
    """Weights that have blown up must not replace earlier ones. If there are none, we only warn."""

    def blown_up() -> list[str]:
        names = []
        for name, weight in model.named_parameters():
            shard = weight.to_local() if isinstance(weight, DTensor) else weight
            if weight.requires_grad and not shard.isfinite().all():
                names.append(name)
        return names

    _reshard(model)
    names = [name for of_one_rank in run_and_all_gather(context, blown_up) for name in of_one_rank]
    if not names:
        return
    is_over_earlier: bool = run_on_rank_0_and_broadcast(context, has_earlier)
    if is_over_earlier:
        raise CheckpointError(f"{context}: {names[0]} is not finite, so the earlier weights stay")
    if _is_main():
        warnings.warn(f"{names[0]} is not finite, and is written as it is", stacklevel=3)


def _check_parameters(model: nn.Module, optimizers: list[Optimizer]) -> None:
    """Optimizer state is stored under each parameter's name in the model."""
    unclaimed = set(model.parameters())
    if len(optimizers) > 1 and any(hasattr(one, "_fsdp_flattened") for one in unclaimed):
        raise CheckpointError("FSDP1 can name the state of only one optimizer, so use FSDP2")
    for optimizer in optimizers:
        if not unclaimed.issuperset(_parameters_of(optimizer)):
            raise CheckpointError(
                "an optimizer has a parameter that the model lacks, or that another optimizer has, "
                "so pass one module that holds each once, such as nn.ModuleList([body, head])"
            )
        unclaimed.difference_update(_parameters_of(optimizer))


def _check_settings(
    path: Path, manifest: dict[str, Any], require: Mapping[str, Any] | None
) -> None:
    for field, value in (require or {}).items():
        had = manifest["settings"].get(field, value)
        if had != value:
            raise CheckpointError(f"{path} has {field} {had}, not {value}, so use the same {field}")


def _schedule_steps(optimizer: Optimizer) -> int | None:
    """How often the optimizer's scheduler has stepped, or None if it has no scheduler."""
    if not any("initial_lr" in group for group in optimizer.param_groups):  # a scheduler adds that
        return None
    # A scheduler knows its optimizer, but not the reverse. So we search all of Python's objects.
    schedulers = [one for one in gc.get_objects() if issubclass(type(one), LRScheduler)]
    ours = [one for one in schedulers if getattr(one, "optimizer", None) is optimizer]
    return max((getattr(one, "last_epoch", 0) for one in ours), default=None)


def _check_schedules_at_next_step(
    optimizer: _Optimizers, saved: dict[str, Any], path: Path
) -> None:
    for one, steps in zip(_as_list(optimizer), saved.get("schedule_steps", []), strict=False):
        _check_schedule_at_next_step(one, steps, path)


def _check_schedule_at_next_step(optimizer: Optimizer, saved_steps: int | None, path: Path) -> None:
    """We can't check any sooner, because the caller loads the scheduler's state after `load`."""
    if not saved_steps:  # there was no schedule, or it had not begun
        return
    is_checked = False

    def check(optimizer: Optimizer, *_: Any) -> None:
        nonlocal is_checked
        if is_checked:  # a hook can't remove itself, as torch is still going through the hooks
            return
        steps = _schedule_steps(optimizer)
        # A loop may step its scheduler before its optimizer, so 1 is a fresh start too.
        if steps is not None and steps <= 1 and steps < saved_steps:
            raise CheckpointError(
                f"{path} was saved at step {saved_steps} of its learning-rate schedule, which "
                "would now start again. Load the scheduler's state, which `extra` can hold, or "
                "build it with last_epoch. For a new schedule, load with new_schedule=True."
            )
        is_checked = True

    optimizer.register_step_pre_hook(check)


def _check_fit(saved: dict[str, Any], state: dict[str, Any], context: str) -> None:
    def shape(value: Any) -> list[int]:
        return list(getattr(value, "shape", ()))

    for part in ("model", "optimizer"):
        # With a list of experts divided over the ranks, each rank has only some of the names.
        mine = {key: shape(value) for key, value in state[part].items()}
        ours: dict[str, list[int]] = {}
        for of_one_rank in run_and_all_gather(context, mine.copy):
            ours |= of_one_rank
        missing = sorted(ours.keys() - saved[part].keys())
        if missing and part == "model":  # optimizer state may be missing, if there was no gradient
            raise CheckpointError(f"{context}: it lacks {missing[0]}")
        for key, value in saved[part].items():
            if key not in ours:
                raise CheckpointError(f"{context}: it has {key}, which this {part} lacks")
            if shape(value) != ours[key]:
                raise CheckpointError(f"{context}: its {key} is {shape(value)}, not {ours[key]}")


# Checking the folder that a run will write to, before it has anything to lose


def check_writable(folder: str | Path) -> None:
    """Makes `folder`, and fails now if a save there could not write or rename."""
    _check_not_url(folder)

    def probe() -> None:
        Path(folder).mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".probe-", dir=folder) as scratch:
            Path(scratch, "old").mkdir()
            Path(scratch, "old", "file").write_bytes(b"probe")
            try:
                Path(scratch, "old").rename(Path(scratch, "new"))
            except OSError as error:  # some mounts of object stores
                cause = f"a folder can't be renamed there ({error.strerror})"
                raise ValueError(f"{cause}, so use another file system") from None

    run_and_all_gather(f"cannot write to {folder}", probe)


def _check_not_url(path: str | Path) -> None:
    if re.match(r"[a-z][a-z\d+.-]+:/", str(path), re.IGNORECASE):  # a Path has merged the slashes
        raise CheckpointError(f"{path} is a URL, so give a path on a mounted file system")


# Running no code from the files


def _write_state(path: Path, state: dict[str, Any]) -> None:
    """Loading accepts only plain values and tensors, so we refuse anything else when saving."""
    _write(path, lambda file: torch.save(state, file))
    if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(path):
        raise ValueError(f"{unsafe[0]} could not be loaded safely, so use plain values and tensors")


class _ReaderThatRunsNoCode(dcp.FileSystemReader):
    """DCP's own reader unpickles `.metadata` with no limits, which can run any code."""

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        with open(Path(self.path, ".metadata"), "rb") as file:
            return _MetadataUnpickler(file).load()


class _MetadataUnpickler(pickle.Unpickler):
    """Builds only the few kinds of object that DCP's index is made of."""

    ALLOWED = (
        ("torch", "Size"),
        ("torch.serialization", "_get_layout"),
        ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
        ("torch.distributed.checkpoint.metadata", "ChunkStorageMetadata"),
        ("torch.distributed.checkpoint.metadata", "Metadata"),
        ("torch.distributed.checkpoint.metadata", "MetadataIndex"),
        ("torch.distributed.checkpoint.metadata", "StorageMeta"),
        ("torch.distributed.checkpoint.metadata", "TensorProperties"),
        ("torch.distributed.checkpoint.metadata", "TensorStorageMetadata"),
        ("torch.distributed.checkpoint.metadata", "_MEM_FORMAT_ENCODING"),
    )

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "pathlib":  # the folder's path; its class varies by system
            return PurePath
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if is_dtype or (module, name) in self.ALLOWED:
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f".metadata names {module}.{name}, which could run code")


# Errors in plain words


def _as_checkpoint_error(error: Exception, context: str) -> CheckpointError:
    if isinstance(error, CheckpointError):
        return error
    return CheckpointError(f"{context}: {_cause(error)}")


def _cause(error: BaseException) -> str:
    """Puts two of torch's errors into plain words."""
    if "unexpected pos" in str(error):  # how torch.save reports a write that failed
        return str(error.__context__ or "a write failed, so the disk may be full")
    if "Weights only load failed" in str(error):
        return "an entry holds objects that could run code"
    return str(error)


@contextmanager
def _plain_errors_from_dcp(context: str) -> Iterator[None]:
    try:
        with _quiet():
            yield
    except dcp.CheckpointException as error:  # raised on all ranks, but not an Exception
        first, _ = next(iter(error.failures.values()))
        raise CheckpointError(f"{context}: {_cause(first)}") from None


@contextmanager
def _quiet() -> Iterator[None]:
    """Hides torch's warnings about two things that we mean to do."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")  # one plain process
        warnings.filterwarnings("ignore", "When using ``NO_SHARD``")
        yield


def _rank_and_size() -> tuple[int, int]:
    if not dist.is_initialized():
        return 0, 1
    return dist.get_rank(), dist.get_world_size()


def _is_main() -> bool:
    rank, _ = _rank_and_size()
    return rank == 0
