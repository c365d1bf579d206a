// normfast._cpu.
#ifdef __linux__
#include <sys/mman.h>
#endif

#include "bindings/ops.h"
#include "cpu/kernels.h"

namespace py = pybind11;
using namespace normfast;

namespace {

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

// `weights` has each norm's two addresses, and then each projection's three.
void gpt2_block(const Kernels& k, Address hidden, Address out, std::array<Address, 16> weights,
                float first_epsilon, float second_epsilon, float scale, int64_t inner,
                MatrixTuple keys, MatrixTuple values, Address slots, Address lengths, int64_t rows,
                int64_t heads, int64_t dim, int64_t capacity, int threads) {
  const auto norm = [&](int i, float epsilon) {
    return BlockArgs::Norm{at<float>(weights[i]), at<float>(weights[i + 1]), epsilon};
  };
  const auto layer = [&](int i) {
    return BlockArgs::Projection{at<void>(weights[i]), at<float>(weights[i + 1]),
                                 at<float>(weights[i + 2])};
  };
  const AttentionArgs attention{nullptr,
                                matrix(keys),
                                matrix(values),
                                at<int64_t>(slots),
                                at<int64_t>(lengths),
                                nullptr,
                                nullptr,
                                rows,
                                heads,
                                dim,
                                capacity,
                                0,
                                scale,
                                0};
  const BlockArgs::Norm first = norm(0, first_epsilon), second = norm(2, second_epsilon);
  k.gpt2_block({at<float>(hidden),
                at<float>(out),
                {first, second},
                layer(4),
                layer(7),
                layer(10),
                layer(13),
                inner,
                attention},
               threads);
}

}  // namespace

PYBIND11_MODULE(_cpu, module) {
  py::class_<Kernels> kernels(module, "Kernels", py::module_local());
  bind_ops<int>(kernels);
  kernels.def(
      "linear",
      [](const Kernels& k, MatrixTuple x, MatrixTuple weight, Address bias, int64_t bias_stride,
         MatrixTuple out, int threads) {
        const LinearArgs args{matrix(x), matrix(weight), at<float>(bias), bias_stride, matrix(out)};
        (args.weight.col_stride == 1 ? k.linear_by_output : k.linear_by_input)(args, threads);
      },
      NoGil());
  kernels.def(
      "linear_int8",
      [](const Kernels& k, MatrixTuple x, Address weight, Address scales, Address bias,
         MatrixTuple out, int threads) {
        k.linear_int8(
            {matrix(x), at<uint8_t>(weight), at<float>(scales), at<float>(bias), matrix(out)},
            threads);
      },
      NoGil());
  kernels.def("gpt2_block", gpt2_block, NoGil());
  module.def("supported", supported);
  module.def("prefer_huge_pages", prefer_huge_pages);
#ifdef _OPENMP
  module.attr("threaded") = true;
#else
  module.attr("threaded") = false;
#endif
}
