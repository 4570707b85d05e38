// Reads a plan: the nested, named attributes that jaxkv/_xla/call.py writes for one call.
//
// Python has checked the shapes. This checks what protects memory: that each field is there under
// its name, that none is left over, and that nothing it describes reaches outside its buffer.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "core/format.h"
#include "xla/ffi/api/ffi.h"

namespace jaxkv {

// XLA may pass a slice of a larger buffer, so `data` is aligned only for its element type.
struct Buffer {
  char* data;
  int64_t bytes;
};

// One named tuple of a plan.
class Plan {
 public:
  using Name = std::string_view;

  // `buffers` holds the operands, then the results.
  Plan(xla::ffi::Dictionary fields, const std::vector<Buffer>& buffers)
      : fields_(fields), buffers_(buffers) {}

  int64_t integer(Name name, int64_t low = 0, int64_t high = kMaxIndex);
  bool flag(Name name) { return get<bool>(name); }
  float real(Name name) { return get<float>(name); }

  // The value of an enumeration that `name_of` spells as the field does.
  template <class Enum>
  Enum choice(Name name) {
    const std::string_view given = get<std::string_view>(name);
    for (int value = 0; const char* known = name_of(Enum(value)); ++value) {
      if (given == known) return Enum(value);
    }
    refuse(name, "is out of range");
  }

  // False if the field is None, which this reads. Otherwise it is still to be read.
  bool has(Name name);

  // What `read(Plan&)` makes of a nested tuple, each of whose fields it must read once.
  template <class F>
  auto record(Name name, F read) {
    Plan nested(get<xla::ffi::Dictionary>(name), buffers_);
    auto result = read(nested);
    nested.finish();
    return result;
  }

  template <class F>
  auto list(Name name, F read) {
    return record(name, [&](Plan& items) {
      std::vector<decltype(read(items))> results;
      for (size_t at = 0; at < items.fields_.size(); ++at) {
        results.push_back(items.record(std::to_string(at), read));
      }
      return results;
    });
  }

  Buffer buffer(Name name);

  // A buffer of at least `rows` times `columns` elements.
  template <class T>
  T* array(Name name, int64_t rows, int64_t columns = 1) {
    const Buffer found = buffer(name);
    if (columns && rows > found.bytes / int64_t(sizeof(T)) / columns) refuse(name, "is too small");
    if (alignment(found.data) % alignof(T)) refuse(name, "is misaligned");
    return reinterpret_cast<T*>(found.data);
  }

  // An int32 buffer of one value or of `rows`; or None.
  Indices indices(Name name, uint32_t rows);
  // A buffer and an offset, from which `reach` bytes must be inside it.
  char* address(Name name, int64_t reach);
  Digit digit(Name name);
  Axis axis(Name name);
  KvView kv_view(Name name);

 private:
  template <class T>
  T get(Name name) {
    auto value = fields_.get<T>(name);
    if (!value.has_value()) refuse(name, "is missing or of another type");
    ++num_read_;
    return *value;
  }

  void finish() const;
  [[noreturn]] static void refuse(Name name, const char* problem);

  xla::ffi::Dictionary fields_;
  const std::vector<Buffer>& buffers_;
  size_t num_read_ = 0;
};

// The bytes from an index's first element to its last.
int64_t reach(Digit digit);
int64_t reach(const Axis& axis);

}  // namespace jaxkv
