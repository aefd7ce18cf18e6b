"""What the core needs from an array library."""

import abc
import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

from numpy.typing import NDArray

from gpuopt.spec.rule import Dims

Array: TypeAlias = Any
Shape: TypeAlias = tuple[int, ...]

# DLPack's device types.
HOST, CUDA, ROCM = 1, 2, 10


class Device(NamedTuple):
    kind: int
    number: int

    def __str__(self) -> str:
        return "cpu" if self.kind == HOST else f"cuda:{self.number}"


CPU = Device(HOST, 0)


class View(NamedTuple):
    """An array's memory. The address is 0 where the values do not lie there as they are."""

    address: int
    shape: Shape
    strides: Shape  # In bytes.
    dtype: str
    itemsize: int
    device: Device
    writable: bool = True

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def has_order(self, order: Shape) -> bool:
        """Whether the elements fill one run of memory, with `order[0]` the slowest dimension."""
        expected = self.itemsize
        for dim in reversed(order):
            if self.shape[dim] != 1 and self.strides[dim] != expected:
                return self.size == 0
            expected *= self.shape[dim]
        return True

    def memory_order(self) -> Shape | None:
        """The order in which the array is dense, if there is one."""
        natural = tuple(range(len(self.shape)))
        if self.has_order(natural):
            return natural
        by_stride = tuple(sorted(natural, key=lambda dim: -self.strides[dim]))
        return by_stride if self.has_order(by_stride) else None


class SparseRows(NamedTuple):
    """A sparse gradient: `values[entries, width]`, and sorted keys `table row << 32 | entry`."""

    values: Array
    keys: Array


class Library(abc.ABC):
    name: str
    has_streams = False
    # Whether memory that is allocated during a capture stays out of all other hands.
    graphs_own_temporaries = False

    @abc.abstractmethod
    def native_access(self, array_type: type) -> object:
        """How kernels/bindings/reader.cpp reads this type."""

    @abc.abstractmethod
    def view(self, array: Array) -> View:
        """Raises a TypeError, which reads on from the array's name, if it has no usable memory."""

    @abc.abstractmethod
    def empty(
        self, shape: Shape, dtype: str, device: Device, order: Shape | None = None
    ) -> Array: ...

    @abc.abstractmethod
    def copy(self, destination: Array, source: Array) -> None:
        """Within this library, across dtypes, layouts and devices."""

    @abc.abstractmethod
    def to_numpy(self, array: Array) -> NDArray[Any]:
        """Shares the memory of a host array."""

    @abc.abstractmethod
    def copy_from_numpy(self, destination: Array, source: NDArray[Any]) -> None: ...

    def zeros(self, shape: Shape, dtype: str, device: Device, order: Shape | None = None) -> Array:
        array = self.empty(shape, dtype, device, order)
        self.fill(array, 0)
        return array

    def fill(self, array: Array, value: complex) -> None:
        """By a kernel, where assigning a number would copy it and wait."""
        array.fill(value)

    def full(
        self, shape: Shape, value: complex, dtype: str, device: Device, order: Shape | None = None
    ) -> Array:
        if not value:
            return self.zeros(shape, dtype, device, order)
        array = self.empty(shape, dtype, device, order)
        self.fill(array, value)
        return array

    def address(self, array: Array) -> int:
        return self.view(array).address

    def likeness(self, array: Array) -> Hashable | None:
        """Equal for plain, contiguous parameters that take the same state. None for all others."""
        return None

    def zeros_maker(self, shape: Shape, dtype: str, device: Device) -> Callable[[], Array]:
        """For making many such arrays."""
        return functools.partial(self.zeros, shape, dtype, device)

    def sparse_rows(self, grad: Array) -> SparseRows | None:
        return None

    def check_steps_are_real(self) -> None:  # noqa: B027
        """Raises under a tracer or transform of this library, which would miss a native step."""

    def is_fake(self, array: Array) -> bool:
        """Whether the array only has a shape, for estimating memory."""
        return False

    def mark_written(self, params: list[Array]) -> None:  # noqa: B027
        """Tells the library that these arrays changed behind its back."""

    def owns_memory_alone(self, array: Array) -> bool:
        """Whether no other array shares it, given that nothing else refers to this one."""
        return array.base is None

    def threads(self) -> int:
        """How many CPU threads to use, or 0 for all."""
        return 0

    # Arrays spread over ranks. A plain array is its own only shard.

    def local(self, array: Array) -> Array:
        return array

    def whole(self, array: Array) -> Array:
        return array

    def local_like(self, value: Array, param: Array, dims: Dims | None = None) -> Array:
        """This rank's part of `value`, were it spread like `param`, or like those of its `dims`."""
        return value

    def spread_like(
        self, local: Array, param: Array, shape: Shape, dims: Dims | None = None
    ) -> Array:
        return local

    def is_spread_like(self, value: Array, param: Array, dims: Dims | None) -> bool:
        return True

    def shards(self, param: Array) -> tuple[int, dict[int, int]]:
        """Which shard this rank holds, and into how many parts each split dimension is cut."""
        return 0, {}

    # What the GPU backends need. The defaults describe the host, where their kernels are emulated.

    def on(self, device: Device) -> contextlib.AbstractContextManager[Any]:
        """Makes `device` the current one."""
        return contextlib.nullcontext()

    def stream(self, device: Device) -> int:
        return 0

    def wait(self, device: Device) -> None:  # noqa: B027
        """Blocks until the current stream is done."""

    def read_later(self, count: Array, device: Device) -> Callable[[], int | None]:
        """Starts copying an int64 to the host. The result gives None until that is done."""
        return count.item  # type: ignore[no-any-return]

    def sent_ahead(self, source: Any, device: Device) -> Any:
        """`source`, or a copy of it on `device` from which a further copy needs no wait."""
        return source

    def can_fetch(self, array: Array, param: Array) -> bool:
        """Whether it is on a GPU, and a copy from `fetch` can stand for it in `param`'s state."""
        return False

    def fetch(self, alike: Sequence[Array]) -> list[Array]:
        """Host copies of local arrays of one device and dtype, after a single wait."""
        raise NotImplementedError

    def is_capturing(self, device: Device) -> bool:
        return False

    def new_pinned(
        self, shape: Shape, value: complex | None, dtype: str, gpu: Device, order: Shape
    ) -> Array:
        """In host memory that the kernels of `gpu` can address. A value of None leaves it unset."""
        raise NotImplementedError

    def reserve_pinned(self, sizes: Sequence[int]) -> object:
        """Holds so many bytes for each of the next such arrays, while the result is alive."""
        raise NotImplementedError

    def is_pinned(self, view: View) -> bool:
        """Whether it comes from `new_pinned`. The host's accesses to those wait for the GPU."""
        return False

    def give_to_graph(self, kept: object) -> bool:
        """Has the graph that is being captured keep it alive, where the library can."""
        return False

    def check_capture_is_own(self, what: str) -> None:  # noqa: B027
        """Raises if another library has begun the capture, so that temporaries are not safe."""

    def alias(self, array: Array) -> object:
        """Keeps the array's present memory alive."""
        return array

    def upload(self, data: bytes, device: Device) -> tuple[Array, object]:
        """Starts a copy on the current stream. A graph must keep the host buffer too."""
        array = self.empty((len(data),), "uint8", device)
        self.to_numpy(array).data[:] = data
        return array, None


def capture_elsewhere(device: Device) -> RuntimeError:
    return RuntimeError(
        f"A CUDA graph is being captured on another GPU, and would miss the step on {device}: "
        "capture an optimizer for each GPU, with that GPU current"
    )


def empty_in_order(module: Any, shape: Shape, dtype: Any, order: Shape | None) -> Array:
    """`Library.empty` for NumPy and CuPy."""
    if order is None or list(order) == sorted(order):
        return module.empty(shape, dtype)
    inverse = [order.index(dim) for dim in range(len(shape))]
    return module.empty([shape[dim] for dim in order], dtype).transpose(inverse)
