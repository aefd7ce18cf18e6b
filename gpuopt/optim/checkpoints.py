"""State dicts: what is saved, what a load takes over, and the export to torch.optim.

torch.distributed.checkpoint demands of a file every key of the loading optimizer's state dict, and
reads no other. So a state dict has a key that torch's lacks only where the next step needs it.
The flattened loader in turn looks up every key of the live groups. A value of `{}` satisfies both,
since it is neither written nor demanded.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._pytree import tree_map_only

from gpuopt import arrays, rules
from gpuopt.optim import groups
from gpuopt.optim.coded_entry import CodedEntry
from gpuopt.optim.groups import MATRIX_KEYS, flags_torch_lacks
from gpuopt.optim.keywords import KEYWORDS, drop_placeholders, is_placeholder
from gpuopt.optim.recognition import check_same_rule
from gpuopt.spec import formats
from gpuopt.spec.rule import TEXTBOOK_FLAGS, Rule, check_same_variant
from gpuopt.spec.state import COUNT, Extent, StateArray
from gpuopt.spec.table import STATISTICS, Field
from gpuopt.state import master, tiles
from gpuopt.state.entry import Entry, saved_part
from gpuopt.state.fetching import fetched
from gpuopt.state.loading import Load, Loaded, is_held_once, spare_arrays
from gpuopt.state.parameter import Parameter
from gpuopt.state.reading import has_slot, read_slot

# In place of `seed: 0`, which a distributed checkpoint of torch's would be asked for.
DEFAULT_SEED = "default_seed"


def _rounds(group: Mapping[str, Any]) -> bool:
    narrow_state = formats.state_dtype_name(group.get("state_dtype")) not in (None, "float32")
    return narrow_state or any(param.dtype.itemsize == 2 for param in group["params"])


def finish(
    rule_type: type[Rule],
    param_groups: Sequence[Mapping[str, Any]],
    defaults: Mapping[str, Any],
    state_dict: dict[str, Any],
) -> None:
    """Turns the state dict that torch's base class has packed into ours."""
    state, counted = state_dict["state"], dict[int, Mapping[str, Any]]()
    state |= {index: dict(entry) for index, entry in state.items() if type(entry) is CodedEntry}
    for live, saved in zip(param_groups, state_dict["param_groups"], strict=True):
        own_type = groups.rule_type_of(rule_type, live)
        unset = [flag for flag in flags_torch_lacks(own_type) if not saved.get(flag)]
        unset += [] if "capturable" in defaults else ["capturable"]
        saved |= {key: {} for key in (*unset, *KEYWORDS) if key in saved and key != "seed"}
        if _rounds(live):
            if "seed" not in saved:
                saved[DEFAULT_SEED] = {}
        elif own_type in (rules.SGD, rules.Muon):
            counted |= dict.fromkeys(state.keys() & saved["params"], live)
    entries = [state[index] for index in counted]
    on_host = fetched([(entry, ["step"] * _is_on_a_gpu(entry.get("step"))) for entry in entries])
    for (index, group), entry in zip(counted.items(), on_host, strict=True):
        count = 1 if isinstance(entry.get("step"), FakeTensor) else float(entry.get("step", 1))
        state[index] = _without_needless_count(state[index], count, group)


def gather_on_host(state: dict[Any, Any]) -> None:
    """Copies Adafactor's factors beside the other arrays: DCP loads a full dict to one device."""
    entries = {index: entry for index, entry in state.items() if isinstance(entry, dict)}
    places = [(i, k) for i, e in entries.items() for k, x in e.items() if getattr(x, "ndim", 0)]
    tensors = {place: x for place in places if torch.is_tensor(x := state[place[0]][place[1]])}
    if any(x.is_cpu for x in tensors.values()):
        for (index, key), x in tensors.items():
            if x.is_cuda:
                library = arrays.library_of(x)
                moved = library.spread_like(library.local(x).cpu(), x, tuple(x.shape))
                state[index] = state[index] | {key: moved}


def _is_on_a_gpu(count: Any) -> bool:
    return type(count) is torch.Tensor and count.is_cuda


def _without_needless_count(entry: Entry, count: float, group: Mapping[str, Any]) -> Entry:
    """torch's SGD and Muon have none. Without noise, ours only says if momentum has started."""
    if count == 1:  # A load assumes this, and it is the count of an optimizer made to be loaded.
        return {key: value for key, value in entry.items() if key != "step"}
    if count == 0 and group.get("dampening"):  # Without the count, a buffer would pass for started.
        return {k: v for k, v in entry.items() if k not in ("momentum_buffer", "velocity")}
    return entry


def saved_seed(saved_groups: Sequence[Mapping[str, Any]], otherwise: int) -> int:
    seeds = [group["seed"] for group in saved_groups if "seed" in group]
    seeds += [0 for group in saved_groups if DEFAULT_SEED in group]
    return seeds[0] if seeds else otherwise


def loaded_groups(
    rule_type: type[Rule],
    own_groups: Sequence[Mapping[str, Any]],
    state_dict: Mapping[str, Any],
    defaults: Mapping[str, Any],
) -> list[dict[str, Any]]:
    """The saved hyperparameters over the optimizer's own keywords and parameters."""
    saved_groups = state_dict["param_groups"]
    if len(saved_groups) != len(own_groups):
        raise ValueError("loaded state dict has a different number of parameter groups")
    loaded = []
    copies: dict[int, Any] = {}  # A tensor that groups share stays shared.
    for own, saved in zip(own_groups, saved_groups, strict=True):
        own_type = groups.rule_type_of(rule_type, own)
        check_same_rule(own_type, own, saved, [*map(state_dict["state"].get, saved["params"])])
        if len(saved["params"]) != len(own["params"]):
            raise ValueError(
                "loaded state dict contains a parameter group that doesn't match the size of "
                f"optimizer's group: {len(saved['params'])} parameters against {len(own['params'])}"
            )
        taken = {
            key: copy.deepcopy(value, copies)
            for key, value in saved.items()
            if key not in ("params", DEFAULT_SEED, *KEYWORDS)
        }
        drop_placeholders(taken)
        if own_type is rules.AdamW and not taken.get("decoupled_weight_decay"):
            # Before 2.6, torch's AdamW saved no such flag. Without decay it is moot.
            moot = "decoupled_weight_decay" not in taken or not taken.get("weight_decay")
            taken["decoupled_weight_decay"] = moot
        # Flags are compared as the groups hold them: Nesterov stays set while momentum is zero.
        check_same_variant(own, taken)
        kept = (
            "params",
            "param_names",
            "algorithm",
            *MATRIX_KEYS,
            *defaults,
            *KEYWORDS,
            *TEXTBOOK_FLAGS,
        )
        loaded.append({key: value for key, value in own.items() if key in kept} | taken)
        groups.rule_of(rule_type, loaded[-1])
    return loaded


def _follow(parameter: Parameter, value: Any) -> Any:
    """A copy of a wrapper's own state, on the parameter's device and in its dtype."""
    param = parameter.array

    def moved(tensor: torch.Tensor) -> torch.Tensor:
        casts = tensor.is_floating_point() and param.is_floating_point()
        return tensor.to(param.device, param.dtype if casts else None)

    return tree_map_only(torch.Tensor, moved, copy.deepcopy(value))


def loaded_state(
    rule_type: type[Rule],
    param_groups: Sequence[Mapping[str, Any]],
    state_dict: Mapping[str, Any],
    live: Mapping[Any, Any],
    may_overwrite: Callable[[Mapping[str, Any], str], bool] | None,
) -> tuple[dict[Any, Any], Load]:
    """The saved state in the formats of `param_groups`, which holds once the load has written.

    It takes over those arrays of `live` that nothing else holds, as an earlier state dict would.
    """
    others = dict(state_dict["state"])
    saved = [(group, index) for group in state_dict["param_groups"] for index in group["params"]]
    entries = [others.pop(index, None) for _, index in saved]
    state = copy.deepcopy(others)
    tensors = [tensor for group in param_groups for tensor in group["params"]]
    for k, (tensor, entry) in enumerate(zip(tensors, entries, strict=True)):
        if not isinstance(entry, Mapping):
            continue
        if is_placeholder(entry.get("step")):  # The flattened loader's word for a missing key.
            entry = {key: value for key, value in entry.items() if key != "step"}
        if entry and rule_type.needs_count and "step" in saved[k][0]:  # As apex keeps it.
            entry = {"step": saved[k][0]["step"], **entry}
        if rule_type is rules.SGD:
            entry = {"step": 1, **entry}
        if torch.nn.parameter.is_lazy(tensor):  # Its first step will fit the entry.
            state[tensor], entry = copy.deepcopy(entry), None
        entries[k] = entry
    found = groups.parameters(rule_type, param_groups, lambda k, _: bool(entries[k]))
    loaded = []
    for k, param in found.items():
        spare = {}
        if may_overwrite and live.get(param.array) and is_held_once(live, param.array):
            spare = spare_arrays(param, live[param.array], may_overwrite)
        loaded.append(Loaded(param, entries[k], live.get(param.array, {}), spare))
    load = Load(loaded, _follow)
    return state | {
        one.param.array: new for one, new in zip(loaded, load.entries, strict=True)
    }, load


def exported_group(rule_type: type[Rule], saved: Mapping[str, Any]) -> dict[str, Any]:
    name, flags = rule_type.__name__, flags_torch_lacks(rule_type)
    if not (groups.torch_arguments(name) or rule_type.has_reference):
        raise ValueError(f"torch.optim has no {name} to export to")
    lacking = [f"{flag}=True" for flag in flags if saved.get(flag)]
    if saved.get("amsgrad") == "inplace":
        lacking.append("amsgrad='inplace'")
    if rule_type is rules.Muon:
        lacking += [f"{key}={saved[key]!r}" for key in (*MATRIX_KEYS, "maximize") if saved.get(key)]
        # An older torch refuses a scaling that it lacks only here, and would ignore it in a load.
        torch.optim.Muon([torch.empty(1, 1, device="meta")], adjust_lr_fn=saved.get("adjust_lr_fn"))
        if groups.rule_type_of(rule_type, saved) is not rule_type:
            lacking = ["algorithm='adamw'"]
        elif np.ndim(saved["ns_coefficients"]) > 1:
            lacking.append("coefficients for each iteration")
    if lacking:
        raise ValueError(f"torch.optim.{name} has no {' or '.join(lacking)} to export to")
    ours = DEFAULT_SEED, *KEYWORDS, *flags
    return {k: v for k, v in saved.items() if not (k in ours or (k == "capturable" and v == {}))}


def _exported_statistic(param: Parameter, entry: Entry, array: StateArray, dtype: str) -> Any:
    shape, own = param.shapes_of(array)
    local = param.empty_beside_state(own, array.dtype)
    if (saved := saved_part(param, array, entry)) is None:
        param.library.fill(local, array.first_value)
    else:
        tiles.copy(local, saved)
    value = param.spread(local, shape, array.dims)
    if array.extent is not Extent.SAMPLE:
        return value
    if array.field > Field.SLOTS + STATISTICS and not entry.get("step"):  # No step has kept them.
        value = master.read_master(param, entry)
        value = value.flatten()[:: array.stride].clone() if array.stride > 1 else value
    value = value.to(getattr(torch, dtype))
    # Flat shards would not be those of any weight.
    return value.flatten() if param.local is param.array else value


def exported_entry(param: Parameter, entry: Entry, sparse_dims: int | None) -> Entry:
    """Copies under torch's keys, in float32 or wider. `sparse_dims` is that of the gradient."""
    step = float(entry.get("step", 1))
    exported: Entry = {}
    if isinstance(param.rule, rules.SGD) and step == 0:
        return exported  # torch knows momentum's first step by the missing buffer.
    if param.rule.exported_count == "int":
        exported["step"] = int(step)
    elif param.rule.exported_count:
        exported["step"] = torch.tensor(step, dtype=torch.float32, device="cpu")
    dtype = "float32" if param.view.dtype in formats.HALF_WIDTH else param.view.dtype
    statistics = [statistic.key for statistic in param.rule.statistics(len(param.shape))]
    for array in param.state_arrays:
        if array.is_number and array is not COUNT:
            number = entry.get(array.key, array.first_value)
            exported[array.key] = torch.tensor(float(number), dtype=torch.float64, device="cpu")
        elif array.key in statistics:
            exported[array.key] = _exported_statistic(param, entry, array, dtype)
    # Momentum that is switched off keeps its buffer for when it resumes.
    for slot in dict.fromkeys((*param.rule.slots, *param.rule.optional_slots)):
        if has_slot(entry, slot):
            values = read_slot(
                param, entry, slot, param.empty_beside_state(param.view.shape, dtype)
            )
            if sparse_dims and getattr(param.rule, "nesterov", False):
                values = values.to_sparse(sparse_dims)  # torch adds it to the sparse gradient.
            exported[slot.key] = param.spread(values, param.shape)
    return exported
