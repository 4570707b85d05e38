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
constexpr int64_t kPlanVersion = 3;

// XLA's CPU threads flush subnormals to zero. Codes must not depend on that.
struct DefaultFloatingPoint {
  std::fenv_t saved;
  DefaultFloatingPoint() {
    std::fegetenv(&saved);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatingPoint() { std::fesetenv(&saved); }
};

// One custom call, as XLA hands it to each stage.
struct Call {
  Target target;
  ffi::Dictionary attributes;
  size_t num_operands;
  std::vector<Buffer> buffers;  // the operands, then the results

  Call(Target target, ffi::RemainingArgs operands, ffi::RemainingRets results,
       ffi::Dictionary attributes)
      : target(target), attributes(attributes), num_operands(operands.size()) {
    buffers.reserve(operands.size() + results.size());
    auto add = [&](ffi::AnyBuffer b) {
      buffers.push_back({static_cast<char*>(b.untyped_data()), int64_t(b.size_bytes())});
    };
    for (size_t i = 0; i < operands.size(); ++i) add(*operands.get<ffi::AnyBuffer>(i));
    for (size_t i = 0; i < results.size(); ++i) add(**results.get<ffi::AnyBuffer>(i));
  }

  void execute(Stream stream = nullptr) const {
    DefaultFloatingPoint floating_point;
    auto version = attributes.get<int64_t>("version");
    require(version.has_value() && *version == kPlanVersion,
            "another release of jaxkv wrote it; export the program again");
    Plan call(attributes, buffers);
    // The first results update the first operands. Where XLA fuses a call with a slice of one, it
    // can drop the alias and hand over a result that holds none of the operand's bytes.
    const uint32_t in_place =
        call.integer("in_place", 0, std::min(num_operands, buffers.size() - num_operands));
    for (uint32_t i = 0; i < in_place; ++i) {
      Buffer from = buffers[i], to = buffers[num_operands + i];
      require(from.bytes == to.bytes, "a result is not like its operand");
      if (from.data != to.data) copy_bytes(to.data, from.data, to.bytes, stream);
    }
    target(call, stream);
  }

  // Loading a kernel can wait for the GPU, which is a deadlock if a collective there waits for a
  // thread that the loader holds up. So kernels load before the program starts, in a run that
  // enqueues nothing. XLA asks before every run, so a digest of the plan marks what is done.
  void initialize() const {
    const auto digest = attributes.get<int64_t>("digest");
    if (!digest.has_value()) return;  // `execute` refuses another release's plan.
    uint64_t key = *digest ^ reinterpret_cast<uintptr_t>(target);
    for (Buffer buffer : buffers) key = 31 * key + alignment(buffer.data);
    load_once(key, [&] { execute(kLoadOnly); });
  }
};

// A handler that only enqueues on XLA's stream may be captured in a CUDA graph.
template <Target target, ffi::ExecutionStage stage, bool capturable>
XLA_FFI_Error* handle(XLA_FFI_CallFrame* frame) {
  auto body = [](ffi::RemainingArgs operands, ffi::RemainingRets results,
                 ffi::Dictionary attributes, auto... stream) {
    try {
      const Call call(target, operands, results, attributes);
      if constexpr (stage == ffi::ExecutionStage::kExecute) {
        call.execute(stream...);
      } else {
        call.initialize();
      }
      return ffi::Error::Success();
    } catch (const std::exception& error) {
      return ffi::Error::Internal(std::string("jaxkv: ") + error.what());
    }
  };
  auto binding = [] {
    return ffi::Ffi::Bind<stage>()
        .RemainingArgs()
        .RemainingRets()
        .template Attrs<ffi::Dictionary>()
#ifdef JAXKV_CUDA_ARCHITECTURES
        .template Ctx<ffi::PlatformStream<Stream>>()
#endif
        ;
  };
  static auto* bound = capturable
                           ? binding().To(body, {ffi::Traits::kCmdBufferCompatible}).release()
                           : binding().To(body).release();
  return bound->Call(frame);
}

template <Target target, bool capturable = true>
nb::dict handler() {
  auto capsule = [](XLA_FFI_Handler* f) { return nb::capsule(reinterpret_cast<void*>(f)); };
  nb::dict stages;
  stages["execute"] = capsule(handle<target, ffi::ExecutionStage::kExecute, capturable>);
#ifdef JAXKV_CUDA_ARCHITECTURES
  stages["initialize"] = capsule(handle<target, ffi::ExecutionStage::kInitialize, capturable>);
#endif
  return stages;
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
