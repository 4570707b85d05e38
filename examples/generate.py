"""Generates text with a Llama-style model whose KV cache is kept by jaxkv.

The default pool is small on purpose: prompts reuse cached blocks, and take turns in host
memory. The engine is in serving/.
"""

import argparse
import math
import sys
import time
from pathlib import Path

import jax
from serving.checkpoint import add_model_arguments, model_from_arguments
from serving.engine import Engine
from serving.kv_formats import KV_FORMATS, static_scales
from serving.options import default_dtype, encode_prompts, positive
from serving.scheduler import Limits

BLOCK_SIZE = 16
CALIBRATION_TOKENS = 512
PROMPTS = [
    "Explain why the sky is blue.",
    "Explain why the sea is salty.",
    "Write a short story about a lighthouse.",
    "What is the capital of France?",
    "Give me three tips for learning Python.",
    "Write a Python function that reverses a string.",
]


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_arguments(parser)
    parser.add_argument("--prompt", action="append", help="repeat it for several prompts")
    parser.add_argument(
        "--max-tokens", type=positive, default=48, help="for each prompt (default: %(default)s)"
    )
    parser.add_argument(
        "--kv-format",
        choices=KV_FORMATS,
        metavar="FORMAT",
        help="one of %(choices)s (default: as --dtype); static scales are fitted to the prompts",
    )
    parser.add_argument(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        help="of the weights (default: bfloat16 on a GPU, float32 on a CPU)",
    )
    parser.add_argument(
        "--blocks",
        type=positive,
        help=f"size of the device pool, in blocks of {BLOCK_SIZE} tokens (default: two sequences)",
    )
    parser.add_argument(
        "--saved-prompts",
        type=Path,
        metavar="FOLDER",
        help="keep the prompts' blocks there, and skip the prefill of those that it already has",
    )
    return parser.parse_args(argv)


def progress(message: str, end: str = "\n") -> None:
    print(message, end=end, file=sys.stderr, flush=True)


def run(engine: Engine) -> float:
    """Steps until every sequence has finished, and returns the seconds that took."""
    scheduler, start = engine.scheduler, time.perf_counter()
    while scheduler.num_unfinished:
        before = scheduler.num_unfinished
        engine.step()
        if sys.stderr.isatty() or scheduler.num_unfinished < before:
            progress(
                f"{scheduler.stats.generated:5} tokens; {len(scheduler.running)} running, "
                f"{len(scheduler.waiting)} waiting ",
                end="\r" if sys.stderr.isatty() and scheduler.num_unfinished else "\n",
            )
    return time.perf_counter() - start


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    texts = args.prompt or PROMPTS
    dtype = args.dtype or default_dtype()
    format_name = args.kv_format or dtype
    format = KV_FORMATS[format_name]

    progress(f"Loading {'random weights' if args.random_weights else args.model} in {dtype}")
    model, tokenizer = model_from_arguments(args, KV_FORMATS[dtype])
    prompts = encode_prompts(tokenizer, texts)

    width = math.ceil((max(map(len, prompts)) + args.max_tokens) / BLOCK_SIZE)
    limits = Limits(args.blocks or 2 * width, width, BLOCK_SIZE, num_host_blocks=4 * width)
    sample = [token for prompt in prompts for token in prompt][:CALIBRATION_TOKENS]
    scales, device = static_scales(model, format, sample), jax.devices()[0].device_kind
    try:
        engine = Engine(model, limits, format, scales, args.saved_prompts)
        sequences = [engine.add(prompt, args.max_tokens) for prompt in prompts]
        progress(f"Compiling for {device}, with {limits.num_blocks} blocks of {format_name}")
        engine.warm_up()
        seconds = run(engine)
    except (ImportError, OSError, ValueError) as error:  # too few blocks, or --saved-prompts
        raise SystemExit(f"error: {error}") from error

    for text, sequence in zip(texts, sequences, strict=True):
        print(f"\n> {text}\n{tokenizer.decode(sequence.completion)}")
    stats = engine.scheduler.stats
    print(f"\n{stats.generated} tokens, {stats.generated / seconds:.1f} tokens/s on {device}")
    print(f"Prefilled {stats.prefilled} of {sum(map(len, prompts))} prompt tokens")
    print(
        f"Blocks: {stats.reused} reused, {stats.offloaded} offloaded, {stats.restored} restored, "
        f"{stats.loaded} loaded from files"
    )


if __name__ == "__main__":
    main()
