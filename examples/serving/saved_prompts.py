"""Prompts' blocks in a folder, so that a later run need not compute them."""

import hashlib
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxkv
from serving.llama import Llama
from serving.scheduler import Row

_transfer = jax.jit(jaxkv.transfer_blocks, donate_argnums=1)


class SavedPrompts:
    """A file for each full block, so prompts that begin alike share files, and shapes are fixed.

    A file's name and tag are a digest of all that its bytes depend on: the weights, the cache's
    format and scales, and the tokens up to the block's end. Other runs' files are never opened.
    """

    def __init__(self, folder: Path, model: Llama, spec: jaxkv.CacheSpec, scales: Any) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._size = folder, spec.block_size
        self._digest = hashlib.sha256(repr((model.config, spec)).encode())
        for array in jax.tree.leaves((model, scales)):
            self._digest.update(np.asarray(array).tobytes())

    def match(self, prompt: list[int]) -> int:
        """How many leading tokens are saved, short of the last, whose logits must be computed."""
        paths = self._paths(prompt[:-1])
        return self._size * next((i for i, x in enumerate(paths) if not x.exists()), len(paths))

    def load(self, cache: jaxkv.Cache, rows: list[Row]) -> jaxkv.Cache:
        for sequence, positions, table in rows:
            files = list(zip(self._paths(sequence.tokens[: positions.stop]), table))
            for path, block in files[positions.start // self._size :]:
                cache = _transfer(
                    jaxkv.load_blocks(path, cache, tag=path.stem), cache, [0], [block]
                )
        return cache

    def save(self, cache: jaxkv.Cache, rows: list[Row]) -> None:
        """Writes what the folder lacks of the prompts that these rows have just completed."""
        for sequence, positions, table in rows:
            if positions.stop == sequence.prompt_length:
                for path, block in zip(self._paths(sequence.tokens[: positions.stop]), table):
                    if not path.exists():
                        jaxkv.save_blocks(path, cache, [block], tag=path.stem)

    def _paths(self, tokens: list[int]) -> list[Path]:
        digest, paths = self._digest.copy(), []
        for end in range(self._size, len(tokens) + 1, self._size):
            digest.update(np.array(tokens[end - self._size : end], "<i8").tobytes())
            paths.append(self._folder / f"{digest.hexdigest()}.safetensors")
        return paths
