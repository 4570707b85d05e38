"""What DeepSeek's attention layers do around their caches, in NumPy, from recorded weights."""

import pathlib

import numpy as np

WINDOW, ROTATED = 128, 64


class Layer:
    """`inputs` has a row for each token; `finish` turns attention's result into the output."""

    def __init__(self, name):
        with np.load(pathlib.Path(__file__).parents[1] / "data" / f"deepseek_{name}.npz") as file:
            self.recorded = {key: file[key].astype(np.float64) for key in file}
        self.hidden, self.scale = self.recorded["hidden"], float(self.recorded["scale"])
        self.positions = np.arange(len(self.hidden))
        self.selected = self.recorded.get("selected")

    def linear(self, name, x):
        return x @ self.recorded[name].T

    def norm(self, name, x):
        return normalized(x) * self.recorded[name]

    def rotate(self, x, positions, a, b):
        """Of `[tokens, heads, D]`, whose pairs are the columns `a` and `b`."""
        angles = positions[:, None, None] * self.recorded["frequencies"]
        x, cos, sin = x.copy(), np.cos(angles), np.sin(angles)
        x[..., a], x[..., b] = x[..., a] * cos - x[..., b] * sin, x[..., a] * sin + x[..., b] * cos
        return x

    def rotate_last(self, x, positions):
        return self.rotate(x, positions, slice(-ROTATED, None, 2), slice(1 - ROTATED, None, 2))

    def indexer_weights(self, name):
        weights = self.linear(name, self.hidden)
        return weights * (128 * weights.shape[1]) ** -0.5


class V3(Layer):
    """Also V3.2. K's up-projection is absorbed into the query, and V's follows attention."""

    def __init__(self, name):
        super().__init__(name)
        low_rank = self.norm("q_a_layernorm", self.linear("q_a_proj", self.hidden))
        query = self.rotate_last(heads(self.linear("q_b_proj", low_rank), 72), self.positions)
        key_up, self.value_up = self.recorded["kv_b_proj"].reshape(4, 2, 8, 512).swapaxes(0, 1)
        absorbed = np.einsum("thd,hdc->thc", query[..., :-ROTATED], key_up)
        rows = heads(self.linear("kv_a_proj_with_mqa", self.hidden), 576)
        rows[..., :512] = self.norm("kv_a_layernorm", rows[..., :512])
        self.inputs = {
            "query": np.concatenate([absorbed, query[..., -ROTATED:]], -1),
            "rows": self.rotate_last(rows, self.positions),
        }
        if self.selected is None:
            return
        keys = heads(self.linear("indexer.wk", self.hidden), 128)
        keys = self.norm("indexer.k_norm", keys - keys.mean(-1, keepdims=True))
        halves = self.positions, slice(ROTATED // 2), slice(ROTATED // 2, ROTATED)
        self.inputs |= {
            "index_query": self.rotate(heads(self.linear("indexer.wq_b", low_rank), 128), *halves),
            "index_keys": self.rotate(keys + self.recorded["indexer.k_norm.bias"], *halves),
            "weights": self.indexer_weights("indexer.weights_proj"),
        }

    def finish(self, output):
        values = np.einsum("thc,hdc->thd", output, self.value_up)
        return self.linear("o_proj", values.reshape(len(values), -1))


class V4(Layer):
    def __init__(self, name):
        super().__init__(name)
        self.ratio = len(self.recorded["compressor.position_bias"])
        low_rank = self.norm("q_a_norm", self.linear("q_a_proj", self.hidden))
        query = normalized(heads(self.linear("q_b_proj", low_rank), 512))
        rows = self.norm("kv_norm", heads(self.linear("kv_proj", self.hidden), 512))
        self.inputs = {
            "query": self.rotate_last(query, self.positions),
            "rows": self.rotate_last(rows, self.positions),
            "entries": self.compress("compressor", 512),
        }
        if self.selected is None:
            return
        query = heads(self.linear("compressor.indexer.q_b_proj", low_rank), 128)
        self.inputs |= {
            "index_query": self.rotate_last(query, self.positions),
            "index_keys": self.compress("compressor.indexer", 128),
            "weights": self.indexer_weights("compressor.indexer.scorer.weights_proj"),
        }

    def compress(self, name, width):
        """The last token of each group gets the group's entry, and the others NaN.

        An entry is a gated mean of its tokens. With projections of twice the width, the first half
        of each goes to the next group's entry.
        """
        ends = self.positions[self.ratio - 1 :: self.ratio]
        groups = self.hidden[: ends[-1] + 1].reshape(len(ends), self.ratio, -1)
        values = self.linear(f"{name}.kv_proj", groups)
        gates = self.linear(f"{name}.gate_proj", groups) + self.recorded[f"{name}.position_bias"]
        weights = np.exp(gates)
        sums = np.stack([(weights * values).sum(1), weights.sum(1)])
        if sums.shape[-1] > width:
            sums[:, 1:, width:] += sums[:, :-1, :width]
        entries = self.norm(f"{name}.kv_norm", (sums[0] / sums[1])[:, None, -width:])
        by_token = np.full((len(self.hidden), 1, width), np.nan)
        by_token[ends] = self.rotate_last(entries, ends + 1 - self.ratio)
        return by_token

    def finish(self, output):
        groups = self.rotate_last(output, -self.positions).reshape(len(output), 2, -1)
        narrow = np.einsum("tgc,gdc->tgd", groups, self.recorded["o_a_proj"].reshape(2, 8, -1))
        return self.linear("o_b_proj", narrow.reshape(len(output), -1))


def heads(x, width):
    return x.reshape(len(x), -1, width)


def normalized(x):
    return x / np.sqrt(np.mean(x**2, -1, keepdims=True) + 1e-6)
