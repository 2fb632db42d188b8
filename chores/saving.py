"""Saves a run's checkpoint, with the settings that a resume will need."""

import os
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import torch
from torch import nn

import accumulate
import checkpoint
import data
import device
from chores import flags
from chores.report import say


def save(
    config: flags.Config,
    step: int,
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    loss_scale: accumulate.LossScale | None,
    settings: Mapping[str, Any],
) -> None:
    assert config.out is not None
    path = checkpoint.save(
        config.out,
        step,
        model,
        optimizer,
        config.keep,
        sharded=config.save_form == "sharded",
        settings=settings,
        extra={"loss_scale": asdict(loss_scale) if loss_scale else None},
    )
    say(f"saved       {path}")


def settings_of(config: flags.Config, corpus: data.Corpus, dtype: torch.dtype) -> dict[str, Any]:
    """What each checkpoint records, so that a resume can take its flags and notice a change."""
    settings = asdict(config) | asdict(config.shape)
    settings |= {"ranks": device.world_size(), "dtype": str(dtype)}
    settings |= {"data": corpus.fingerprint, "is_text": corpus.is_text}
    settings["sequences_in_epoch"] = corpus.sequences_in_epoch
    for name, path in [("data_path", config.data), ("validation_data", config.validation_data)]:
        settings[name] = os.path.abspath(path) if path else None
    return settings
