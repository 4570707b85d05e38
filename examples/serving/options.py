"""What the commands that take prompts share."""

import argparse

import jax

from serving.files import ModelError
from serving.tokenizer import ByteTokenizer, ModelTokenizer


def positive(text: str) -> int:
    """A type for `argparse`."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text}")
    return int(text)


def default_dtype() -> str:
    return "float32" if jax.default_backend() == "cpu" else "bfloat16"


def encode_prompts(tokenizer: ByteTokenizer | ModelTokenizer, texts: list[str]) -> list[list[int]]:
    try:
        prompts = [tokenizer.encode_chat(text) for text in texts]
    except ModelError as error:
        raise SystemExit(f"error: {error}") from error
    if not all(prompts):
        raise SystemExit("error: --prompt is empty; give the model some text to continue")
    return prompts
