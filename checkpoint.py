"""Checkpoints that load in any layout, and that survive a kill at any moment.

A layout is the way that a model is spread over ranks. A checkpoint doesn't depend on it, because
each tensor is stored under its name in the bare, unwrapped model. Each rank writes the shards that
it holds, and an index says where each lies in the full tensor. On loading, a rank reads whichever
parts of those files overlap the shards that it holds now:

    rows of head.weight    0  1  2  3  4  5
    saved by 2 ranks      [file 0 ][file 1 ]
    loaded by 3 ranks     [ r0 ][ r1 ][ r2 ]       rank 1 reads a row from each file

torch.distributed.checkpoint (DCP) does that reading and writing, over a shared file system, and no
tensor is sent between ranks. `save` and `load` show how to use it. The rest of this file makes them
safe: a kill leaves no half checkpoint, checksums find damage, loading runs no code from the files,
and an error on one rank is raised on all.

Every rank must call each function in `__all__`, except `list_checkpoints` and `read_manifest`.

    import torch
    import checkpoint

    model = torch.nn.Linear(4, 4)  # or under DDP, FSDP1, FSDP2, TP, ZeRO...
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
from torch.utils._pytree import tree_leaves  # nor has this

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

FORMAT = 1
MANIFEST = "manifest.json"  # the step, the settings, and a checksum of every other file
STATE = "state.pt"  # all that DCP doesn't write
_NAME = re.compile(r"step-(\d{8,})(\.replaced)?")
_KERNEL_CHOICES = ("fused", "foreach", "capturable")  # these depend on the machine: not saved
T = TypeVar("T")
_Optimizers = Optimizer | Sequence[Optimizer] | None  # several may share out a model's parameters


class CheckpointError(RuntimeError):
    """Raised on every rank, with the file or field that is at fault."""


@dataclass(frozen=True)
class Loaded:
    step: int
    settings: dict[str, Any]
    extra: Any


# Saving and loading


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
    """Writes a folder such as `out_dir/step-00000003`, and keeps the newest `keep` good ones.

    With `sharded=False`, rank 0 gathers full tensors and writes them as one file. `settings` goes
    into the manifest as JSON. `extra` may be any nest of plain values and tensors, and rank 0's is
    the one that is stored, so it can't hold shards. `optimizer` may be a list. To save a second
    model, such as an average of the weights, call `save` again with another `out_dir`.

    Weights that aren't finite are refused if `out_dir` has checkpoints, and otherwise warned of.
    """
    if step < 0 or (keep is not None and keep < 1):
        raise ValueError(f"step must be at least 0 and keep at least 1, not {step} and {keep}")
    _check_not_url(out_dir)
    final = Path(out_dir) / f"step-{step:08d}"
    partial, context = hidden(final), f"cannot save {final}"
    manifest = {"format": FORMAT, "torch": str(torch.__version__), "step": step, "sharded": sharded}
    manifest["settings"] = dict(settings or {})
    on_all(context, lambda: _check_unsharded(extra))
    _check_finite(model, context, has_earlier=lambda: bool(list_checkpoints(out_dir)))

    with _partial_folder(partial, manifest, context):
        # 1. Each rank writes its own shards. We take the tensors out of `state` and give DCP only
        # those, since it would pickle anything else.
        state = _local_state(model, optimizer)
        if sharded:
            tensors = _pop_tensors(state, model)
            with _dcp_errors(context):
                dcp.save(tensors, storage_writer=dcp.FileSystemWriter(partial, sync_files=True))

        # 2. Rank 0 gathers and writes what is left in `state`: buffers and a few numbers such as
        # the learning rate or, with sharded=False, everything.
        rest = _gather(state) | {"extra": extra}
        rest["schedule_steps"] = [_schedule_steps(one) for one in _as_list(optimizer)]
        on_main(context, lambda: _write_state(partial / STATE, rest))

        # 3. Add the manifest, which completes the checkpoint.
        manifest["files"] = _list_files(partial, context)
        on_main(context, lambda: _write_manifest(partial, manifest))

    # 4. Give the folder its real name.
    on_main(f"{context}, but its files are in {partial}", lambda: _publish(partial, final))
    if keep:
        _prune(final, keep)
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

    With no optimizer, it takes the weights alone. Names and shapes must match exactly. So must
    those saved `settings` that `require` names. All that is checked before anything changes.

    A learning-rate scheduler's state is yours to save, in `extra`, and to load. If you forget, the
    schedule would start again, so the next optimizer step raises. `new_schedule` allows that start.
    """
    path = Path(path)
    manifest = _verify(path)
    _check_settings(path, manifest, require or {})
    context = f"cannot load {path}"
    if torch.__version__ < manifest["torch"].partition("+")[0]:  # this compares as versions
        context += f", which the newer torch {manifest['torch']} wrote (try that version)"
    saved: dict[str, Any] = {}
    on_all(context, lambda: saved.update(_read_state(path, manifest["sharded"])))
    if not _as_list(optimizer):
        saved["optimizer"] = {}

    with _unfrozen(model, saved["optimizer"]):
        # 1. Make a state dict that is sharded as this job needs it. It tells DCP what to read.
        state = _local_state(model, optimizer, to_load_into=True)
        _check_fit(saved, state, context)
        rank, _ = _rank_and_size()
        state["param_groups"] = on_all(context, lambda: _restored_groups(saved, state))[rank]

        # 2. Fill it in. Each rank reads those parts of the files that overlap its own shards.
        for_dcp = {part: _fill_from(saved[part], state[part]) for part in ("model", "optimizer")}
        if manifest["sharded"]:
            with _dcp_errors(context):
                dcp.load(for_dcp, storage_reader=_SafeReader(path))

        # 3. Hand it to the model and the optimizer.
        _set_local_state(model, optimizer, state)
    if not new_schedule:
        for one, steps in zip(_as_list(optimizer), saved.get("schedule_steps", []), strict=False):
            _check_schedule_at_next_step(one, steps, path)
    return Loaded(manifest["step"], manifest["settings"], saved["extra"])


def find_latest(out_dir: str | Path, report: Callable[[str], Any] = warnings.warn) -> Path | None:
    """The newest undamaged checkpoint. It is None if there are none, and an error if all are bad.

    On rank 0, `report` is called with a message for each damaged one that is passed over.
    """
    found = on_main(f"cannot read {out_dir}", lambda: list_checkpoints(out_dir))
    for path in found:
        try:
            _verify(path)
            return path
        except _Damaged as error:
            if _is_main():
                report(f"passing over {path.name}: {error}")
    if found:
        raise CheckpointError(f"every checkpoint in {out_dir} is damaged; restore or move them")
    return None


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
            _write(hidden(path), lambda file: torch.save(weights, file))
            hidden(path).replace(path)
            _sync_folder(path.parent)
        finally:
            hidden(path).unlink(missing_ok=True)

    on_main(f"cannot export {path}", write)


def gather_state(model: nn.Module, optimizer: _Optimizers = None) -> dict[str, Any]:
    """Full CPU tensors on rank 0, and empty dicts elsewhere, whatever the layout.

    The result has "model", "optimizer" (with keys like "head.weight.exp_avg") and
    "hyperparameters" (for each parameter, the settings of its group).
    """
    return _gather(_local_state(model, optimizer))


# This rank's state, under the bare model's names


def _local_state(
    model: nn.Module, optimizer: _Optimizers, to_load_into: bool = False
) -> dict[str, Any]:
    """This rank's shards, from torch's helpers, which know the names and shards of each wrapper.

    With `to_load_into`, each parameter that trains has optimizer state, even before any step.
    """
    _reshard(model)
    _check_parameters(model, _as_list(optimizer))
    with _quiet():
        by_optimizer = [_optimizer_state(model, one, to_load_into) for one in _as_list(optimizer)]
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


def _optimizer_state(model: nn.Module, optimizer: Optimizer, to_load_into: bool) -> Any:
    if to_load_into:
        optimizer.zero_grad()  # torch makes no new state while there are gradients
        parameters = _parameters_of(optimizer)
        has_state = [bool(optimizer.state.get(one)) for one in parameters if one.requires_grad]
        if not all(on_all("cannot load", lambda: all(has_state))):
            return _new_optimizer_state(model, optimizer)
    elif not optimizer.state:  # we want just its groups
        return _new_optimizer_state(model, optimizer) | {"state": {}}
    return dsd.get_optimizer_state_dict(model, optimizer)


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


def _pop_tensors(state: dict[str, Any], model: nn.Module) -> dict[str, dict[str, Tensor]]:
    """Takes out the tensors that DCP is to write.

    Of a plain tensor, DCP writes one rank's copy, and any rank's. But buffers such as BatchNorm's
    statistics differ between ranks, and should all be rank 0's. So we leave those in `state`.
    """
    weights: set[str] = set()
    for name, _ in model.named_parameters(remove_duplicate=False):
        weights |= dsd._get_fqns(model, name)  # its name in the bare model
    tensors: dict[str, dict[str, Tensor]] = {"model": {}, "optimizer": {}}
    for part in tensors:
        for key, value in list(state[part].items()):
            is_buffer = part == "model" and key not in weights
            if isinstance(value, DTensor) or (isinstance(value, Tensor) and not is_buffer):
                tensors[part][key] = state[part].pop(key)
    return tensors


# Loading: from what was saved to this rank's shards


def _read_state(path: Path, sharded: bool) -> dict[str, Any]:
    """What was saved. A tensor in DCP's files appears as a meta tensor: a shape with no values."""
    try:
        saved = torch.load(path / STATE, map_location="cpu", weights_only=True, mmap=not sharded)
    except pickle.UnpicklingError:
        raise ValueError(f"{STATE} holds objects that could run code") from None
    if sharded:
        entries: Any = _SafeReader(path).read_metadata().state_dict_metadata
        for key, entry in entries.items():
            part, _, name = key.partition(".")
            saved[part][name] = torch.empty(entry.size, device="meta")
    return saved


def _fill_from(saved: dict[str, Any], targets: dict[str, Any]) -> dict[str, Tensor]:
    """Fills `targets` with what state.pt holds. Returns the targets that DCP has yet to fill."""
    for_dcp = {}
    for key, target in list(targets.items()):
        if key not in saved:  # state for a parameter that had none when it was saved
            del targets[key]
        elif not isinstance(saved[key], Tensor):
            targets[key] = saved[key]
        elif saved[key].is_meta:
            for_dcp[key] = target
        else:
            _copy_own_shard(target, saved[key])
    return for_dcp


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
def _unfrozen(model: nn.Module, saved_state: dict[str, Any]) -> Iterator[None]:
    """torch's helpers pass over frozen parameters, but one that used to train has saved state."""
    _reshard(model)
    with_state = {key.rpartition(".")[0] for key in saved_state}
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
    for owner, keys in enumerate(on_all("cannot gather", lambda: list(entries))):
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
# Surviving a kill: write under a hidden name, sync to the disk, and rename


@contextmanager
def _partial_folder(partial: Path, manifest: dict[str, Any], context: str) -> Iterator[None]:
    """Makes the hidden folder that a save writes into, and removes it if the save fails."""

    def begin() -> None:
        json.dumps(manifest)  # if the settings aren't JSON, fail now, before the long part
        for leftover in partial.parent.glob(".step-*.partial"):  # from saves that were killed
            if _NAME.fullmatch(leftover.stem.removeprefix(".")):
                shutil.rmtree(leftover)
        partial.mkdir(parents=True)

    on_main(context, begin)
    try:
        yield
    except CheckpointError:
        shutil.rmtree(partial, ignore_errors=True)  # on each rank, in case they don't share it
        raise


def hidden(path: Path) -> Path:
    """The name that `path` has while it is being written or removed."""
    return path.with_name(f".{path.name}.partial")


def _list_files(partial: Path, context: str) -> dict[str, dict[str, Any]]:
    """Every file that any rank has written, with its checksum. Rank 0 must see them all."""
    by_rank = on_all(context, lambda: [file.name for file in partial.glob("*")])
    names = sorted({name for of_one_rank in by_rank for name in of_one_rank})
    files = _checksums(partial, names, context)
    seen = on_main(context, lambda: [name for name in names if (partial / name).is_file()])
    for name in names:
        if name not in files or name not in seen:
            raise CheckpointError(
                f"{context}: not all ranks see its {name}, so use a file system that they all share"
            )
    return files


def _write_manifest(folder: Path, manifest: dict[str, Any]) -> None:
    _write(folder / MANIFEST, lambda file: file.write(_sealed(manifest)))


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


def _prune(newest: Path, keep: int) -> None:
    """Deletes what is older than the last `keep` undamaged ones. Later steps are left alone."""

    def list_older() -> list[Path]:
        found = list_checkpoints(newest.parent)
        return [path for path in found[found.index(newest) + 1 :] if _is_ours(path)]

    context = f"saved {newest} but cannot prune"
    older, kept = on_main(context, list_older), 1
    if len(older) < keep:
        return
    for path in older:
        if kept < keep:
            with suppress(_Damaged):
                _verify(path)
                kept += 1
        else:
            on_main(context, functools.partial(_remove, path))


def _remove(path: Path) -> None:
    if _is_ours(path):
        shutil.rmtree(path.rename(hidden(path)))  # hidden first, so it is never seen half gone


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


def _verify(path: Path) -> dict[str, Any]:
    """Checks every file against the manifest, and returns the manifest."""
    manifest = on_main(f"cannot read {path}", lambda: read_manifest(path))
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
    for share in on_all(context, lambda: {n: describe(n) for n in mine if (folder / n).is_file()}):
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
    """Weights that have blown up must not take the place of earlier ones."""

    def blown_up() -> list[str]:
        names = []
        for name, weight in model.named_parameters():
            shard = weight.to_local() if isinstance(weight, DTensor) else weight
            if weight.requires_grad and not shard.isfinite().all():
                names.append(name)
        return names

    _reshard(model)
    names = [name for of_one_rank in on_all(context, blown_up) for name in of_one_rank]
    if not names:
        return
    is_over_earlier: bool = on_main(context, has_earlier)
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


def _check_settings(path: Path, manifest: dict[str, Any], require: Mapping[str, Any]) -> None:
    for field, value in require.items():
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
        for of_one_rank in on_all(context, mine.copy):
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

    on_all(f"cannot write to {folder}", probe)


def _check_not_url(path: str | Path) -> None:
    if re.match(r"[a-z][a-z\d+.-]+:/", str(path), re.IGNORECASE):  # a Path has merged the slashes
        raise CheckpointError(f"{path} is a URL, so give a path on a mounted file system")


# Running no code from the files


def _write_state(path: Path, state: dict[str, Any]) -> None:
    """Loading accepts only plain values and tensors, so we refuse anything else when saving."""
    _write(path, lambda file: torch.save(state, file))
    if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(path):
        raise ValueError(f"{unsafe[0]} could not be loaded safely, so use plain values and tensors")


class _SafeReader(dcp.FileSystemReader):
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


# Failing together: a rank that raised alone would leave the others waiting in a collective


def on_all(context: str, action: Callable[[], T]) -> list[T]:
    """Runs `action` on each rank and returns all the results, in rank order.

    If it fails on any rank, all ranks raise. `context` begins the message, as in "cannot save x".
    """
    outcome: Any
    try:
        outcome = action()
    except CheckpointError as error:
        outcome = error
    except Exception as error:
        outcome = CheckpointError(f"{context}: {_cause(error)}")
    _, size = _rank_and_size()
    outcomes = [outcome] * size
    if size > 1:
        dist.all_gather_object(outcomes, outcome)
    for outcome in outcomes:
        if isinstance(outcome, CheckpointError):
            raise outcome
    return outcomes


def on_main(context: str, action: Callable[[], T]) -> T:
    """Runs `action` on rank 0. Every rank gets its result, or its error."""
    results: list[Any] = on_all(context, action if _is_main() else lambda: None)
    return results[0]


def _cause(error: BaseException) -> str:
    """Puts two of torch's errors into plain words."""
    if "unexpected pos" in str(error):  # how torch.save reports a write that failed
        return str(error.__context__ or "a write failed, so the disk may be full")
    if "Weights only load failed" in str(error):
        return "an entry holds objects that could run code"
    return str(error)


@contextmanager
def _dcp_errors(context: str) -> Iterator[None]:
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
