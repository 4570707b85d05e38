"""Records the blocks_v1_*.safetensors files, which every later release must still open.

    PYTHONPATH=tests python tests/data/record_blocks.py

Each holds blocks 2 and 0 of a cache whose bytes `patterned` gives. Never record them again: a new
format version gets new files.
"""

from pathlib import Path

import numpy as np
from helpers import to_cache
from reference import Spec, Twin

import jaxkv

SPECS = {
    "plain": Spec("bf16", S=2, H=3, D=4, value_dim=5),
    "static": Spec("int8/head", "HND", L=2, S=2, H=3, D=4),
    "token": Spec("e4m3/token/pow2", "KV_FIRST", L=2, S=2, H=3, D=4),
    "packed": Spec("INDEX_FP8", S=2),
}
BLOCKS, TAG = [2, 0], "weights-1"


def path_of(name):
    return Path(__file__).with_name(f"blocks_v1_{name}.safetensors")


def patterned(spec):
    twin = Twin(spec, 3)
    for at, array in enumerate(twin.moving):
        raw = array.view(np.uint8)
        raw[...] = (np.arange(raw.size).reshape(raw.shape) * 7 + at) % 251
    for at, scales in enumerate(twin.scales if spec.static else ()):
        scales[...] = np.arange(scales.size).reshape(scales.shape) / 8 + at + 1
    return twin


if __name__ == "__main__":
    for name, spec in SPECS.items():
        jaxkv.save_blocks(path_of(name), to_cache(patterned(spec)), BLOCKS, tag=TAG)
