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
from gpuopt.optimizer.rule_trees import Assignment
from gpuopt.options import Options
from gpuopt.spec import formats
from gpuopt.spec.rule import Rule, check_same_variant
from gpuopt.state.entry import Entry

# One rule is saved as format 1, which every release reads, and several as format 2.
VERSIONS = (1, 2)


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    return value.item() if hasattr(value, "item") else value


def _described(rule: Rule) -> dict[str, Any]:
    values = {field.name: _plain(getattr(rule, field.name)) for field in dataclasses.fields(rule)}
    if not rule.cautious_weight_decay:  # Earlier releases have no such argument.
        values.pop("cautious_weight_decay", None)
    return {"rule": type(rule).__name__, "hyperparameters": values}


def snapshot(rules: Assignment, options: Options, entries: Mapping[str, Entry]) -> dict[str, Any]:
    described = [_described(rule) for rule in rules.rules]
    header: dict[str, Any] = {"version": 1, **described[0]}
    if len(described) > 1:
        rule_of = dict(zip(entries, rules.group_of, strict=True))
        header = {"version": 2, "rules": described, "rule_of": rule_of}
    state = {
        path: {key: np.array(arrays.to_numpy(value)) for key, value in entry.items()}
        for path, entry in entries.items()
    }
    if options.state_dtype == "bfloat16":  # The arrays could just be bf16 weights' default.
        header["state_dtype"] = options.state_dtype
    return {**header, "seed": options.seed, "state": state}


def _restored(own: Rule, saved: Mapping[str, Any], path: str) -> Rule:
    try:
        if saved["rule"] != type(own).__name__:
            raise ValueError(
                f"the checkpoint is of {saved['rule']}, but this optimizer is {type(own).__name__}"
            )
        check_same_variant(vars(own), saved["hyperparameters"])
    except ValueError as error:
        raise ValueError(f"{error}, for params{path}") from None
    return dataclasses.replace(own, **saved["hyperparameters"])


def restore(
    saved: Mapping[str, Any], own: Assignment, paths: Sequence[str]
) -> tuple[list[Rule], int, list[Entry]]:
    """Each parameter's saved rule, the seed and the entries, if they are this optimizer's."""
    if saved.get("version") not in VERSIONS:
        raise ValueError(
            f"the checkpoint has version {saved.get('version')}, but this gpuopt reads up to "
            f"{VERSIONS[-1]}"
        )
    if unmatched := saved["state"].keys() ^ set(paths):
        path = min(unmatched)
        raise ValueError(
            f"params{path} is only in the {'optimizer' if path in paths else 'checkpoint'}"
        )
    described = saved.get("rules", [saved])
    made: dict[tuple[int, int], Rule] = {}
    rules = []
    for path, ours in zip(paths, own.group_of, strict=True):
        theirs = saved["rule_of"][path] if "rules" in saved else 0
        if (ours, theirs) not in made:
            made[ours, theirs] = _restored(own.rules[ours], described[theirs], path)
        rules.append(made[ours, theirs])
    return rules, saved["seed"], [saved["state"][path] for path in paths]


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
            if saved["version"] in VERSIONS:
                for position, entry in enumerate(saved["state"].values()):
                    for key, dtype in entry.items():
                        entry[key] = members[f"{position}.{key}"].view(formats.numpy_dtype(dtype))
    except (zipfile.BadZipFile, EOFError, KeyError, ValueError) as error:
        raise ValueError(f"{os.fspath(path)} is not a whole gpuopt checkpoint: {error}") from error
    return saved
