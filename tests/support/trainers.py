"""A Hugging Face Trainer of a tiny GPT-2."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments


def trainer(folder, dtype=torch.float32, **arguments):
    torch.manual_seed(0)
    tokens = torch.randint(64, (32, 8))
    config = GPT2Config(
        vocab_size=64, n_positions=8, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    config.attn_pdrop = config.embd_pdrop = config.resid_pdrop = 0
    usual = {
        "max_steps": 4,
        "per_device_train_batch_size": 4,
        "learning_rate": 0.01,
        "adam_beta1": 0.7,
        "adam_beta2": 0.8,
        "adam_epsilon": 1e-4,
        "weight_decay": 0.3,
        "logging_steps": 1,
        "save_steps": 2,
        "use_cpu": not torch.cuda.device_count(),
        "disable_tqdm": True,
        "optim": "adamw_torch",
    }
    chosen = TrainingArguments(folder, **usual | arguments)
    chosen._n_gpu = min(chosen.n_gpu, 1)  # With more, DataParallel would enlarge the batch.
    return Trainer(
        GPT2LMHeadModel(config).to(dtype),
        chosen,
        train_dataset=[{"input_ids": x, "labels": x} for x in tokens],
    )


def two_rates(model):
    """Groups as LoRA+ makes them."""
    named = dict(model.named_parameters())
    return [
        {"params": (p for name, p in named.items() if "mlp" in name), "lr": 0.04},
        {"params": (p for name, p in named.items() if "mlp" not in name), "weight_decay": 0.0},
    ]


def logged(finished, key):
    return [entry[key] for entry in finished.state.log_history if "loss" in entry]
