"""gpuopt.jax against optax and against the array front end."""

import contextlib
import dataclasses
import functools
import os
import pickle
import time
from pathlib import Path

os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=8"
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
os.environ.setdefault("JAX_PLATFORMS", "cpu")  # gpu-check sets "cuda,cpu", with the CUDA build.

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import gpuopt
import gpuopt.jax
from gpuopt import _xla, rules
from tests.support.cases import each_rule

ON_CPU = jax.default_backend() == "cpu"
SHAPES = {"w": (8, 64), "layers": [(5,), (), (0, 3)]}
# The formats that the CUDA library has come first.
FORMATS = [
    ("float32", {}),
    ("float32", {"state_dtype": jnp.bfloat16}),
    ("bfloat16", {}),
    ("bfloat16", {"state_dtype": "8bit"}),
    ("bfloat16", {"master_weights": True, "state_dtype": "float32"}),
    *([("float16", {"master_weights": True}), ("complex64", {})] if ON_CPU else []),
]


def random_tree(seed, dtype="float32", shapes=SHAPES):
    rng = np.random.default_rng(seed)
    return jax.tree.map(
        lambda shape: jnp.asarray(rng.standard_normal(shape), dtype),
        shapes,
        is_leaf=lambda x: isinstance(x, tuple),
    )


def assert_trees_close(actual, expected, tolerance=2e-6):
    def compare(a, b):
        np.testing.assert_allclose(
            np.asarray(a).astype(complex), np.asarray(b).astype(complex), tolerance, tolerance
        )

    jax.tree.map(compare, actual, expected)


@pytest.mark.parametrize(
    ("rule", "peer"),
    [
        (rules.SGD(0.1), optax.sgd(0.1)),
        (rules.SGD(0.1, momentum=0.9, nesterov=True), optax.sgd(0.1, 0.9, nesterov=True)),
        (
            rules.Adagrad(0.1, initial_accumulator_value=0.1, eps=0.01, eps_inside_sqrt=True),
            optax.adagrad(0.1, eps=0.01),
        ),
        (
            rules.Adadelta(eps=0.01, weight_decay=0.1),
            optax.adadelta(1.0, eps=0.01, weight_decay=0.1),
        ),
        (rules.RMSprop(0.1, 0.9, eps=0.01, eps_inside_sqrt=True), optax.rmsprop(0.1, eps=0.01)),
        (
            rules.RMSprop(0.1, 0.9, 0.01, momentum=0.5, centered=True),
            optax.rmsprop(0.1, eps=0.01, eps_in_sqrt=False, momentum=0.5, centered=True),
        ),
        (rules.Lion(0.1, (0.8, 0.9), 0.2), optax.lion(0.1, 0.8, 0.9, weight_decay=0.2)),
        (rules.Adam(0.1, (0.8, 0.9)), optax.adam(0.1, 0.8, 0.9)),
        (
            rules.AdamW(0.1, (0.8, 0.9), weight_decay=0.2),
            optax.adamw(0.1, 0.8, 0.9, weight_decay=0.2),
        ),
    ],
    ids=lambda value: value.formula.name if isinstance(value, rules.Rule) else "",
)
def test_results_match_optax_with_clipping(rule, peer):
    peer = optax.chain(optax.clip_by_global_norm(5.0), peer)
    ours = theirs = random_tree(0)
    state, peer_state = gpuopt.jax.init(rule, ours, max_grad_norm=5.0), peer.init(theirs)
    step = jax.jit(functools.partial(gpuopt.jax.step, rule))
    for seed in (1, 2, 3):
        ours, state = step(ours, random_tree(seed), state)
        updates, peer_state = jax.jit(peer.update)(random_tree(seed), peer_state, theirs)
        theirs = optax.apply_updates(theirs, updates)
    assert_trees_close(ours, theirs)
    assert_trees_close(state.grad_norm, optax.tree.norm(random_tree(3)))


@pytest.mark.parametrize(("dtype", "options"), FORMATS)
@pytest.mark.parametrize(
    "rule",
    [
        rules.AdamW(),
        rules.Adam(amsgrad="inplace", maximize=True),
        rules.Adagrad(initial_accumulator_value=0.3, lr_decay=0.5),
        rules.SGD(momentum=0.9, dampening=0.5),
    ],
    ids=["AdamW", "in place", "Adagrad", "momentum"],
)
def test_a_traced_rate_in_every_format_follows_the_array_front_end(rule, dtype, options):
    params = jax.tree.leaves(random_tree(0, dtype))
    reference = gpuopt.Optimizer(rule, [np.array(p) for p in params], seed=2**40, **options)
    state, traces = gpuopt.jax.init(rule, params, seed=2**40, **options), []

    @jax.jit
    def step(params, grads, state, lr):
        traces.append(1)
        return gpuopt.jax.step(dataclasses.replace(rule, lr=lr), params, grads, state)

    for seed, lr in enumerate([0.25, 0.125], start=1):
        grads = jax.tree.leaves(random_tree(seed, dtype))
        params, state = step(params, grads, state, lr)
        reference.lr = lr
        reference.step([np.asarray(g) for g in grads])
    assert len(traces) == 1
    # A GPU's approximate root can tip a rounding.
    tolerance = (
        0 if ON_CPU else 2**-7 if dtype == "bfloat16" and "master_weights" not in options else 1e-3
    )
    assert_trees_close(
        gpuopt.jax.master_weights(params, state), reference.get_master_weights(), tolerance
    )


@each_rule()
def test_every_option_of_every_rule_reaches_the_kernel(name, arguments):
    rule, params = getattr(rules, name)(**arguments), jax.tree.leaves(random_tree(0))
    reference = gpuopt.Optimizer(rule, [np.array(p) for p in params], backend="numpy")
    state, step = gpuopt.jax.init(rule, params), jax.jit(functools.partial(gpuopt.jax.step, rule))
    for seed in (1, 2, 3):
        grads = [g / seed**2 for g in jax.tree.leaves(random_tree(seed))]
        params, state = step(params, grads, state)
        reference.step([np.asarray(g) for g in grads])
    assert_trees_close(params, reference.params)


def test_donated_buffers_are_updated_in_place_and_others_are_left_alone():
    rule, params = rules.Adam(0.5), jnp.ones(100_000)
    state = gpuopt.jax.init(rule, params)
    for step in (
        functools.partial(gpuopt.jax.step, rule),
        jax.jit(functools.partial(gpuopt.jax.step, rule)),
    ):
        new, _ = step(params, params, state)
        assert_trees_close(
            (new[-1], params[-1], state.entries["exp_avg"][-1], state.counts),
            (0.5, 1, 0, np.zeros(1)),
        )

    def addresses(*trees):
        return {x.unsafe_buffer_pointer() for x in jax.tree.leaves(trees) if x.size > 1}

    donating = jax.jit(functools.partial(gpuopt.jax.step, rule), donate_argnums=(0, 2))
    assert (
        donating.lower(params, new, state).compile().memory_analysis().temp_size_in_bytes
        < params.nbytes / 2
    )
    before = addresses(params, state)
    assert addresses(*donating(params, new, state)) == before


def test_many_leaves_share_one_norm_and_skip_together():
    rule, params = rules.SGD(1.0, momentum=0.5), [jnp.zeros(1) for _ in range(122)]
    step = jax.jit(functools.partial(gpuopt.jax.step, rule))
    state, huge = (
        gpuopt.jax.init(rule, params, max_grad_norm=11.0),
        [None] + [jnp.full(1, 1e25)] * 121,
    )
    with (
        pytest.warns(RuntimeWarning, match="skipped a step") if ON_CPU else contextlib.nullcontext()
    ):
        params, state = step(params, [*huge[:-1], jnp.full(1, jnp.nan)], state)
        jax.block_until_ready(state)
        time.sleep(0.05)  # Lets the main thread issue it.
    params, state = step(params, huge, state)
    assert_trees_close(jnp.concatenate(params), np.array([0] + [-1] * 121))
    assert (state.skipped_steps, state.counts.tolist()) == (1, [0] + [1] * 121)


def test_scan_vmap_and_float64():
    rule = rules.SGD(0.25)
    with jax.enable_x64(ON_CPU):

        def descend(w):
            start = w, gpuopt.jax.init(rule, w)
            return jax.lax.scan(
                lambda carry, _: (gpuopt.jax.step(rule, carry[0], carry[0], carry[1]), None),
                start,
                length=3,
            )[0][0]

        w = jnp.array([[1.0, 0.1], [2.0, 0.3]])
        assert_trees_close(jax.vmap(descend)(w), w * 0.75**3, 1e-15 if ON_CPU else 1e-6)


def mesh_of(axis_type):
    devices = jax.devices() if len(jax.devices()) >= 4 else jax.devices()[:1]
    return jax.make_mesh(
        (2, 2) if len(devices) > 1 else (1, 1), ("x", "y"), (axis_type,) * 2, devices=devices[:4]
    )


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@pytest.mark.parametrize(("dtype", "options"), FORMATS[:5])
def test_shard_map_counts_replicas_once_and_gathers_nothing(axis_type, dtype, options):
    rule, mesh = rules.AdamW(0.125, eps=0.01), mesh_of(axis_type)
    shapes = {"both": (4, 128), "rows": (6, 32), "copied": (7,)}
    specs = {"both": P("x", "y"), "rows": P("y"), "copied": P()}
    params, grads = random_tree(0, dtype, shapes), random_tree(1, dtype, shapes)
    expected, expected_state = gpuopt.jax.step(
        rule, params, grads, gpuopt.jax.init(rule, params, max_grad_norm=1.0, **options)
    )

    params, grads = (
        jax.device_put(tree, {k: NamedSharding(mesh, spec) for k, spec in specs.items()})
        for tree in (params, grads)
    )
    state = gpuopt.jax.init(rule, params, max_grad_norm=1.0, **options)
    assert all(
        x.addressable_shards[0].data.size == x.size // mesh.size
        for x in state.entries["both"].values()
    )
    state_specs = gpuopt.jax.state_specs(state, specs)
    step = jax.jit(
        jax.shard_map(
            functools.partial(gpuopt.jax.step, rule),
            mesh=mesh,
            in_specs=(specs, specs, state_specs),
            out_specs=(specs, state_specs),
        )
    )
    assert "all-gather" not in step.lower(params, grads, state).compile().as_text()
    params, state = step(params, grads, state)
    assert_trees_close(state.grad_norm, expected_state.grad_norm)
    assert_trees_close(params, expected, 2e-6 if dtype == "float32" else 2**-7)


def test_nadam_starts_and_steps_inside_shard_map():
    rule, w, grad = rules.NAdam(0.125), random_tree(0)["w"], random_tree(1)["w"]
    fresh = gpuopt.jax.init(rule, w)

    def first_step(w, grad):
        return gpuopt.jax.step(rule, w, grad, gpuopt.jax.init(rule, w))

    sharded = jax.shard_map(
        first_step,
        mesh=mesh_of(jax.sharding.AxisType.Auto),
        in_specs=P("x"),
        out_specs=(P("x"), gpuopt.jax.state_specs(fresh, P("x"))),
    )
    assert_trees_close(jax.jit(sharded)(w, grad), first_step(w, grad), 0)


def test_shard_map_refuses_what_it_cannot_get_right():
    mesh = jax.make_mesh(
        (2,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2]
    )
    rule, w = rules.Adam(), np.ones((4, 64), np.float32)

    def norm(param_spec=P("x"), check_vma=True, w=w, grad=w, **options):  # noqa: B008
        state = jax.device_get(gpuopt.jax.init(rule, w, max_grad_norm=1.0, **options))
        specs = param_spec, P("x"), gpuopt.jax.state_specs(state, param_spec)
        step = jax.shard_map(
            lambda *a: gpuopt.jax.step(rule, *a)[1].grad_norm,
            mesh=mesh,
            in_specs=specs,
            out_specs=P(),
            check_vma=check_vma,
        )
        return jax.jit(step)(w, grad, state)

    with pytest.raises(ValueError, match="needs clip_group"):
        norm(check_vma=False)
    assert norm(check_vma=False, clip_group="x") == pytest.approx(16)
    with pytest.raises(ValueError, match="average it with pmean"):
        norm(P(), grad=np.ones((8, 64), np.float32))
    flat = np.ones(64 * 20_000 + 40, np.float32)
    with pytest.raises(ValueError, match="splits the blocks"):
        norm(w=flat, grad=flat, state_dtype="8bit")


def test_bad_input_is_named():
    rule, params = rules.Adam(), {"w": jnp.ones(3)}
    state = gpuopt.jax.init(rule, params)
    attempts = {
        r"params\['w'\] has shape \(3,\), but its gradient has \(4,\)": lambda: gpuopt.jax.step(
            rule, params, {"w": jnp.ones(4)}, state
        ),
        "not nested like params": lambda: gpuopt.jax.step(rule, params, [jnp.ones(3)], state),
        r"params\['w'\] needs state": lambda: gpuopt.jax.step(
            rules.Adagrad(), params, params, state
        ),
        "only lr may be an array": lambda: gpuopt.jax.step(
            rules.Adam(eps=jnp.array(0.1)), params, params, state
        ),
        r"params\['n'\] has dtype int32": lambda: gpuopt.jax.init(rule, {"n": jnp.arange(3)}),
        r"gpuopt.jax.init.*'max_norm'": lambda: gpuopt.jax.init(rule, params, max_norm=1),
        "backend='triton'": lambda: gpuopt.jax.init(rule, params, backend="triton"),
    }
    for message, attempt in attempts.items():
        with pytest.raises((TypeError, ValueError), match=message):
            attempt()


def test_without_the_cuda_library_the_gpu_handler_says_how_to_build_it():
    if not ON_CPU:  # This is the CUDA build, which the other tests have just used.
        assert jax.devices()[0].platform == "gpu"
        return
    jax.ffi.register_ffi_target("gpuopt_unbuilt", _xla.handlers(True)[1], platform="cpu")
    with pytest.raises(jax.errors.JaxRuntimeError, match="GPUOPT_CUDA=ON pip install"):
        jax.ffi.ffi_call("gpuopt_unbuilt", jnp.zeros(1))(
            jnp.zeros(1), kind=np.int32(1)
        ).block_until_ready()


def test_counts_of_another_type_or_length_are_refused():
    rule, w = rules.Adam(), jnp.ones(3)
    for counts in (jnp.zeros(1), jnp.zeros(0, jnp.int32)):
        with pytest.raises(ValueError, match=r"state.counts must be int32\[1\]"):
            gpuopt.jax.step(
                rule, w, w, dataclasses.replace(gpuopt.jax.init(rule, w), counts=counts)
            )


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_the_largest_gradients_are_clipped_beside_a_frozen_branch(wrap):
    rule, params = rules.SGD(1.0), {"w": jnp.zeros(4), "frozen": [jnp.ones(1), jnp.ones(1)]}
    state, grads = (
        gpuopt.jax.init(rule, params, max_grad_norm=1.0),
        {"w": jnp.full(4, 1e38), "frozen": None},
    )
    params, _ = wrap(functools.partial(gpuopt.jax.step, rule))(params, grads, state)
    assert_trees_close(params, {"w": -0.5, "frozen": [1, 1]})


def test_init_under_jit_keeps_explicit_sharding():
    mesh = mesh_of(jax.sharding.AxisType.Explicit)
    w = jax.device_put(jnp.ones((4, 32)), NamedSharding(mesh, P("x")))
    with jax.set_mesh(mesh):
        state = jax.jit(functools.partial(gpuopt.jax.init, rules.Adam(), state_dtype="8bit"))(w)
    assert all(x.sharding.spec[0] == "x" for x in state.entries.values())


@pytest.mark.parametrize("name", ["fp32", "bf16-8bit", "bf16-master"])
def test_a_state_of_the_first_release_still_opens(name):
    """Pickled, and by the paths of its leaves. The files in tests/data are never regenerated."""
    saved = pickle.loads((Path(__file__).parents[1] / "data/format-1-jax.pickle").read_bytes())[
        name
    ]
    rule, params = rules.AdamW(0.03), saved["params"]
    fresh = gpuopt.jax.init(rule, params, **saved["options"])
    by_path = jax.tree.map_with_path(lambda k, _: saved["leaves"][jax.tree_util.keystr(k)], fresh)
    assert len(jax.tree.leaves(fresh)) == len(saved["leaves"])
    jax.tree.map(np.testing.assert_array_equal, saved["state"], by_path)
    stepped = gpuopt.jax.master_weights(
        *gpuopt.jax.step(rule, params, saved["next_grads"], saved["state"])
    )
    one_rounding = 2**-7 if name == "bf16-8bit" else 0 if ON_CPU else 1e-6
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, one_rounding), stepped, saved["next_weights"]
    )
