// The Python module of one back end: a table of XLA FFI handlers. Built once for each back end.
#include <nanobind/nanobind.h>

#include <cfenv>

#include "moves/params.h"
#include "xla/targets.h"

namespace jaxkv {
namespace {

namespace ffi = xla::ffi;
namespace nb = nanobind;

using Target = void (*)(Plan&, Stream);

// `VERSION` in jaxkv/_xla/call.py. Exported programs carry their plans between releases.
constexpr int64_t kPlanVersion = 2;

// XLA's CPU threads flush subnormals to zero. Codes must not depend on that.
struct DefaultFloatingPoint {
  std::fenv_t saved;
  DefaultFloatingPoint() {
    std::fegetenv(&saved);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatingPoint() { std::fesetenv(&saved); }
};

ffi::Error execute(Target target, ffi::RemainingArgs operands, ffi::RemainingRets results,
                   ffi::Dictionary attributes, Stream stream = nullptr) {
  std::vector<Buffer> buffers;
  auto add = [&](ffi::AnyBuffer b) {
    buffers.push_back({static_cast<char*>(b.untyped_data()), int64_t(b.size_bytes())});
  };
  for (size_t i = 0; i < operands.size(); ++i) add(*operands.get<ffi::AnyBuffer>(i));
  for (size_t i = 0; i < results.size(); ++i) add(**results.get<ffi::AnyBuffer>(i));
  try {
    DefaultFloatingPoint floating_point;
    auto version = attributes.get<int64_t>("version");
    require(version.has_value() && *version == kPlanVersion,
            "another release of jaxkv wrote it; export the program again");
    Plan call(attributes, buffers);
    // The first results update the first operands. Where XLA fuses a call with a slice of one, it
    // can drop the alias and hand over a result that holds none of the operand's bytes.
    const uint32_t in_place =
        call.integer("in_place", 0, std::min(operands.size(), results.size()));
    for (uint32_t i = 0; i < in_place; ++i) {
      Buffer from = buffers[i], to = buffers[operands.size() + i];
      require(from.bytes == to.bytes, "a result is not like its operand");
      if (from.data != to.data) copy_bytes(to.data, from.data, to.bytes, stream);
    }
    target(call, stream);
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string("jaxkv: ") + error.what());
  }
}

auto binding() {
  return ffi::Ffi::Bind()
      .RemainingArgs()
      .RemainingRets()
      .Attrs<ffi::Dictionary>()
#ifdef JAXKV_CUDA_ARCHITECTURES
      .Ctx<ffi::PlatformStream<Stream>>()
#endif
      ;
}

// A handler that only enqueues on XLA's stream may be captured in a CUDA graph.
template <Target target, bool capturable = true>
nb::capsule handler() {
  XLA_FFI_Handler* call = [](XLA_FFI_CallFrame* frame) {
    auto body = [](auto... arguments) { return execute(target, arguments...); };
    static auto* bound = capturable
                             ? binding().To(body, {ffi::Traits::kCmdBufferCompatible}).release()
                             : binding().To(body).release();
    return bound->Call(frame);
  };
  return nb::capsule(reinterpret_cast<void*>(call));
}

// Does nothing. The call only makes XLA hold its operand in one buffer.
void pin(Plan&, Stream) {}

}  // namespace

NB_MODULE(JAXKV_MODULE, m) {
  nb::dict handlers;
  handlers["jaxkv_move"] = handler<targets::move>();
  handlers["jaxkv_fork"] = handler<targets::fork, false>();
  handlers["jaxkv_join"] = handler<targets::join, false>();
  handlers["jaxkv_pin"] = handler<pin, false>();  // XLA refuses to capture an empty graph.
  handlers["jaxkv_quantize"] = handler<targets::quantize>();
  handlers["jaxkv_dequantize"] = handler<targets::dequantize>();
  handlers["jaxkv_index_blocks"] = handler<targets::index_blocks>();
  handlers["jaxkv_rescale"] = handler<targets::rescale>();
  handlers["jaxkv_rotate"] = handler<targets::rotate>();
  handlers["jaxkv_resolve"] = handler<targets::resolve>();
  handlers["jaxkv_swap_in"] = handler<targets::swap_in>();
  handlers["jaxkv_top_k"] = handler<targets::top_k>();
  handlers["jaxkv_select"] = handler<targets::select>();
  handlers["jaxkv_generic_select"] = handler<targets::select>();
  handlers["jaxkv_attend"] = handler<targets::attend>();
  handlers["jaxkv_generic_attend"] = handler<targets::attend>();
  m.attr("handlers") = handlers;
  m.attr("version") = JAXKV_VERSION;
  m.attr("ffi_version") = nb::str("{}.{}").format(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);
#ifdef JAXKV_CUDA_ARCHITECTURES
  m.attr("architectures") = JAXKV_CUDA_ARCHITECTURES;
  m.def("require_driver", require_driver);
#else
  m.def("delay_forks", delay_forks);
#endif
}

}  // namespace jaxkv
