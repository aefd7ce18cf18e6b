"""gpuopt's benchmarks. docs/performance.md has the method and the current figures."""

import argparse
import gc
import re
import traceback
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch

_COMMANDS = {
    "bench": "our step beside its peers (the default)",
    "chart": "bench.png, from the bench.json in --out",
    "sweep": "GPU launch parameters",
    "compiler": "what the compilers make of each format; needs no GPU",
    "startup": "import time, and the first GPU step: cold, and in a second process",
    "host": "the host's time on the way to a GPU, and without a GPU the first step",
    "interfaces": "AdamW on the CPU through arrays and Trainer, and converting its checkpoints",
    "memory": "peak bytes a parameter over whole training steps",
    "backward": "backward with the step inside, and on a GPU the rate of state on the host",
    "training": "a short bf16 run in each format, which must reach torch's loss",
    "jax": "gpuopt.jax beside optax",
    "convergence": "validation loss in each format",
    "muon": "validation loss of Muon beside AdamW, and in each format",
    "rules": "validation loss of the rules for fine-tuning beside their references",
}


def _bench(arguments: argparse.Namespace, backends: list[str]) -> None:
    from perf.step import cases, headline, measure, report

    warnings.filterwarnings("ignore", module="torch|perf.step.contenders")
    chosen = [
        case
        for case in cases.all_cases(arguments.device, arguments.quick)
        if re.search(arguments.only, case.name) and (arguments.slow_peers or not case.slow)
    ]
    if arguments.headline == "only":
        chosen = headline.by_importance(chosen)
    elif arguments.headline == "skip":
        chosen = [case for case in chosen if not case.headline]
    if not chosen:
        raise SystemExit(f"no case matches --only {arguments.only!r}")
    print(f"{report.machine(arguments.device)}\n\n{report.HEADER}", flush=True)
    run: report.Run = []
    rounds, seconds = (
        (1, 0) if arguments.quick else (arguments.rounds, 2 if arguments.device == "cpu" else 0.3)
    )
    failed = []
    for case in chosen:
        try:
            run.append((case, measure.measure(case, arguments.device, backends, rounds, seconds)))
        except Exception:  # One case should not cost the rest their figures.
            traceback.print_exc()
            failed.append(case.name)
            continue
        print(report.rows(*run[-1]), flush=True)
        report.write(
            run, arguments.device, arguments.out
        )  # So that a run cut short leaves its figures.
        gc.collect()
    if run:
        report.chart(chosen, arguments.out)
    if not all(result.profiled for _, results in run for result in results):
        print("\nLaunches were not counted: torch's profiler saw no kernel, as when CUPTI is off.")
    print("\nTargets missed:", *report.misses(run) or ["none"], sep="\n  ")
    if failed:
        raise SystemExit(f"These cases raised: {'; '.join(failed)}")


def _chart(arguments: argparse.Namespace) -> None:
    from perf.step import cases, report

    saved = arguments.out / "bench.json"
    if not saved.exists():
        raise SystemExit(f"there is no {saved}: run the benchmark first, or pass --out")
    if not report.chart(cases.all_cases(arguments.device, arguments.quick), arguments.out):
        raise SystemExit(f"{saved} holds none of the headline cases in perf/step/cases.py")


def _convergence(arguments: argparse.Namespace) -> None:
    from perf.loss import convergence

    for name in convergence.TASKS:
        if re.search(arguments.only, name):
            convergence.measure(name, arguments.device, arguments.out)
    print(f"Target {'met' if convergence.report(arguments.out) else 'missed'}")


def _text_reports(arguments: argparse.Namespace, backends: list[str]) -> Iterator[str]:
    """Each replaces the one before, so that a run cut short leaves its figures."""
    if arguments.command == "jax":
        from perf.step import jax_bench

        yield jax_bench.report(arguments.quick)
    elif arguments.command == "host":
        from perf.step import host

        yield host.report(arguments.device, backends, arguments.quick)
    elif arguments.command == "interfaces":
        from perf.step import interfaces

        yield from interfaces.reports(arguments.quick)
    elif arguments.command == "memory":
        from perf.step import memory

        yield from memory.reports(arguments.device, arguments.quick, arguments.only)
    elif arguments.command == "backward":
        from perf.step import backward

        yield from backward.reports(arguments.device, arguments.quick)
    elif arguments.command == "compiler":
        from perf.compiled import compiler_report

        yield compiler_report.report()
    else:
        from perf.compiled import startup

        yield from startup.reports(arguments.device)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m perf", description=__doc__)
    parser.add_argument(
        "command",
        nargs="?",
        default="bench",
        choices=_COMMANDS,
        help="; ".join(f"{k}: {v}" for k, v in _COMMANDS.items()),
    )
    parser.add_argument(
        "--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--backend", action="append", help="repeatable; ratios are to the first")
    parser.add_argument("--only", default="", metavar="REGEX", help="the cases or tasks to run")
    parser.add_argument(
        "--headline",
        choices=("only", "skip"),
        help="only the chart's cases, the most important first, or only the others",
    )
    parser.add_argument(
        "--rounds", type=int, default=15, help="the fewest timed steps per contender"
    )
    parser.add_argument(
        "--slow-peers",
        action="store_true",
        help="add torch.compile and other libraries, which compile for minutes",
    )
    parser.add_argument(
        "--quick", action="store_true", help="tiny work, to rehearse: the figures mean nothing"
    )
    parser.add_argument("--out", type=Path, default=Path("build/perf"))
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    backends = arguments.backend or (["triton", "cupy"] if arguments.device == "cuda" else ["cpu"])
    if arguments.command == "bench":
        _bench(arguments, backends)
    elif arguments.command == "chart":
        _chart(arguments)
    elif arguments.command == "convergence":
        _convergence(arguments)
    elif arguments.command == "muon":
        from perf.loss import muon_convergence

        muon_convergence.measure(arguments.device, arguments.out)
        print(f"Targets {'met' if muon_convergence.report(arguments.out) else 'missed'}")
    elif arguments.command == "rules":
        from perf.loss import rule_convergence

        rule_convergence.measure(arguments.only, arguments.device, arguments.out)
        print(f"Target {'met' if rule_convergence.report(arguments.out) else 'missed'}")
    elif arguments.command == "training":
        from perf.loss import training

        if not training.check(arguments.device, backends, arguments.quick, arguments.out):
            raise SystemExit("A run missed torch's loss")
    elif arguments.command == "sweep":
        from perf.step import sweep

        if "cpu" in backends:
            parser.error("sweep needs a GPU, or TRITON_INTERPRET=1 with --backend triton --quick")
        sweep.sweep(arguments.device, backends, arguments.quick, arguments.out)
    else:
        for text in _text_reports(arguments, backends):
            (arguments.out / f"{arguments.command}.md").write_text(text + "\n")
        print(text)


if __name__ == "__main__":
    main()
