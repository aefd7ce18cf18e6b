from gpuopt import cli
from gpuopt.backends.cpu import CpuEngine
from tests.support.runs import python
from tests.support.targets import HAS_GPU


def test_info_gives_each_backend_a_line_with_a_reason():
    lines = python("-m", "gpuopt.cli", "info", env={"CUDA_VISIBLE_DEVICES": ""}).stdout.splitlines()
    assert [line.split()[:2] for line in lines[1:]] == [
        ["triton", "no"],
        ["cupy", "no"],
        ["cpu", "yes"],
        ["numpy", "yes"],
    ]
    assert all(len(line.split()) > 2 for line in lines)


def test_verify_passes_every_cpu_variant(capsys):
    assert cli.main(["verify", "--backend", "cpu", "--all"]) == 0
    assert "Amsgrad" in capsys.readouterr().out


def test_verify_fails_on_a_mismatch(monkeypatch, capsys):
    run = CpuEngine.run
    monkeypatch.setattr(CpuEngine, "run", lambda *arguments: (run(*arguments), run(*arguments)))
    assert cli.main(["verify", "--backend", "cpu"]) == 1
    assert "FAILED cpu: Adam" in capsys.readouterr().out


def test_verify_fails_for_a_named_backend_that_cannot_run():
    result = python(
        "-m",
        "gpuopt.cli",
        "verify",
        "--backend",
        "cupy",
        env={"CUDA_VISIBLE_DEVICES": ""} if HAS_GPU else {},
        check=False,
    )
    assert result.returncode == 1
    assert "cupy cannot run" in result.stdout
