"""torchtitan's clip, step and schedule, eagerly and in its own CUDA graph."""

import dataclasses
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.cuda._graph_annotations
import torch.distributed.checkpoint as dcp
from torchtitan.components.optim import LRSchedulersContainer, Optim

from gpuopt import optim
from gpuopt.integrations.torchtitan import GpuoptConfig, GpuoptContainer
from tests.support.runs import randn

# enable_cuda_graph in 0.4, and enable_accelerator_graph in 0.5.
(FLAG,) = [field.name for field in dataclasses.fields(Optim.Config) if "graph" in field.name]
# The mock lacks the driver's function for a profiler's annotations, as older drivers do.
torch.cuda._graph_annotations._tools_id_available = False
ONE_RANK = mock.Mock(pp_enabled=False, get_optional_mesh=lambda _: None)


class Run:
    def __init__(self, kind, in_a_graph, **options):
        torch.manual_seed(0)
        layers = {"wo": torch.nn.Linear(32, 32), "lm_head": torch.nn.Linear(32, 8)}
        self.model = torch.nn.ModuleDict(layers).cuda()
        for p in self.model.parameters():
            p.grad = torch.zeros_like(p)
        # Every rate is exact in float32, in which torchtitan keeps those of a graph.
        keywords = {"lr": 2**-6, "state_dtype": "8bit", **options}
        entry = GpuoptConfig(pattern=".*", optimizer=kind, keywords=keywords)
        config = Optim.Config(
            optimizer=GpuoptContainer.Config(optimizers=[entry]),
            lr_scheduler=LRSchedulersContainer.Config(warmup_steps=8),
            **{FLAG: in_a_graph},
        )
        self.optim = config.build(
            model_parts=[self.model],
            parallelism_context=ONE_RANK,
            training_steps=8,
            pp_has_last_stage=True,
        )
        self.parts = {"model": self.model, "optimizer": self.optim.optimizers}
        self.parts["lr"] = self.optim.lr_schedulers
        self.eager_steps = mock.Mock(return_value=None)
        self.optim.optimizers.register_step_pre_hook(self.eager_steps)

    def train(self, steps):
        for step in steps:
            for k, p in enumerate(self.model.parameters()):
                p.grad.copy_(randn(*p.shape, seed=10 * step + k))
            self.optim.step(torch.ones((), device="cuda"), current_step=step)
        return [p.detach().cpu() for p in self.model.parameters()]


def check(kind, folder, **options):
    expected = Run(kind, False).train(range(7))
    unbroken, resumed = Run(kind, True, **options), Run(kind, True, **options)
    unbroken.train(range(3))
    dcp.save(unbroken.parts, checkpoint_id=folder)
    dcp.load(resumed.parts, checkpoint_id=folder)
    for run in (unbroken, resumed):
        torch.testing.assert_close(run.train(range(3, 7)), expected, rtol=0, atol=0)
        assert run.eager_steps.call_count < 4  # The rest were replays.


if __name__ == "__main__":
    for kind in (optim.AdamW, optim.Lion, optim.Muon, optim.Lamb, optim.Prodigy, optim.Adafactor):
        check(kind, Path(sys.argv[1]) / kind.__name__)
    check(optim.AdamW, Path(sys.argv[1]) / "host", state_device="cpu")
