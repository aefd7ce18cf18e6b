"""CUDA's features, for a real GPU and for the mock alike."""

import contextlib

import cupy
import torch

# Keeps a real GPU's stream behind the host. The mock's streams always are.
BUSY_CYCLES = 200_000_000
LAST_GPU = torch.cuda.device_count() - 1


def warm_up(work):
    """On a side stream, as torch asks before the capture of a backward pass."""
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        work()
    torch.cuda.synchronize()


def captured(work):
    """Returns what replays `work`, which has not run yet."""
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        work()
    return graph.replay


def captured_by_cupy(work):
    """The same, on CuPy's current stream, which must not be the default one."""
    stream = cupy.cuda.get_current_stream()
    stream.begin_capture()
    try:
        work()
    finally:
        graph = stream.end_capture()
    return graph.launch


@contextlib.contextmanager
def waiting_is_an_error():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
