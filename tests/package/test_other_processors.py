"""The CPU's loops give the same bits as Arm's NEON, under qemu, and at the width of AVX-512."""

import functools

import pytest

from tests.package.test_c_api import SOURCE, call

pytestmark = [pytest.mark.package, pytest.mark.xdist_group("processors")]

FLAGS = ["-std=c++20", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing", "-Wno-psabi"]
OTHERS = [
    "planner.cpp",
    "traits.cpp",
    "cpu/step.cpp",
    "cpu/threads.cpp",
    "../tests/scripts/digests.cpp",
]


@pytest.fixture(scope="module")
def digests(tmp_path_factory):
    @functools.cache
    def of(compiler, *loop_flags, emulator=()):
        folder, compile = (
            tmp_path_factory.mktemp("loops"),
            [compiler, *FLAGS, f"-I{SOURCE}/kernels"],
        )
        loops = ["-DGPUOPT_ISA=kPortable", '-DGPUOPT_ISA_NAME=""', SOURCE / "kernels/cpu/loops.cpp"]
        call(*compile, *loop_flags, *loops, "-c", "-o", folder / "loops.o")
        others = [SOURCE / "kernels" / name for name in OTHERS]
        call(*compile, "-O1", "-static", folder / "loops.o", *others, "-o", folder / "digests")
        return call(*emulator, folder / "digests").splitlines()

    found = of("g++", "-O1")
    assert len({line.split()[-1] for line in found}) > 1500
    return of


def test_at_the_width_of_avx512(digests):
    assert digests("g++", "-O1", "-DGPUOPT_VECTOR_BYTES=64") == digests("g++", "-O1")


def test_with_neon(digests):
    strict = "-O3", "-Wall", "-Wextra", "-Werror"
    on_arm = digests("aarch64-linux-gnu-g++", *strict, emulator=("qemu-aarch64",))
    assert on_arm == digests("g++", "-O1")
