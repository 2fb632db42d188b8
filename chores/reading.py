"""Reads the files that a run starts from: its data, and any exported weights."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import data
from chores import flags
from chores.report import METRICS
from model import ModelConfig


def read_data(config: flags.Config, split_by_name: bool = True) -> data.Corpus:
    """Leaves out what this run, or the one that it resumes, has written into the data's folder."""
    flags.check_data(config.data, config.out)
    flags.check_data(config.validation_data, config.out)
    own = [Path(path) for path in (config.out, config.export, config.resume) if path]
    if config.resume and Path(config.resume, "..", METRICS).exists():  # a checkpoint's own run
        own.append(Path(config.resume, ".."))
    return data.load_corpus(
        config.data,
        config.seq_len,
        config.vocab_size,
        validation=config.validation_data,
        split_by_name=split_by_name,
        skip=own,
    )


def read_export(path: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Exported weights, and what the file records of their model. An old export records nothing.

    The weights are memory-mapped, so that a rank reads only what it needs.
    """
    try:
        data.check_not_lfs_pointer(Path(path))
        weights = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        recorded = getattr(weights, "_metadata", {})
        return dict(weights), recorded.get("settings", {}) | (recorded.get("extra") or {})
    except data.DataError:
        raise
    except Exception as error:
        cause = getattr(error, "strerror", None) or "it is not a file that --export wrote"
        raise ValueError(f"cannot read {path}: {cause}") from None


def read_weights(path: str, shape: ModelConfig) -> dict[str, Tensor]:
    """Exported weights that are to start a model of this shape."""
    weights, exported = read_export(path)
    for name in ("heads", "kv_heads", "top_k"):  # the tensors' shapes show any other mistake
        if exported.get(name) not in (None, getattr(shape, name)):
            flag = flags.spelling(name)
            raise ValueError(f"{path} is a model with {flag} {exported[name]}, so add that")
    return weights


def was_trained_on_text(settings: Mapping[str, Any]) -> bool:
    """Older checkpoints and exports don't record it, so we go by the size of their vocabulary."""
    return settings.get("is_text", settings["vocab_size"] == 256)


def check_no_lfs_pointer_in(folder: Path) -> None:
    for file in sorted(folder.glob("*")):
        data.check_not_lfs_pointer(file)
