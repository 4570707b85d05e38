// The cache as tensors of the copy engine (TMA), which moves a page's rows with one instruction.
#pragma once

#include "attention/pages.h"
#include "gpu/hopper.h"

namespace jaxkv {

// The coordinates are column, token, block, head and layer.
struct PageMaps {
  static constexpr uint32_t kRows = 16;  // that one copy takes

  TensorMap key, value;
  bool usable = false;

  // Rows of codes arrive whole, and others in swizzled panels.
  template <class C>
  static PageMaps of(const AttentionParams& a, const KvPages& pages) {
    PageMaps maps;
    if (a.block_size.value % kRows || !pages.key.aligned || !pages.value.aligned) return maps;
    auto map = [&](const KvView& kv, const Pages& p, uint32_t width) {
      const View& v = kv.codes;
      const Axis axes{{kv.width >> a.has_nibbles(), C::kQuantized ? 1 : 2},
                      {a.block_size.value, int64_t{p.token_step} * p.unit},
                      {a.num_blocks, int64_t{p.block_step} * p.unit},
                      {v.heads, v.head_stride},
                      {v.layers, v.layer_stride}};
      return tensor_map(v.data, axes, C::kQuantized ? width >> a.has_nibbles() : 64, kRows,
                        !C::kQuantized);
    };
    maps.key = map(a.key, pages.key, C::kKeyWidth);
    maps.value = map(a.value, pages.value, C::kValueWidth);
    maps.usable = true;
    return maps;
  }
};

}  // namespace jaxkv
