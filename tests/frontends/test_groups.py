"""Live groups, saved groups and `defaults` agree, through torch's loaders and through wrappers."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import gpuopt.optim
from tests.support.cases import each_format, each_rule
from tests.support.runs import params_of, randn, run, set_grads, snapshot
from tests.support.targets import CPU

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

CLASSES = sorted({*gpuopt.optim.__all__} - {"EMA", "FusedOptimizer", "muon_groups"})
TORCH_CLASSES = [n for n in torch.optim.__all__ if n[0].isupper() and n != "Optimizer"]
each_class = pytest.mark.parametrize("name", CLASSES)
each_layout = pytest.mark.parametrize(
    "layout",
    [StateDictOptions(), StateDictOptions(flatten_optimizer_state_dict=True)],
    ids=["nested", "flattened"],
)


def linear(dtype=torch.float32):
    """Without a bias, which Muon would refuse."""
    torch.manual_seed(0)
    return torch.nn.Sequential(*(torch.nn.Linear(n, 2, False, dtype=dtype) for n in (32, 2)))


def move_through_dcp(source, destination, model, twin, layout, folder):
    dcp.save(get_optimizer_state_dict(model, source, options=layout), checkpoint_id=folder)
    loaded = get_optimizer_state_dict(twin, destination, options=layout)
    dcp.load(loaded, checkpoint_id=folder)
    set_optimizer_state_dict(twin, destination, loaded, options=layout)


@each_layout
@each_format()
@pytest.mark.parametrize(("name", "arguments"), [("AdamW", {}), ("SGD", {"momentum": 0.9})])
def test_a_distributed_checkpoint_resumes_in_every_format(
    name, arguments, dtype, options, layout, tmp_path
):
    model = linear(dtype)
    keywords = {"max_grad_norm": 1.0, **arguments, **options}
    first = run(CPU.optimizer(name, model.parameters(), lr=0.1, **keywords), 3)
    twin = copy.deepcopy(model)
    second = CPU.optimizer(name, twin.parameters(), **keywords)
    move_through_dcp(first, second, model, twin, layout, tmp_path)
    assert second.options == first.options
    assert list(second.state_dtypes().values()) == list(first.state_dtypes().values())
    torch.testing.assert_close(
        run(second, 2, first=3).get_master_weights(),
        run(first, 2, first=3).get_master_weights(),
        rtol=0,
        atol=0,
    )


@each_rule()
def test_a_flattened_state_dict_resumes_every_rule(name, arguments):
    model, layout = linear(), StateDictOptions(flatten_optimizer_state_dict=True)
    first = run(CPU.optimizer(name, model.parameters(), **arguments), 3)
    twin = copy.deepcopy(model)
    second = CPU.optimizer(name, twin.parameters(), **arguments)
    saved = get_optimizer_state_dict(model, first, options=layout)
    set_optimizer_state_dict(twin, second, saved, options=layout)
    assert snapshot(run(second, 1, first=3)) == snapshot(run(first, 1, first=3))


@each_layout
@pytest.mark.parametrize(
    ("name", "arguments", "dtype"),
    [
        ("SGD", {}, torch.float32),
        ("SGD", {"momentum": 0.9, "dampening": 0.5}, torch.float32),
        *(
            (name, {}, dtype)
            for name in ("Adagrad", "Adadelta", "RMSprop", "Adam", "AdamW")
            for dtype in (torch.float32, torch.bfloat16)
        ),
    ],
    ids=str,
)
def test_torchs_distributed_checkpoint_resumes(name, arguments, dtype, layout, tmp_path):
    model = linear(dtype)
    theirs = run(getattr(torch.optim, name)(model.parameters(), lr=0.1, **arguments), 3)
    theirs.zero_grad()
    twin, direct = copy.deepcopy(model), copy.deepcopy(model)
    ours = CPU.optimizer(name, twin.parameters(), max_grad_norm=1e9, **arguments)
    move_through_dcp(theirs, ours, model, twin, layout, tmp_path)
    reference = CPU.optimizer(name, direct.parameters(), **arguments)
    reference.load_state_dict(theirs.state_dict())
    run(ours, 1, first=3)
    run(reference, 1, first=3)
    assert all(map(torch.equal, twin.parameters(), direct.parameters()))


@each_format("bf16", "fp16", "fp32-bf16", "bf16-8bit")
@pytest.mark.parametrize("seed", [0, 7])
def test_a_load_takes_the_seed(dtype, options, seed):
    saved = CPU.optimizer("Adam", linear(dtype).parameters(), seed=seed, **options).state_dict()
    optimizer = CPU.optimizer("Adam", linear(dtype).parameters(), seed=3, **options)
    optimizer.load_state_dict(saved)
    assert run(optimizer, 1).options.seed == optimizer.defaults["seed"] == seed


@each_class
@pytest.mark.parametrize(
    "rebuild",
    [
        lambda optimizer: type(optimizer)(optimizer.param_groups),
        lambda optimizer: type(optimizer)(params_of(optimizer), **optimizer.defaults),
    ],
    ids=["param_groups", "defaults"],
)
def test_a_rebuilt_optimizer_keeps_the_keywords(name, rebuild):
    keywords = {"max_grad_norm": 1.0, "seed": 5, "clip_group": "local", "state_dtype": "bfloat16"}
    optimizer = CPU.optimizer(name, linear().parameters(), **keywords)
    optimizer.load_state_dict(optimizer.state_dict())
    for limit in (1.0, 2.0, None):
        optimizer.max_grad_norm = limit
        rebuilt = run(rebuild(optimizer), 1)
        assert (rebuilt.max_grad_norm, rebuilt.options.seed) == (limit, 5)
        assert (rebuilt.options.backend, rebuilt.options.clip_group) == ("cpu", "local")
        assert (rebuilt.grad_norm is None) == (limit is None)
        assert rebuilt.state_dtypes() == optimizer.state_dtypes()


def test_a_new_limit_outlasts_a_wrappers_stale_copy_of_the_groups():
    optimizer = run(CPU.optimizer("SGD", linear().parameters(), max_grad_norm=1.0), 1)
    mirror = dict(optimizer.param_groups[0])
    optimizer.max_grad_norm = 2.0
    for _ in range(2):  # As ZeroRedundancyOptimizer steps.
        optimizer.param_groups[0].update(mirror)
        mirror.update(run(optimizer, 1).param_groups[0])
    optimizer.add_param_group({"params": [CPU.param([1.0])]})
    assert run(optimizer, 1).max_grad_norm == mirror["max_grad_norm"] == 2


@each_class
@pytest.mark.parametrize("key", ["rho", "lr_decay", "alpha", "k"])
def test_a_wrappers_group_key_is_kept(name, key):
    key = "la_k" if (name, key) == ("Prodigy", "k") else key  # That is its own count.
    saved = run(CPU.optimizer(name, [{"params": linear().parameters(), key: 0.5}]), 1).state_dict()
    optimizer = CPU.optimizer(name, linear().parameters())
    optimizer.load_state_dict(saved)
    assert optimizer.param_groups[0][key] == 0.5


@each_class
@pytest.mark.parametrize("theirs", TORCH_CLASSES)
def test_every_other_optimizer_of_torch_is_refused(name, theirs):
    params = [CPU.param(randn(2, 2))]
    source = getattr(torch.optim, theirs)(params, lr=0.5)
    set_grads(source, 0)
    if theirs == "SparseAdam":
        params[0].grad = params[0].grad.to_sparse()
    source.step(lambda: 0.0)
    optimizer = CPU.optimizer(name, params)
    if name == theirs or (theirs, name) == ("Adam", "AdamW"):  # Without decay they are one rule.
        optimizer.load_state_dict(source.state_dict())
        assert optimizer.param_groups[0]["lr"] == 0.5
    else:
        cause = f"is of {theirs.removesuffix('W')}W?,|has decoupled_weight_decay|has no 'exp_"
        with pytest.raises(ValueError, match=cause):
            optimizer.load_state_dict(source.state_dict())


class InheritsTheLoader(torch.optim.Optimizer):
    """Shares the groups and state of the optimizer inside, as SAM and Lookahead do."""

    def __init__(self, inner):
        super().__init__(inner.param_groups, {})
        self.inner, self.state = inner, inner.state

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        self.inner.param_groups, self.inner.state = self.param_groups, self.state


def through_a_wrapper(saved, optimizer):
    InheritsTheLoader(optimizer).load_state_dict(saved)


def through_torch(saved, optimizer):
    theirs = torch.optim.AdamW(params_of(optimizer))
    theirs.load_state_dict(saved)
    optimizer.load_state_dict(theirs.state_dict())


@pytest.mark.parametrize("load", [through_a_wrapper, through_torch])
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {"state_dtype": "8bit"}),
        (torch.float16, {"state_dtype": "8bit"}),
        (torch.bfloat16, {"master_weights": True}),
        (torch.bfloat16, {"master_weights": True, "state_dtype": "8bit"}),
    ],
    ids=str,
)
def test_bytes_survive_the_cast_in_torchs_loader(target, load, dtype, options):
    def make(weights, **keywords):
        params = [target.param(weights, dtype)]
        return target.optimizer("AdamW", params, max_grad_norm=1.0, **options, **keywords)

    first = run(make(randn(2, 32), seed=4), 2)
    second = make(params_of(first)[0])
    load(copy.deepcopy(first.state_dict()), second)
    assert torch.equal(second.get_master_weights()[0], first.get_master_weights()[0])
    assert snapshot(run(second, 1, first=2)) == snapshot(run(first, 1, first=2))


def test_a_second_moment_that_torchs_loader_flushed_is_refused():
    p = CPU.param(randn(4), torch.float16)
    optimizer = CPU.optimizer("Adam", [p])
    p.grad = torch.full_like(p, 1e-3)
    optimizer.step()
    through_a_wrapper(copy.deepcopy(optimizer.state_dict()), optimizer)
    with pytest.raises(ValueError, match="cannot hold its second moment"):
        optimizer.step()


def test_codes_that_are_not_bytes_are_refused():
    optimizer = run(CPU.optimizer("Adam", linear().parameters(), state_dtype="8bit"), 1)
    saved = copy.deepcopy(optimizer.state_dict())
    saved["state"][0]["exp_avg_codes"] = saved["state"][0]["exp_avg_codes"] + 0.5
    with pytest.raises(ValueError, match=r"'exp_avg_codes' of parameter 0.*not whole numbers"):
        optimizer.load_state_dict(saved)


def test_a_wrappers_tensors_follow_the_parameter(target):
    source = run(CPU.optimizer("Adam", [p := CPU.param(randn(3))]), 1)
    source.state[p].update(slow=p.detach().clone(), past=[torch.ones(3)], visits=torch.tensor(257))
    optimizer = target.optimizer("Adam", [q := target.param(p, torch.bfloat16)])
    optimizer.load_state_dict(source.state_dict())
    entry = optimizer.state[q]
    torch.testing.assert_close([entry["slow"], *entry["past"]], [q, torch.ones_like(q)])
    assert entry["visits"].item() == 257


def test_a_rate_that_groups_share_stays_shared():
    def make():
        groups = [{"params": [p]} for p in linear().parameters()]
        return CPU.optimizer("Adam", groups, lr=torch.tensor(0.5))

    source, optimizer = make(), make()
    optimizer.load_state_dict(source.state_dict())
    first, second = (group["lr"] for group in optimizer.param_groups)
    assert first is second is not source.param_groups[0]["lr"]


@pytest.mark.parametrize("name", sorted({*CLASSES} & {*TORCH_CLASSES}))
def test_each_class_is_an_instance_of_its_namesake(name):
    assert isinstance(CPU.optimizer(name, linear().parameters()), getattr(torch.optim, name))


@each_class
def test_none_switches_a_flag_off(name):
    plain = run(CPU.optimizer(name, linear().parameters()), 2)
    flags = [key for key, value in plain.defaults.items() if value is False]
    optimizer = CPU.optimizer(
        name, linear().parameters(), master_weights=None, **dict.fromkeys(flags)
    )
    optimizer.load_state_dict(run(optimizer, 1).state_dict())
    assert snapshot(run(optimizer, 1, first=1)) == snapshot(plain)


@each_class
def test_lazy_modules_save_and_load_before_their_first_call(name):
    model, lazy = linear(), torch.nn.Sequential(*(torch.nn.LazyLinear(2, False) for _ in range(2)))
    trained = run(CPU.optimizer(name, model.parameters()), 2)
    optimizer = CPU.optimizer(name, lazy.parameters())
    assert optimizer.state_dict()["state"] == {}
    optimizer.load_state_dict(trained.state_dict())
    lazy.load_state_dict(model.state_dict())
    assert snapshot(run(optimizer, 1, first=2)) == snapshot(run(trained, 1, first=2))


@each_class
def test_construction_looks_at_each_group_a_fixed_number_of_times(name):
    class Counting(dict):
        def __getitem__(self, key):
            looks.append(key)
            return super().__getitem__(key)

    def count(groups):
        looks.clear()
        getattr(gpuopt.optim, name)([Counting(params=[torch.ones(2, 2)]) for _ in range(groups)])
        return len(looks)

    looks = []
    assert count(200) < 11 * count(20)


def test_a_parameter_in_two_of_many_groups_is_refused():
    params = [torch.ones(2) for _ in range(3)]
    with pytest.raises(ValueError, match="more than one parameter group"):
        gpuopt.optim.AdamW([{"params": [p]} for p in (*params, params[1])])
