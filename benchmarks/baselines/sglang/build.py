"""Compiles SGLang's kernels for Hopper from the headers in its wheel. Needs nvcc, but no GPU.

pip install apache-tvm-ffi==0.1.16
pip download --no-deps sglang==1.0.1
python -m benchmarks.baselines.sglang.build sglang-1.0.1-*.whl build/sglang
python -m benchmarks --sglang build/sglang
"""

import argparse
import importlib.util
import subprocess
import tempfile
import zipfile
from pathlib import Path

_JIT = "sglang/kernels/jit"
_MLA_STORE = (
    "FusedStoreCacheFlashMLAKernel<bf16_t, int32_t, 64, deepseek_v4::KVLayout::{}, true>::run"
)

# Header: {exported name: instantiation}. Each header becomes one library.
KERNELS = {
    "elementwise/kvcache.cuh": {"store": "StoreKVCacheKernel<2048, 2048, 128, true>::run"},
    "elementwise/fused_qknorm_rope.cuh": {"norm_and_rotate": "fused_qk_norm_rope"},
    "deepseek_v4/store.cuh": {
        "store_DSV4_584": _MLA_STORE.format("V4"),
        "store_DSV4_528": _MLA_STORE.format("V41"),
        "store_INDEX_FP8": "FusedStoreCacheIndexerKernel<bf16_t, int32_t, 64, true>::run",
    },
    "kvcacheio/hicache.cuh": {"transfer": "HiCacheKernel<2048, 1, 2, 1024>::run_one"},
    "kvcacheio/hicache_tma.cuh": {"transfer_tma": "HiCacheTmaKernel<32768, 6, 4, 4>::run_one"},
    "kvcacheio/hisparse.cuh": {
        "swap_in": "load_cache_to_device_buffer"
        "<960, 2048, 4096, true, false, 1, false, false, false, false, false>"
    },
}

_THEIR_FLAGS = ("-std=c++20", "-O3", "--expt-relaxed-constexpr", "-DSGL_CUDA_ARCH=900")
_FLAGS = (*_THEIR_FLAGS, "-gencode=arch=compute_90a,code=sm_90a", "-shared", "-Xcompiler=-fPIC")
_HEADER_FLAGS = {
    "elementwise/fused_qknorm_rope.cuh": (
        "--use_fast_math",
        "-DJIT_HEAD_DIM=128",
        "-DJIT_INTERLEAVE=0",
        "-DJIT_YARN=0",
    )
}


def compile_header(jit: Path, tvm_ffi: Path, header: str, output: Path, scratch: Path) -> None:
    exports = [
        f"TVM_FFI_DLL_EXPORT_TYPED_FUNC({name}, ({instantiation}));"
        for name, instantiation in KERNELS[header].items()
    ]
    includes = ["#include <tvm/ffi/function.h>", f'#include "{header}"']
    source = scratch / "exports.cu"
    source.write_text("\n".join([*includes, "namespace sglang {", *exports, "}\n"]))
    library = output / f"{Path(header).stem}.so"
    folders = [f"-I{folder}" for folder in (jit / "include", jit / "csrc", tvm_ffi / "include")]
    link = [f"-L{tvm_ffi / 'lib'}", "-ltvm_ffi"]
    flags = (*_FLAGS, *_HEADER_FLAGS.get(header, ()))
    subprocess.run(["nvcc", *flags, *folders, source, *link, "-o", library], check=True)
    print(library, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sglang", type=Path, help="the wheel, or the folder that holds sglang/")
    parser.add_argument("output", type=Path, help="the folder for the libraries")
    arguments = parser.parse_args()
    package = importlib.util.find_spec("tvm_ffi")
    if package is None or package.origin is None:
        parser.error("tvm_ffi is missing: pip install apache-tvm-ffi==0.1.16")

    with tempfile.TemporaryDirectory() as scratch:
        root = arguments.sglang
        if zipfile.is_zipfile(root):
            with zipfile.ZipFile(root) as wheel:
                wheel.extractall(scratch, [n for n in wheel.namelist() if n.startswith(_JIT)])
            root = Path(scratch)
        if not (root / _JIT).is_dir():
            parser.error(f"{arguments.sglang} holds no {_JIT}; expected sglang==1.0.1")
        arguments.output.mkdir(parents=True, exist_ok=True)
        for header in KERNELS:
            tvm_ffi = Path(package.origin).parent
            compile_header(root / _JIT, tvm_ffi, header, arguments.output, Path(scratch))


if __name__ == "__main__":
    main()
