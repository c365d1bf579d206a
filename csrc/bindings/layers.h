// The structs of cpu/layers.h, from tuples that have their fields in order. None stands for an
// absent matrix or norm.
#pragma once

#include "bindings/ops.h"
#include "cpu/layers.h"

namespace normfast {

// A Python object, which becomes whatever it initialises.
class Field {
 public:
  explicit Field(pybind11::object value) : value_(std::move(value)) {}

  template <class T, class = std::enable_if_t<std::is_arithmetic_v<T>>>
  operator T() const {
    return value_.cast<T>();
  }
  operator const void*() const { return at<void>(value_.cast<Address>()); }
  operator Activation() const { return Activation(value_.cast<int>()); }
  operator Matrix() const {
    return value_.is_none() ? Matrix{} : matrix(value_.cast<MatrixTuple>());
  }
  operator Weight() const { return fields<Weight, 3>(); }
  operator Norm() const { return value_.is_none() ? Norm{} : fields<Norm, 5>(); }
  operator Lora() const { return fields<Lora, 3>(); }
  operator Projection() const { return fields<Projection, 3>(); }
  operator Attention() const { return fields<Attention, 14>(); }
  operator Mlp() const { return fields<Mlp, 6>(); }
  operator Block() const { return fields<Block, 4>(); }
  operator Blocks() const { return fields<Blocks, 2>(); }
  operator Buffers() const { return fields<Buffers, 4>(); }

  template <class T>
  operator std::vector<T>() const {
    std::vector<T> items;
    for (pybind11::handle item : value_) {
      items.push_back(Field(pybind11::reinterpret_borrow<pybind11::object>(item)).operator T());
    }
    return items;
  }

 private:
  template <class T, size_t Count>
  T fields() const {
    return fields<T>(pybind11::tuple(value_), std::make_index_sequence<Count>());
  }

  template <class T, size_t... I>
  static T fields(const pybind11::tuple& values, std::index_sequence<I...>) {
    return {Field(values[I])...};
  }

  pybind11::object value_;
};

}  // namespace normfast
