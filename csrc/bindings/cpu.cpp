// normfast._cpu.
#ifdef __linux__
#include <sys/mman.h>
#endif

#include "bindings/layers.h"
#include "cpu/kernels.h"

namespace py = pybind11;
using namespace normfast;

namespace {

struct BoundBlocks {
  Blocks model;
  Buffers buffers;
};

// The builds that this CPU can run, from the plainest to the widest.
py::dict supported() {
  py::dict builds;
  const auto add = [&](const char* name, const Kernels& kernels) {
    builds[name] = py::cast(&kernels, py::return_value_policy::reference);
  };
  add("baseline", baseline::kernels);
#ifdef NORMFAST_X86
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return builds;
  add("avx2", avx2::kernels);
#ifndef NORMFAST_EMULATE_AVX512
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512dq") ||
      !__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512vl")) {
    return builds;
  }
#endif
  add("avx512", avx512::kernels);
#endif
  return builds;
}

// Faulting a large new buffer in 4 KB at a time costs several times more than filling it.
void prefer_huge_pages([[maybe_unused]] Address data, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr Address kHuge = 2 << 20;
  const Address first = (data + kHuge - 1) / kHuge * kHuge, last = (data + bytes) / kHuge * kHuge;
  if (first < last) madvise(at<void>(first), last - first, MADV_HUGEPAGE);
#endif
}

}  // namespace

PYBIND11_MODULE(_cpu, module) {
  py::class_<Kernels> kernels(module, "Kernels", py::module_local());
  bind_ops<int>(kernels);
  kernels.def("linear", [](const Kernels& k, py::tuple x, py::tuple weight, py::object bias,
                           py::tuple out, int threads) {
    const LinearArgs args{Field(x), Field(weight), Field(bias), Field(out)};
    const py::gil_scoped_release released;
    k.linear(args, threads);
  });
  py::class_<BoundBlocks>(module, "BoundBlocks", py::module_local(), py::dynamic_attr())
      .def(py::init([](py::tuple model, py::tuple buffers) {
        return BoundBlocks{Field(model), Field(buffers)};
      }));
  kernels.def(
      "blocks",
      [](const Kernels& k, const BoundBlocks& bound, MatrixTuple hidden, Address slots,
         Address lengths, Address counts, Address positions, Address new_slots, int64_t rows,
         int64_t capacity, Address out, bool every_token, int threads) {
        k.blocks({bound.model, bound.buffers, matrix(hidden), at<int64_t>(slots),
                  at<int64_t>(lengths), at<int64_t>(counts), rows, capacity, at<float>(out),
                  every_token, at<int64_t>(positions), at<int64_t>(new_slots)},
                 threads);
      },
      NoGil());
  module.def("supported", supported);
  module.def("prefer_huge_pages", prefer_huge_pages);
#ifdef _OPENMP
  module.attr("threaded") = true;
#else
  module.attr("threaded") = false;
#endif
}
