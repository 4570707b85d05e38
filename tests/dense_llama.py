"""A Llama forward pass in float32 NumPy, over a whole sequence and with no cache."""

import numpy as np


def forward(model, tokens):
    """The logits `[T, vocabulary]`, and each layer's `(q, k, v)`. The weights are in NumPy."""
    config, x, recorded = model.config, model.embedding[tokens], []
    turns = np.exp(1j * np.arange(len(tokens))[:, None, None] * model.frequencies)

    def normalize(x, gain):
        return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + config.norm_eps) * gain

    def rotate(x):
        real, imaginary = np.split(x, 2, axis=-1)
        z = (real + 1j * imaginary) * turns
        return np.concatenate([z.real, z.imag], axis=-1, dtype=np.float32)

    for layer in range(config.num_layers):
        w = {name: stacked[layer] for name, stacked in model.layers.items()}
        h = normalize(x, w["attention_norm"])
        q, k, v = ((h @ w[name].T).reshape(len(x), -1, config.head_dim) for name in "qkv")
        recorded.append((rotate(q), rotate(k), v))
        x = x + attention(*recorded[-1]).reshape(len(x), -1) @ w["o"].T
        h = normalize(x, w["mlp_norm"])
        gate = h @ w["gate"].T
        x = x + (gate * (1 + np.tanh(gate / 2)) / 2 * (h @ w["up"].T)) @ w["down"].T
    return normalize(x, model.norm) @ model.head.T, recorded


def attention(q, k, v):
    """Causal attention of the last tokens `[T, Hq, D]` over all of them `[N, H, D]`."""
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    scores = np.einsum("thd,nhd->htn", q, k) * q.shape[-1] ** -0.5
    scores[:, ~np.tri(len(q), len(k), len(k) - len(q), dtype=bool)] = -np.inf
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return np.einsum("htn,nhd->thd", weights / weights.sum(axis=-1, keepdims=True), v)
