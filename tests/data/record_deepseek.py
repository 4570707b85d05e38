"""Records deepseek_*.npz: an attention layer of each of DeepSeek's models, with random weights.

    python tests/data/record_deepseek.py  # with torch 2.13.0 and transformers 5.27.1

The files are v3, v32, and v4_r4 and v4_r128 for V4's two compression ratios. Cached rows, the
window and the indexer's heads have their real sizes. There are 4 query heads, and the indexer keeps
48 entries. The models run in float32, on values that float16 holds exactly.

hidden       `[400, 16]`, the layer's input
...          each parameter, under its name in the attention module, without ".weight"
frequencies  `[32]`: the angle of each rotated pair is its frequency times the position
scale        multiplies the logits
selected     `[400, 48]`, the indexer's choice for each token, rising, then -1; if there is one
output       `[400, 16]`, after the output projection
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModel

LENGTH, WIDTH = 400, 16

SMALL = {
    "num_hidden_layers": 1,
    "hidden_size": WIDTH,
    "num_attention_heads": 4,
    "q_lora_rank": 8,
    "vocab_size": 2,
    "moe_intermediate_size": 8,
    "attn_implementation": "eager",
}
YARN = {"rope_type": "yarn", "rope_theta": 10000.0, "beta_fast": 32.0, "beta_slow": 1.0}
V3 = {
    "num_key_value_heads": 4,
    "qk_nope_head_dim": 8,
    "v_head_dim": 8,
    "intermediate_size": 8,
    "max_position_embeddings": 163840,
    "rope_parameters": YARN
    | {"factor": 40.0, "original_max_position_embeddings": 4096, "mscale": 1, "mscale_all_dim": 1},
}
V4 = {"o_groups": 2, "o_lora_rank": 8, "mlp_layer_types": ["moe"], "index_topk": 48}
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "v3": ("deepseek_v3", V3),
    "v32": ("deepseek_v32", V3 | {"index_topk": 48}),
    "v4_r4": ("deepseek_v4", V4 | {"layer_types": ["compressed_sparse_attention"]}),
    "v4_r128": ("deepseek_v4", V4 | {"layer_types": ["heavily_compressed_attention"]}),
}


def random_parameter(rng: np.random.Generator, name: str, shape: torch.Size) -> np.ndarray:
    if name == "sinks":  # Sinks of about 5 weigh as much as a window of tokens.
        return rng.normal(5, 1, shape)
    if name.endswith("bias"):
        return rng.normal(0, 0.5, shape)
    if "norm" in name:  # Larger compressed entries count even where there are only three.
        return rng.normal(2 if name == "compressor.kv_norm.weight" else 1, 0.2, shape)
    return rng.normal(0, shape[1] ** -0.5, shape)


def record(model_type: str, options: dict[str, Any]) -> dict[str, Any]:
    config = AutoConfig.for_model(model_type, **SMALL, **options)
    model = AutoModel.from_config(config).eval().requires_grad_(False)
    [layer], rng = model.layers, np.random.default_rng(0)
    arrays: dict[str, Any] = {"hidden": rng.normal(size=(LENGTH, WIDTH)).astype(np.float16)}
    hidden = torch.from_numpy(arrays["hidden"]).float()[None]

    for name, parameter in layer.self_attn.named_parameters():
        values = random_parameter(rng, name, parameter.shape).astype(np.float16)
        arrays[name.removesuffix(".weight")] = values
        parameter.copy_(torch.from_numpy(values))

    def keep_output(module: torch.nn.Module, args: Any, result: Any) -> None:
        arrays["output"] = result[0][0].numpy()

    def keep_selection(module: torch.nn.Module, args: Any, result: torch.Tensor) -> None:
        rising = np.sort(result[0].numpy().astype(np.uint16))  # -1 becomes the largest.
        arrays["selected"] = rising.astype(np.int16)

    # The whole model runs, so that it builds masks and angles. Only attention's input is replaced.
    layer.input_layernorm.register_forward_hook(lambda *_: hidden)
    layer.self_attn.register_forward_hook(keep_output)
    for name, module in layer.self_attn.named_modules():
        if name.endswith("indexer"):
            module.register_forward_hook(keep_selection)
    model(inputs_embeds=hidden, use_cache=False)

    frequencies = "compress_inv_freq" if model_type == "deepseek_v4" else "inv_freq"
    arrays["frequencies"] = model.rotary_emb.get_buffer(frequencies).numpy()
    return arrays | {"scale": layer.self_attn.scaling}


for name, (model_type, options) in MODELS.items():
    path = Path(__file__).with_name(f"deepseek_{name}.npz")
    np.savez_compressed(path, **record(model_type, options))
