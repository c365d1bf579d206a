"""Family descriptions, which say where a dense model keeps each part of its blocks.

A description is data. `models/native.py` follows it to a model's live weights.
"""

from dataclasses import dataclass, replace


@dataclass(frozen=True, kw_only=True)
class Description:
    """Each string is the path of an attribute, and None means that the family has no such part.

    The defaults are Llama's.
    """

    # From the language model.
    body: str = "model"
    embeddings: str = "model.embed_tokens"
    embedding_scale: str | None = None
    positions: str | None = None  # a learned table, which is added to the embeddings
    rotary: str | None = "model.rotary_emb"
    blocks: str = "model.layers"
    final_norm: str = "model.norm"
    logit_divisor: str | None = None
    logit_softcap: str | None = None

    # From a block.
    attention: str = "self_attn"
    before_attention: str | None = "input_layernorm"
    after_attention: str | None = None
    before_mlp: str | None = "post_attention_layernorm"
    after_mlp: str | None = None
    parallel: str | None = None  # whether the MLP reads the block's input
    residual_scale: str | None = None
    norm_offset: float = 0.0  # an RMS norm multiplies by this plus its weight

    # From a block's attention.
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    qkv_by_head: bool = False  # each head's query, key and value are adjacent
    out: str = "o_proj"
    head_dim: str = "head_dim"
    query_norm: str | None = None
    key_norm: str | None = None
    rotates: str | None = None  # whether this block uses the rotary embedding, if not all do
    rotation_by_layer_type: bool = False
    window: str | None = None
    softcap: str | None = None

    # From a block's MLP.
    up: tuple[str, ...] = ("gate_proj", "up_proj")
    gated: bool = True
    activation: str = "act_fn"
    down: str = "down_proj"


LLAMA = Description()
MISTRAL = Description(window="config.sliding_window")
QWEN2 = Description(window="sliding_window")
QWEN3 = replace(QWEN2, query_norm="q_norm", key_norm="k_norm")
SMOLLM3 = replace(QWEN2, rotates="use_rope")
PHI3 = replace(MISTRAL, qkv=("qkv_proj",), up=("gate_up_proj",), activation="activation_fn")
GRANITE = Description(
    embedding_scale="model.embedding_multiplier",
    residual_scale="residual_multiplier",
    logit_divisor="config.logits_scaling",
)
OLMO2 = Description(
    before_attention=None,
    after_attention="post_attention_layernorm",
    before_mlp=None,
    after_mlp="post_feedforward_layernorm",
    query_norm="q_norm",
    key_norm="k_norm",
)
GEMMA = Description(norm_offset=1.0)
GEMMA2 = replace(
    GEMMA,
    after_attention="post_attention_layernorm",
    before_mlp="pre_feedforward_layernorm",
    after_mlp="post_feedforward_layernorm",
    window="sliding_window",
    softcap="attn_logit_softcapping",
    logit_softcap="config.final_logit_softcapping",
)
GEMMA3 = replace(
    GEMMA2, query_norm="q_norm", key_norm="k_norm", rotation_by_layer_type=True, softcap=None
)
GPT_NEOX = Description(
    body="gpt_neox",
    embeddings="gpt_neox.embed_in",
    rotary="gpt_neox.rotary_emb",
    blocks="gpt_neox.layers",
    final_norm="gpt_neox.final_layer_norm",
    attention="attention",
    parallel="use_parallel_residual",
    qkv=("query_key_value",),
    qkv_by_head=True,
    out="dense",
    head_dim="head_size",
    up=("dense_h_to_4h",),
    gated=False,
    activation="act",
    down="dense_4h_to_h",
)
GPT2 = Description(
    body="transformer",
    embeddings="transformer.wte",
    positions="transformer.wpe",
    rotary=None,
    blocks="transformer.h",
    final_norm="transformer.ln_f",
    attention="attn",
    before_attention="ln_1",
    before_mlp="ln_2",
    qkv=("c_attn",),
    out="c_proj",
    up=("c_fc",),
    gated=False,
    activation="act",
    down="c_proj",
)
