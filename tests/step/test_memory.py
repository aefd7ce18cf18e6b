"""Sizes, layouts and memory that moves."""

import gc
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.cases import FORMATS, each_format
from tests.support.runs import (
    assert_close,
    assert_params_close,
    params_of,
    randn,
    raw,
    run,
    set_grads,
    snapshot,
    yardstick,
)
from tests.support.targets import CPU, NUMPY

WIDTHS = (4, 8, 16, 32, 512, 1024, 4096)


def sgd_step(target, params, grads, **options):
    for p, g in zip(params, grads, strict=True):
        p.grad = g
    optimizer = target.optimizer("SGD", params, lr=0.5, **options)
    optimizer.step()
    return optimizer


@each_format()
def test_every_element_moves_at_sizes_around_each_width(target, dtype, options):
    sizes = [1, *(width + offset for width in WIDTHS for offset in (-1, 0, 1))]
    params = [target.param(torch.ones(size), dtype) for size in sizes]
    sgd_step(target, params, [torch.ones_like(p) for p in params], momentum=0.9, **options)
    assert all((p == 0.5).all() for p in params)


@each_format()
def test_layout_and_alignment_change_no_bit(kernel_target, dtype, options):
    target, (rows, columns) = kernel_target, (37, 32)
    size, values = rows * columns, randn(rows, columns)

    def stepped(weight_offset=0, grad_offset=0, transposed=False, strided=False):
        base = target.tensor(torch.full((2 * size + 8,), 7.0), dtype)
        p = base[weight_offset:][:size].view(rows, columns)
        if strided:
            p = base[: 2 * size].view(rows, 2 * columns)[:, :columns]
        p.copy_(values)
        optimizer = target.optimizer("AdamW", [p], lr=0.1, max_grad_norm=1.0, **options)
        for step in range(2):
            set_grads(optimizer, step)
            grad = base.new_empty(size + grad_offset)[grad_offset:]
            p.grad = (grad.view(columns, rows).T if transposed else grad.view(rows, columns)).copy_(
                p.grad
            )
            before = raw(p.grad)
            optimizer.step()
            assert raw(p.grad) == before
        result = snapshot(optimizer), raw(optimizer.grad_norm)
        p.fill_(7)
        assert (base == 7).all()
        return result

    plain = stepped()
    assert stepped(grad_offset=1) == plain
    assert stepped(weight_offset=3, grad_offset=5) == plain
    assert stepped(transposed=True) == plain
    if options.get("state_dtype") != "8bit":  # A strided parameter has bf16 state instead.
        assert stepped(strided=True) == plain


def test_strides_of_size_one_dimensions_do_not_count(target, monkeypatch):
    p = target.param(torch.ones(4, 1, 6))
    grad = target.tensor(torch.arange(24.0)).as_strided((4, 1, 6), (6, 99, 1))
    optimizer = sgd_step(target, [p], [grad])
    monkeypatch.setattr("gpuopt.arrays.assign", None)  # Nothing may be staged.
    optimizer.step()
    assert torch.equal(p, 1 - grad)


def test_interleaved_views_of_one_array_are_both_updated(target):
    base = target.tensor(torch.ones(4, 8))
    params = [base[:, :4], base[:, 4:7]]
    sgd_step(target, params, [torch.ones_like(params[0]), 2 * torch.ones_like(params[1])])
    assert base.tolist() == [[0.5] * 4 + [0.0] * 3 + [1.0]] * 4


@each_format("fp32", "bf16-master")
def test_channels_last_keeps_its_layout_and_is_not_staged(target, dtype, options, monkeypatch):
    p = target.param(randn(4, 3, 5, 2).to(memory_format=torch.channels_last), dtype)
    optimizer, reference = (
        target.optimizer("Adam", [p], lr=0.1, **options),
        yardstick("Adam", [p], lr=0.1),
    )
    run(optimizer, 1)
    set_grads(optimizer, 1)
    p.grad = p.grad.to(memory_format=torch.channels_last)
    with monkeypatch.context() as patch:
        patch.setattr("gpuopt.arrays.assign", None)
        optimizer.step()
    assert optimizer.state[p]["exp_avg"].is_contiguous(memory_format=torch.channels_last)
    assert_close(optimizer.get_master_weights()[0], params_of(run(reference, 2))[0])


@each_format("fp32", "bf16-8bit", "bf16-master", "fp16-master")
@pytest.mark.parametrize("shapes", [[(0,), (), (3, 32), (0, 32)], [(0, 3)], [()]], ids=str)
def test_empty_and_scalar_tensors(target, dtype, options, shapes):
    params = [target.param(torch.ones(shape), dtype) for shape in shapes]
    optimizer = sgd_step(
        target,
        params,
        [torch.ones_like(p) for p in params],
        momentum=0.9,
        max_grad_norm=float("inf"),
        **options,
    )
    assert all((p == 0.5).all() for p in params)
    assert optimizer.grad_norm.item() == pytest.approx(sum(p.numel() for p in params) ** 0.5)
    optimizer.load_state_dict(optimizer.state_dict())
    assert [w.shape for w in optimizer.get_master_weights()] == [p.shape for p in params]


def _run_only_the_last_chunks(monkeypatch):
    """NumPy and PTX on the host cannot walk 2^31 elements, but the last indices are what matter."""
    last_pieces = lambda *bounds: range(*bounds)[-2:]  # noqa: E731
    monkeypatch.setattr("gpuopt.backends.numpy.tensor.range", last_pieces, raising=False)
    monkeypatch.setattr("tests.support.ptx.kernel.Kernel.last_blocks", 3)


def test_one_tensor_past_2_to_the_31_elements(target, monkeypatch):
    size, marked = 2**31 + 5001, 6000
    warm = target.param([1.0], torch.bfloat16)
    sgd_step(target, [warm], [torch.ones_like(warm)])  # The check against NumPy runs every block.
    if target.device == "cuda":
        p, grad = (torch.zeros(size, dtype=torch.bfloat16, device="cuda") for _ in range(2))
    else:  # NumPy's zeros take no memory until written.
        p, grad = (
            torch.from_numpy(np.zeros(size, np.int16)).view(torch.bfloat16) for _ in range(2)
        )
        _run_only_the_last_chunks(monkeypatch)
    grad[-marked:] = 1
    sgd_step(target, [p], [grad])
    assert (p[-marked:] == -0.5).all()
    assert not p[-3 * marked : -marked].any()
    assert not p[: 3 * marked].any()


def test_ten_thousand_tensors(target):
    sizes = [1 + k % 5 for k in range(10_000)]
    grads = target.tensor(torch.arange(float(sum(sizes))))
    flat = torch.zeros_like(grads)
    optimizer = sgd_step(target, list(flat.split(sizes)), grads.split(sizes))
    assert torch.equal(flat, -0.5 * grads)
    assert torch.stack([entry["step"] for entry in optimizer.state.values()]).eq(1).all()


def test_mixed_dtypes_and_devices_share_a_group_and_a_norm(target):
    dtypes = [
        torch.float32,
        torch.float64,
        torch.bfloat16,
        torch.float16,
        torch.complex64,
        torch.complex128,
    ]
    params = [target.param(randn(7, 3, seed=k).bfloat16(), dtype) for k, dtype in enumerate(dtypes)]
    reference = yardstick("Adam", params, lr=0.1, eps=0.1)
    optimizer = target.optimizer(
        "Adam", params, lr=0.1, eps=0.1, max_grad_norm=1.0, master_weights=True
    )
    optimizer.add_param_group({"params": [], "lr": 5.0})
    run(optimizer, 1)
    set_grads(reference, 0)
    norm = torch.nn.utils.clip_grad_norm_(params_of(reference), 1.0)
    reference.step()
    assert_close(optimizer.grad_norm, norm)
    for actual, expected in zip(optimizer.get_master_weights(), params_of(reference), strict=True):
        assert_close(actual, expected)


def test_fp32_gradients_on_bf16_parameters_are_not_rounded(target):
    p = target.param(torch.zeros(1100), torch.bfloat16)
    p.grad_dtype = torch.float32
    optimizer = sgd_step(target, [p], [target.tensor(randn(1100))], master_weights=True)
    assert torch.equal(optimizer.get_master_weights()[0], -0.5 * p.grad)


def test_a_gradient_that_is_another_parameter_is_read_before_it_changes(target):
    a, b = target.param(torch.full((5000,), 1.0)), target.param(torch.full((5000,), 4.0))
    optimizer = sgd_step(target, [a, b], [torch.zeros_like(a), torch.zeros_like(b)])
    a.grad, b.grad = b.data, a.data
    optimizer.step()
    assert (a == -1).all()
    assert (b == 3.5).all()


def _replace_data(optimizer, p):
    p.data = p.data * 2


def _transpose_memory(optimizer, p):
    p.data = p.data.T.contiguous().T


def _clear_state(optimizer, p):
    optimizer.state.clear()


def _replace_moment(optimizer, p):
    optimizer.state[p]["exp_avg"] = optimizer.state[p]["exp_avg"] * 3


def _offload_moment(optimizer, p):
    moment = optimizer.state[p]["exp_avg"]
    moment.data = moment.data.cpu() + 1


def _replace_count(optimizer, p):
    optimizer.state[p]["step"] = torch.tensor(40.0)


def _replace_entry(optimizer, p):
    optimizer.state[p] = {key: value * 2 for key, value in optimizer.state[p].items()}


def _prune(optimizer, p):
    p.grad, p.data = None, p.data[:3].clone()
    optimizer.state[p].update(
        {k: v[:3].clone() for k, v in optimizer.state[p].items() if k != "step"}
    )


def _swap_parameter(optimizer, p):
    optimizer.param_groups[0]["params"][0] = torch.nn.Parameter(p.detach() + 1)


@pytest.mark.parametrize(
    "change",
    [
        _replace_data,
        _transpose_memory,
        _clear_state,
        _replace_moment,
        _offload_moment,
        _replace_count,
        _replace_entry,
        _prune,
        _swap_parameter,
    ],
)
def test_whatever_moves_between_steps_is_followed(target, change):
    params = [target.param(randn(6, 5)), target.param(randn(4))]
    optimizers = target.optimizer("Adam", params, lr=0.1), yardstick("Adam", params, lr=0.1)
    for optimizer in optimizers:
        run(optimizer, 2)
        change(optimizer, params_of(optimizer)[0])
        run(optimizer, 2, first=2)
    assert_params_close(*optimizers)


def test_backward_through_a_graph_from_before_the_step_raises(target):
    p, idle = target.param([1.0, 2.0]), target.param([3.0])
    loss, idle_loss = (p * p).sum(), (idle * idle).sum()
    sgd_step(target, [p, idle], [torch.ones_like(p), None])
    idle_loss.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_no_gradient_is_kept_alive(target):
    p = target.param(randn(8))
    optimizer = run(target.optimizer("Adam", [p], max_grad_norm=1.0), 2)
    grad = weakref.ref(p.grad)
    optimizer.zero_grad()
    gc.collect()
    assert grad() is None


@st.composite
def layouts(draw, shape):
    """A function that puts values into a buffer, with some order, gaps and offset."""
    order = draw(st.permutations(range(len(shape))))
    gap, offset = draw(st.sampled_from([1, 1, 1, 2])), draw(st.integers(0, 5))

    def place(values):
        base = values.new_zeros(values.numel() * gap + offset)[offset::gap]
        inverse = [order.index(dim) for dim in range(len(shape))]
        return base.view([shape[dim] for dim in order]).permute(inverse).copy_(values)

    return place


@st.composite
def tensors(draw):
    shape = draw(
        st.lists(st.sampled_from([0, 1, 2, 3, 7, 32, 33]), max_size=3).filter(
            lambda s: np.prod(s) < 5000
        )
    )
    return shape, draw(layouts(shape)), [draw(st.none() | layouts(shape)) for _ in range(3)]


def test_any_shapes_strides_offsets_and_missing_gradients(target):
    @settings(max_examples=100)
    @given(
        st.lists(tensors(), min_size=1, max_size=4),
        st.sampled_from(["fp32", "fp64", "bf16-master"]),
    )
    def check(drawn, format):
        dtype, options = FORMATS[format]
        params = [
            place(target.tensor(randn(*shape).bfloat16(), dtype)) for shape, place, _ in drawn
        ]
        optimizer = target.optimizer("AdamW", params, lr=0.1, **options)
        reference = yardstick("AdamW", params, lr=0.1)
        for step in range(3):
            set_grads(optimizer, step)
            for p, q, (_, _, places) in zip(params, params_of(reference), drawn, strict=True):
                q.grad = p.grad.to("cpu", torch.float64, copy=True) if places[step] else None
                p.grad = places[step](p.grad) if places[step] else None
            optimizer.step()
            reference.step()
        for actual, expected in zip(
            optimizer.get_master_weights(), params_of(reference), strict=True
        ):
            assert_close(actual, expected)

    check()


@each_format("fp32", "fp64", "bf16-8bit")
def test_host_weights_at_any_byte_are_updated_without_a_copy(dtype, options, monkeypatch):
    """As transformers maps them from a safetensors file whose header is not padded."""
    aligned = CPU.param(randn(9, 32), dtype)
    mapped = torch.frombuffer(bytearray(b"x" + raw(aligned)), dtype=dtype, offset=1).view(9, 32)
    ours, reference = (run(CPU.optimizer("Adam", [p], **options), 1) for p in (mapped, aligned))
    monkeypatch.setattr("gpuopt.arrays.assign", None)
    assert snapshot(run(ours, 1)) == snapshot(run(reference, 1))


@each_format("fp32", "bf16-8bit", "fp16-master")
def test_parameters_that_are_alike_share_one_close_look(dtype, options, monkeypatch):
    def make(target):
        params = [CPU.param(randn(2, 32, seed=k), dtype) for k in range(20)]
        return target.optimizer("NAdam", params, **options)

    def layout(optimizer):
        entries = optimizer.state.values()
        return [[(key, x.dtype, x.shape) for key, x in entry.items()] for entry in entries]

    expected, first, second = layout(run(make(NUMPY), 1)), make(CPU), make(CPU)
    monkeypatch.setattr("gpuopt.dispatch.planning.Admitted", None)
    second.load_state_dict(run(first, 1).state_dict())
    assert layout(first) == layout(run(second, 1)) == expected
    assert len({x.data_ptr() for entry in first.state.values() for x in entry.values()}) == sum(
        map(len, expected)
    )
