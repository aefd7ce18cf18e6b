"""The installed C package, used from outside the tree. `make test-packages` runs these."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import gpuopt

pytestmark = [pytest.mark.package, pytest.mark.xdist_group("c")]

SOURCE = Path(__file__).resolve().parents[2]
IN_C = {rule.__name__ for rule in gpuopt.rules.RULES} - {"SparseAdam"}


def call(*command):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    result = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"PATH": path}
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout


def build_examples(folder, *settings):
    library, prefix, examples = folder / "library", folder / "prefix", folder / "built"
    call(
        "cmake",
        "-S",
        SOURCE,
        "-B",
        library,
        "-DGPUOPT_WERROR=ON",
        "-DCMAKE_INSTALL_LIBDIR=lib",
        *settings,
    )
    call("cmake", "--build", library, "--parallel", str(os.cpu_count()))
    call("cmake", "--install", library, "--prefix", prefix)
    shutil.rmtree(library)
    outside = shutil.copytree(SOURCE / "examples/c", folder / "examples")
    strict = "-DCMAKE_C_FLAGS=-std=c99 -Wall -Wextra -Werror"
    call("cmake", "-S", outside, "-B", examples, f"-DCMAKE_PREFIX_PATH={prefix}", strict)
    call("cmake", "--build", examples)
    return examples


def assert_prints_the_reference_numbers(program):
    w, target = np.zeros(4), np.array([1, -2, 3, 0.5])
    optimizer = gpuopt.Optimizer(gpuopt.rules.AdamW(0.1), w, max_grad_norm=1, backend="numpy")
    for _ in range(50):
        optimizer.step(w - target)
    printed = [float(number) for number in call(program).split()]
    assert printed == pytest.approx([float(optimizer.grad_norm), *w], abs=1e-5)


@pytest.fixture(scope="module")
def cpu_build(tmp_path_factory):
    return build_examples(tmp_path_factory.mktemp("c"))


def test_the_c_example_gives_the_reference_numbers(cpu_build):
    assert_prints_the_reference_numbers(cpu_build / "minimize")
    assert "python" not in call("ldd", cpu_build / "minimize")


def test_the_default_rules_are_pythons(cpu_build):
    prefix, program = cpu_build.parent / "prefix", cpu_build / "defaults"
    checks = []
    for name in gpuopt.rules.__all__:
        if name not in IN_C:
            continue
        numbers = vars(getattr(gpuopt.rules, name)())
        numbers |= zip(("beta1", "beta2"), numbers.pop("betas", ()), strict=False)
        checks += [
            f"assert(gpuopt_default_rule(GPUOPT_{name.upper()}).{key} == {value});"
            for key, value in numbers.items()
            if not isinstance(value, bool) and key != "initial_accumulator_value"
        ]
    lines = ["#include <assert.h>", "#include <gpuopt.h>", "int main(void) {", *checks, "}"]
    (source := program.with_suffix(".c")).write_text("\n".join(lines))
    libraries = [f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lgpuopt"]
    call("gcc", f"-I{prefix}/include", source, *libraries, "-o", program)
    assert len(checks) > 20
    call(program)


TEN_STEPS = """
#include <gpuopt.h>
#include <stdio.h>
static int step(gpuopt_rule_kind kind) {
  double w = 1, grad, state[3] = {0}, count = 0, product = 0;
  const gpuopt_rule rule = gpuopt_default_rule(kind);
  const gpuopt_tensor tensor = {
      .size = 1, .weights = &w, .grad = &grad, .weight_dtype = GPUOPT_FLOAT64,
      .grad_dtype = GPUOPT_FLOAT64, .state_dtype = GPUOPT_FLOAT64,
      .state = {state, state + 1, state + 2}, .step = {&count, GPUOPT_FLOAT64},
      .mu_product = {&product, GPUOPT_FLOAT64}};
  for (grad = -3; grad < 7; ++grad)
    if (gpuopt_step(&rule, 1, &tensor, 1, 0).code) return 1;
  return printf("%.17g\\n", w) < 0;
}
"""


def test_each_kind_steps_as_in_python(cpu_build):
    prefix, program = cpu_build.parent / "prefix", cpu_build / "kinds"
    names = [name for name in gpuopt.rules.__all__ if name in IN_C]
    steps = " || ".join(f"step(GPUOPT_{name.upper()})" for name in names)
    source = program.with_suffix(".c")
    source.write_text(f"{TEN_STEPS}int main(void) {{ return {steps}; }}")
    libraries = [f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lgpuopt"]
    call("gcc", f"-I{prefix}/include", source, *libraries, "-o", program)
    for name, printed in zip(names, call(program).split(), strict=True):
        optimizer = gpuopt.Optimizer(getattr(gpuopt.rules, name)(), np.ones(1), backend="numpy")
        for grad in range(-3, 7):
            optimizer.step(np.full(1, float(grad)))
        assert float(printed) == pytest.approx(optimizer.params[0], abs=1e-12), name


def test_errors_and_the_cuda_launch_sequence_on_the_host(cpu_build):
    kernels, library, program = (
        SOURCE / "kernels",
        cpu_build.parent / "prefix/lib",
        cpu_build / "checks",
    )
    sources = [
        SOURCE / "tests/scripts/c_api_checks.cpp",
        kernels / "capi/call.cpp",
        kernels / "capi/rules.cpp",
        kernels / "planner.cpp",
        kernels / "traits.cpp",
    ]
    flags = [
        "-std=c++17",
        "-ffp-contract=off",
        "-fno-strict-aliasing",
        "-fsanitize=address",
        "--param=asan-stack=0",
    ]
    call(
        "g++",
        *flags,
        f"-I{kernels}",
        *sources,
        f"-L{library}",
        f"-Wl,-rpath,{library}",
        "-lgpuopt",
        "-o",
        program,
    )
    call(program)


def test_the_cuda_example_compiles_and_links(tmp_path):
    program = build_examples(tmp_path, "-DGPUOPT_CUDA=ON") / "minimize_cuda"
    assert "libgpuopt_cuda" in call("ldd", program)
    if os.environ.get("GPUOPT_RUN_CUDA"):  # Set by `make gpu-check`.
        assert_prints_the_reference_numbers(program)
