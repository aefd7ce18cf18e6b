"""What a CUDA graph of an average's step needs beyond the dispatcher's part of it."""

import weakref
from dataclasses import dataclass

from torch import Tensor

from gpuopt import arrays
from gpuopt.optim.ema.shadows import local


def is_capturing() -> bool:
    """Whether the current stream is."""
    return arrays.named("torch").is_capturing(arrays.CPU)


def check_capturable(tensors: list[Tensor]) -> None:
    devices = {local(tensor).device for tensor in tensors}
    library = arrays.named("torch")
    is_on_one_gpu = len(devices) == 1 and local(tensors[0]).is_cuda
    if not (is_on_one_gpu and library.is_capturing(library.view(local(tensors[0])).device)):
        raise RuntimeError(
            "Capturing an EMA needs all its tensors on the graph's GPU, but they are on "
            f"{sorted(map(str, devices))}"
        )
    library.check_capture_is_own("an EMA, whose schedule takes temporary memory")


@dataclass(eq=False)
class _Memory:
    tensors: list[Tensor]


class Graphs:
    """True while a graph of the step may still be replayed."""

    def __init__(self) -> None:
        self._live: weakref.WeakSet[_Memory] = weakref.WeakSet()
        self._without_a_graph: list[_Memory] = []

    def __bool__(self) -> bool:
        return bool(self._live)

    def keep(self, tensors: list[Tensor]) -> None:
        """The graph holds only addresses, and the dispatcher never sees the frozen tensors."""
        self._live.add(memory := _Memory([local(tensor).detach() for tensor in tensors]))
        if not arrays.named("torch").give_to_graph(memory):
            self._without_a_graph.append(memory)

    def check_none_would_miss(self, what: str) -> None:
        if self:
            raise RuntimeError(f"A captured graph would miss {what}: delete the graph first")
