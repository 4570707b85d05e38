"""jaxkv's speed beside the hardware's ceilings and its rivals: `python -m benchmarks`.

A subject is a module whose `run()` yields one `Row` for each line of the table:

    def run() -> Iterator[Row]:
        yield Row("Store, 64 tokens", partial(measure_store, tokens=64))

    def measure_store(tokens: int) -> Result:
        seconds, cache = time_updates(jaxkv.store, cache, inputs, calls=SMALL_CALLS)
        return Result(seconds, correct=..., rivals={XLA: ...}, targets=[as_fast(XLA, 1.7)])

A row is measured only if the command line selects it, so `run()` itself does no work.
"""

from typing import NamedTuple


class Subject(NamedTuple):
    module: str
    title: str  # in the report


SUBJECTS = {
    "ceilings": Subject("harness.ceilings", "Ceilings"),
    "plain": Subject("suites.tokens.plain", "Store and load, bfloat16"),
    "quantized": Subject("suites.tokens.quantized", "Store and load, quantized"),
    "small": Subject("suites.tokens.small", "Stores of 1 to 256 tokens"),
    "rotate": Subject("suites.rotate.rotate", "QK norm, RoPE and store"),
    "copies": Subject("suites.moves.copies", "Moves on the device"),
    "transfers": Subject("suites.moves.transfers", "Host transfers"),
    "overlap": Subject("suites.moves.overlap", "Transfers during a step"),
    "padding": Subject("suites.moves.padding", "Padded moves, in 32 layers"),
    "block_pool": Subject("suites.prefix.block_pool", "Prefix cache bookkeeping, on the CPU"),
    "pages": Subject("suites.pages.extend", "The allocator inside jit"),
    "scaling": Subject("suites.tokens.scaling", "Scaling and compile time"),
    "swap_in": Subject("suites.sparse.swap_in", "Sparse swap-in"),
    "indexer": Subject("suites.sparse.indexer", "The indexer"),
    "attention": Subject("suites.attention.decode", "Decode attention"),
    "prefill": Subject("suites.attention.prefill", "Prompts and mixed batches"),
    "latent": Subject("suites.attention.latent", "Latent and sparse attention"),
    "decode_step": Subject("suites.attention.decode_step", "Whole decode step"),
    "serving": Subject("suites.serving.engine", "Serving"),
    "unusual": Subject("suites.sweep.unusual", "Unusual heads and blocks"),
    "sweep": Subject("suites.sweep.operations", "The sweep over shapes"),
}
"""By their names on the command line."""
