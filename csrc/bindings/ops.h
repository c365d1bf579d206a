// The ops that both modules have: addresses and strides in, so that one build serves every version
// of torch. Nothing is checked here. normfast/ops/native.py is the only caller.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <tuple>

#include "common/args.h"

namespace normfast {

using Address = uintptr_t;
using MatrixTuple = std::tuple<Address, int, int64_t, int64_t, int64_t, int64_t>;
using FilterArray = std::array<double, 4>;
using NoGil = pybind11::call_guard<pybind11::gil_scoped_release>;

template <class T>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

inline Matrix matrix(const MatrixTuple& tuple) {
  const auto [data, dtype, rows, cols, row_stride, col_stride] = tuple;
  return {at<void>(data), Dtype(dtype), rows, cols, row_stride, col_stride};
}

inline BatchFilters filters(const FilterArray& shared, Address per_row) {
  return {{shared[0], shared[1], shared[2], shared[3]}, at<Filters>(per_row)};
}

// Each op's last argument says where it runs: on how many threads, or on which stream.
template <class Where, class Kernels>
void bind_ops(pybind11::class_<Kernels>& kernels) {
  kernels.def(
      "sample",
      [](const Kernels& k, MatrixTuple logits, FilterArray shared, Address per_row, Address seeds,
         int64_t step, Address device_step, Address tokens, Address logprobs, Where where) {
        return k.sample({matrix(logits), filters(shared, per_row), at<int64_t>(seeds), step,
                         at<int64_t>(device_step), at<int64_t>(tokens), at<float>(logprobs)},
                        where);
      },
      NoGil());
  kernels.def(
      "filter_logits",
      [](const Kernels& k, MatrixTuple logits, FilterArray shared, Address per_row,
         int64_t min_tokens_to_keep, MatrixTuple out, Where where) {
        return k.filter_logits(
            {matrix(logits), filters(shared, per_row), min_tokens_to_keep, matrix(out)}, where);
      },
      NoGil());
  kernels.def(
      "beam_step",
      [](const Kernels& k, MatrixTuple logits, Address beam_scores, int64_t beams,
         int64_t candidates, bool normalize, Address banned, int64_t banned_count, Address scores,
         Address parents, Address tokens, Where where) {
        return k.beam_step({matrix(logits), at<float>(beam_scores), beams, candidates, normalize,
                            at<int64_t>(banned), banned_count, at<float>(scores),
                            at<int64_t>(parents), at<int64_t>(tokens)},
                           where);
      },
      NoGil());
  kernels.def(
      "cross_entropy",
      [](const Kernels& k, MatrixTuple logits, Address targets, double temperature,
         Address normalizers, Address losses, Address scales, MatrixTuple grad, Address entropies,
         Address entropy_scales, float softcap, Where where) {
        k.cross_entropy({matrix(logits), at<int64_t>(targets), temperature,
                         at<Normalizer>(normalizers), at<float>(losses), at<float>(scales),
                         matrix(grad), at<float>(entropies), at<float>(entropy_scales), softcap},
                        where);
      },
      NoGil());
  kernels.def(
      "attention",
      [](const Kernels& k, Address queries, MatrixTuple keys, MatrixTuple values, Address slots,
         Address lengths, Address bias, Address out, int64_t rows, int64_t heads, int64_t dim,
         int64_t capacity, int64_t window, float scale, float softcap, Address counts,
         int64_t tokens, int64_t most, int64_t spans, Address parts, Where where) {
        k.attention(
            {at<float>(queries), matrix(keys), matrix(values), at<int64_t>(slots),
             at<int64_t>(lengths), at<float>(bias), at<void>(out), rows, heads, dim, capacity,
             window, scale, softcap, at<int64_t>(counts), tokens, most, spans, at<float>(parts)},
            where);
      },
      NoGil());
}

}  // namespace normfast
