// The cache as tensors of the copy engine (TMA), which moves a page's rows with one instruction.
#pragma once

#include "attention/prefill/pages.h"
#include "gpu/hopper.h"

namespace jaxkv {

// The coordinates are column, token, block, head and layer.
struct PageMaps {
  TensorMap key, value;
  uint32_t rows = 0;  // that one copy takes, or 0 if the pages do not suit the copy engine

  // A copy takes at most `most_rows`. One-byte rows arrive whole, and others in swizzled panels.
  template <class C>
  static PageMaps of(const AttentionParams& a, const KvPages& pages, uint32_t most_rows) {
    PageMaps maps;
    const uint32_t rows = std::gcd(a.block_size.value, most_rows);
    if (rows < 8 || !pages.key.aligned || !pages.value.aligned || !TUNE(TMA, 1)) return maps;
    auto map = [&](const KvView& kv, const Pages& p, uint32_t width) {
      const View& v = kv.codes;
      const Axis axes{{kv.width, C::kQuantized ? 1 : 2},
                      {a.block_size.value, int64_t{p.token_step} * p.unit},
                      {a.num_blocks, int64_t{p.block_step} * p.unit},
                      {v.heads, v.head_stride},
                      {v.layers, v.layer_stride}};
      return tensor_map(v.data, axes, C::kQuantized ? width : 64, rows, !C::kQuantized);
    };
    maps.key = map(a.key, pages.key, C::kKeyWidth);
    maps.value = map(a.value, pages.value, C::kValueWidth);
    maps.rows = rows;
    return maps;
  }
};

}  // namespace jaxkv
