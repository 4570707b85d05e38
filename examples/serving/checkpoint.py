"""Llama checkpoints in the Hugging Face format, from the Hub or a folder.

The packages that read them are imported on use, so that random weights need only JAX.
"""

import argparse
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from serving.files import ModelError, fetch, read_json, reading
from serving.llama import Config, Llama, random_llama, rotary_frequencies
from serving.tokenizer import ByteTokenizer, ModelTokenizer

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_SUPPORTED = {
    "model_type": "llama",
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "quantization_config": None,
    "transformers_weights": None,
}
# What `transformers` assumes where config.json is silent.
_DEFAULTS: dict[str, Any] = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
}


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--model", default=DEFAULT_MODEL, help="a Hub name or a folder (default: %(default)s)"
    )
    source.add_argument(
        "--random-weights", action="store_true", help="a small untrained model; needs no network"
    )


def model_from_arguments(
    args: argparse.Namespace, dtype: DTypeLike
) -> tuple[Llama, ByteTokenizer | ModelTokenizer]:
    if args.random_weights:
        return random_llama(dtype), ByteTokenizer()
    try:
        return load(args.model, dtype)
    except ModelError as error:
        raise SystemExit(f"error: {error}") from error
    except ModuleNotFoundError as error:
        raise SystemExit(
            f"error: {error}. Run `pip install '.[examples]'`, or pass --random-weights."
        ) from error


def load(model: str, dtype: DTypeLike) -> tuple[Llama, ModelTokenizer]:
    """Reads a model, and refuses an unsupported one before downloading its weights."""
    folder = fetch(model, "config.json", "generation_config.json")
    with reading(folder / "config.json") as path:
        settings = _DEFAULTS | read_json(path)
        config = _config(settings, _stop_tokens(folder))
        frequencies = _frequencies(settings, config.head_dim)
    tokenizer = ModelTokenizer(fetch(model, *ModelTokenizer.FILES))
    tensors = _tensors(model)

    def take(name: str, *shape: int) -> np.ndarray:
        tensor = tensors.pop(f"{name}.weight", None)
        if tensor is None or tensor.shape != shape:
            found = "none" if tensor is None else tensor.shape
            raise ModelError(f"config.json implies {name}.weight of {shape}; {model} has {found}.")
        return tensor.astype(dtype)

    def stack(name: str, *shape: int) -> jax.Array:
        layers = [take(f"layers.{layer}.{name}", *shape) for layer in range(config.num_layers)]
        return jax.device_put(np.stack(layers))

    width, inner = settings["hidden_size"], settings["intermediate_size"]
    q_width, kv_width = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
    layers = {
        "attention_norm": stack("input_layernorm", width),
        "q": stack("self_attn.q_proj", q_width, width),
        "k": stack("self_attn.k_proj", kv_width, width),
        "v": stack("self_attn.v_proj", kv_width, width),
        "o": stack("self_attn.o_proj", width, q_width),
        "mlp_norm": stack("post_attention_layernorm", width),
        "gate": stack("mlp.gate_proj", inner, width),
        "up": stack("mlp.up_proj", inner, width),
        "down": stack("mlp.down_proj", width, inner),
    }
    names = ["embed_tokens", "lm_head"]
    if settings.get("tie_word_embeddings"):  # either one stands in for the other
        names = [name for name in names if f"{name}.weight" in tensors] or names
    tables = [jax.device_put(take(name, settings["vocab_size"], width)) for name in names]
    llama = Llama(
        config,
        embedding=tables[0],
        layers=layers,
        norm=jax.device_put(take("norm", width)),
        head=tables[-1],
        frequencies=jax.device_put(frequencies.astype(np.float32)),
    )
    return llama, tokenizer


def _tensors(model: str) -> dict[str, np.ndarray]:
    """Those in model.safetensors or, without that file, in the shards that the index names."""
    from safetensors.numpy import load_file

    names = ["model.safetensors"]
    folder = fetch(model, *names, "model.safetensors.index.json")
    index = folder / "model.safetensors.index.json"
    if index.exists() and not (folder / names[0]).exists():
        with reading(index):
            names = sorted(set(read_json(index)["weight_map"].values()))
            if any(Path(name).is_absolute() or ".." in Path(name).parts for name in names):
                raise ValueError("it names a file outside the folder")
        folder = fetch(model, *names)
    tensors: dict[str, np.ndarray] = {}
    for name in names:
        with reading(folder / name) as path:
            tensors |= {key.removeprefix("model."): x for key, x in load_file(path).items()}
    return tensors


def _stop_tokens(folder: Path) -> tuple[int, ...]:
    """Those of generation_config.json. config.json counts only where there is no such file."""
    path = folder / "generation_config.json"
    with reading(path if path.exists() else folder / "config.json") as path:
        stop = read_json(path).get("eos_token_id")
        return () if stop is None else tuple(int(token) for token in np.ravel(stop))


def _config(settings: dict[str, Any], stop_tokens: tuple[int, ...]) -> Config:
    for key, supported in _SUPPORTED.items():
        if settings.get(key, supported) != supported:
            raise ModelError(
                f"unsupported architecture: config.json has {key}={settings[key]!r}, and this "
                f"example needs {supported!r}. Try a Llama-style model such as {DEFAULT_MODEL}."
            )

    def size(key: str, default: int | None = None) -> int:
        value = default if settings.get(key) is None else settings[key]
        if not isinstance(value, int) or value < 1:
            raise ValueError(f"{key} is {value!r}; expected a positive integer")
        return value

    num_heads = size("num_attention_heads")
    return Config(
        num_layers=size("num_hidden_layers"),
        num_heads=num_heads,
        num_kv_heads=size("num_key_value_heads", num_heads),
        head_dim=size("head_dim", size("hidden_size") // num_heads),
        norm_eps=float(settings["rms_norm_eps"]),
        stop_tokens=stop_tokens,
    )


def _frequencies(settings: dict[str, Any], head_dim: int) -> np.ndarray:
    rope = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    frequencies = rotary_frequencies(head_dim, rope.get("rope_theta", settings["rope_theta"]))
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return frequencies
    if kind == "llama3":
        # Slow down the waves that turn only a few times in the original context.
        key = "original_max_position_embeddings"
        context = settings.get(key) or rope.get(key) or settings["max_position_embeddings"]
        turns = context * frequencies / (2 * np.pi)
        ramp = [rope["low_freq_factor"], rope["high_freq_factor"]]
        return frequencies * np.interp(turns, ramp, [1 / rope["factor"], 1])
    raise ModelError(
        f"unsupported rope scaling {kind!r}: this example has 'default' and 'llama3'. "
        f"Try a model such as {DEFAULT_MODEL}."
    )
