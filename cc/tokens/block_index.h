// The index of a per-block store: which blocks it touches, and which row goes to each slot.
#pragma once

#include "core/address.h"

namespace jaxkv {

// The buffer holds a hash table, then the number of blocks, then the blocks. An entry of the table
// is a key above a row; a key is a slot, or a block with the top bit set. Unused bytes are 0xFF,
// and the number of blocks counts from there.
struct BlockIndex {
  using Entry = unsigned long long;
  static constexpr Entry kEmpty = ~Entry{0};
  static constexpr uint32_t kBlockKey = 1u << 31, kNoRow = ~0u;

  uint32_t rows, block_size, num_slots, table_log2;
  char* data;

  bool has_table() const { return table_log2 > 0; }
  int64_t bytes() const { return (int64_t{8} << table_log2) + 4 + int64_t{4} * rows; }
  JAXKV_INLINE Entry* table() const { return reinterpret_cast<Entry*>(data); }
  JAXKV_INLINE uint32_t* last() const { return reinterpret_cast<uint32_t*>(table() + mask() + 1); }
  JAXKV_INLINE uint32_t* blocks() const { return last() + 1; }
  JAXKV_INLINE uint32_t num_blocks() const { return *last() + 1; }
  JAXKV_INLINE uint32_t mask() const { return (1u << table_log2) - 1; }
  JAXKV_INLINE uint32_t home(uint32_t key) const { return key * 0x9E3779B1 >> (32 - table_log2); }

  // The row that goes to `slot`, or kNoRow.
  JAXKV_INLINE uint32_t row_of(uint32_t slot) const {
    for (uint32_t at = home(slot);; at = (at + 1) & mask()) {
      Entry entry = table()[at];
      if (entry == kEmpty || entry >> 32 == slot) return uint32_t(entry);
    }
  }

  // Notes that `row` goes to `slot`. Of rows with one slot, the last stays.
  JAXKV_INLINE void add(uint32_t slot, uint32_t row) const {
    if (slot >= num_slots) return;
    insert(slot, row);
    uint32_t block = slot / block_size;
    if (!insert(block | kBlockKey, 0)) return;
#ifdef __CUDA_ARCH__
    blocks()[atomicAdd(last(), 1) + 1] = block;
#else
    blocks()[++*last()] = block;
#endif
  }

 private:
  // Whether the key is new.
  JAXKV_INLINE bool insert(uint32_t key, uint32_t row) const {
    Entry entry = Entry{key} << 32 | row;
    for (uint32_t at = home(key);; at = (at + 1) & mask()) {
#ifdef __CUDA_ARCH__
      Entry found = atomicCAS(table() + at, kEmpty, entry);
      if (found >> 32 == key && found < entry) atomicMax(table() + at, entry);
#else
      Entry found = table()[at];
      if (found == kEmpty || found >> 32 == key) table()[at] = entry;
#endif
      if (found == kEmpty || found >> 32 == key) return found == kEmpty;
    }
  }
};

void index_blocks(const BlockIndex& index, Indices slots, Stream stream);

}  // namespace jaxkv
