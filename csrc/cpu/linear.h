// The matrix products, and what they share. In each, a row's result does not depend on its batch or
// on the thread count. None waits for the team at its end.
#pragma once

#include "cpu/convert.h"
#include "cpu/layers.h"
#include "cpu/worker.h"

namespace normfast::NORMFAST_ISA {

void linear_by_input(const LinearArgs&, Worker&);
void linear_by_output(const LinearArgs&, Worker&);
void linear_quantized(const LinearArgs&, Worker&);

inline void linear(const LinearArgs& args, Worker& worker) {
  if (args.x.rows == 0 || args.out.cols == 0) return;
  if (args.weight.bits) return linear_quantized(args, worker);
  (args.weight.values.col_stride == 1 ? linear_by_output : linear_by_input)(args, worker);
}

// Calls visit(first row, height) for bands of nearly equal height, none above `tallest`.
template <class Visit>
__attribute__((always_inline)) inline void for_each_band(int rows, int tallest, Visit visit) {
  const int bands = int(ceil_div(rows, tallest)), low = rows / bands, taller = rows % bands;
  for (int band = 0, row = 0; band < bands; ++band) {
    const int height = low + (band < taller);
    visit(row, height), row += height;
  }
}

// Calls visit(std::integral_constant<int, value>), for a value from 1 to Most.
template <int Most, class Visit>
__attribute__((always_inline)) inline void with_constant(int value, Visit visit) {
  if constexpr (Most > 1) {
    if (value < Most) return with_constant<Most - 1>(value, visit);
  }
  visit(std::integral_constant<int, Most>());
}

// Writes up to Width outputs of a row from `col` on. sum(i) gives the vector of sums at col + i.
template <int Width, class Sum>
inline void write_sums(const LinearArgs& args, int64_t row, int64_t col, Sum sum) {
  const float scale = args.scale;
  if (!args.bias.data) {
    return write_span(args.out, row, col, Width, [&](int i) { return sum(i) * scale; });
  }
  alignas(64) float buffer[Width];
  const float* bias = read_span(args.bias, row, col, Width, buffer);
  write_span(args.out, row, col, Width, [&](int i) { return sum(i) * scale + load(bias + i); });
}

}  // namespace normfast::NORMFAST_ISA
