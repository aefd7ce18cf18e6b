"""diffusers' EMAModel. See docs/ema.md."""

import dataclasses
import operator
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, Self, TypeVar, cast

import torch
from torch import Tensor

from gpuopt import rules
from gpuopt.dispatch.dispatcher import Dispatcher
from gpuopt.dispatch.request import Request
from gpuopt.optim.ema import graphs, shadows
from gpuopt.optim.ema.schedule import Count, Schedule, checked_integer
from gpuopt.options import Options
from gpuopt.state.parameter import Group

# With the shadow `e` as its parameter and the weight `w` as its gradient: e -= lr * (e - w).
# Decoupled decay would round `1 - lr` to float32, which biases a slow average.
_PULL = rules.SGD(weight_decay=1.0, maximize=True)
_SETTINGS = [field.name for field in dataclasses.fields(Schedule)]
_SHADOW_DTYPES = (torch.float32, torch.float64, torch.bfloat16)

_T = TypeVar("_T")


class _Setting(Generic[_T]):
    """A field of the schedule, as an attribute that is checked when it is set."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, ema: "EMA | None", owner: type) -> _T:
        return cast(_T, self if ema is None else getattr(ema._schedule, self._name))

    def __set__(self, ema: "EMA", value: _T) -> None:
        ema._schedule = ema._schedule_with({self._name: value})


class EMA:
    """An exponential moving average of weights, as diffusers.training_utils.EMAModel."""

    decay = _Setting[float]()
    min_decay = _Setting[float]()
    update_after_step = _Setting[int]()
    use_ema_warmup = _Setting[bool]()
    inv_gamma = _Setting[float]()
    power = _Setting[float]()

    def __init__(
        self,
        parameters: Iterable[Tensor],
        decay: float = 0.9999,
        min_decay: float = 0.0,
        update_after_step: int = 0,
        use_ema_warmup: bool = False,
        inv_gamma: float = 1.0,
        power: float = 2 / 3,
        foreach: bool = False,
        model_cls: Any = None,
        model_config: Mapping[str, Any] | None = None,
        *,
        backend: str = "auto",
        seed: int = 0,
    ) -> None:
        self._schedule = Schedule(
            decay, min_decay, update_after_step, use_ema_warmup, inv_gamma, power
        )
        self._options = Options(backend=backend, seed=seed)
        self.shadow_params = list(map(shadows.shadow_of, shadows.checked(parameters)))
        self.temp_stored_params: list[Tensor] | None = None
        self.foreach, self.model_cls, self.model_config = foreach, model_cls, model_config
        self._last_decay: float | None = None
        self._start_afresh(0)

    def _start_afresh(self, steps: int) -> None:
        self._dispatcher = Dispatcher()
        self._count = Count(steps)
        self._pairing: shadows.Pairing | None = None
        self._graphs = graphs.Graphs()
        self._offloads: list[torch.cuda.Event] = []  # Copies to the host that may not have ended.

    def __getstate__(self) -> dict[str, Any]:
        self._finish_offload()
        left_out = ("_dispatcher", "_count", "_pairing", "_graphs", "_offloads")
        kept = {key: value for key, value in vars(self).items() if key not in left_out}
        return kept | {"_count": self.optimization_step, "_last_decay": self.cur_decay_value}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_afresh(state["_count"])

    @property
    def backend(self) -> str | None:
        """The backend that ran the last step."""
        return self._dispatcher.backend_name

    @property
    def optimization_step(self) -> int:
        """The steps taken. After a capture, reading it waits for the GPU."""
        return self._count.read()

    @optimization_step.setter
    def optimization_step(self, steps: int) -> None:
        self._count.write(_checked_steps(steps))

    @property
    def cur_decay_value(self) -> float | None:
        """The last step's decay. After a capture, reading it waits for the GPU."""
        if self._count.on_host is None:
            return self.get_decay(self.optimization_step)
        return self._last_decay

    def get_decay(self, optimization_step: int) -> float:
        return self._schedule.decay_at(optimization_step)

    def _schedule_with(self, changes: Mapping[str, Any]) -> Schedule:
        schedule = dataclasses.replace(self._schedule, **changes)
        for name in changes:
            if getattr(schedule, name) != getattr(self._schedule, name):
                self._graphs.check_none_would_miss(f"a new {name}")
        return schedule

    # Compiled code calls this as it is, so it gives the eager result and has nothing to recompile.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, parameters: Iterable[Tensor]) -> None:
        """Moves each shadow toward its parameter, or copies one that needs no gradient."""
        params, count = shadows.listed(parameters), self._count
        capturing = graphs.is_capturing()
        pairing = self._paired_with(params, capturing)
        steps: int | Tensor
        decay: float | Tensor
        if capturing or count.on_host is None:
            self._check_decay_is_ours()
            steps = count.on_devices[0][0] + 1
            decay = self._schedule.decay_on_device(steps)
        else:  # The rate is then an argument of a kernel, and costs no launch.
            steps = count.on_host + 1
            decay = float(self.get_decay(steps))

        def finish(_: object) -> None:
            for batch in pairing.frozen:
                batch.copy_from(params)
            count.write(steps)
            if isinstance(decay, float):
                self._last_decay = decay
            if capturing:
                self._graphs.keep([*params, *pairing.shadows, *count.on_devices])

        request = Request(
            groups=[Group(_PULL, 1 - decay)],
            group_of=pairing.group_of,
            params=pairing.shadows,
            grads=pairing.averaged(params),
            states=count.entries,
            name_of="shadow_params[{}]".format,
            entry_of=count.entries.__getitem__,
            after_write=finish,
        )
        try:
            self._dispatcher.step(request, self._options)
        except (TypeError, ValueError, RuntimeError):
            shadows.check_step(params, pairing.shadows)  # Its errors do not speak of gradients.
            raise

    def _paired_with(self, params: list[Tensor], capturing: bool) -> shadows.Pairing:
        pairing = self._pairing
        if pairing is None or not pairing.fits(params, self.shadow_params):
            pairing = shadows.Pairing(params, self.shadow_params)
            self._finish_offload()
        if capturing:
            graphs.check_capturable([*params, *pairing.shadows])
        if pairing is not self._pairing and pairing.devices != self._count.devices:
            if capturing:
                raise RuntimeError("Capturing an EMA needs its count: run one step before")
            self._count.move(pairing.devices)
        self._pairing = pairing
        return pairing

    def _check_decay_is_ours(self) -> None:
        if getattr(self.get_decay, "__func__", None) is not EMA.get_decay:
            raise RuntimeError("A CUDA graph cannot follow an overridden get_decay")

    def copy_to(self, parameters: Iterable[Tensor]) -> None:
        """Writes the averages into `parameters`, rounded to nearest."""
        self._finish_offload()
        shadows.write_into(shadows.listed(parameters), self.shadow_params)

    def store(self, parameters: Iterable[Tensor]) -> None:
        """Keeps a copy of `parameters` on the host, for `restore`."""
        self.temp_stored_params = [
            shadows.remade(param, lambda part: part.detach().to("cpu", copy=True))
            for param in shadows.checked(parameters)
        ]

    def restore(self, parameters: Iterable[Tensor]) -> None:
        """Writes back what `store` kept, and frees it."""
        if self.temp_stored_params is None:
            raise RuntimeError("restore() needs a store() before it")
        shadows.write_into(shadows.listed(parameters), self.temp_stored_params)
        self.temp_stored_params = None

    def to(
        self,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        non_blocking: bool = False,
    ) -> None:
        """Moves the shadows, and casts those of floating point."""
        if dtype is not None and dtype not in _SHADOW_DTYPES:
            raise ValueError(f"dtype must be float32, float64 or bfloat16 for an EMA, not {dtype}")
        place = None if device is None else torch.device(device)
        if place and place.type not in ("cpu", "cuda"):
            raise ValueError(f"device must be the CPU or a CUDA or ROCm GPU, not {place}")
        if place and place.type == "cuda" and dtype is None:
            for offload in self._offloads:  # The way back needs no wait on the host.
                torch.cuda.current_stream(place).wait_event(offload)
        else:
            self._finish_offload()
        sources = {shadows.local(shadow).device for shadow in self.shadow_params}
        self._replace_shadows(
            "to()",
            lambda part: part.to(place, dtype if part.is_floating_point() else None, non_blocking),
        )
        is_offload = non_blocking and place and place.type == "cpu"
        gpus = [source for source in sources if is_offload and source.type == "cuda"]
        self._offloads = [torch.cuda.current_stream(gpu).record_event() for gpu in gpus]

    def pin_memory(self) -> None:
        """Moves the shadows to pinned memory on the host, from wherever they are."""
        self._finish_offload()
        self._replace_shadows("pin_memory()", lambda part: part.cpu().pin_memory())

    def _replace_shadows(self, call: str, change: Callable[[Tensor], Tensor]) -> None:
        changed = [shadows.remade(shadow, change) for shadow in self.shadow_params]
        if any(map(operator.is_not, changed, self.shadow_params)):
            self._graphs.check_none_would_miss(f"the new shadows that {call} makes")
            self.shadow_params, self._pairing = changed, None

    def _finish_offload(self) -> None:
        while self._offloads:
            self._offloads.pop().synchronize()

    def state_dict(self) -> dict[str, Any]:
        """As a module's, it holds the tensors themselves and no copies."""
        self._finish_offload()
        return vars(self._schedule) | {
            "optimization_step": self.optimization_step,
            "shadow_params": list(self.shadow_params),
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Copies our checkpoint or diffusers', or changes nothing. What it lacks stays as it is."""
        schedule = self._schedule_with({k: state_dict[k] for k in _SETTINGS if k in state_dict})
        steps = _checked_steps(state_dict.get("optimization_step", self.optimization_step))
        if (saved := state_dict.get("shadow_params")) is not None:
            if not isinstance(saved, list | tuple):
                raise TypeError(f"shadow_params must be a list, not a {type(saved).__name__}")
            copies = shadows.loaded(saved, self.shadow_params)
            if self._graphs:
                shadows.write_into(self.shadow_params, copies)
            else:
                self.shadow_params, self._pairing = copies, None
        self._schedule, self.optimization_step = schedule, steps

    def save_pretrained(self, path: str | os.PathLike[str]) -> None:
        """Saves a `model_cls` that has the averages for weights, and the schedule in its config."""
        for name in ("model_cls", "model_config"):
            if getattr(self, name) is None:
                raise ValueError(f"save_pretrained needs the EMA to have a {name}")
        # Scripts call this on one rank, where a gather would hang.
        if any(map(shadows.is_sharded, self.shadow_params)):
            raise ValueError(
                "save_pretrained cannot save DTensors: save state_dict() with "
                "torch.distributed.checkpoint"
            )
        model = self.model_cls.from_config(self.model_config)
        self.copy_to(model.parameters())
        model.register_to_config(**vars(self._schedule), optimization_step=self.optimization_step)
        model.save_pretrained(path)

    @classmethod
    def from_pretrained(
        cls,
        path: str | os.PathLike[str],
        model_cls: Any,
        foreach: bool = False,
        *,
        backend: str = "auto",
        seed: int = 0,
    ) -> Self:
        """Reads what `save_pretrained` wrote, here or in diffusers."""
        model = model_cls.from_pretrained(path)
        ema = cls(
            model.parameters(),
            foreach=foreach,
            model_cls=model_cls,
            model_config=model.config,
            backend=backend,
            seed=seed,
        )
        ema.load_state_dict(model_cls.load_config(path))
        return ema


def _checked_steps(steps: object) -> int:
    if (count := checked_integer("optimization_step", steps)) < 0:
        raise ValueError(f"optimization_step must not be negative, but is {count}")
    return count
