"""The headline cases, in the order that a run cut short should measure them."""

import re

from perf.step.cases import Case

FIRST = (
    "AdamW fp32, GPT-2",
    "AdamW bf16, GPT-2",
    r"Clip \+ AdamW bf16 8-bit, GPT-2",
    "AdamW, .* tensors of 1,024",
    "Muon, GPT-2's matrices",
    "Muon, .* matrices of .*",
)


def _rank(case: Case) -> int:
    matching = (k for k, pattern in enumerate(FIRST) if re.fullmatch(pattern, case.name))
    return next(matching, len(FIRST))


def by_importance(cases: list[Case]) -> list[Case]:
    return sorted((case for case in cases if case.headline), key=_rank)
