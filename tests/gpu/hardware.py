"""CUDA's features. Without a GPU they run eagerly, which rehearses the tests that use them."""

import contextlib

import torch

from tests.support.targets import HAS_GPU


def warm_up(work):
    """On a side stream, as torch asks before the capture of a backward pass."""
    if not HAS_GPU:
        return work()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        work()
    torch.cuda.synchronize()


def captured(work):
    """Returns what replays `work`, which has not run yet."""
    if not HAS_GPU:
        return work
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        work()
    return graph.replay


def compiled_with_graph_trees(work):
    torch.compiler.reset()
    if HAS_GPU:
        return torch.compile(work, mode="reduce-overhead")
    return torch.compile(work, backend="aot_eager")


@contextlib.contextmanager
def waiting_is_an_error():
    with contextlib.ExitStack() as stack:
        if HAS_GPU:
            torch.cuda.set_sync_debug_mode("error")
            stack.callback(torch.cuda.set_sync_debug_mode, "default")
        yield
