"""Parameter shapes of real models."""

Shapes = list[tuple[int, ...]]


def gpt2() -> Shapes:
    """124M parameters in 148 tensors."""
    d = 768
    shapes: Shapes = [(50257, d), (1024, d), (d,), (d,)]
    for _ in range(12):
        shapes += [(d,)] * 4
        for rows, columns in ((d, 3 * d), (d, d), (d, 4 * d), (4 * d, d)):
            shapes += [(rows, columns), (columns,)]
    return shapes


def gpt2_matrices() -> Shapes:
    """Its 48 hidden matrices, with 85M parameters."""
    return [shape for shape in gpt2()[2:] if len(shape) == 2]


def resnet50() -> Shapes:
    """25.6M parameters in 161 tensors."""

    def conv(inputs: int, outputs: int, size: int) -> Shapes:
        return [(outputs, inputs, size, size), (outputs,), (outputs,)]

    shapes, inputs = conv(3, 64, 7), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        shapes += conv(inputs, 4 * width, 1)
        for _ in range(blocks):
            shapes += conv(inputs, width, 1) + conv(width, width, 3) + conv(width, 4 * width, 1)
            inputs = 4 * width
    return [*shapes, (1000, inputs), (1000,)]


_LLAMA_LAYERS, _LLAMA_WIDTH = 32, 4096
_LLAMA_LINEARS = [
    (4096, 4096),
    (1024, 4096),
    (1024, 4096),
    (4096, 4096),
    (14336, 4096),
    (14336, 4096),
    (4096, 14336),
]


def llama_8b(shards: int) -> Shapes:
    """One rank's part of 8.03B parameters in 291 tensors, cut along dimension 0 as FSDP2 does."""
    layer: Shapes = [*_LLAMA_LINEARS, (_LLAMA_WIDTH,), (_LLAMA_WIDTH,)]
    whole = [
        (128256, _LLAMA_WIDTH),
        *layer * _LLAMA_LAYERS,
        (_LLAMA_WIDTH,),
        (128256, _LLAMA_WIDTH),
    ]
    return [(shape[0] // shards, *shape[1:]) for shape in whole]


def lora() -> Shapes:
    """Rank 16 on every linear layer of that Llama: 41.9M parameters in 448 tensors."""
    return [
        shape
        for rows, columns in _LLAMA_LINEARS * _LLAMA_LAYERS
        for shape in ((16, columns), (rows, 16))
    ]


def many(count: int, size: int = 1024) -> Shapes:
    return [(size,)] * count


def small_lora() -> Shapes:
    """6.1M parameters in 500 tensors."""
    return [(16, 768), (768, 16)] * 250
