"""Records qwen3_attention.npz: a Qwen3 attention layer, with QK norm and small random weights.

    python tests/data/record_qwen3.py  # with torch 2.13.0 and transformers 5.27.1

It reads `hidden` `[40, 16]`, and has 4 query heads and 2 KV heads of 128. The model runs in
float32, on values that float16 holds exactly.

q_weight, k_weight, v_weight, o_weight  `[outputs, inputs]`
q_norm, k_norm                          `[128]`
cos, sin                                `[40, 64]`: the model repeats these for a head's second half
eps                                     of the norms
output                                  `[40, 16]`, after the output projection
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import Qwen3Config, Qwen3Model

LENGTH, WIDTH, HEAD_DIM = 40, 16, 128

config = Qwen3Config(
    num_hidden_layers=1,
    hidden_size=WIDTH,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=HEAD_DIM,
    rope_parameters={"rope_type": "default", "rope_theta": 1e6},
    vocab_size=1,
    intermediate_size=8,
    attn_implementation="eager",
)
model = Qwen3Model(config).eval().requires_grad_(False)
(layer,), rng = model.layers, np.random.default_rng(0)

# Every fourth token is so faint that eps matters.
sizes = np.where(np.arange(LENGTH) % 4 == 1, 1e-3, 2)[:, None]
arrays = {"hidden": (sizes * rng.normal(size=(LENGTH, WIDTH))).astype(np.float16)}
hidden = torch.from_numpy(arrays["hidden"]).float()[None]
for name, parameter in layer.self_attn.named_parameters():
    mean, spread = (1, 0.5) if "norm" in name else (0, parameter.shape[1] ** -0.5)
    values = rng.normal(mean, spread, parameter.shape).astype(np.float16)
    arrays[name.replace("_proj.", "_").removesuffix(".weight")] = values
    parameter.copy_(torch.from_numpy(values))


def record(module: torch.nn.Module, args: Any, kwargs: dict[str, Any], result: Any) -> None:
    angles = (x[0, :, : HEAD_DIM // 2].numpy() for x in kwargs["position_embeddings"])
    arrays["cos"], arrays["sin"], arrays["output"] = *angles, result[0][0].numpy()


# The whole model runs, so that it builds the mask and angles. Only attention's input is replaced.
layer.input_layernorm.register_forward_hook(lambda *_: hidden)
layer.self_attn.register_forward_hook(record, with_kwargs=True)
model(inputs_embeds=hidden, use_cache=False)

np.savez(Path(__file__).with_name("qwen3_attention.npz"), **arrays, eps=config.rms_norm_eps)
