// normfast._cpu: addresses and strides in, so that one build serves every version of torch.
// Nothing is checked here. normfast/ops/cpu.py is the only caller.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <tuple>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "cpu/kernels.h"

namespace py = pybind11;
using namespace normfast;

namespace {

using Address = uintptr_t;
using MatrixTuple = std::tuple<Address, int, int64_t, int64_t, int64_t, int64_t>;
using FilterArray = std::array<double, 4>;

template <class T>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

Matrix matrix(const MatrixTuple& tuple) {
  const auto [data, dtype, rows, cols, row_stride, col_stride] = tuple;
  return {at<void>(data), Dtype(dtype), rows, cols, row_stride, col_stride};
}

BatchFilters filters(const FilterArray& shared, Address per_row) {
  return {{shared[0], shared[1], shared[2], shared[3]}, at<Filters>(per_row)};
}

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
  const py::call_guard<py::gil_scoped_release> no_gil;
  py::class_<Kernels>(module, "Kernels", py::module_local())
      .def(
          "sample",
          [](const Kernels& k, MatrixTuple logits, FilterArray shared, Address per_row,
             Address seeds, int64_t step, Address tokens, Address logprobs, int threads) {
            return k.sample({matrix(logits), filters(shared, per_row), at<int64_t>(seeds), step,
                             at<int64_t>(tokens), at<float>(logprobs)},
                            threads);
          },
          no_gil)
      .def(
          "filter_logits",
          [](const Kernels& k, MatrixTuple logits, FilterArray shared, Address per_row,
             int64_t min_tokens_to_keep, MatrixTuple out, int threads) {
            return k.filter_logits(
                {matrix(logits), filters(shared, per_row), min_tokens_to_keep, matrix(out)},
                threads);
          },
          no_gil)
      .def(
          "beam_step",
          [](const Kernels& k, MatrixTuple logits, Address beam_scores, int64_t beams,
             int64_t candidates, bool normalize, Address banned, int64_t banned_count,
             Address scores, Address parents, Address tokens, int threads) {
            return k.beam_step({matrix(logits), at<float>(beam_scores), beams, candidates,
                                normalize, at<int64_t>(banned), banned_count, at<float>(scores),
                                at<int64_t>(parents), at<int64_t>(tokens)},
                               threads);
          },
          no_gil)
      .def(
          "cross_entropy",
          [](const Kernels& k, MatrixTuple logits, Address targets, double temperature,
             Address normalizers, Address losses, Address scales, MatrixTuple grad, int threads) {
            k.cross_entropy(
                {matrix(logits), at<int64_t>(targets), temperature, at<Normalizer>(normalizers),
                 at<float>(losses), at<float>(scales), matrix(grad)},
                threads);
          },
          no_gil)
      .def(
          "linear",
          [](const Kernels& k, MatrixTuple x, MatrixTuple weight, Address bias, MatrixTuple out,
             int threads) {
            const LinearArgs args{matrix(x), matrix(weight), at<float>(bias), matrix(out)};
            (args.weight.col_stride == 1 ? k.linear_by_output : k.linear_by_input)(args, threads);
          },
          no_gil)
      .def(
          "attention",
          [](const Kernels& k, Address queries, MatrixTuple keys, MatrixTuple values, Address slots,
             Address lengths, Address bias, Address out, int64_t rows, int64_t heads, int64_t dim,
             int64_t capacity, int64_t window, float scale, float softcap, int threads) {
            k.attention({at<float>(queries), matrix(keys), matrix(values), at<int64_t>(slots),
                         at<int64_t>(lengths), at<float>(bias), at<float>(out), rows, heads, dim,
                         capacity, window, scale, softcap},
                        threads);
          },
          no_gil);
  module.def("supported", supported);
  module.def("prefer_huge_pages", prefer_huge_pages);
#ifdef _OPENMP
  module.attr("threaded") = true;
#else
  module.attr("threaded") = false;
#endif
}
