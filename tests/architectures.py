"""A tiny random model of any causal architecture in the installed transformers."""

import copy

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

CAUSAL = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
VOCAB, LAYERS = 320, 4
_MOST_PARAMETERS = 30_000_000

# Each size, and the names under which configs hold it.
_SIZES = {
    VOCAB: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    128: "max_position_embeddings n_positions max_seq_len max_target_positions n_ctx",
    48: "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim n_inner dff d_inner dim_ff "
    "ffn_hidden_size intermediate_size_mlp dense_intermediate_size feed_forward_size",
    32: "hidden_size d_model n_embd emb_dim embedding_size word_embed_proj_dim lru_width "
    "adapter_input_size adapter_in_dim adapter_out_dim downsample_hidden_size "
    "embedding_dim input_embedding_size output_embedding_size attention_hidden_size",
    16: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "moe_shared_expert_intermediate_size expert_ffn_hidden_size kv_lora_rank q_lora_rank "
    "shared_experts_intermediate_size o_lora_rank index_head_dim indexer_head_dim",
    8: "head_dim global_head_dim swa_head_dim kv_channels d_head dim_head attention_head_size "
    "qk_rope_head_dim qk_nope_head_dim v_head_dim linear_key_head_dim linear_value_head_dim "
    "linear_head_dim hidden_size_per_layer_input laurel_rank state_size mamba_d_state "
    "ssm_state_size chunk_size mamba_chunk_size",
    4: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads "
    "encoder_attention_heads num_decoder_attention_heads linear_num_value_heads linear_num_heads "
    "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num rotary_dim "
    "sliding_window attention_chunk_size window_size attention_window_size index_n_heads",
    2: "num_key_value_heads linear_num_key_heads num_experts_per_tok num_experts_per_token "
    "moe_topk moe_k top_k_experts",
    1: "n_group topk_group n_groups first_k_dense_replace num_dense_layers",
}
_DEPTHS = "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth"
_SHRUNK = {name: size for size, names in _SIZES.items() for name in names.split()}
_SHRUNK |= dict.fromkeys(_DEPTHS.split(), LAYERS)
_FIXED = {"is_decoder": True, "initializer_range": 0.15, "init_std": 0.15}
_UNSET = ("head_dim", "num_key_value_heads")  # these are set even where the default is None
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8}
_CONV = {"layer_types": ["conv", "full_attention"] * 2}
_SHARED_KV = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
_PERIODS = {"attn_layer_period": 2, "attn_layer_offset": 1}
_EXPERTS = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
# With few heads its scores tie at 0, and which of the tied tokens it picks is arbitrary.
_INDEXER = {"indexer_n_heads": 32, "indexer_kv_heads": 1, "indexer_head_dim": 8}
# What the general rule gets wrong, or what would leave an architecture's own layers unused.
_SPECIAL = {
    "bamba": _MAMBA | {"attn_layer_indices": [1, 3]},
    "blt": {"encoder_hash_byte_group_vocab": 64},
    "blt_local_encoder": {"hidden_size_global": 32},
    "blt_local_decoder": {"hidden_size_global": 32},
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "mrope_section": [1, 1, 2],
            }
        }
    },
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "kv_n_heads": 2, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 32, "hidden_size": 32, "moe_top_k": 2},
    },
    "deepseek_v2": _EXPERTS,
    "dory": {
        "layer_types": ["sliding_attention", "mlp", "full_attention", "mlp"],
        "n_input_layers": 2,
        "n_recurrent_layers": 2,
        "n_output_layers": 0,
    },
    "dots3_note_text": {"per_layer_config": {}, "head_dim": 16},
    "dots1": _EXPERTS,
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 64},
    "gemma3n_text": _SHARED_KV | {"intermediate_size": 48},
    "gemma4_text": _SHARED_KV | {"per_layer_config": {}, "final_logit_softcapping": 3.0},
    "gemma4_unified_text": _SHARED_KV | {"per_layer_config": {}},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": _MAMBA | {"layer_types": ["linear_attention", "full_attention"] * 2},
    "jamba": _PERIODS,
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 2},
    "lfm2": _CONV,
    "lfm2_moe": _CONV,
    "mllama_text_model": {"cross_attention_layers": [1]},
    "mamba2": {"num_heads": 8},
    "qwen4_exp_text": _INDEXER | {"indexer_budget": 4, "indexer_compress_ratio": 2},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2},
    "xlm": {"causal": True},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_blocks": LAYERS},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 64, "attention_head_dim": 16},
    "zaya": {"num_experts_per_tok": 1},
}


def _arguments(kind, default):
    """Return the arguments that shrink a config, and the configs within it."""
    values, arguments = default.to_dict(), {}
    layers = values.get("num_hidden_layers")
    for name in kind.__dataclass_fields__.keys() & values.keys():
        value = values[name]
        if isinstance(part := vars(default).get(name), PreTrainedConfig):
            arguments[name] = type(part)(**_arguments(type(part), part))
        elif name in _SHRUNK and (
            (value is None and name in _UNSET) or (type(value) is int and value)
        ):
            arguments[name] = _SHRUNK[name]
        elif name in _FIXED:
            arguments[name] = _FIXED[name]
        elif name.endswith(("token_id", "token_index")) and value is not None:
            arguments[name] = 0 if name[:3] in ("bos", "eos", "pad") else VOCAB - 1
        elif isinstance(value, list) and len(value) == layers and layers > LAYERS:
            kinds = [x for i, x in enumerate(value) if x not in value[:i]]
            arguments[name] = [kinds[i % len(kinds)] for i in range(LAYERS)]
    if "kv_lora_rank" in arguments:  # latent attention gives every head its own keys
        arguments |= {name: 4 for name in values if name.endswith("num_key_value_heads")}
    return arguments | copy.deepcopy(_SPECIAL.get(kind.model_type, {}))


def config(architecture, **overrides):
    kind = CONFIG_MAPPING[architecture]
    return kind(**_arguments(kind, kind()) | overrides)


def model(architecture, **overrides):
    """Every parameter is random, so that no gate or projection that starts at 0 hides a layer."""
    small = config(architecture, **overrides)
    with torch.device("meta"):
        size = AutoModelForCausalLM.from_config(copy.deepcopy(small)).num_parameters()
    if size > _MOST_PARAMETERS:
        raise ValueError(f"{architecture} still has {size:,} parameters")
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        built = AutoModelForCausalLM.from_config(small, dtype=torch.float32).eval()
        for parameter in built.parameters():
            if parameter.is_floating_point():
                parameter += 0.05 * torch.randn_like(parameter)
    if architecture == "blt":  # transformers cannot build its cache
        built.generation_config.use_cache = False
    return built
