"""The runner of `make gpu-check`, on stages that need no GPU."""

import re
import sys

import pytest

from perf import gpu_check, gpu_stages
from perf.gpu_stages import Stage
from perf.step import cases, headline


@pytest.fixture
def run(tmp_path, monkeypatch):
    for module in (gpu_check, gpu_stages):
        monkeypatch.setattr(module, "WORK", tmp_path / "work")

    def run(plan):
        monkeypatch.setattr(gpu_stages, "on_gpu", plan)
        outcomes = gpu_check._run_all("cuda", [], tmp_path)
        return [outcome.status for outcome in outcomes.values()]

    return run


def stage(code, limit_s=60, **rest):
    return Stage([[sys.executable, "-c", code]], limit_s, **rest)


def test_a_broken_backend_is_left_out_of_the_benchmarks(run, tmp_path):
    smoke = {"smoke-triton": stage("1 / 0"), "smoke-cupy": stage("pass")}
    statuses = run(lambda backends: [smoke, {"bench": stage(f"print('timed', *{backends})")}])
    assert statuses == ["FAILED", "passed", "passed"]
    report = (tmp_path / "report.md").read_text()
    assert "ZeroDivisionError" in report and "\ntimed cupy\n" in report


def test_a_running_stage_shows_in_the_report(run, tmp_path):
    report = tmp_path / "report.md"
    waits = f"""
import os, time
print("row", 1 + 1)
while not os.path.exists("{report}") or "row " + "2" not in open("{report}").read():
    time.sleep(0.1)
"""
    assert run(lambda _: [{"bench": stage(waits)}]) == ["passed"]


def test_it_goes_on_past_a_slow_stage_but_not_past_a_failed_build(run):
    phases = [
        {"slow": stage("import time; time.sleep(60)", limit_s=1)},
        {"build": stage("1 / 0", essential=True)},
        {"tests": stage("pass")},
    ]
    assert run(lambda _: phases) == ["OUT OF TIME", "FAILED", "NOT RUN"]


def test_the_most_important_headline_cases_exist_and_come_first():
    ordered = headline.by_importance(cases.all_cases("cpu", quick=False))
    for pattern, case in zip(headline.FIRST, ordered[: len(headline.FIRST)], strict=True):
        assert re.fullmatch(pattern, case.name)
