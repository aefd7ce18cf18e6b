"""Checkpoints of the array front end. docs/checkpoints.md describes the file."""

import contextlib
import dataclasses
import json
import os
import shutil
import uuid
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gpuopt import arrays
from gpuopt.spec import formats
from gpuopt.spec.rule import Rule, check_same_variant
from gpuopt.state.entry import Entry

VERSION = 1


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    return value.item() if hasattr(value, "item") else value


def snapshot(rule: Rule, seed: int, entries: Mapping[str, Entry]) -> dict[str, Any]:
    return {
        "version": VERSION,
        "rule": type(rule).__name__,
        "hyperparameters": {
            f.name: _plain(getattr(rule, f.name)) for f in dataclasses.fields(rule)
        },
        "seed": seed,
        "state": {
            path: {key: np.array(arrays.to_numpy(value)) for key, value in entry.items()}
            for path, entry in entries.items()
        },
    }


def restore(
    saved: Mapping[str, Any], own: Rule, paths: Sequence[str]
) -> tuple[Rule, int, list[Entry]]:
    """The saved rule, seed and entries, once they are known to be this optimizer's."""
    if saved.get("version") != VERSION:
        raise ValueError(
            f"the checkpoint has version {saved.get('version')}, but this gpuopt reads {VERSION}"
        )
    if saved["rule"] != type(own).__name__:
        raise ValueError(
            f"the checkpoint is of {saved['rule']}, but this optimizer is {type(own).__name__}"
        )
    check_same_variant(vars(own), saved["hyperparameters"])
    if unmatched := saved["state"].keys() ^ set(paths):
        path = min(unmatched)
        raise ValueError(
            f"params{path} is only in the {'optimizer' if path in paths else 'checkpoint'}"
        )
    rule = dataclasses.replace(own, **saved["hyperparameters"])
    return rule, saved["seed"], [saved["state"][path] for path in paths]


def write(path: str | os.PathLike[str], saved: Mapping[str, Any]) -> None:
    """Replaces the file only once the new one is whole."""
    dtypes = {
        name: {key: x.dtype.name for key, x in entry.items()}
        for name, entry in saved["state"].items()
    }
    members: dict[str, Any] = {"header": np.array(json.dumps({**saved, "state": dtypes}))}
    for position, entry in enumerate(saved["state"].values()):
        for key, x in entry.items():
            members[f"{position}.{key}"] = x.view(np.uint16) if x.dtype.name == "bfloat16" else x
    target = Path(path).resolve()
    partial = target.with_name(f"{target.name}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(target, partial)
            np.savez(file, **members)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def read(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as members:
            saved: dict[str, Any] = json.loads(members["header"].item())
            if saved["version"] == VERSION:
                for position, entry in enumerate(saved["state"].values()):
                    for key, dtype in entry.items():
                        entry[key] = members[f"{position}.{key}"].view(formats.numpy_dtype(dtype))
    except (zipfile.BadZipFile, EOFError, KeyError, ValueError) as error:
        raise ValueError(f"{os.fspath(path)} is not a whole gpuopt checkpoint: {error}") from error
    return saved
