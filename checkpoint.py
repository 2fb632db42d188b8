"""Checkpoints that load in any layout, and that survive a kill at any moment.

Every tensor is stored under the name that it has in the bare model, along with where each piece
lies in the whole. Each rank writes the shards that it holds, and later reads whichever pieces
overlap the shards that it holds then. torch.distributed.checkpoint (DCP) does that part, over a
shared file system, and no tensor is sent. This file adds what keeps a run safe:

- A checkpoint is written under a hidden name, and renamed once every byte is on disk.
- A manifest has each file's checksum, so damage is found before anything is loaded.
- Loading runs no code from the files, and any error is raised on all ranks.

Every rank must call each function here.

    import torch
    import checkpoint

    model = torch.nn.Linear(4, 4)  # or under DDP, FSDP1, FSDP2, TP, ZeRO...
    optimizer = torch.optim.AdamW(model.parameters())
    checkpoint.save("run", 10, model, optimizer, keep=2, extra={"best": 1.5})
    if path := checkpoint.find_latest("run"):
        loaded = checkpoint.load(path, model, optimizer)
        assert (loaded.step, loaded.extra) == (10, {"best": 1.5})
"""

import json
import os
import pickle
import re
import shutil
import tempfile
import warnings
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint import state_dict as dsd
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor
from torch.optim import Optimizer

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
MANIFEST, STATE = "manifest.json", "state.pt"
_NAME = re.compile(r"step-(\d{8,})(\.replaced)?")
_KERNEL_CHOICES = ("fused", "foreach", "capturable")  # these suit the machine, and are not restored
T = TypeVar("T")


class CheckpointError(RuntimeError):
    """Raised on every rank, with the file or field that is at fault."""


class _Damaged(CheckpointError):
    pass


@dataclass(frozen=True)
class Loaded:
    step: int
    settings: dict[str, Any]
    extra: Any


# Saving


def save(
    out_dir: str | Path,
    step: int,
    model: nn.Module,
    optimizer: Optimizer,
    keep: int | None = None,
    *,
    sharded: bool = True,
    settings: Mapping[str, Any] | None = None,
    extra: Any = None,
) -> Path:
    """Writes `out_dir/step-00000003`, then prunes older checkpoints until `keep` are left.

    Unless `sharded`, rank 0 gathers everything and writes it as one file. `settings` goes into the
    manifest as JSON. `extra` may be any nest of plain values and tensors; rank 0's is stored.
    """
    if step < 0 or (keep is not None and keep < 1):
        raise ValueError(f"step must be at least 0 and keep at least 1, not {step} and {keep}")
    final = Path(out_dir) / f"step-{step:08d}"
    partial, doing = _hidden(final), f"cannot save {final}"
    manifest = {"format": FORMAT, "torch": str(torch.__version__), "step": step, "sharded": sharded}
    _on_main(doing, lambda: _begin(partial, settings))
    try:
        state = _state(model, optimizer)
        if sharded:  # DCP gets the tensors alone, since it would pickle anything else
            tensors = {part: _pop_tensors(state[part]) for part in ("model", "optimizer")}
            with _dcp_errors(doing):
                dcp.save(tensors, storage_writer=dcp.FileSystemWriter(partial, sync_files=True))
        state = _gather(state) | {"extra": extra}
        _on_main(doing, lambda: _write_state(partial / STATE, state))
        names = _on_main(doing, lambda: sorted(os.listdir(partial)))
        manifest |= {"settings": dict(settings or {}), "files": _checksums(partial, names, doing)}
        _on_main(doing, lambda: _publish(partial, final, manifest))
    except CheckpointError:
        if _place()[0] == 0:
            shutil.rmtree(partial, ignore_errors=True)
        raise
    if keep:
        _on_main(f"saved {final} but cannot prune", lambda: _prune(final, keep))
    return final


def export(path: str | Path, model: nn.Module) -> None:
    """Writes the whole weights as a plain state dict, which the unwrapped model can load."""
    path, weights = Path(path), gather_state(model)["model"]

    def write() -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            _write(_hidden(path), lambda file: torch.save(weights, file))
            _hidden(path).replace(path)
            _sync_folder(path.parent)
        finally:
            _hidden(path).unlink(missing_ok=True)

    _on_main(f"cannot export {path}", write)


def check_writable(folder: str | Path) -> None:
    """Makes `folder`, and fails now if a save there would fail for want of access."""

    def probe() -> None:
        Path(folder).mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(b"probe")

    _on_all(f"cannot write to {folder}", probe)


def _hidden(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def _begin(partial: Path, settings: Mapping[str, Any] | None) -> None:
    json.dumps(dict(settings or {}))  # if this is to fail, let it fail before the long part
    for leftover in partial.parent.glob(".step-*.partial"):  # of saves that were killed
        if _NAME.fullmatch(leftover.stem[1:]):
            shutil.rmtree(leftover)
    partial.mkdir(parents=True)


def _write(path: Path, fill: Callable[[Any], Any]) -> None:
    with open(path, "wb") as file:
        fill(file)
        file.flush()
        os.fsync(file.fileno())


def _write_state(path: Path, state: dict[str, Any]) -> None:
    _write(path, lambda file: torch.save(state, file))
    if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(path):
        raise ValueError(f"{unsafe[0]} could not be loaded safely, so use plain values and tensors")


def _sync_folder(folder: Path) -> None:
    """A new name is on disk only once its folder is."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _publish(partial: Path, final: Path, manifest: dict[str, Any]) -> None:
    _write(partial / MANIFEST, lambda file: file.write(_sealed(manifest)))
    _sync_folder(partial)
    # A folder can't be renamed over another. So an earlier save of this step moves aside, to a name
    # that `find_latest` still knows. If it isn't plainly ours, it is kept for its owner to look at.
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


def _prune(newest: Path, keep: int) -> None:
    found = list_checkpoints(newest.parent)
    older = [path for path in found[found.index(newest) + 1 :] if _is_ours(path)]
    for path in older[keep - 1 :]:
        _remove(path)


def _remove(path: Path) -> None:
    if _is_ours(path):
        shutil.rmtree(path.rename(_hidden(path)))  # hidden first, so it is never seen half gone


def _is_ours(path: Path) -> bool:
    """Whether `path` is a folder that `save` wrote, with nothing added to it."""
    try:
        listed = {MANIFEST, *_read_manifest(path)["files"]}
        return not path.is_symlink() and listed.issuperset(os.listdir(path))
    except CheckpointError:
        return False


# Finding and checking


def list_checkpoints(out_dir: str | Path) -> list[Path]:
    """The folders that are named as checkpoints, newest first. One rank alone may call this."""
    matches = [_NAME.fullmatch(path.name) for path in Path(out_dir).glob("step-*") if path.is_dir()]
    ordered = sorted(filter(None, matches), key=lambda match: (-int(match[1]), match[0]))
    return [Path(out_dir, match[0]) for match in ordered]


def find_latest(out_dir: str | Path, report: Callable[[str], Any] = warnings.warn) -> Path | None:
    """The newest whole checkpoint, or None if there is none at all, whole or not.

    `report` is told, on rank 0, of each damaged one that is passed over.
    """
    found = _on_main(f"cannot read {out_dir}", lambda: list_checkpoints(out_dir))
    for path in found:
        try:
            _verify(path)
            return path
        except _Damaged as error:
            if _place()[0] == 0:
                report(f"passing over {path.name}: {error}")
    if found:
        raise CheckpointError(f"every checkpoint in {out_dir} is damaged; restore or move them")
    return None


def _sealed(manifest: dict[str, Any]) -> bytes:
    """The manifest's text, which ends with a checksum of the rest of it."""
    body = json.loads(json.dumps({key: manifest[key] for key in manifest if key != "crc32"}))
    seal = f"{zlib.crc32(json.dumps(body).encode()):08x}"
    return json.dumps(body | {"crc32": seal}, indent=1).encode() + b"\n"


def _read_manifest(path: Path) -> dict[str, Any]:
    try:
        text = (path / MANIFEST).read_bytes()
        manifest = json.loads(text)
        if manifest["format"] > FORMAT:
            raise CheckpointError(
                f"{path / MANIFEST} has format {manifest['format']}, and this code reads up to "
                f"{FORMAT}, so use a newer checkpoint.py"
            )
        if text == _sealed(manifest):
            return manifest
    except OSError as error:
        raise _Damaged(f"{path / MANIFEST} cannot be read: {error.strerror}") from None
    except (ValueError, KeyError, TypeError):
        pass
    raise _Damaged(f"{path / MANIFEST} is damaged")


def _checksums(folder: Path, names: list[str], doing: str) -> dict[str, dict[str, Any]]:
    """The size and CRC-32 of those files that exist. The ranks share the reading."""

    def describe(name: str) -> dict[str, Any]:
        crc = 0
        with open(folder / name, "rb") as file:
            while chunk := file.read(2**20):
                crc = zlib.crc32(chunk, crc)
            return {"bytes": file.tell(), "crc32": f"{crc:08x}"}

    rank, size = _place()
    mine = names[rank::size]
    shares = _on_all(doing, lambda: {n: describe(n) for n in mine if (folder / n).is_file()})
    return dict(sorted(item for share in shares for item in share.items()))


def _verify(path: Path) -> dict[str, Any]:
    manifest = _on_main(f"cannot read {path}", lambda: _read_manifest(path))
    found = _checksums(path, list(manifest["files"]), f"cannot read {path}")
    for name, expected in manifest["files"].items():
        if name not in found:
            raise _Damaged(f"{path / name} is missing")
        if (size := found[name]["bytes"]) != expected["bytes"]:
            raise _Damaged(f"{path / name} has {size} bytes where it had {expected['bytes']}")
        if found[name] != expected:
            raise _Damaged(f"{path / name} is damaged: its checksum has changed")
    return manifest


# Loading


def load(
    path: str | Path,
    model: nn.Module,
    optimizer: Optimizer,
    *,
    require: Mapping[str, Any] | None = None,
) -> Loaded:
    """Restores the weights, and the optimizer's state and settings, from either form.

    Names and shapes must match exactly, and so must the saved settings that `require` gives.
    All that is checked before anything changes.
    """
    path, doing = Path(path), f"cannot load {path}"
    manifest = _verify(path)
    for field, value in (require or {}).items():
        if (had := manifest["settings"].get(field, value)) != value:
            raise CheckpointError(f"{path} has {field} {had}, not {value}, so use the same {field}")
    if _release(manifest["torch"]) > _release(torch.__version__):
        doing += f", which the newer torch {manifest['torch']} wrote (try that version)"

    saved: dict[str, Any] = {}
    _on_all(doing, lambda: saved.update(_read_state(path, manifest["sharded"])))
    state = _state(model, optimizer, blank=True)  # has the layout that this job needs
    _check_fit(saved, state, doing)
    groups = _on_all(doing, lambda: _restored_groups(saved, state))[_place()[0]]

    from_shards: dict[str, Any] = {"model": {}, "optimizer": {}}
    for part, wanted in from_shards.items():
        state[part] = {key: value for key, value in state[part].items() if key in saved[part]}
        for key, target in state[part].items():
            source = saved[part][key]
            if not isinstance(source, Tensor):
                state[part][key] = source
            elif source.is_meta:
                wanted[key] = target
            else:
                _copy_own_part(target, source)
    if manifest["sharded"]:
        with _dcp_errors(doing):
            dcp.load(from_shards, storage_reader=_SafeReader(path))

    per_parameter: dict[str, Any] = defaultdict(dict)
    for key, value in state["optimizer"].items():
        name, _, field = key.rpartition(".")
        per_parameter[name][field] = value
    with _quiet():
        # A parameter that has never had a gradient has no state, which "strict" would reject.
        options = dsd.StateDictOptions(strict=False)
        restored: Any = {"state": dict(per_parameter), "param_groups": groups}
        dsd.set_optimizer_state_dict(model, optimizer, restored, options=options)
        dsd.set_model_state_dict(model, state["model"])
    return Loaded(manifest["step"], manifest["settings"], saved["extra"])


def _release(version: str) -> list[int]:
    return [int(number) for number in version.split(".")[:2]]


def _read_state(path: Path, sharded: bool) -> dict[str, Any]:
    """What was saved. Whole tensors are memory-mapped, and sharded ones stand as meta tensors."""
    try:
        saved = torch.load(path / STATE, map_location="cpu", weights_only=True, mmap=not sharded)
    except pickle.UnpicklingError:
        raise ValueError(f"{STATE} holds objects that could run code") from None
    entries: Any = _SafeReader(path).read_metadata().state_dict_metadata if sharded else {}
    for key, entry in entries.items():
        part, _, name = key.partition(".")
        saved[part][name] = torch.empty(entry.size, device="meta")
    return saved


def _check_fit(saved: dict[str, Any], state: dict[str, Any], doing: str) -> None:
    for part in ("model", "optimizer"):
        mine = {key: list(getattr(value, "shape", ())) for key, value in state[part].items()}
        # With a list of experts divided over the ranks, each rank has only some of the names.
        ours = {key: shape for one in _on_all(doing, mine.copy) for key, shape in one.items()}
        if part == "model" and (missing := sorted(ours.keys() - saved[part].keys())):
            raise CheckpointError(f"{doing}: it lacks {missing[0]}")
        for key, value in saved[part].items():
            if key not in ours:
                raise CheckpointError(f"{doing}: it has {key}, which this {part} lacks")
            if (shape := list(getattr(value, "shape", ()))) != ours[key]:
                raise CheckpointError(f"{doing}: its {key} is {shape}, not {ours[key]}")


def _restored_groups(saved: dict[str, Any], state: dict[str, Any]) -> list[dict[str, Any]]:
    """This optimizer's groups, with the settings that their parameters were saved with."""
    groups = []
    for group in state["param_groups"]:
        names = group["params"]
        if missing := [name for name in names if name not in saved["hyperparameters"]]:
            raise ValueError(f"its optimizer did not have {missing[0]}")
        first, *others = [saved["hyperparameters"][name] for name in names] or [{}]
        if any(other != first for other in others):
            raise ValueError(f"its optimizer had other groups, starting with that of {names[0]}")
        groups.append(group | first)
    return groups


def _copy_own_part(target: Tensor, whole: Tensor) -> None:
    if isinstance(target, DTensor):
        cut = distribute_tensor(whole, target.device_mesh, target.placements, src_data_rank=None)
        target, whole = target.to_local(), cut.to_local()
    target.copy_(whole)


class _SafeReader(dcp.FileSystemReader):
    """DCP's own reader unpickles `.metadata` with no limits, which can run any code."""

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        with open(Path(self.path, ".metadata"), "rb") as file:
            return _MetadataUnpickler(file).load()


class _MetadataUnpickler(pickle.Unpickler):
    RECORDS = "Metadata MetadataIndex StorageMeta TensorProperties TensorStorageMetadata"
    RECORDS += " ChunkStorageMetadata _MEM_FORMAT_ENCODING"
    ALLOWED = frozenset(
        {("torch.distributed.checkpoint.metadata", name) for name in RECORDS.split()}
        | {("torch.distributed.checkpoint.filesystem", "_StorageInfo")}
        | {("torch.serialization", "_get_layout"), ("torch", "Size")}
    )

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "pathlib":  # where it was saved; the class varies
            return PurePath
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if is_dtype or (module, name) in self.ALLOWED:
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f".metadata names {module}.{name}, which could run code")


# The state of a job, under the bare model's names


def gather_state(model: nn.Module, optimizer: Optimizer | None = None) -> dict[str, Any]:
    """Whole CPU tensors on rank 0, and empty dicts elsewhere, whatever the layout.

    The result has "model", "optimizer" (with keys like "head.weight.exp_avg") and
    "hyperparameters" (for each parameter, the settings of its group).
    """
    return _gather(_state(model, optimizer))


def _state(model: nn.Module, optimizer: Optimizer | None, blank: bool = False) -> dict[str, Any]:
    """This rank's part. With `blank`, the optimizer's state is new tensors to load into."""
    for module in model.modules():  # FSDP2 can leave weights gathered after a forward
        getattr(module, "reshard", lambda: None)()
    named: Any = {"state": {}, "param_groups": []}
    with _quiet():
        if optimizer is not None:
            # Given no state, torch makes some by a step at learning rate 0. That is just what
            # loading needs, but it must not stay in the optimizer or go into a checkpoint.
            real, is_fresh = optimizer.state, not optimizer.state
            if blank:
                optimizer.zero_grad()
            if blank or is_fresh:
                optimizer.state = defaultdict(dict)
            try:
                named = dsd.get_optimizer_state_dict(model, optimizer)
            finally:
                optimizer.state = real
            if is_fresh and not blank:
                named["state"] = {}
        weights = dsd.get_model_state_dict(model)
    fields = {f"{name}.{key}": v for name, one in named["state"].items() for key, v in one.items()}
    return {"model": weights, "optimizer": fields, "param_groups": named["param_groups"]}


def _pop_tensors(values: dict[str, Any]) -> dict[str, Tensor]:
    return {key: values.pop(key) for key in list(values) if isinstance(values[key], Tensor)}


def _whole(shard: Any) -> Tensor:
    shard = shard.to(shard.device_mesh.device_type)  # an offloaded shard can't be sent from the CPU
    for done in range(1, shard.device_mesh.ndim):  # an axis at a time, or torch warns
        shard = shard.redistribute(placements=[Replicate()] * done + [*shard.placements[done:]])
    return shard.full_tensor()


def _gather(state: dict[str, Any]) -> dict[str, Any]:
    hyperparameters: dict[str, Any] = {}
    for group in state["param_groups"]:
        settings = {
            key: value.item() if isinstance(value, np.generic) else value  # as schedules may give
            for key, value in group.items()
            if key not in ("params", "param_names", *_KERNEL_CHOICES)
        }
        hyperparameters |= dict.fromkeys(group["params"], settings)
    parts = {key: state[key] for key in ("model", "optimizer")}
    parts["hyperparameters"] = hyperparameters
    entries = {(part, key): value for part in parts for key, value in parts[part].items()}

    # Each entry is kept by the first rank that has it: rank 0, except for other ranks' experts.
    rank, size = _place()
    names = _on_all("cannot gather", lambda: list(entries))
    elsewhere = {name for earlier in names[:rank] for name in earlier}
    kept = {}
    for name, value in entries.items():
        value = _whole(value) if isinstance(value, DTensor) else value
        if name not in elsewhere:
            kept[name] = value.detach().to("cpu", copy=True) if torch.is_tensor(value) else value
    others: list[Any] = [{}] * size
    if size > 1:
        dist.gather_object(kept if rank else {}, None if rank else others)
    whole: dict[str, Any] = {part: {} for part in parts}
    for share in [] if rank else [kept, *others]:
        for (part, key), value in share.items():
            whole[part][key] = value
    return whole


# Failing together


def _place() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def _on_all(doing: str, action: Callable[[], T]) -> list[T]:
    """Runs `action` on each rank and returns all the results. If one rank fails, all raise."""
    outcome: Any
    try:
        outcome = action()
    except CheckpointError as error:
        outcome = error
    except Exception as error:
        outcome = CheckpointError(f"{doing}: {_cause(error)}")
    outcomes = [outcome] * _place()[1]
    if len(outcomes) > 1:
        dist.all_gather_object(outcomes, outcome)
    for outcome in outcomes:
        if isinstance(outcome, CheckpointError):
            raise outcome
    return outcomes


def _on_main(doing: str, action: Callable[[], T]) -> T:
    results: list[Any] = _on_all(doing, action if _place()[0] == 0 else lambda: None)
    return results[0]


def _cause(error: BaseException) -> str:
    if "unexpected pos" in str(error):  # how torch.save reports a write that failed
        return str(error.__context__ or "a write failed, so the disk may be full")
    if "Weights only load failed" in str(error):
        return "an entry holds objects that could run code"
    return str(error)


@contextmanager
def _dcp_errors(doing: str) -> Iterator[None]:
    try:
        with _quiet():
            yield
    except dcp.CheckpointException as error:  # raised on all ranks, but not an Exception
        first, _ = next(iter(error.failures.values()))
        raise CheckpointError(f"{doing}: {_cause(first)}") from None


@contextmanager
def _quiet() -> Iterator[None]:
    """Hides torch's warnings about two things that we mean to do."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")  # one plain process
        warnings.filterwarnings("ignore", "When using ``NO_SHARD``")
        yield
