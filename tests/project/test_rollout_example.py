"""The rollout example against a dense forward pass, and against itself without sharing."""

import dataclasses
import re
import sys
from pathlib import Path

import dense_llama
import jax
import numpy as np
import pytest

import jaxkv

sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))

import rollout
from serving.llama import Config, random_llama

GROUP, MAX_TOKENS, STOP = 3, 10, tuple(range(24))
PROMPTS = [list(range(40, 51)), list(range(90, 98)), [7]]  # Blocks of 4: 2.75, 2 and 0.25.


@pytest.fixture(autouse=True)
def full_precision():
    with jax.default_matmul_precision("highest"):
        yield


@pytest.fixture(scope="module")
def model():
    return dataclasses.replace(random_llama(np.float32), config=Config(stop_tokens=STOP))


def sample(model, prompts, group, num_blocks):
    """Also checks that the cache is updated in place, and each log-probability."""
    cache = jaxkv.allocate(model.cache_spec(4), num_blocks)
    arguments = cache, model, rollout.left_padded(prompts), jax.random.key(0)
    address = cache.arrays[0].unsafe_buffer_pointer()
    cache, samples = rollout.rollout(*arguments, group=group, max_tokens=MAX_TOKENS)
    assert cache.arrays[0].unsafe_buffer_pointer() == address

    samples, weights = jax.device_get((samples, model))
    for row, (tokens, log_probs) in enumerate(zip(samples.tokens, samples.log_probs)):
        prompt, answer = prompts[row // group], tokens[tokens >= 0].tolist()
        assert not set(answer[:-1]) & set(STOP)
        logits = dense_llama.forward(weights, prompt + answer)[0][len(prompt) - 1 : -1]
        expected = logits[range(len(answer)), answer] - np.log(np.exp(logits).sum(-1))
        np.testing.assert_allclose(log_probs[: len(answer)], expected, atol=1e-3)
        assert not log_probs[len(answer) :].any()
    return samples


def cut_short(samples):
    lengths = (samples.tokens >= 0).sum(1)
    return (lengths < MAX_TOKENS) & ~np.isin(samples.tokens, STOP).any(1)


def test_sharing_saves_blocks_and_changes_no_token(model):
    shared = sample(model, PROMPTS, GROUP, 13)
    apart = sample(model, [prompt for prompt in PROMPTS for _ in range(GROUP)], 1, 48)
    np.testing.assert_array_equal(shared.tokens, apart.tokens)
    assert shared.peak_blocks < shared.peak_unshared == apart.peak_blocks
    assert len({tuple(row) for row in shared.tokens}) == len(shared.tokens)
    assert not cut_short(shared).any()
    assert 0 < (shared.tokens[:, -1] < 0).sum() < len(shared.tokens)


def test_a_small_pool_cuts_answers_short_but_spoils_none(model):
    samples = sample(model, [PROMPTS[0]] * 3, GROUP, 13)
    assert samples.peak_blocks == 13
    assert 0 < cut_short(samples).sum() < len(samples.tokens)


@pytest.mark.parametrize("option", ["--group=0", "--max-tokens=-3", "--group=1.5"])
def test_the_command_refuses_counts_that_are_not_positive(option, capsys):
    with pytest.raises(SystemExit):
        rollout.main(["--random-weights", option])
    assert "expected a positive integer" in capsys.readouterr().err


def test_the_command_reports_blocks(capsys):
    rollout.main(["--random-weights", "--prompt=" + "x" * 18, "--group=4", "--max-tokens=10"])
    out = capsys.readouterr().out
    assert len(re.findall(r"-\d+\.\d  '(?:\w\w ?){10}'", out)) == 4
    # 40 tokens of prompt and 9 stored ones of each answer: 2 shared blocks, and 2 for each row.
    assert "10 with sharing, 16 without" in out
