"""A tree of rules in the array front end."""

import copy
import json

import numpy as np
import pytest

import gpuopt
from gpuopt.backends.settings import SettingsPacker
from gpuopt.rules import SGD, Adam, AdamW, Lion, NAdam
from tests.support.runs import assert_close, randn

RULES = {"body": {"w": AdamW(0.1, weight_decay=0.5), "b": NAdam(0.2)}, "head": SGD(0.3, 0.9)}


def tree(seed=0, make=np.asarray):
    w, b, first, second = (make(randn(2, 32, seed=4 * seed + k).numpy()) for k in range(4))
    return {"head": [first, second], "body": {"w": w, "b": b}}


def leaves(t):
    return [t["body"]["w"], t["body"]["b"], *t["head"]]


def trained(rules=RULES, steps=2, **options):
    optimizer = gpuopt.Optimizer(rules, tree(), **options)
    for step in range(steps):
        optimizer.step(tree(1 + step))
    return optimizer


def test_each_parameter_follows_its_rule_under_one_norm_and_one_skip(target):
    params = tree(0, target.tensor)
    optimizer = gpuopt.Optimizer(RULES, params, max_grad_norm=1.0, backend=target.backend)
    rules = [*leaves({**RULES, "head": [RULES["head"]] * 2})]
    alone = [
        gpuopt.Optimizer(r, w, backend="numpy") for r, w in zip(rules, leaves(tree()), strict=True)
    ]
    for step in (1, 2):
        optimizer.step(
            {**tree(step, target.tensor), "head": [target.tensor(randn(2, 32)) / 0, None]}
        )
        optimizer.step(tree(step, target.tensor))
        norm = np.linalg.norm(np.float64(leaves(tree(step))))
        for single, grad in zip(alone, leaves(tree(step)), strict=True):
            single.step(grad / (norm + 1e-6))
    assert optimizer.skipped_steps == 2
    for ours, single in zip(leaves(params), alone, strict=True):
        assert_close(ours, target.tensor(single.params))


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"body": SGD()}, r"rules\['head'\] is missing"),
        (
            {**RULES, "body": {"w": SGD(), "b": SGD(), "x": SGD()}},
            r"rules\['body'\]\['x'\] is extra",
        ),
        ({**RULES, "head": [SGD()]}, r"rules\['head'\] has 1 items"),
        ({**RULES, "head": [SGD(), {"w": SGD()}]}, r"rule for params\['head'\]\[1\] must be"),
        ({**RULES, "head": None}, r"rule for params\['head'\]\[0\] must be"),
        ({**RULES, "head": SGD}, r"rule for params\['head'\]\[0\] must be an instance"),
        (SGD(lambda count: 0.1), "a schedule only in gpuopt.jax"),
    ],
)
def test_a_tree_that_does_not_fit_names_the_path(rules, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gpuopt.Optimizer(rules, tree())


def test_interleaved_and_repeated_rules_make_one_group_each(monkeypatch):
    params, counts, pack = [np.zeros(1) for _ in range(1000)], [], SettingsPacker.pack
    monkeypatch.setattr(
        SettingsPacker, "pack", lambda s, job: counts.append(len(job.groups)) or pack(s, job)
    )
    gpuopt.Optimizer([SGD(1.0 + k % 2) for k in range(1000)], params).step([np.ones(1)] * 1000)
    assert counts == [2]
    assert np.concatenate(params).tolist() == [-1, -2] * 500


def test_a_rule_replaced_inside_the_tree_restarts_only_its_own_parameters():
    optimizer = trained(copy.deepcopy(RULES))
    optimizer.rule["head"] = Lion()
    optimizer.step(tree(5))
    assert [entry["step"] for entry in optimizer.state.entries] == [3, 3, 1, 1]


def test_lr_is_the_shared_rate_or_else_a_tree():
    optimizer = trained({"body": AdamW(0.1), "head": SGD(0.1)})
    assert optimizer.lr == 0.1
    optimizer.lr = 0.5
    assert optimizer.rule == {"body": AdamW(0.5), "head": SGD(0.5)}
    optimizer = trained()
    assert optimizer.lr == {"body": {"w": 0.1, "b": 0.2}, "head": 0.3}
    with pytest.raises(ValueError, match="different rates"):
        optimizer.lr = 0.5
    optimizer.lr = {"body": 0.5, "head": 0.25}
    assert optimizer.lr == {"body": {"w": 0.5, "b": 0.5}, "head": 0.25}


@pytest.mark.parametrize("state_dtype", [None, "8bit"])
def test_a_tree_resumes_to_the_bit_with_its_hyperparameters(tmp_path, state_dtype):
    first = trained(state_dtype=state_dtype)
    first.save(tmp_path / "state")
    defaults = {"body": {"w": AdamW(), "b": NAdam()}, "head": SGD()}
    second = gpuopt.Optimizer(defaults, copy.deepcopy(first.params), state_dtype=state_dtype)
    second.load(tmp_path / "state")
    assert second.rule == RULES
    for optimizer in (first, second):
        optimizer.step(tree(7))
    np.testing.assert_equal(second.params, first.params)


def test_one_rule_and_a_tree_load_each_others_files(tmp_path):
    masked = {"body": {"w": AdamW(), "b": AdamW(weight_decay=0)}, "head": AdamW()}
    for saved, own, version in ((masked, AdamW(0.5), 2), (AdamW(0.5), masked, 1)):
        trained(saved).save(tmp_path / "state")
        assert json.loads(np.load(tmp_path / "state")["header"].item())["version"] == version
        (loaded := trained(own, steps=0)).load(tmp_path / "state")
        for optimizer in (loaded, expected := trained(saved)):
            optimizer.step(tree(9))
        np.testing.assert_equal(loaded.state.entries, expected.state.entries)
        assert loaded.state_dict().get("rules") == expected.state_dict().get("rules")


def test_a_file_with_another_rule_at_one_path_is_refused():
    with pytest.raises(ValueError, match=r"is of NAdam, .* for params\['body'\]\['b'\]"):
        trained({**RULES, "body": {"w": AdamW(), "b": Adam()}}).load_state_dict(
            trained().state_dict()
        )


def test_rules_that_share_a_rate_array_keep_it_through_a_load():
    rate = np.array(0.5)
    optimizer = trained({"body": Adam(rate), "head": SGD(rate)})
    saved, rate[...] = optimizer.state_dict(), 9
    optimizer.load_state_dict(saved)
    assert optimizer.lr is rate and rate == 0.5
    with pytest.raises(ValueError, match="share one lr array"):
        optimizer.load_state_dict(trained({"body": Adam(0.1), "head": SGD(0.2)}).state_dict())


@pytest.mark.parametrize("rule", [Lion(), SGD(momentum=0.9)], ids=["shared key", "other keys"])
def test_a_save_between_a_swap_of_rule_and_the_next_step_resumes_afresh(tmp_path, rule):
    first = trained(AdamW())
    first.rule = {"body": AdamW(), "head": rule}
    first.save(tmp_path / "state")
    second = gpuopt.Optimizer(first.rule, copy.deepcopy(first.params))
    second.load(tmp_path / "state")
    for optimizer in (first, second):
        optimizer.step(tree(7))
    np.testing.assert_equal(second.params, first.params)
    np.testing.assert_equal(second.state.entries, first.state.entries)
