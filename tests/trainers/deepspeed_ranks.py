"""DeepSpeed's engine on its CPU accelerator."""

import deepspeed
import pytest
import torch
import torch.distributed as dist

from gpuopt import optim
from tests.package import recipes
from tests.support import ranks
from tests.trainers import tiny


def config_for(stage, **more):
    tiny.as_if_from_torchrun()
    return {"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": stage}, **more}


def train(engine, steps=range(6)):
    losses = []
    for step in steps:
        seeded = torch.Generator().manual_seed(2 * step + dist.get_rank())
        tokens = torch.randint(8, (4, 1), generator=seeded) + torch.arange(12)
        loss = engine(input_ids=tokens, labels=tokens).loss
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
    return torch.tensor(losses)


def engine_with(kind, stage, **keywords):
    """Two groups, which ZeRO steps one at a time, over bfloat16 weights."""
    model = tiny.llama()
    groups = [{"params": [p for p in model.parameters() if p.ndim == n]} for n in (2, 1)]
    opt = kind(groups, lr=1e-3, **keywords)
    config = config_for(stage, zero_allow_untested_optimizer=True, bf16={"enabled": True})
    return deepspeed.initialize(model=model, optimizer=opt, config=config)[0]


def muon(groups, **keywords):
    return optim.Muon([groups[0], groups[1] | {"algorithm": "adamw"}], **keywords)


def checks_of(stage):
    def follows_torchs_loss(device, folder):
        ours, theirs = (
            recipes.run("DeepSpeed", with_torch, model=tiny.llama(), config=config_for(stage))
            for with_torch in (False, True)
        )
        losses = train(ours.engine)
        torch.testing.assert_close(losses, train(theirs.engine), rtol=1e-5, atol=0)
        assert ours.opt.backend == "cpu" and losses[-1] < 0.9 * losses[0]

    def resumes_to_the_bit(device, folder):
        for state_dtype, held in ((None, torch.float32), ("8bit", torch.bfloat16)):
            unbroken, resumed = (
                engine_with(optim.AdamW, stage, state_dtype=state_dtype) for _ in range(2)
            )
            train(unbroken, range(2))
            unbroken.save_checkpoint(folder / f"{stage}-{state_dtype}")
            resumed.load_checkpoint(folder / f"{stage}-{state_dtype}")
            moments = [entry["exp_avg"] for entry in resumed.basic_optimizer.state.values()]
            assert {moment.dtype for moment in moments} == {held}
            assert torch.equal(train(resumed, range(2, 6)), train(unbroken, range(2, 6)))

    def refuses_what_needs_whole_tensors_or_steps(device, folder):
        for kind, keywords, message in [
            (optim.AdamW, {"max_grad_norm": 1.0}, "needs all groups in one step"),
            (optim.Prodigy, {}, "needs all groups in one step"),
            (optim.AdamW, {"step_in_backward": True}, "step_in_backward"),
            (optim.Lamb, {"max_grad_norm": None}, "flattened"),
            (optim.Adafactor, {}, "flattened"),
            (muon, {}, "only supports 2D"),
        ]:
            with pytest.raises((ValueError, RuntimeError), match=message):
                train(engine_with(kind, stage, **keywords), [0])

    checks = [follows_torchs_loss, resumes_to_the_bit, refuses_what_needs_whole_tensors_or_steps]
    for check in checks:
        check.__name__ = f"stage_{stage}_{check.__name__}"
    return checks


if __name__ == "__main__":
    ranks.main(lambda world, device: [check for stage in (1, 2, 3) for check in checks_of(stage)])
