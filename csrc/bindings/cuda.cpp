// normfast._cuda. The runtime is linked statically, so the module imports where there is no driver.
#include "bindings/ops.h"
#include "cuda/kernels.h"

using namespace normfast;

namespace {

using Where = std::tuple<int, Address, Address>;  // the device, the stream and the workspace

template <class Args, void (*kernel)(const Args&, cuda::Launch)>
void enqueue(const Args& args, Where where) {
  const auto [device, stream, workspace] = where;
  kernel(args, {device, at<void>(stream), at<void>(workspace)});
}

struct Kernels {
  static constexpr auto sample = enqueue<SampleArgs, cuda::sample>;
  static constexpr auto filter_logits = enqueue<FilterArgs, cuda::filter_logits>;
  static constexpr auto beam_step = enqueue<BeamArgs, cuda::beam_step>;
  static constexpr auto cross_entropy = enqueue<CrossEntropyArgs, cuda::cross_entropy>;
  static constexpr auto attention = enqueue<AttentionArgs, cuda::attention>;
};

}  // namespace

PYBIND11_MODULE(_cuda, module) {
  pybind11::class_<Kernels> kernels(module, "Kernels", pybind11::module_local());
  bind_ops<Where>(kernels.def(pybind11::init()));
  module.def("workspace_bytes", cuda::workspace_bytes);
}
