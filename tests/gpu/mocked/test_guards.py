"""Takes out each guard of the GPU path, and sees the test that stands behind it fail.

tests/backends/test_first_use.py does the same for the check against NumPy.
"""

import contextlib
import types

import cupy
import pytest
import torch

from gpuopt import arrays, backends
from gpuopt.arrays import dlpack
from gpuopt.backends import gpu
from gpuopt.dispatch import captures
from gpuopt.optim import graphs
from gpuopt.optimizer import loading
from tests.gpu import test_cupy_graphs as with_cupy
from tests.gpu import test_graphs as with_torch
from tests.gpu import test_on_gpu as streams
from tests.gpu.mocked import test_two_gpus as two_gpus
from tests.gpu.mocked import test_waits as waits


def do_nothing(*arguments, **keywords):
    pass


@pytest.fixture
def fails_without(monkeypatch):
    def check(owner, name, broken, test, *arguments, error=AssertionError):
        test(*arguments)
        monkeypatch.setattr(owner, name, broken)
        with pytest.raises(error):
            test(*arguments)

    yield check
    for number in range(2):  # Work on freed memory must not reach into the next test.
        with contextlib.suppress(RuntimeError):
            torch.cuda.synchronize(number)


@pytest.fixture
def cupy_stream():
    cupy.get_default_memory_pool().free_all_blocks()
    with cupy.cuda.Stream(non_blocking=True):
        yield


def test_the_current_stream(fails_without, gpu_target):
    test = streams.test_a_step_runs_on_the_current_stream_of_the_tensors_device
    fails_without(arrays.named("torch"), "stream", lambda _: 0, test, gpu_target)


@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_the_waits_around_a_step_on_cupys_stream(fails_without, library):
    test = streams.test_gradients_of_another_library_keep_their_stream_order
    fails_without(arrays.named(library), "wait", do_nothing, test, "cupy")


@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_the_waits_around_a_step_on_torchs_stream(fails_without, library):
    test = streams.test_cupy_gradients_of_tensors_keep_their_stream_order
    fails_without(arrays.named(library), "wait", do_nothing, test)


def test_the_wait_for_a_foreign_arrays_producer(fails_without):
    test = streams.test_foreign_arrays_keep_their_producers_stream_order
    fails_without(dlpack, "finish_work_on", do_nothing, test, torch.float32)


@pytest.mark.parametrize("dropped", [0, 1], ids=["before the copy", "after it"])
def test_the_events_between_two_gpus(fails_without, dropped):
    wait_event, calls = cupy.cuda.Stream.wait_event, []

    def every_other(stream, event):
        calls.append(event)
        if (len(calls) - 1) % 2 != dropped:
            wait_event(stream, event)

    test = two_gpus.test_a_copy_between_gpus_keeps_the_order_of_both_streams
    with two_gpus.on_side_streams():
        fails_without(cupy.cuda.Stream, "wait_event", every_other, test, None, 1)


def test_the_wait_that_ends_a_load(fails_without, gpu_target):
    test = waits.test_a_load_has_ended_when_it_returns
    fails_without(arrays.named("torch"), "wait", do_nothing, test, gpu_target)


def test_the_device_guard(fails_without, gpu_target, monkeypatch):
    backend = backends.named(gpu_target.backend)
    monkeypatch.setattr(backend, "_launchers", dict(backend._launchers))
    test = streams.test_a_step_runs_on_the_current_stream_of_the_tensors_device
    no_guard = contextlib.nullcontext
    fails_without(arrays.named("torch"), "on", no_guard, test, gpu_target, error=RuntimeError)


def test_the_refusal_of_a_capture_on_another_gpu(fails_without, gpu_target):
    test, missed = two_gpus.test_a_capture_on_another_gpu_is_refused, pytest.fail.Exception
    library = arrays.named("torch")
    fails_without(library, "is_capturing", lambda _: False, test, gpu_target, error=missed)


@pytest.mark.parametrize("change", [with_torch.drop_the_state, with_torch.move_the_weights])
def test_the_tensors_that_a_graph_keeps(fails_without, gpu_target, change):
    test = with_torch.test_a_stale_replay_writes_nothing_else
    fails_without(captures, "_arrays_of", lambda *_: [], test, gpu_target, change)


@pytest.mark.parametrize("case", with_cupy.STAGED)
def test_the_staged_copies_that_a_graph_keeps(fails_without, cupy_stream, case):
    test = with_cupy.test_staged_copies_stay_alive
    arrays_of = captures._arrays_of

    def without_staged(step):
        plan = step.plan._replace(admitted={})
        return arrays_of(types.SimpleNamespace(request=step.request, plan=plan))

    fails_without(captures, "_arrays_of", without_staged, test, case)


def test_the_gradients_that_a_graph_keeps(fails_without, cupy_stream):
    test = with_cupy.test_a_gradient_that_the_graph_computes_stays_alive
    fails_without(arrays.named("cupy"), "graphs_own_temporaries", True, test)


def test_the_tables_that_a_graph_keeps(fails_without, cupy_stream):
    test = with_cupy.test_a_graph_keeps_its_tables_through_later_steps
    fails_without(gpu.GpuEngine, "hand_over_memory", do_nothing, test, error=Exception)


def test_the_pinned_buffer_that_a_graph_keeps(fails_without, cupy_stream):
    library = arrays.named("cupy")
    upload, test = library.upload, with_cupy.test_a_graph_keeps_its_tables_through_later_steps
    fails_without(library, "upload", lambda *a: (upload(*a)[0], None), test, error=Exception)


def test_the_load_into_a_graphs_tensors(fails_without, gpu_target):
    test = with_torch.test_a_replay_after_a_load_resumes
    fails_without(graphs, "load_in_place", do_nothing, test, gpu_target, torch.float32, {})


def test_the_load_into_a_graphs_arrays(fails_without, cupy_stream):
    fails_without(loading, "move_into", do_nothing, with_cupy.test_a_replay_after_a_load_resumes)
