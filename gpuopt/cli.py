"""`gpuopt info` and `gpuopt verify`."""

import argparse
import importlib.metadata
import platform
import sys
from collections.abc import Sequence
from typing import NamedTuple

from gpuopt import arrays, backends, extension
from gpuopt.arrays import CPU, Device, Library
from gpuopt.arrays.base import CUDA
from gpuopt.dispatch import variants, verify
from gpuopt.options import BACKEND_NAMES

_PACKAGES = ("gpuopt", "numpy", "torch", "triton", "cupy-cuda13x", "cupy-cuda12x", "jax")


class Site(NamedTuple):
    library: Library
    device: Device


def _sites() -> list[Site]:
    """Where arrays can be made here, best first."""
    gpus, hosts = [], [Site(arrays.named("numpy"), CPU)]
    try:
        import torch

        from gpuopt.arrays.torch import GPU_KIND

        hosts.insert(0, Site(arrays.named("torch"), CPU))
        if torch.cuda.is_available():
            gpus.append(Site(arrays.named("torch"), Device(GPU_KIND, 0)))
    except ImportError:
        pass
    first_gpu = Device(CUDA, 0)
    if backends.named("cupy").obstacle(hosts[0].library, first_gpu) is None:
        gpus.append(Site(arrays.named("cupy"), first_gpu))
    return gpus + hosts


def _find_site(name: str, sites: Sequence[Site]) -> Site | str:
    """Where a backend can run, or why it cannot."""
    backend = backends.named(name)
    for site in sites:
        if backend.obstacle(*site) is None:
            return site
    probe = Site(sites[0].library, Device(CUDA, 0)) if name == "cupy" else sites[0]
    return backend.obstacle(*probe) or "no array library here can use the GPU"


def _describe(name: str, site: Site) -> str:
    if name == "cpu":
        threads = site.library.threads() or extension.native.default_threads()
        return f"{extension.instruction_set()[1]}, {threads} threads"
    if name != "numpy" and site.device == CPU:
        return "interpreted on the host, not on a GPU"
    return f"{site.library.name} arrays on {site.device}" if name != "numpy" else "the reference"


def info() -> int:
    installed = {d.name.lower(): d.version for d in importlib.metadata.distributions() if d.name}
    versions = [f"{name} {installed[name]}" for name in _PACKAGES if name in installed]
    print(", ".join([*versions, f"Python {platform.python_version()}"]))
    sites = _sites()
    for name in BACKEND_NAMES:
        site = _find_site(name, sites)
        print(
            f"{name:7} "
            + (f"no   {site}" if isinstance(site, str) else f"yes  {_describe(name, site)}")
        )
    return 0


def _verify_backend(name: str, site: Site, every_variant: bool) -> list[str]:
    """Prints a row per rule, and returns the problems."""
    chosen = variants.all_variants() if every_variant else variants.pairwise_cover()
    chosen = [variant for variant in chosen if site.library.name == "torch" or not variant.sparse]
    largest: dict[str, dict[str, float]] = {}
    problems = []
    for variant in chosen:
        try:
            error, problem = verify.compare(name, *site, variant, clipping=True)
        except Exception as failure:  # One kernel that does not compile should not hide the rest.
            error, problem = float("inf"), f"{type(failure).__name__}: {failure}"
        row = largest.setdefault(variant.formula.name, {})
        column = verify.coarsest_format(variant)
        row[column] = max(row.get(column, 0), error)
        problems += [f"{name}: {variant}: {problem}"] if problem else []
    print(f"\n{name} ({_describe(name, site)}): largest relative error in {len(chosen)} variants")
    print(f"  {'':26}" + "".join(f"{column:>10}" for column in verify.FORMAT_CLASSES))
    for rule, row in largest.items():
        print(
            f"  {rule:26}"
            + "".join(
                f"{row[c]:10.1e}" if c in row else f"{'-':>10}" for c in verify.FORMAT_CLASSES
            )
        )
    return problems


def verify_backends(requested: Sequence[str], every_variant: bool) -> int:
    sites, problems, checked = _sites(), [], []
    for name in requested or [name for name in BACKEND_NAMES if name != "numpy"]:
        site = _find_site(name, sites)
        if isinstance(site, Site):
            problems += _verify_backend(name, site, every_variant)
            checked.append(name)
        elif requested:
            problems.append(f"{name} cannot run: {site}")
        else:
            print(f"{name} not checked: {site}")
    if not checked and not problems:
        problems.append("no backend but the reference can run")
    print(
        "\n" + "\n".join(f"FAILED {p}" for p in problems)
        if problems
        else f"\nOK: {', '.join(checked)}"
    )
    return 1 if problems else 0


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="gpuopt", description="Checks gpuopt on this machine.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="which backends can run here, and why the others cannot")
    check = commands.add_parser("verify", help="compare each backend with the NumPy reference")
    check.add_argument(
        "--backend",
        action="append",
        default=[],
        choices=BACKEND_NAMES[:-1],
        help="check only this backend, and fail if it cannot run (repeatable)",
    )
    check.add_argument("--all", action="store_true", help="every variant, not a pairwise cover")
    arguments = parser.parse_args(argv)
    return (
        info() if arguments.command == "info" else verify_backends(arguments.backend, arguments.all)
    )


if __name__ == "__main__":
    sys.exit(main())
