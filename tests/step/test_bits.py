"""Results change only on purpose."""

import json

from tests.support import bits
from tests.support.cases import case_name, each_rule
from tests.support.runs import ROOT

RECORDED = json.loads((ROOT / "tests/data/bits.json").read_text())


@each_rule(bits.CASES)
def test_the_cpu_gives_the_recorded_bits_in_every_format(name, arguments):
    assert bits.digest(name, arguments) == RECORDED[case_name(name, arguments)]
