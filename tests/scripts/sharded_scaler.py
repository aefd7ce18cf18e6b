"""ShardedGradScaler on two ranks, each of which holds its own parameter."""

import itertools

import torch
import torch.distributed as dist
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

from gpuopt.optim import SGD
from tests.support import ranks


def one_rank_overflows(device, folder):
    keywords = [{}, {"fused": True}, {"max_grad_norm": 10.0, "clip_group": "world"}]
    for dtype, options in itertools.product([torch.float32, torch.float16], keywords):
        p = torch.zeros(4, device=device, dtype=dtype, requires_grad=True)
        optimizer = SGD([p], lr=0.125, **options)
        scaler = ShardedGradScaler(device, init_scale=1024.0)
        for gradient in (1.0, float("inf") if dist.get_rank() else 1.0, 1.0):
            optimizer.zero_grad()
            scaler.scale((p.float() * gradient).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
        assert (p.tolist(), scaler.get_scale()) == ([-0.25] * 4, 512), (dtype, options)


if __name__ == "__main__":
    ranks.main(lambda world, device: [one_rank_overflows])
