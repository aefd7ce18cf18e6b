"""Builds the mock's libraries. Every function of CUDA that native/ lacks refuses by name."""

import hashlib
import importlib.util
import re
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from tests.support.cudamock import CACHE, RUNTIME

_SOURCES = Path(__file__).with_name("native")
_DRIVER, _CUPTI = "libcuda.so.1", "libcupti.so.13"
_CUPTI_NOT_INITIALIZED = 15


def _package_path(package: str, path: str) -> Path:
    spec = importlib.util.find_spec(package)
    for folder in spec.submodule_search_locations if spec else ():
        if Path(folder, path).exists():
            return Path(folder, path)
    raise SystemExit(f"cudamock: no {package}/{path} here: install torch's build for CUDA 13")


def _functions_in(binary: Path, *flags: str) -> set[str]:
    listed = subprocess.check_output(["nm", "--defined-only", *flags, binary], text=True)
    return set(re.findall(r" T (_*cu\w+)", listed))


def _build(folder: Path, cuda: Path) -> None:
    def compiler(*arguments: object) -> None:
        subprocess.run(["g++", "-fPIC", *map(str, arguments)], cwd=folder, check=True)

    # The runtime's headers include crt/, which only Triton brings along.
    crt = _package_path("triton", "backends/nvidia/include/crt").parent
    includes = [f"-isystem{at}" for at in (cuda / "include", crt, sysconfig.get_path("include"))]
    units = "".join(f'#include "{path}"\n' for path in sorted(_SOURCES.glob("*.cpp")))
    (folder / "api.cpp").write_text(units)  # As one, since Python's header takes most of the time.
    compiler("-std=c++20", "-O1", "-Wall", "-Werror", *includes, "-c", "api.cpp")
    driver = re.findall(r"CUDAAPI (cu\w+)\s*\(", (cuda / "include/cuda.h").read_text())
    others = _functions_in(cuda / "lib" / RUNTIME, "-D").union(driver)
    stubs = [
        f'int {name}() {{ return cudamock_refuse("{name}"); }}'
        for name in sorted(others - _functions_in(folder / "api.o"))
    ]
    # CUPTI 13.2 overflows the stack when it cannot start, so it is never asked to.
    profiling = _functions_in(cuda / "lib" / _CUPTI, "-D") - _functions_in(folder / "api.o")
    stubs += [f"int {name}() {{ return {_CUPTI_NOT_INITIALIZED}; }}" for name in sorted(profiling)]
    (folder / "stubs.c").write_text("\n".join(["int cudamock_refuse(const char*);", *stubs]))
    (folder / "exports").write_text(
        f"{RUNTIME} {{ global: cu[A-Zd]*; __cu*; local: *; }}; {_CUPTI} {{ global: cupti*; }};"
    )
    # Lazy binding, since programs other than Python inherit this library too.
    flags = f"-Wl,-soname,{RUNTIME},--version-script,exports,-z,lazy"
    compiler("-shared", flags, "api.o", "-x", "c", "stubs.c", "-o", RUNTIME)
    # The driver's functions are in the same library. This one only leads there.
    compiler("-shared", f"-Wl,-soname,{_DRIVER},--no-as-needed", RUNTIME, "-o", _DRIVER)


def libraries() -> Path:
    """The folder that holds them, built if need be."""
    cuda = _package_path("nvidia", f"cu13/lib/{RUNTIME}").parents[1]
    inputs = [*sorted(_SOURCES.iterdir()), Path(__file__), cuda / "include/cuda.h"]
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, inputs)) + sys.version.encode())
    folder = CACHE / f"lib-{digest.hexdigest()[:16]}"
    if not (folder / _DRIVER).exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            _build(Path(scratch), cuda)
            for name in (RUNTIME, _DRIVER):
                Path(scratch, name).replace(folder / name)
    return folder
