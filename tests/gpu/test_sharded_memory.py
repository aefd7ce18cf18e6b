"""FSDP2's own streams around a step inside backward, with state on the host. This is one rank."""

import pytest
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from tests.scripts import sharded_memory


@pytest.fixture
def one_rank():
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize(
    "check",
    [
        sharded_memory.fsdp2_gets_the_bits_of_an_ordinary_step,
        sharded_memory.fsdp2_accumulates_and_runs_a_layer_twice,
        sharded_memory.a_distributed_checkpoint_resumes_to_the_bit,
        sharded_memory.offloaded_gradients_have_arrived,
        sharded_memory.a_full_checkpoint_loads_beside_factors,
    ],
    ids=lambda check: check.__name__,
)
def test_on_a_gpu(one_rank, tmp_path, check):
    check("cuda", tmp_path)
