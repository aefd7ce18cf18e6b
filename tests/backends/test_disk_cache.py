"""NVRTC's disk cache: what it tells apart, where it lies, and what it survives."""

import errno
import os
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from cupy.cuda import nvrtc

from gpuopt.backends.cupy import compiler, disk_cache
from gpuopt.backends.gpu import TotalNorm, Tuning
from tests.support.runs import python

KERNEL = {"name": compiler.kernel_name(TotalNorm()), "architecture": "90", "tuning": Tuning()}
STEP = """
import sys, torch
from cupy.cuda import nvrtc
from tests.support.targets import CUPY
if sys.argv[1] == "no compiler":
    nvrtc.compileProgram = None
p = CUPY.param([1.0, 2.0])
p.grad = torch.ones_like(p)
CUPY.optimizer("SGD", [p], lr=0.5).step()
print(p.tolist())
"""
RANK = """
import os, sys, time
from gpuopt.backends.cupy import disk_cache
rank, meeting = int(sys.argv[1]), sys.argv[2]
open(f"{meeting}/{rank}", "w").close()
while len(os.listdir(meeting)) < 4:
    time.sleep(0.01)
payloads = [bytes([k]) * 100_000 * (k + 1) for k in range(4)]
for _ in range(100):
    disk_cache.write("key", payloads[rank])
    assert disk_cache.read("key") in payloads
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUOPT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compilations(monkeypatch):
    spy = mock.Mock(return_value=(b"cu\nbin\0", "mangled"))
    monkeypatch.setattr(compiler, "_run_nvrtc", spy)
    return spy


@pytest.fixture
def sources(tmp_path, monkeypatch):
    copy = shutil.copytree(compiler.source_folder(), tmp_path / "sources")
    monkeypatch.setattr(compiler, "source_folder", lambda: copy)
    return copy


def compile_kernel(**changes):
    assert compiler.compile_kernel(**KERNEL | changes) == (b"cu\nbin\0", "mangled")


def test_a_second_process_steps_on_cupy_without_compiling():
    assert python("-c", STEP, "cold").stdout == "[0.5, 1.5]\n"
    assert python("-c", STEP, "no compiler").stdout == "[0.5, 1.5]\n"


def test_concurrent_processes_see_only_whole_entries(cache, tmp_path):
    (meeting := tmp_path / "meeting").mkdir()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda rank: python("-c", RANK, rank, meeting, timeout=60), range(4)))
    assert [file.suffix for file in cache.iterdir()] == [".nvrtc"]


@pytest.mark.parametrize(
    "change",
    [
        {"name": "other"},
        {"architecture": "80"},
        {"tuning": Tuning(warps=2)},
        {"tuning": Tuning(evict_first=True)},
    ],
    ids=str,
)
def test_each_kernel_has_its_own_entry(compilations, change):
    for changes in ({}, change) * 2:
        compile_kernel(**changes)
    assert compilations.call_count == 2


def test_other_flags_or_another_nvrtc_compile_again(compilations, monkeypatch):
    compile_kernel()
    monkeypatch.setattr(compiler, "FLAGS", ("--fmad=true",))
    compile_kernel()
    monkeypatch.setattr(nvrtc, "getVersion", lambda: (99, 0))
    compile_kernel()
    assert compilations.call_count == 3


def test_every_source_file_counts_but_not_the_install_path(compilations, request):
    compile_kernel()
    files = [file for file in request.getfixturevalue("sources").rglob("*") if file.is_file()]
    compile_kernel()
    assert compilations.call_count == 1
    for file in files:
        file.write_text(file.read_text() + "\n")
        compile_kernel()
    assert compilations.call_count == 1 + len(files) > 10


def test_nothing_is_kept_if_the_sources_change_while_compiling(compilations, sources, cache):
    compilations.side_effect = lambda *_: (sources / "table.h").unlink() or mock.DEFAULT
    compile_kernel()
    assert not cache.exists()


@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda x: x[:10], lambda x: x[:-1], lambda x: x[:-1] + b"!", lambda x: x * 2],
    ids=["empty", "cut in the checksum", "cut in the cubin", "changed", "longer"],
)
def test_a_damaged_entry_is_compiled_again_and_repaired(compilations, cache, damage):
    compile_kernel()
    (entry,) = cache.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    compile_kernel()
    compile_kernel()
    assert compilations.call_count == 2


def test_no_entry_passes_for_another(cache):
    for key in "ab":
        disk_cache.write(key, b"payload")
    first, second = cache.iterdir()
    first.replace(second)
    assert disk_cache.read("a") is disk_cache.read("b") is None


def test_entries_are_private_and_another_users_are_ignored(cache, monkeypatch):
    umask = os.umask(0)
    try:
        disk_cache.write("key", b"payload")
    finally:
        os.umask(umask)
    assert [stat.S_IMODE(p.stat().st_mode) for p in (cache, *cache.iterdir())] == [0o700, 0o600]
    assert disk_cache.read("key") == b"payload"
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert disk_cache.read("key") is None


# Root may write anywhere, so the system's refusals are injected.
@pytest.mark.parametrize(
    ("call", "code"), [("mkdir", errno.EROFS), ("open", errno.EACCES), ("replace", errno.ENOSPC)]
)
def test_a_read_only_or_full_disk_means_no_cache(compilations, cache, call, code):
    with mock.patch.object(os, call, side_effect=OSError(code, os.strerror(code))):
        compile_kernel()
        compile_kernel()
    assert compilations.call_count == 2 and not list(cache.glob("*"))


def test_a_file_in_the_folders_place_means_no_cache(compilations, cache):
    cache.write_text("mine")
    compile_kernel()
    assert cache.read_text() == "mine"


def test_a_missing_home_means_no_cache(compilations, tmp_path, monkeypatch):
    monkeypatch.delenv("GPUOPT_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "missing"))
    compile_kernel()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("own", "xdg", "expected"),
    [
        ("{home}/own", "{home}/xdg", "own"),
        ("~/own", "", "own"),
        ("", "{home}/xdg", "xdg/gpuopt"),
        ("", "relative", ".cache/gpuopt"),
        ("", "", ".cache/gpuopt"),
    ],
)
def test_the_environment_chooses_the_folder(tmp_path, monkeypatch, own, xdg, expected):
    for name, value in {"GPUOPT_CACHE_DIR": own, "XDG_CACHE_HOME": xdg, "HOME": "{home}"}.items():
        monkeypatch.setenv(name, value.format(home=tmp_path))
    disk_cache.write("key", b"payload")
    assert [entry.parent for entry in tmp_path.rglob("*.nvrtc")] == [tmp_path / expected]
