"""A wheel, an sdist and a git URL, each in a clean environment. `make test-packages` runs these."""

import os
import shutil
import subprocess
import sys
import tomllib
import zipfile

import pytest

from tests.package.test_c_api import SOURCE, call

pytestmark = [pytest.mark.package, pytest.mark.xdist_group("packaging")]


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A repository of the working tree, uncommitted changes included."""
    folder = tmp_path_factory.mktemp("checkout")
    for name in call(
        "git", "-C", SOURCE, "ls-files", "--cached", "--others", "--exclude-standard"
    ).splitlines():
        if (SOURCE / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(SOURCE / name, folder / name)
    for arguments in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "test"],
    ):
        call("git", "-C", folder, *arguments)
    return folder


def repaired(wheel, folder):
    """The wheel as it would be published."""
    settings = tomllib.loads((SOURCE / "pyproject.toml").read_text())["tool"]["cibuildwheel"]
    command = settings["linux"]["repair-wheel-command"].format(dest_dir=folder / "out", wheel=wheel)
    call(sys.executable, "-m", "venv", folder)
    call(folder / "bin/python", "-m", "pip", "install", "auditwheel", "patchelf")
    call("env", f"PATH={folder}/bin:{os.environ['PATH']}", *command.split())
    (wheel,) = (folder / "out").iterdir()
    return wheel


def requirements_for(kind, checkout, folder):
    if kind == "git":
        # Python 3.11's pip cannot put extras before a file URL.
        return [f"git+{checkout.as_uri()}", "cupy-cuda13x", "nvidia-cuda-nvrtc==13.0.*"]
    call(sys.executable, "-m", "build", f"--{kind}", "--outdir", folder, checkout)
    (built,) = folder.iterdir()
    if kind == "sdist":
        return [f"{built}[cupy-cuda12]"]
    built = repaired(built, folder / "repair")
    names = zipfile.ZipFile(built).namelist()
    # A bundled library, such as a second libgomp, would lie in gpuopt.libs.
    assert {name.split("/")[0].split("-")[0] for name in names} == {"gpuopt"}
    assert {"gpuopt/py.typed", "gpuopt/device_sources/cuda/kernels.cuh"} <= set(names)
    return [f"{built}[cupy]"]


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_it_installs_verifies_trains_and_compiles(tmp_path, checkout, kind):
    programs = tmp_path / "venv/bin"
    call(sys.executable, "-m", "venv", programs.parent)
    call(
        programs / "python",
        "-m",
        "pip",
        "install",
        *requirements_for(kind, checkout, tmp_path / "dist"),
    )
    assert "OK: " in call(programs / "gpuopt", "verify")
    script = shutil.copy(SOURCE / "tests/scripts/installed.py", tmp_path)
    subprocess.run([programs / "python", script], cwd=tmp_path, check=True)
    shutil.rmtree(programs.parent)


def test_the_cuda_build_of_the_jax_handlers_compiles_and_loads(tmp_path, checkout, monkeypatch):
    monkeypatch.setenv("GPUOPT_CUDA", "ON")
    offline = ["--no-build-isolation", "--no-deps", f"-Cbuild-dir={tmp_path}/build"]
    call(sys.executable, "-m", "pip", "install", *offline, "--target", tmp_path / "site", checkout)
    (module,) = (tmp_path / "site/gpuopt").glob("_xla*.so")
    assert b"update_dense" in module.read_bytes()
    call(
        sys.executable,
        "-c",
        f"import sys; sys.path[0] = '{module.parent}'; import _xla; _xla.handlers(True)",
    )
