"""Records gpt_oss_attention.npz: two of gpt-oss's attention layers, with small random weights.

    python tests/data/record_gpt_oss.py  # with torch 2.13.0 and transformers 5.27.1

Layer 0 has a sliding window and layer 1 has none. Both read `hidden` `[200, 32]`, and have 8 query
heads and 2 KV heads of 64. The model runs in float32, on values that float16 holds exactly.

q_weight, k_weight, v_weight, o_weight  `[2, outputs, inputs]`
q_bias, k_bias, v_bias, o_bias          `[2, outputs]`
sinks                                   `[2, 8]`
cos, sin                                `[200, 32]`, times YaRN's attention factor
window                                  128, which counts the query's own token
output                                  `[2, 200, 32]`, after the output projection
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import GptOssConfig, GptOssModel

LENGTH, WIDTH = 200, 32

# The head size, window and YaRN parameters are the defaults, which are those of the real model.
config = GptOssConfig(
    num_hidden_layers=2,
    layer_types=["sliding_attention", "full_attention"],
    hidden_size=WIDTH,
    num_attention_heads=8,
    num_key_value_heads=2,
    vocab_size=1,
    intermediate_size=8,
    num_local_experts=4,
    attn_implementation="eager",
)
model = GptOssModel(config).eval().requires_grad_(False)
rng = np.random.default_rng(0)
arrays = {"hidden": rng.normal(size=(LENGTH, WIDTH)).astype(np.float16)}
hidden = torch.from_numpy(arrays["hidden"]).float()[None]

for name, parameter in model.layers[0].self_attn.named_parameters():
    # Sinks of about 5 weigh as much as a window of tokens.
    mean, spread = (5, 2) if name == "sinks" else (0, 0.5)
    if name.endswith("weight"):
        spread = parameter.shape[1] ** -0.5
    values = rng.normal(mean, spread, (2, *parameter.shape)).astype(np.float16)
    arrays[name.replace("_proj.", "_")] = values
    for layer, value in zip(model.layers, values, strict=True):
        layer.self_attn.get_parameter(name).copy_(torch.from_numpy(value))

outputs = []


def record(module: torch.nn.Module, args: Any, kwargs: dict[str, Any], result: Any) -> None:
    arrays["cos"], arrays["sin"] = (x[0].numpy() for x in kwargs["position_embeddings"])
    outputs.append(result[0][0].numpy())


# The whole model runs, so that it builds the masks and angles. Only attention's input is replaced.
for layer in model.layers:
    layer.input_layernorm.register_forward_hook(lambda *_: hidden)
    layer.self_attn.register_forward_hook(record, with_kwargs=True)
model(inputs_embeds=hidden, use_cache=False)

path = Path(__file__).with_name("gpt_oss_attention.npz")
np.savez(path, **arrays, window=config.sliding_window, output=np.stack(outputs))
