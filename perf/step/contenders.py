"""Things to time: an optimizer on its own parameters, or a loop that only moves the same bytes."""

import ctypes
import functools
import math
import os
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from perf.step.shapes import Shapes

Factory = Callable[[list[Tensor]], torch.optim.Optimizer]
_SPARSE_ROWS = 4096


@dataclass(frozen=True)
class Work:
    """Parameters, and how their gradients arrive."""

    shapes: Shapes
    dtype: torch.dtype = torch.float32
    misaligned: bool = False  # Weights and gradients are views at odd offsets.
    denormal: bool = False  # Moments have decayed under zero gradients.
    sparse: bool = False
    sharded: bool = False  # DTensors.


@functools.cache
def _noise(size: int, device: str, dtype: torch.dtype) -> Tensor:
    return torch.randn(size, device=device).mul_(0.02).to(dtype)


@functools.cache
def _one_rank_mesh(device: str) -> Any:
    from torch._C._distributed_c10d import HashStore
    from torch.distributed.device_mesh import init_device_mesh

    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=HashStore(), rank=0, world_size=1)
    return init_device_mesh(device, (1,))


class Contender:
    def __init__(
        self,
        work: Work,
        device: str,
        factory: Factory,
        call: Callable[[Any], Callable[[], object]] | None = None,
    ) -> None:
        """`call` makes what a user runs for one step from the optimizer. It defaults to `step`."""
        self.work, self.device = work, device
        self._noise = _noise(max(*map(math.prod, work.shapes), 1 << 20) + 4096, device, work.dtype)
        self._draws = 0
        self.params = [self._random(shape).requires_grad_() for shape in work.shapes]
        self.optimizer = factory(self.params)
        self._scheduler = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda step: 1 / (1 + 1e-3 * step)
        )
        self.run = call(self.optimizer) if call else self.optimizer.step

    def _random(self, shape: tuple[int, ...], like: Any = None) -> Tensor:
        self._draws += 1
        offset, size = int(self.work.misaligned), math.prod(shape)
        values = (
            self._noise[self._draws * 37 % 4093 :][: size + offset]
            .clone()[offset:]
            .view(shape)
            .detach()
        )
        if not self.work.sharded:
            return values
        from torch.distributed.tensor import DTensor, Shard

        if like is not None:  # FSDP2 gives a gradient its parameter's own spec.
            return DTensor(values, like._spec, requires_grad=False)
        return DTensor.from_local(values, _one_rank_mesh(self.device), [Shard(0)])

    def prepare(self) -> None:
        """Between steps, untimed: gradients arrive in new memory and the rate moves."""
        for p in self.params:
            if self.work.sparse:
                rows = torch.randint(len(p), (1, _SPARSE_ROWS), device=self.device)
                p.grad = torch.sparse_coo_tensor(
                    rows, self._random((_SPARSE_ROWS, p.shape[1])), p.shape, check_invariants=False
                )
            else:
                p.grad = self._random(tuple(p.shape), p)
        self._scheduler.step()
        for p, entry in self.optimizer.state.items() if self.work.denormal else ():
            p.grad = torch.zeros_like(p)
            entry["exp_avg"].fill_(1e-39)
            entry["exp_avg_sq"].fill_(1e-39)

    def arrays_moved(self) -> list[list[Tensor]]:
        """For each parameter: its gradient, then all that a step reads and writes."""
        states = (self.optimizer.state.get(p, {}) for p in self.params)
        return [
            [cast(Tensor, p.grad), p, *(x for x in entry.values() if x.dim())]
            for p, entry in zip(self.params, states, strict=True)
        ]


def bytes_moved(arrays_moved: Sequence[Sequence[Tensor]], grad_reads: int) -> int:
    """The least that a step on these arrays can move."""
    total = 0.0
    for grad, *written in arrays_moved:
        values = grad._values() if grad.is_sparse else grad
        total += (
            grad_reads * values.nbytes
            + 2 * sum(x.nbytes for x in written) * values.numel() / grad.numel()
        )
    return int(total)


@functools.cache
def _host_loop() -> Any:
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "move_bytes.so")
        flags = ["-O3", "-march=native", "-fopenmp", "-shared", "-fPIC"]
        subprocess.run(
            [
                os.environ.get("CXX", "c++"),
                *flags,
                Path(__file__).with_name("move_bytes.cpp"),
                "-o",
                library,
            ],
            check=True,
        )
        return ctypes.CDLL(str(library)).move_bytes


class ByteMover:
    """On the CPU, a loop over the very arrays of `ours`. On a GPU, a copy of as many bytes."""

    _PIECE_BYTES = 1 << 22

    def __init__(self, ours: Contender) -> None:
        self._ours = ours
        if ours.device == "cuda":
            self._buffers = torch.ones(
                2, bytes_moved(ours.arrays_moved(), 1) // 512 * 64, device="cuda"
            )

    def prepare(self) -> None:
        self._ours.prepare()
        if self._ours.device == "cpu":
            self._pieces = torch.tensor(
                [
                    [
                        min(self._PIECE_BYTES, arrays[0].nbytes - at) // 4,
                        *(x.data_ptr() + at for x in arrays),
                    ]
                    for arrays in self._ours.arrays_moved()
                    for at in range(0, arrays[0].nbytes, self._PIECE_BYTES)
                ]
            )

    def run(self) -> None:
        if self._ours.device == "cuda":
            self._buffers[0].copy_(self._buffers[1])
        else:
            count, columns = self._pieces.shape
            _host_loop()(
                ctypes.c_void_p(self._pieces.data_ptr()),
                ctypes.c_int64(count),
                columns - 2,
                0,
                torch.get_num_threads(),
            )
