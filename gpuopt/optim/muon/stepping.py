"""Muon's part of a step: its waves, their workspace, and the iteration between emit and absorb."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpuopt import arrays, rules
from gpuopt.arrays import CPU, Device
from gpuopt.arrays.torch import GPU_KIND
from gpuopt.dispatch.request import Request, Wave
from gpuopt.errors import Naming
from gpuopt.optim.distributed import check_ranks_agree
from gpuopt.optim.groups import given_name
from gpuopt.optim.muon import iteration, padding, shards, waves
from gpuopt.optim.muon.exchange import Exchange
from gpuopt.optim.muon.grouping import PATH_ATTRIBUTE
from gpuopt.optim.muon.matrices import Stack, stacks_of
from gpuopt.spec import table

# The elements of one wave: few enough for the CPU's caches, and enough to fill a GPU.
CPU_WAVE, GPU_WAVE = 1 << 22, 1 << 25
_ALIGNMENT = 256


class _Venue(NamedTuple):
    """Only matrices of one venue share a wave."""

    device: Device
    torch_device: torch.device
    arithmetic: torch.dtype
    # If they need an exchange: the process groups, if any, over which they are cut.
    groups: tuple[Any, ...] | None

    @property
    def limit(self) -> int:
        return CPU_WAVE if self.device == CPU else GPU_WAVE


class _Layout:
    """One wave's matrices and their parts of the workspace."""

    def __init__(self, venue: _Venue, owned: list[list[Stack]], idle: Collection[int]) -> None:
        """The parameters at the positions `idle` have no gradient on this rank."""
        self.venue = venue
        me = shards.own_rank(venue.groups or ())
        batches, parts_at = waves.batches_of(owned[me])
        self._batches = [batch for batch in batches if not padding.padded(batch[0])]
        self._padded = padding.padded_batches(batches, venue.limit // 16)
        self._exchange = None if venue.groups is None else Exchange(venue.groups, owned, parts_at)
        self._owned = sum(stack.size for stack in owned[me])
        pieces, self._held = [], 0
        self._gaps: list[slice] = []
        for stack in (stack for stacks in owned for stack in stacks):
            first, size = stack.first * stack.weight_size_on(me), stack.size_on(me)
            if stack.position in idle:
                self._gaps.append(slice(self._held, self._held + size))
            elif size:
                pieces.append(table.PIECE.pack(stack.position, first, size, self._held))
            self._held += size
        self._pieces = b"".join(pieces)

    def regions(self) -> dict[Device, list[tuple[int, torch.dtype]]]:
        """The size and dtype of each part of a device's workspace."""
        wide = self.venue.arithmetic
        narrow = iteration.dtype_for(self.venue.torch_device, wide)
        padded = [(batch.recipe, batch.size) for batch in self._padded]
        sizes = [(recipe, span.stop - span.start) for recipe, span in self._batches] + padded
        counts = [(r, size // (r.rows * r.columns)) for r, size in sizes]
        spare = [count * iteration.spare_elements(r, narrow) for r, count in counts]
        own = [
            (self._owned, wide),
            (self._owned, narrow),
            (max([iteration.REHEARSAL_ELEMENTS, *spare]), narrow),
            (max((count * (r.rows + 1) for r, count in counts), default=0), wide),
            *((max((size for _, size in padded), default=0), dtype) for dtype in (wide, narrow)),
        ]
        in_transit = self._exchange.sizes if self._exchange else []
        regions = {self.venue.device: own + [(size, wide) for size in in_transit]}
        meetings = self._exchange.meeting_devices if self._exchange else set()
        for elsewhere in meetings - {None, self.venue.torch_device.type}:  # Offloaded weights.
            device = Device(GPU_KIND, torch.cuda.current_device()) if elsewhere == "cuda" else CPU
            regions[device] = [(max(in_transit), wide)] * 2
        return regions

    def in_workspace(self, regions: Sequence[Tensor], staging: Sequence[Tensor] = ()) -> Wave:
        directions, results, spare, norms, padded_in, padded_out, *in_transit = regions
        exchange = self._exchange
        emitted = in_transit[0] if exchange else directions

        def transform() -> None:
            for gap in self._gaps:
                emitted[gap].zero_()
            if exchange:
                exchange.gather(in_transit, directions, staging)
            for recipe, span in self._batches:
                iteration.iterate(recipe, directions[span], results[span], spare, norms)
            for batch in self._padded:
                batch.iterate(directions, results, (padded_in, padded_out), spare, norms)
            if exchange:
                exchange.scatter(results, in_transit, staging)

        absorbed = emitted if exchange else results
        return Wave(self.venue.device, self._pieces, emitted, absorbed, transform)


def _padded_bytes(regions: Sequence[tuple[int, torch.dtype]]) -> list[int]:
    return [-(-size * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT for size, dtype in regions]


def _carve(workspace: Tensor, regions: Sequence[tuple[int, torch.dtype]]) -> list[Tensor]:
    sizes = _padded_bytes(regions)
    parts = workspace[: sum(sizes)].split(sizes)
    return [part.view(dtype)[:size] for part, (size, dtype) in zip(parts, regions, strict=True)]


def _is_capturing(device: Device) -> bool:
    return device != CPU and arrays.named("torch").is_capturing(device)


def _fingerprint(request: Request) -> list[Any]:
    """All that the waves depend on."""
    of_rules = [
        isinstance(rule := group.rule, rules.Muon)
        and (
            rule.triples,
            rule.eps,
            rule.adjust_lr_fn,
            rule.matrices,
            group.state_dtype,
            rule.split,
            rule.transposed,
        )
        for group in request.groups
    ]
    found: list[Any] = [of_rules, request.group_of]
    for param, grad, group in zip(request.params, request.grads, request.group_of, strict=True):
        if of_rules[group]:
            local = getattr(param, "_local_tensor", param)
            spread = local is not param and (param._spec, param.requires_grad)
            found.append(
                (local.shape, local.stride(), local.dtype, local.device, grad is None, spread)
            )
    return found


class Workspaces:
    def __init__(self) -> None:
        self._on_host = torch.empty(0, dtype=torch.uint8, device="cpu")

    def on(self, device: Device, size: int) -> Tensor:
        """A GPU's returns to torch's allocator, for activations. Fresh host pages are slow."""
        library = arrays.named("torch")
        if device != CPU:
            if _is_capturing(device):
                library.check_capture_is_own("Muon, whose products allocate memory")
            workspace: Tensor = library.empty((size,), "uint8", device)
            return workspace
        if len(self._on_host) < size:  # `zeros` asks for huge pages.
            self._on_host = library.zeros((size,), "uint8", device)
        return self._on_host


class MatrixStepper:
    """Keeps the waves between steps."""

    def __init__(self, workspaces: Workspaces) -> None:
        self._workspaces = workspaces
        self._fingerprint: list[Any] = []
        self._waves: list[_Layout] = []
        self._agreed: dict[_Venue, list[Any]] = {}

    def waves_of(self, request: Request) -> list[Wave]:
        if (fingerprint := _fingerprint(request)) != self._fingerprint:
            self._waves, self._fingerprint = self._plan(request), fingerprint
        regions = [wave.regions() for wave in self._waves]
        needed: dict[Device, int] = {}
        for by_device in regions:
            for device, own in by_device.items():
                needed[device] = max(needed.get(device, 0), sum(_padded_bytes(own)))
        workspaces = {device: self._workspaces.on(device, size) for device, size in needed.items()}
        planned, rehearsed = [], set()
        for wave, by_device in zip(self._waves, regions, strict=True):
            carved = [_carve(workspaces[device], own) for device, own in by_device.items()]
            _, _, spare, *_ = carved[0]
            if wave.venue not in rehearsed and not _is_capturing(wave.venue.device):
                iteration.rehearse(spare)
            rehearsed.add(wave.venue)
            planned.append(wave.in_workspace(*carved))
        return planned

    def _check_agreement(self, venue: _Venue, stacks: list[Stack], request: Request) -> None:
        names = [
            given_name(request.name_of(k)) or getattr(request.params[k], PATH_ATTRIBUTE, "")
            for k in (stack.position for stack in stacks)
        ]
        matrices = [
            (name, stack.first, stack.length, [recipe[:2] for recipe in stack.recipes])
            for name, stack in zip(names, stacks, strict=True)
        ]
        if self._agreed.get(venue) != matrices:
            for group in venue.groups or ():
                check_ranks_agree(
                    group, matrices, venue.torch_device, "Muon different sharded matrices"
                )
            self._agreed[venue] = matrices

    def _plan(self, request: Request) -> list[_Layout]:
        idle = {k for k, grad in enumerate(request.grads) if grad is None}
        positions = [
            k
            for k, (param, group) in enumerate(zip(request.params, request.group_of, strict=True))
            if request.groups[group].rule.formula.emits
            # The other ranks may have a gradient for it, and would wait for this one's shard.
            and (k not in idle or (hasattr(param, "_local_tensor") and param.requires_grad))
        ]
        by_venue: dict[_Venue, list[Stack]] = {}
        for position, _, param in request.parameters(positions):
            arithmetic = torch.promote_types(param.local.dtype, torch.float32)
            venue = _Venue(param.view.device, param.local.device, arithmetic, None)
            with Naming(param.name):
                stacks = stacks_of(position, param, venue.limit)
            for stack in stacks:
                groups = stack.scattering.cut.groups if stack.scattering else None
                if groups or position not in idle:
                    by_venue.setdefault(venue._replace(groups=groups), []).append(stack)
        planned = []
        for venue, stacks in by_venue.items():
            if venue.groups:
                self._check_agreement(venue, stacks, request)
            ranks = len(shards.ranks_of(venue.groups or ()))
            planned += [
                _Layout(venue, owned, idle) for owned in waves.deal(stacks, ranks, venue.limit)
            ]
        return planned
