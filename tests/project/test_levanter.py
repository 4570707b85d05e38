"""Levanter's engine on jaxkv, against Levanter's dense forward pass. Run `make test-levanter`."""

import dataclasses
import importlib.util
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkv

# Not `importorskip`: an install of Levanter that cannot be imported is a failure.
if importlib.util.find_spec("levanter") is None:
    pytest.skip("Levanter is not installed; run `make test-levanter`", allow_module_level=True)

sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))

import equinox as eqx
import haliax as hax
import levanter_adapter
from levanter.inference import engine as inference
from levanter.inference.jit_scheduler import SeqDecodingParams
from levanter.inference.utils import INVALID
from levanter.layers.attention import AttentionBackend, AttentionMask
from levanter.models.llama import LlamaConfig, LlamaLMHeadModel

VOCABULARY, NEW_TOKENS, MAX_LENGTH = 64, 10, 32


@pytest.fixture(autouse=True)
def full_precision():
    with jax.default_matmul_precision("highest"):
        yield


def llama(**sizes):
    config = LlamaConfig(
        max_seq_len=MAX_LENGTH,
        intermediate_dim=32,
        attn_backend=AttentionBackend.VANILLA,
        **{"hidden_dim": 64, "num_layers": 2, "num_heads": 4, "num_kv_heads": 2} | sizes,
    )
    return LlamaLMHeadModel.init(hax.Axis("vocab", VOCABULARY), config, key=jax.random.key(0))


def new_engine(model, **options):
    options = {"page_size": 4, "max_pages": 40, "compute_dtype": jnp.float32} | options
    config = inference.InferenceEngineConfig(
        max_seq_len=MAX_LENGTH,
        max_seqs=6,
        max_seqs_in_prefill=6,
        max_prefill_size=48,
        max_rounds=4,
        max_queued_tokens=16,
        **options,
    )
    return inference.InferenceEngine.from_model_with_config(model, None, config)


def generate(engine, rng, lengths, generations):
    """Samples at temperature 1. Returns each answer's prompt, and Levanter's result."""
    requests = []
    for i, (length, count) in enumerate(zip(lengths, generations, strict=True)):
        params = dataclasses.replace(
            SeqDecodingParams.default(),
            max_num_tokens=jnp.int32(length + NEW_TOKENS),
            temperature=jnp.float32(1),
            key=jax.random.PRNGKey(i),
        )
        prompt = rng.integers(VOCABULARY, size=length).tolist()
        requests.append(inference.Request(prompt, i, params, count))
    prompts = [x.prompt_tokens for x in requests for _ in range(x.n_generations)]
    return prompts, engine.generate(requests)


@eqx.filter_jit
def dense_logprobs(model, tokens):
    logits = model(hax.named(tokens, "position"), attn_mask=AttentionMask.causal())
    return jax.nn.log_softmax(logits.rearrange(("position", "vocab")).array)


def largest_error(model, prompts, result):
    """Of the sampled tokens' log-probabilities. It is NaN if any of them is."""
    errors = []
    for prompt, answer, logprobs in zip(prompts, result.tokens, result.logprobs, strict=True):
        assert len(answer) == NEW_TOKENS
        dense = np.asarray(dense_logprobs(model, np.resize(prompt + answer, MAX_LENGTH)))
        errors.append(dense[len(prompt) - 1 + np.arange(NEW_TOKENS), answer] - logprobs)
    return np.abs(errors).max()


@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float32, 1e-5), (jnp.bfloat16, 2e-2)])
def test_logprobs_equal_the_dense_pass(dtype, tolerance, rng):
    model = llama()
    engine = new_engine(model, compute_dtype=dtype)
    levanter_adapter.use_jaxkv(engine)
    # A clone copies its prompt's page. The second batch fills every row, and meets stale pages.
    for lengths, generations in [([3, 1, 13], [2, 1, 1]), ([2, 8, 5, 18], [3, 1, 1, 1])]:
        prompts, result = generate(engine, rng, lengths, generations)
        assert largest_error(model, prompts, result) < tolerance
        assert result.tokens[0] != result.tokens[1]
    assert all(isinstance(layer.kv_pages, jaxkv.Cache) for layer in engine.gen_state.cache)


def test_other_engines_keep_their_own_attention(rng):
    model = llama(num_layers=1)
    levanter_adapter.use_jaxkv(new_engine(model))
    engine = new_engine(model)
    assert largest_error(model, *generate(engine, rng, [7, 3], [1, 1])) < 1e-5
    # The manual warns of this: Levanter's clones lack their prompt's full pages, without jaxkv too.
    assert largest_error(model, *generate(engine, rng, [7], [2])) > 0.1


@pytest.mark.parametrize("offset", [3, 9, 100], ids=["prompt", "answer", "unused"])
def test_a_pool_in_which_the_padding_value_is_a_slot(offset, rng):
    """Pages are so large that slot 2,000,000 is at this offset in the second one."""
    model = llama(hidden_dim=16, num_layers=1, num_heads=2, num_kv_heads=1)
    engine = new_engine(model, page_size=INVALID - offset, max_pages=2)
    levanter_adapter.use_jaxkv(engine)
    assert largest_error(model, *generate(engine, rng, [6, 6], [1, 1])) < 1e-5

    written = np.flatnonzero(np.asarray(engine.gen_state.cache[0].kv_pages.arrays[0]).any((2, 3)))
    stored = range(6 + NEW_TOKENS - 1)
    assert written.tolist() == [start + i for start in (0, INVALID - offset) for i in stored]


def test_a_pool_in_which_the_padding_value_is_a_page_is_refused():
    model = llama(hidden_dim=4, num_layers=1, num_heads=2, num_kv_heads=1)
    with pytest.raises(ValueError, match="2000000, which is a page in a pool of 2000001"):
        levanter_adapter.use_jaxkv(new_engine(model, page_size=1, max_pages=INVALID + 1))
