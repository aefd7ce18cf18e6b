"""Runs the code in the docs, and the examples."""

import re

import numpy as np
import pytest

from examples import gpt, linear_regression, paths, sparse_features
from tests.support.pages import PAGES, script_of
from tests.support.runs import python

# test_recipes.py runs the recipes, each on its own.
SCRIPTS = [page for page in PAGES if script_of(page) and page.stem != "recipes"]


@pytest.mark.parametrize("page", SCRIPTS, ids=lambda page: page.stem)
def test_a_pages_code_runs(page, tmp_path):
    (script := tmp_path / "page.py").write_text(script_of(page))
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    env = {
        "GLOO_SOCKET_IFNAME": "lo",
        "XLA_FLAGS": "--xla_force_host_platform_device_count=2",
        "JAX_PLATFORMS": "cpu",
    }
    launcher = torchrun if page.stem == "distributed" else []
    result = python(*launcher, script, cwd=tmp_path, env=env, check=False)
    assert result.returncode == 0, result.stderr[-6000:]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / name if name else page
        assert linked.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


@pytest.mark.parametrize(
    "example", [linear_regression, paths, sparse_features], ids=lambda module: module.__name__
)
def test_a_teaching_example_draws_its_plot_without_a_framework(example, tmp_path):
    script = f"import sys, {example.__name__} as example; example.main(sys.argv[1])"
    script += "; assert 'torch' not in sys.modules"
    python("-c", script, tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_the_regression_shows_what_its_page_says():
    batches, order, scaling, penalty = (
        [*fits.values()] for fits in linear_regression.experiments().values()
    )
    full, mini, single = batches
    assert mini.z == pytest.approx(linear_regression.TRUE_Z, abs=0.1)
    assert mini.losses[-1] < np.mean(single.losses[-10:]) < full.losses[-1]
    assert order[0].losses[-1] > 1.1 * order[1].losses[-1]
    assert scaling[0].losses[-1] > 10 * scaling[1].losses[-1]
    assert (np.diff([np.linalg.norm(fit.z) for fit in penalty]) < 0).all()


def test_only_rules_with_momentum_pass_the_local_minimum():
    stuck = [
        name for name, rule in paths.RULES.items() if paths.descend(rule, paths.dip)[-1, 0] < -1
    ]
    assert stuck == ["SGD", "Adagrad", "Adadelta", "RMSprop"]


def test_adaptive_rules_learn_rare_features_better_than_sgd():
    sgd, *adaptive = (errors[-20:].mean() for _, errors in sparse_features.best_of_each().values())
    assert max(adaptive) < sgd / 3


def test_the_demo_reaches_torchs_loss():
    lines = python("-m", "examples.demo", "--steps", 20).stdout
    ours, theirs = map(float, re.findall(r"validation loss (\S+)", lines))
    assert ours == pytest.approx(theirs, abs=2e-3)
    assert ours < 3.5


def test_the_flax_transformer_learns_follows_optax_and_resumes_to_the_bit():
    output = python("-m", "examples.flax_transformer", "--steps", 30, env={"JAX_PLATFORMS": "cpu"})
    loss, _, from_optax, after_resuming = map(float, re.findall(r"\d\.\S+", output.stdout))
    assert loss < 1.5  # Guessing gives 2.77.
    assert from_optax < 1e-4
    assert after_resuming == 0


def test_the_demo_reads_text_as_windows_saves_it(tmp_path):
    (tmp_path / "text.txt").write_bytes("\ufeffcafé\r\nau lait\r\n".encode())
    assert gpt.read_text(tmp_path / "text.txt") == "café\nau lait\n"


@pytest.mark.parametrize(
    ("contents", "message"), [(b"short", "has 5 tokens"), ("text".encode("utf-16"), "not UTF-8")]
)
def test_the_demo_names_what_is_wrong_with_a_text(tmp_path, contents, message):
    (tmp_path / "text.txt").write_bytes(contents)
    assert (
        message
        in python("-m", "examples.demo", "--text", tmp_path / "text.txt", check=False).stderr
    )


@pytest.mark.package
def test_the_distilgpt2_example_resumes_to_the_bit():
    printed = python("-m", "examples.finetune", "--steps", 4).stdout
    theirs, ours = map(float, re.findall(r"([\d.]+) bytes a parameter", printed))
    assert "bit for bit" in printed and 2 < ours < theirs / 2
