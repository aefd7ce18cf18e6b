"""A small byte-level GPT and the text that it learns."""

from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.nn import functional

CONTEXT = 64
_HEADS, _VOCABULARY = 4, 256


def read_text(path: Path | None = None) -> str:
    """A UTF-8 file, or else the language reference that ships with Python."""
    return "\n".join(topics.values()) if path is None else path.read_text(encoding="utf-8-sig")


def split(tokens: Tensor) -> tuple[Tensor, Tensor]:
    """The first nine tenths for training and the rest for validation."""
    cut = len(tokens) * 9 // 10
    if len(tokens) - cut <= CONTEXT:
        raise ValueError(f"the text has {len(tokens)} tokens, but needs {10 * (CONTEXT + 1)}")
    return tokens[:cut], tokens[cut:]


def as_bytes(text: str) -> Tensor:
    data = bytearray(text.encode())
    return torch.frombuffer(data, dtype=torch.uint8) if data else torch.empty(0)


def sample(tokens: Tensor, size: int, generator: torch.Generator) -> Tensor:
    """`size` windows of CONTEXT inputs and one more target."""
    starts = torch.randint(len(tokens) - CONTEXT, (size, 1), generator=generator)
    return tokens[starts + torch.arange(CONTEXT + 1)].long()


def next_token_loss(logits: Tensor, batch: Tensor) -> Tensor:
    return functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU(),
            nn.Linear(4 * width, width),
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        output: Tensor = x + self.mlp(x)
        return output


class GPT(nn.Module):
    def __init__(self, width: int = 128, layers: int = 3) -> None:
        super().__init__()
        self.tokens = nn.Embedding(_VOCABULARY, width)
        self.positions = nn.Embedding(CONTEXT, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, _VOCABULARY))
        for table in (self.tokens, self.positions):
            nn.init.normal_(table.weight, std=0.1)

    def forward(self, inputs: Tensor) -> Tensor:
        logits: Tensor = self.head(self.blocks(self.tokens(inputs) + self.positions.weight))
        return logits
