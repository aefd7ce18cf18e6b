"""Real models, and the groups that their sources call for.

Each maps patterns of names to a group's keys, and the first match counts. Vectors take AdamW.
Every other parameter must match a pattern, and every pattern a parameter.
"""

import importlib

ADAMW, PLAIN = {"algorithm": "adamw"}, {}
FILTERS, EXPERTS, TRANSPOSED = (
    {"matrices": "flattened"},
    {"matrices": "stacked"},
    {"transposed": True},
)
D, MLP, HEADS = 32, 48, 4
SMALL = {"hidden_size": D, "intermediate_size": MLP, "num_attention_heads": HEADS, "vocab_size": 99}
SMALL |= {"num_hidden_layers": 2, "pad_token_id": 0}
GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
TABLES = {"embed_tokens|lm_head": ADAMW}
LLAMA = TABLES | {r"self_attn\.[qkvo]_proj|mlp\.(gate|up|down)_proj": PLAIN}


def split(*sizes):
    return {"split": sizes}


def hf(name, task="ForCausalLM", **config):
    def build():
        import transformers

        kind = getattr(transformers, name + task)
        return kind(kind.config_class(**config))

    return build


def diffusers(name, **config):
    return lambda: getattr(importlib.import_module("diffusers"), name)(**config)


def timm(name):
    return lambda: importlib.import_module("timm").create_model(name)


def mixture(gate_and_up):
    return TABLES | {
        r"experts\.gate_up_proj": EXPERTS | split(gate_and_up, gate_and_up),
        r"experts\.down_proj": EXPERTS,
        r"self_attn\.|mlp\.gate\.": PLAIN,
    }


BLOCKS = {r"attn\d?\.(to_|add_)|ff(_context)?\.net": PLAIN}
UNET = {
    r"^conv_out|time_embedding": ADAMW,
    r"ff\.net\.0\.proj": split(4 * 32, 4 * 32),  # GEGLU
    r"conv|proj_in|proj_out": FILTERS,
    r"time_emb_proj": PLAIN,
} | BLOCKS

ARCHITECTURES = {
    "GPT-2": (
        hf("GPT2", "LMHeadModel", n_embd=D, n_head=HEADS, n_layer=2, add_cross_attention=True),
        {
            "wte|wpe": ADAMW,
            r"crossattention\.c_attn": TRANSPOSED | split(D, D),
            "c_attn": TRANSPOSED | split(D, D, D),
            "c_proj|c_fc|q_attn": TRANSPOSED,
        },
    ),
    "Llama": (hf("Llama", **SMALL, **GROUPED), LLAMA),
    "Qwen3": (hf("Qwen3", **SMALL, **GROUPED), LLAMA),
    "Gemma 2": (hf("Gemma2", **SMALL, **GROUPED), LLAMA),
    "nanochat": (hf("NanoChat", **SMALL, **GROUPED), TABLES | {r"self_attn|mlp\.fc[12]": PLAIN}),
    "Phi-3": (
        hf("Phi3", **SMALL, num_key_value_heads=1),
        TABLES
        | {"qkv_proj": split(D, 8, 8), "gate_up": split(MLP, MLP), "o_proj|down_proj": PLAIN},
    ),
    "GLM-4": (hf("Glm4", **SMALL, **GROUPED), {"gate_up": split(MLP, MLP)} | LLAMA),
    # The next three interleave Q, K and V head by head.
    "GPT-NeoX": (hf("GPTNeoX", **SMALL), {"embed_|lm_head": ADAMW, "query_key_value|dense": PLAIN}),
    "BLOOM": (
        hf("Bloom", hidden_size=D, n_head=HEADS),
        {"embeddings": ADAMW, "query_key|dense": PLAIN},
    ),
    "CodeGen": (
        hf("CodeGen", n_embd=D, n_head=HEADS, n_layer=1, rotary_dim=4),
        {"wte|lm_head": ADAMW, "qkv_proj|out_proj|fc_": PLAIN},
    ),
    "Falcon": (
        hf("Falcon", hidden_size=D, num_attention_heads=HEADS, num_hidden_layers=1),
        {"embeddings": ADAMW, "query_key_value": split(D, 8, 8), "dense": PLAIN},
    ),
    "StarCoder": (
        hf("GPTBigCode", n_embd=D, n_head=HEADS, n_layer=1),
        {"wte|wpe": ADAMW, "c_attn": split(D, 8, 8), "c_proj|c_fc": PLAIN},
    ),
    "MPT": (
        hf("Mpt", d_model=D, n_heads=HEADS, n_layers=1),
        {"wte": ADAMW, "Wqkv": split(D, D, D), "_proj": PLAIN},
    ),
    "Mixtral": (hf("Mixtral", **SMALL, **GROUPED), mixture(MLP)),
    "Qwen3 MoE": (hf("Qwen3Moe", **SMALL, **GROUPED, moe_intermediate_size=16), mixture(16)),
    "gpt-oss": (  # Gate and up alternate.
        hf("GptOss", **SMALL, **GROUPED),
        TABLES | {"_bias": ADAMW, "experts": EXPERTS | TRANSPOSED, "self_attn|router": PLAIN},
    ),
    "Llama 4": (
        hf("Llama4", **SMALL, **GROUPED),
        TABLES
        | {
            r"\.experts\.gate_up": EXPERTS | TRANSPOSED | split(MLP, MLP),
            r"\.experts\.down": EXPERTS | TRANSPOSED,
            "self_attn|router|shared_expert": PLAIN,
        },
    ),
    "Qwen3.5": (
        hf("Qwen3_5", **SMALL, **GROUPED),
        {"conv1d": ADAMW, "in_proj_qkv": split(2048, 2048, 4096), "in_proj_[zab]|out_proj": PLAIN}
        | TABLES
        | {r"mlp\.": PLAIN},
    ),
    "Mamba": (
        hf("Mamba", hidden_size=D, num_hidden_layers=1),
        {"embeddings|conv1d|A_log": ADAMW, "(in|x|dt|out)_proj": PLAIN},
    ),
    "BERT": (
        hf("Bert", "ForMaskedLM", **SMALL),
        {"embeddings": ADAMW, "query|key|value|dense": PLAIN},
    ),
    "ModernBERT": (
        hf("ModernBert", "ForMaskedLM", **SMALL),
        {"embeddings": ADAMW, "Wqkv": split(D, D, D), "Wi": split(MLP, MLP), "Wo|dense": PLAIN},
    ),
    "T5": (
        hf("T5", "ForConditionalGeneration", d_model=D, d_ff=2 * D, d_kv=8, num_heads=HEADS),
        {"shared|relative_attention_bias": ADAMW, r"\.[qkvo]\.|\.w[io]\.": PLAIN},
    ),
    "Whisper": (
        hf("Whisper", "ForConditionalGeneration"),
        {"embed_": ADAMW, "conv[12]": FILTERS, "_proj|fc[12]": PLAIN},
    ),
    "Wav2Vec2": (
        hf("Wav2Vec2", "ForCTC"),
        {"lm_head|pos_conv_embed": ADAMW, "conv_layers": FILTERS, "projection|_proj|_dense": PLAIN},
    ),
    "Stable Diffusion's UNet": (
        diffusers("UNet2DConditionModel", block_out_channels=(32,) * 4, cross_attention_dim=24),
        UNET,
    ),
    "its VAE": (
        diffusers("AutoencoderKL"),
        {"conv_out": ADAMW, "conv": FILTERS, r"attentions\.": PLAIN},
    ),
    "DiT": (
        diffusers("DiTTransformer2DModel", num_layers=1),
        {"embed|proj_out_2": ADAMW, r"norm1\.linear|proj_out_1": PLAIN} | BLOCKS,
    ),
    "PixArt": (
        diffusers("PixArtTransformer2DModel", num_layers=1),
        {"embed|scale_shift_table|^proj_out": ADAMW, r"adaln_single\.linear": PLAIN} | BLOCKS,
    ),
    "SD3": (
        diffusers("SD3Transformer2DModel", num_layers=2),
        {"embed|^proj_out": ADAMW, r"norm\w*\.linear": PLAIN} | BLOCKS,
    ),
    "Flux": (
        diffusers("FluxTransformer2DModel", num_layers=1, num_single_layers=1),
        {"embed|^proj_out": ADAMW, r"norm\w*\.linear|proj_mlp|\d\.proj_out": PLAIN} | BLOCKS,
    ),
    "Wan": (
        diffusers("WanTransformer3DModel", num_layers=1),
        {"embed|scale_shift_table|^proj_out": ADAMW, r"attn\d\.to_|ffn\.net": PLAIN},
    ),
    "Sana": (
        diffusers("SanaTransformer2DModel", num_layers=1),
        {
            "embed|scale_shift_table|^proj_out|conv_depth": ADAMW,
            "conv_inverted|conv_point": FILTERS,
            r"attn\d\.to_|caption_projection": PLAIN,
        },
    ),
    "ViT": (
        timm("vit_tiny_patch16_224"),
        {"embed|^head": ADAMW, "qkv": split(192, 192, 192), "proj|fc[12]": PLAIN},
    ),
    "DINOv2 giant": (
        timm("vit_giant_patch14_dinov2"),
        {"embed": ADAMW, "qkv": split(*[1536] * 3), "fc1": split(4096, 4096), "proj|fc2": PLAIN},
        {"head": ()},
    ),
    "Swin": (
        timm("swin_tiny_patch4_window7_224"),
        {"embed|bias_table|^head": ADAMW}
        | {rf"layers\.{k}\..*qkv": split(*[96 << k] * 3) for k in range(4)}
        | {"proj|fc[12]|reduction": PLAIN},
    ),
    "ResNet": (timm("resnet18"), {"^fc": ADAMW, "conv|downsample": FILTERS}),
    "ConvNeXt": (
        timm("convnext_tiny"),
        {"conv_dw|^head": ADAMW, "stem|downsample": FILTERS, "fc[12]": PLAIN},
    ),
    "EfficientNet": (
        timm("efficientnet_b0"),
        {"conv_dw|conv_head|classifier": ADAMW, "conv_(stem|pw|reduce|expand)": FILTERS},
    ),
    "MLP-Mixer": (timm("mixer_s16_224"), {"^head": ADAMW, "stem": FILTERS, "fc[12]": PLAIN}),
}
