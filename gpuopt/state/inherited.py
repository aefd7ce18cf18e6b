"""The format keywords under which state that was made elsewhere stays as it is."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gpuopt.spec import formats
from gpuopt.spec.formats import EIGHT_BIT, FLOAT32_MATH, STATE_DTYPES, Format, dtype_name_of
from gpuopt.spec.rule import Rule


class Held(NamedTuple):
    """One parameter, and the state that it is to take."""

    rule: Rule
    weights: Any
    entry: Mapping[str, Any]


def inherited_keywords(held: Sequence[Held], *, widen: bool, narrow: bool) -> dict[str, Any]:
    """Master weights and 8-bit codes always count, since only gpuopt writes them.

    State in a float format does where it is wider than the default and `widen` is set, or where it
    is narrower and `narrow` is. Otherwise it may just be the default of other weights.
    """
    held = [one for one in held if dtype_name_of(one.weights) in formats.PARAMETER_DTYPES]
    keywords: dict[str, Any] = {}
    found, departs = set(), False
    for rule, weights, entry in held:
        dtype = dtype_name_of(weights)
        if dtype in formats.HALF_WIDTH and Format(dtype, "", master=True).master_key in entry:
            keywords["master_weights"] = True
        default = formats.choose_format(rule, dtype, None, False, blocks=True).state
        for slot in rule.slots:
            state = EIGHT_BIT if slot.codes_key in entry else dtype_name_of(entry.get(slot.key))
            if state in STATE_DTYPES:
                found.add(state)
                counts = {EIGHT_BIT: True, "float32": widen, "bfloat16": narrow}[state]
                departs |= counts and state != default
    with_slots = [one for one in held if one.rule.slots]
    if departs and all(dtype_name_of(one.weights) in FLOAT32_MATH for one in with_slots):
        # Beside 8-bit state, bfloat16 is that of the tensors which cannot hold blocks.
        found -= {"bfloat16"} if EIGHT_BIT in found else set()
        found |= {formats.narrowest_state(one.rule.slots) for one in with_slots}
        keywords["state_dtype"] = min(found, key=STATE_DTYPES.index)
    return keywords
