"""The shapes of the released models."""

from transformers import PerceptionLMConfig

from hf_plm.models.meta_params import config_from_params

_LARGE_TOWER = {"width": 1024, "layers": 23, "heads": 16, "use_cls_token": True, "ls_init_value": 0.1}
_GIANT_TOWER = {"width": 1536, "layers": 47, "heads": 16, "mlp_ratio": 5.833333334, "ls_init_value": 0.1}
_SHAPES = {
    "1B": ({"dim": 2048, "n_layers": 16, "n_heads": 32, "ffn_dim_multiplier": 1.5, "weight_tying": True}, _LARGE_TOWER),
    "3B": ({"dim": 3072, "n_layers": 28, "n_heads": 24, "weight_tying": True}, _LARGE_TOWER),
    "8B": ({"dim": 4096, "n_layers": 32, "n_heads": 32, "ffn_dim_multiplier": 1.3, "multiple_of": 1024}, _GIANT_TOWER),
}


def true_size_config(size: str, depth: float = 1) -> PerceptionLMConfig:
    """`depth` is the share of its layers to keep."""
    text, tower = _SHAPES[size]
    common = {"n_kv_heads": 8, "vocab_size": 128256, "pooling_ratio": 2, "rope_theta": 500000.0}
    text = common | text | {"n_layers": round(text["n_layers"] * depth)}
    return config_from_params({"model": text | {"vision_model": tower | {"layers": round(tower["layers"] * depth)}}})
