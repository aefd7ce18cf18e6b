"""A tokenizer, a text and a Llama, made on the spot."""

import os
import random

import pandas
import torch
import torch.distributed as dist
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

WORDS = ["<unk>", "<s>", "</s>", *(f"w{k}" for k in range(61))]
TEMPLATE = "{% for message in messages %}{{ message.content }} </s> {% endfor %}"


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=len(WORDS), num_hidden_layers=1, **sizes))


def save(folder):
    """The text has runs of consecutive words, which a few steps begin to learn."""
    llama().save_pretrained(folder)
    words = Tokenizer(models.WordLevel({word: k for k, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<unk>"}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, chat_template=TEMPLATE, **special)
    tokenizer.save_pretrained(folder)
    starts = random.Random(0).choices(range(3, 12), k=256)
    texts = [" ".join(WORDS[start : start + 14]) for start in starts]
    pandas.DataFrame({"text": texts}).to_json(folder / "text.json", orient="records", lines=True)
    question = {"role": "user", "content": "w60"}
    chats = [[question, {"role": "assistant", "content": text}] for text in texts]
    pandas.DataFrame({"messages": chats}).to_parquet(folder / "chats.parquet")


def as_if_from_torchrun():
    """The process group exists already, so nothing uses the address."""
    rank, world = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=world, LOCAL_WORLD_SIZE=world)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
