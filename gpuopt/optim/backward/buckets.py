"""Gathers finished gradients into buckets, each of which is one step of a table of its own."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch

from gpuopt.dispatch.dispatcher import Dispatcher

# Of gradients. A GPU takes about as long over these as the host does over a step. Smaller ones
# would still be in a CPU's cache, but that saves less than the 0.3 ms of each one's Python.
BUCKET_BYTES = 24 << 20


class Member:
    """A parameter, and where it stands in its optimizer."""

    __slots__ = ("group", "is_sharded", "param", "position", "size")

    def __init__(self, param: Any, position: int, group: int) -> None:
        self.param, self.position, self.group = param, position, group
        self.is_sharded = hasattr(param, "_local_tensor")
        # Not the shard's own bytes: ranks must fill the same buckets.
        ranks = param._spec.num_shards if self.is_sharded else 1
        self.size = param.numel() * param.element_size() // ranks


class Bucket:
    """Parameters that step together, and what is kept while the same ones do."""

    def __init__(self, members: list[Member], dispatcher: Dispatcher) -> None:
        self.members, self.dispatcher = members, dispatcher
        self.params = [member.param for member in members]
        own: dict[int, int] = {}
        self.group_of = [own.setdefault(member.group, len(own)) for member in members]
        self.groups = list(own)
        self.kept: dict[str, Any] = {}


class _Queue:
    """The gradients that one stream has produced. Stepping on it needs no wait."""

    def __init__(self, gpu: int) -> None:
        self.gpu, self.stream = gpu, None if gpu < 0 else torch.cuda.current_stream(gpu)
        self.members: list[Member] = []
        self.size = 0

    def on_its_stream(self) -> contextlib.AbstractContextManager[Any]:
        is_current = self.stream is None or self.stream.cuda_stream == _raw_stream(self.gpu)
        return contextlib.nullcontext() if is_current else torch.cuda.stream(self.stream)


def _raw_stream(gpu: int) -> int:
    return int(torch._C._cuda_getCurrentRawStream(gpu))


class Buckets:
    def __init__(self, whole: Dispatcher, step: Callable[[Bucket], None]) -> None:
        self._whole, self._step = whole, step
        # By device and turn. A backward pass usually fills them as the last one did.
        self._known: dict[object, Bucket] = {}
        self.start_over()

    def start_over(self) -> None:
        self._queues: dict[object, _Queue] = {}
        self._turns = Counter[int]()
        self._late: dict[Member, _Queue] = {}

    def bucket(self, key: object, members: list[Member]) -> Bucket:
        if key not in self._known or self._known[key].members != members:
            self._known[key] = Bucket(members, self._whole.for_a_part())
        return self._known[key]

    def _queue_of(self, member: Member) -> _Queue:
        gpu = member.param.get_device()
        if gpu < 0 and member.is_sharded and member.param.device_mesh.device_type == "cuda":
            torch.cuda.current_stream().synchronize()  # Before 2.13, FSDP2 is still offloading it.
        key = gpu if gpu < 0 else (gpu, _raw_stream(gpu))
        if (queue := self._queues.get(key)) is None:
            queue = self._queues[key] = _Queue(gpu)
        return queue

    def add(self, member: Member, queue: _Queue | None = None) -> None:
        """Another hook may have yet to see the gradient, which then waits for the next one."""
        queue = queue or self._queue_of(member)
        if queue.size >= BUCKET_BYTES:
            self._flush(queue)
        queue.members.append(member)
        queue.size += member.size
        if queue.size >= BUCKET_BYTES and len(member.param._post_accumulate_grad_hooks) == 1:
            self._flush(queue)

    def hold_back(self, member: Member, *, may_be_queued: bool) -> None:
        """Until backward ends, since more of its gradient may come."""
        for queue in self._queues.values() if may_be_queued else ():
            if member in queue.members:
                queue.members.remove(member)
                queue.size -= member.size
        self._late[member] = self._queue_of(member)

    def _flush(self, queue: _Queue) -> None:
        members, queue.members, queue.size = queue.members, [], 0
        self._turns[queue.gpu] += 1
        with queue.on_its_stream():
            self._step(self.bucket((queue.gpu, self._turns[queue.gpu]), members))

    def finish(self) -> None:
        """Steps what is left. The current streams then follow all steps."""
        late, self._late = self._late, {}
        for member, queue in late.items():
            self.add(member, queue)
        for queue in self._queues.values():
            if queue.members:
                self._flush(queue)
            if queue.stream is not None and queue.stream.cuda_stream != _raw_stream(queue.gpu):
                torch.cuda.current_stream(queue.gpu).wait_stream(queue.stream)


def members_of(param_groups: Iterable[dict[str, Any]]) -> dict[int, Member]:
    """By the id of each parameter, but for lazy ones."""
    listed = ((p, index) for index, group in enumerate(param_groups) for p in group["params"])
    return {
        id(param): Member(param, position, group)
        for position, (param, group) in enumerate(listed)
        if not torch.nn.parameter.is_lazy(param)
    }
