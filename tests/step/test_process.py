"""Threads, forks, instruction sets and memory on the CPU."""

import contextlib
import itertools
import signal
import sys
import textwrap

import pytest
import torch

from gpuopt.backends.cpu import CpuEngine
from gpuopt.backends.gpu import GpuEngine
from gpuopt.extension import native
from tests.support.cases import RULES, each_format
from tests.support.runs import params_of, python, randn, raw, run, snapshot
from tests.support.targets import CPU


def trained(name, arguments, dtype, options, shapes):
    params = [CPU.param(randn(*shape), dtype) for shape in shapes]
    optimizer = run(CPU.optimizer(name, params, max_grad_norm=1.0, **arguments, **options), 2)
    return snapshot(optimizer), raw(optimizer.grad_norm)


@each_format("fp32", "bf16-8bit")
def test_the_thread_count_changes_no_bit(dtype, options):
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 2, 7):
            torch.set_num_threads(count)
            results.append(trained("AdamW", {}, dtype, options, [(2000, 160), (7,), (70001,)]))
    finally:
        torch.set_num_threads(threads)
    assert results[0] == results[1] == results[2]


@each_format()
def test_the_instruction_set_changes_no_bit(dtype, options, monkeypatch):
    refused = ("centered", "amsgrad") if "state_dtype" in options else ()
    for name, arguments in RULES:
        too_narrow = name in ("Adamax", "Adadelta") and options.get("state_dtype") == "8bit"
        if not (too_narrow or any(flag in arguments for flag in refused)):
            results = []
            for isa in native.instruction_sets():
                monkeypatch.setenv("GPUOPT_CPU_ISA", isa)
                results.append(trained(name, arguments, dtype, options, [(9, 64), (77,)]))
            assert all(result == results[0] for result in results), (name, arguments)


def test_the_callers_denormal_mode_is_restored():
    trained("Adam", {}, torch.float32, {}, [(200_000,)])
    assert (torch.full((200_000,), 1e-38) * 0.01).all()


def script(source, **arguments):
    return python("-c", textwrap.dedent(source), timeout=120, **arguments)


def test_a_forked_child_steps_after_a_threaded_parent():
    script("""
        import os, signal, torch, gpuopt.optim
        torch.set_num_threads(2)
        p = torch.ones(4_000_000, requires_grad=True)
        p.grad = torch.ones_like(p)
        old = gpuopt.optim.Adam([p], lr=0.25)
        old.step()
        if (child := os.fork()) == 0:
            signal.alarm(30)
            old.step()
            gpuopt.optim.Adam([p], lr=0.25).step()
            os._exit(int(abs(p[-1].item() - 0.25) > 1e-5))
        assert os.waitpid(child, 0)[1] == 0
    """)


@pytest.mark.parametrize("threads", [1, 3])
def test_torchs_thread_count_is_followed(threads):
    script(f"""
        import os, numpy, torch, gpuopt.optim
        torch.set_num_threads({threads})
        p = torch.from_numpy(numpy.ones(1 << 20, "f"))
        p.grad = torch.from_numpy(numpy.ones(1 << 20, "f"))
        optimizer = gpuopt.optim.SGD([p])
        before = len(os.listdir("/proc/self/task"))
        optimizer.step()
        assert len(os.listdir("/proc/self/task")) - before == {threads - 1}
    """)


@pytest.mark.parametrize("backend", ["cpu", "numpy"])
def test_a_step_allocates_nothing_in_proportion_to_the_model(backend):
    script(f"""
        import pathlib, re, ml_dtypes, numpy, gpuopt

        def growth_in_kb(work):
            def read(key):
                status = pathlib.Path("/proc/self/status").read_text()
                return int(re.search(key + r":\\s+(\\d+)", status)[1])

            pathlib.Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
            before = read("VmRSS")
            work()
            return read("VmHWM") - before

        w, g = (numpy.ones((8192, 2048), ml_dtypes.bfloat16) for _ in range(2))
        options = dict(state_dtype="8bit", max_grad_norm=1.0, backend="{backend}")
        optimizer = gpuopt.Optimizer(gpuopt.rules.AdamW(), [w], **options)
        grown = growth_in_kb(lambda: optimizer.step([g]))
        assert growth_in_kb(w.copy) > 30_000, "a copy would not show"
        assert grown < 12_000, f"{{grown}} kB for 32,768 kB of weights"
    """)


def test_importing_gpuopt_loads_no_framework():
    script("""
        import sys, gpuopt, numpy
        gpuopt.Optimizer(gpuopt.rules.Adam(), [numpy.ones(3)]).step([numpy.ones(3)])
        assert not {"torch", "triton", "cupy", "jax", "ml_dtypes"} & set(sys.modules)
    """)


def test_without_the_extension_numpy_takes_over_with_a_warning():
    result = script("""
        import sys, importlib, numpy
        sys.modules["gpuopt._native"] = None
        import gpuopt
        w = numpy.ones(3)
        optimizer = gpuopt.Optimizer(gpuopt.rules.SGD(lr=0.5), [w])
        optimizer.step([numpy.ones(3)])
        assert optimizer.backend == "numpy" and (w == 0.5).all()
    """)
    assert "Using the slow NumPy backend" in result.stderr


@pytest.mark.parametrize("backend", ["triton", "cupy"])
def test_a_named_backend_that_cannot_run_says_why(backend):
    result = script(
        f"""
        import sys, numpy, gpuopt
        sys.modules["triton"] = None
        gpuopt.Optimizer(gpuopt.rules.SGD(), [numpy.ones(3)], backend="{backend}")
    """,
        check=False,
    )
    assert f"backend '{backend}' cannot run on numpy arrays on cpu" in result.stderr
    assert {"triton": "pip install", "cupy": "NVIDIA GPU"}[backend] in result.stderr


def test_a_child_forked_while_another_thread_steps_finds_whole_state():
    script("""
        import os, signal, threading, numpy, gpuopt
        w, g = numpy.zeros(1 << 22, "f"), numpy.ones(1 << 22, "f")
        optimizer, done = gpuopt.Optimizer(gpuopt.rules.SGD(1.0), w), threading.Event()

        def train():
            while not done.is_set():
                optimizer.step(g)

        (trainer := threading.Thread(target=train, daemon=True)).start()
        for _ in range(5):
            if (child := os.fork()) == 0:
                signal.alarm(20)
                optimizer.step(g)
                os._exit(int((w != -optimizer.state.entries[0]["step"]).any()))
            assert os.waitpid(child, 0)[1] == 0
        done.set()
        trainer.join()
    """)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["SIGINT", "SIGTERM"])
def test_a_signal_at_any_point_of_a_step_leaves_all_of_it_or_none(target, number):
    def interrupted_at(moment):
        """The run after a signal at that call or return, or None if the step ended before it."""
        params = [target.param(randn(3)), target.tensor(randn(4, 2))[:, 0]]  # One is staged.
        optimizer, events = run(target.optimizer("Adam", params), 1), itertools.count()
        version = params[0]._version

        def watch(frame, event, argument):
            if frame.f_code.co_name == "<genexpr>":  # Closing one swallows any exception.
                return
            if "gpuopt" in frame.f_globals.get("__name__", "") and next(events) == moment:
                signal.raise_signal(number)

        try:
            sys.setprofile(watch)
            optimizer._update()
        except KeyboardInterrupt:
            return snapshot(optimizer), params[0]._version - version
        finally:
            sys.setprofile(None)
        return None

    previous, outcomes = signal.signal(number, signal.default_int_handler), []
    try:
        for moment in itertools.count(0, 13):
            if (outcome := interrupted_at(moment)) is None:
                break
            outcomes += [outcome] * (outcome not in outcomes)
        assert signal.getsignal(number) is signal.default_int_handler
    finally:
        signal.signal(number, previous)
    assert [bumps for _, bumps in outcomes] == [0, 1]


def test_handlers_are_back_after_one_that_raises_on_a_timer():
    script("""
        import random, signal, numpy, gpuopt

        def expire(*_):
            raise TimeoutError

        signal.signal(signal.SIGALRM, expire)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        w, g = numpy.zeros(3), numpy.ones(3)
        optimizer = gpuopt.Optimizer(gpuopt.rules.SGD(1.0), w)
        optimizer.step(g)
        for _ in range(3000):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-4, 5e-4))
                for _ in range(100_000):
                    optimizer.step(g)
                raise AssertionError("the alarm was lost")
            except TimeoutError:
                pass
            assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
            assert signal.getsignal(signal.SIGALRM) is expire
            assert w[0] == -optimizer.state.entries[0]["step"]
    """)


def test_every_signal_of_one_step_is_handled_though_the_first_raises(monkeypatch):
    optimizer, handled, update = (
        run(CPU.optimizer("SGD", [CPU.param([0.0])]), 1),
        [],
        CpuEngine.run,
    )
    handlers = {
        signal.SIGINT: signal.default_int_handler,
        signal.SIGTERM: lambda *_: handled.append(1),
    }

    def interrupted_update(engine, stage):
        for number in handlers:
            signal.raise_signal(number)
        update(engine, stage)

    monkeypatch.setattr(CpuEngine, "run", interrupted_update)
    with contextlib.ExitStack() as stack:
        for number, handler in handlers.items():
            stack.callback(signal.signal, number, signal.signal(number, handler))
        with pytest.raises(KeyboardInterrupt):
            optimizer.step()
    assert handled == [1] and optimizer.state[params_of(optimizer)[0]]["step"] == 2


def test_an_interrupted_upload_is_not_taken_for_the_last_one(gpu_target, monkeypatch):
    p = gpu_target.param([1.0])
    p.grad, upload = torch.zeros_like(p), GpuEngine._upload
    optimizer = gpu_target.optimizer("SGD", [p], lr=1.0)
    optimizer.step()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(GpuEngine, "_upload", lambda *arguments: (upload(*arguments), 1 / 0))
        optimizer.param_groups[0]["weight_decay"] = 0.5
        optimizer.step()
    optimizer.param_groups[0]["weight_decay"] = 0
    optimizer.step()
    assert p.item() == 1


def test_a_native_handler_in_front_of_pythons_outlives_a_step():
    result = script("""
        import faulthandler, signal, numpy, gpuopt
        signal.signal(signal.SIGUSR1, lambda *_: print("python"))
        faulthandler.register(signal.SIGUSR1, chain=True)
        gpuopt.Optimizer(gpuopt.rules.SGD(), numpy.ones(3)).step(numpy.ones(3))
        signal.raise_signal(signal.SIGUSR1)
    """)
    assert "python" in result.stdout and "most recent call first" in result.stderr


def test_the_rules_with_sums_fit_a_small_stack():
    script = """
        import threading, torch, gpuopt.optim

        def step():
            for name in ("Lamb", "Adafactor", "Prodigy"):
                params = [torch.ones(shape) for shape in ((70, 90), (70, 16), (9, 3, 3))]
                for p in params:
                    p.grad = torch.ones_like(p)
                getattr(gpuopt.optim, name)(params).step()
            print("stepped")

        step()  # Imports take more.
        threading.stack_size(128 * 1024)
        threading.Thread(target=step).start()
    """
    assert python("-c", textwrap.dedent(script)).stdout.split() == ["stepped"] * 2
