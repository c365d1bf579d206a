// Cross-entropy and its scaled gradient. The forward pass is one read of the logits, by online
// softmax, and the backward pass one read and one write. Asked for together, a row's gradient is
// made while the row is still in the cache, and so is its entropy.
#include "cpu/activations.h"
#include "cpu/convert.h"
#include "cpu/kernels.h"
#include "cpu/parallel.h"

namespace normfast::NORMFAST_ISA {
namespace {

constexpr int kSpan = 1024;  // floats: the forward pass reads a span twice, the second time in L1

int span_at(const Matrix& m, int64_t col) {
  return int(std::min<int64_t>(kSpan, round_up(m.cols - col, 2 * kLanes)));
}

const float* read_logits(const CrossEntropyArgs& args, int64_t row, int64_t col, int width,
                         float* buffer) {
  const float* x = read_span(args.logits, row, col, width, buffer);
  const float cap = args.entropies ? args.softcap : 0;
  if (!cap) return x;
  for (int i = 0; i < width; i += kLanes) {
    const Floats v = load(x + i);
    store(buffer + i, v == -kInf ? v : cap * tanh(v * (1 / cap)));
  }
  return buffer;
}

float logit_at(const CrossEntropyArgs& args, int64_t row, int64_t col, float* buffer) {
  return *read_logits(args, row, col, kLanes, buffer);
}

// A row's probabilities, and their logarithms. That of 0 is finite, so that p * log p is 0.
struct Distribution {
  Softmax softmax;
  float inverse_sum, inverse_temperature, log_sum;

  Distribution(const Normalizer& n, double temperature)
      : softmax(n.max, temperature),
        inverse_sum(std::exp(-double(n.log_sum))),
        inverse_temperature(positive_float(1 / temperature)),
        log_sum(n.log_sum) {}

  Floats probability(Floats x) const { return softmax(x) * inverse_sum; }
  Floats logprob(Floats x) const {
    return max((x - softmax.max) * inverse_temperature - log_sum, splat(-1e4f));
  }
};

// A NaN or a +inf in the row, or nothing but -inf, ends as a NaN loss, as it does in torch.
void forward(const CrossEntropyArgs& args, int64_t row, float* buffer) {
  const Matrix& logits = args.logits;
  Softmax softmax(-FLT_MAX, args.temperature);
  double total = 0;
  for (int64_t col = 0; col < logits.cols; col += kSpan) {
    const int width = span_at(logits, col);
    const float* x = read_logits(args, row, col, width, buffer);
    Floats even = splat(softmax.max), odd = even;
    for (int i = 0; i < width; i += 2 * kLanes) {
      even = max(load(x + i), even), odd = max(load(x + i + kLanes), odd);
    }
    if (const float top = max_lanes(max(even, odd)); top > softmax.max) {
      total *= std::exp((double(softmax.max) - top) / args.temperature);
      softmax.max = top;
    }
    // The next span arrives from memory while this one's exponentials are computed.
    const auto next = uintptr_t(logits.at(row, col)) + kSpan * size_of(logits.dtype);
    Floats sum{};
    for (int i = 0; i < width; i += 2 * kLanes) {
      __builtin_prefetch(reinterpret_cast<const void*>(next + i * size_of(logits.dtype)));
      sum += softmax(load(x + i)) + softmax(load(x + i + kLanes));
    }
    total += sum_lanes(sum);
  }
  const double log_sum = std::log(total), target = logit_at(args, row, args.targets[row], buffer);
  args.normalizers[row] = {softmax.max, float(log_sum)};
  args.losses[row] = log_sum - (target - softmax.max) / args.temperature;
}

float entropy(const CrossEntropyArgs& args, int64_t row, float* buffer) {
  const Distribution p(args.normalizers[row], args.temperature);
  double total = 0;
  for (int64_t col = 0; col < args.logits.cols; col += kSpan) {
    const int width = span_at(args.logits, col);
    const float* x = read_logits(args, row, col, width, buffer);
    Floats sum{};
    for (int i = 0; i < width; i += kLanes)
      sum -= p.probability(load(x + i)) * p.logprob(load(x + i));
    total += sum_lanes(sum);
  }
  return total;
}

// The loss gives each logit p - [it is the target], and the entropy -p (log p + entropy).
void backward_with_entropy(const CrossEntropyArgs& args, int64_t row, float* buffer) {
  const Distribution p(args.normalizers[row], args.temperature);
  const float of_loss = args.scales[row] / args.temperature, own = args.entropies[row];
  const float of_entropy = args.entropy_scales[row] / args.temperature;
  const float inverse_cap = args.softcap ? 1 / args.softcap : 0;
  const auto gradient = [=](Floats x, Floats probability, Floats excess) {
    const Floats t = max(x, splat(-FLT_MAX)) * inverse_cap, slope = max(1 - t * t, Floats{});
    return (of_loss * excess - of_entropy * probability * (p.logprob(x) + own)) * slope;
  };
  const int64_t target = args.targets[row];
  const Floats logit = splat(logit_at(args, row, target, buffer));
  const Floats at_target =
      gradient(logit, p.probability(logit), splat(std::expm1(-args.losses[row])));
  for (int64_t col = 0; col < args.logits.cols; col += kSpan) {
    const int width = span_at(args.logits, col);
    const float* x = read_logits(args, row, col, width, buffer);
    write_span(args.grad, row, col, width, [=](int i) {
      const Floats v = load(x + i), probability = p.probability(v);
      return gradient(v, probability, probability);
    });
  }
  write_span(args.grad, row, target, 1, [=](int) { return at_target; });
}

void backward(const CrossEntropyArgs& args, int64_t row, float* buffer) {
  const int64_t target = args.targets[row];
  if (target < 0 || (args.scales[row] == 0 && !(args.entropies && args.entropy_scales[row]))) {
    std::memset(args.grad.at(row, 0), 0, args.grad.cols * size_of(args.grad.dtype));
    return;
  }
  if (args.entropies) return backward_with_entropy(args, row, buffer);
  const auto [top, log_sum] = args.normalizers[row];
  const Softmax softmax(top, args.temperature);
  const double scale = args.scales[row] / args.temperature;
  const float factor = scale * std::exp(-double(log_sum));
  // p - 1 by expm1, which keeps its digits when p is near 1; and before the logit is overwritten.
  const double logit = logit_at(args, row, target, buffer);
  const float at_target = scale * std::expm1((logit - top) / args.temperature - log_sum);
  for (int64_t col = 0; col < args.logits.cols; col += kSpan) {
    const int width = span_at(args.logits, col);
    const float* x = read_span(args.logits, row, col, width, buffer);
    write_span(args.grad, row, col, width, [=](int i) { return softmax(load(x + i)) * factor; });
  }
  write_span(args.grad, row, target, 1, [=](int) { return splat(at_target); });
}

}  // namespace

void cross_entropy(const CrossEntropyArgs& args, int threads) {
  const auto body = [&](Buffer<float>& buffer, int64_t row) {
    if (args.losses && args.targets[row] < 0) {
      args.losses[row] = 0, args.normalizers[row] = {};
    } else if (args.losses) {
      forward(args, row, buffer.data());
    }
    if (args.entropies) {
      args.entropies[row] = args.targets[row] < 0 ? 0 : entropy(args, row, buffer.data());
    }
    if (args.grad.data) backward(args, row, buffer.data());
  };
  const auto make = [] { return Buffer<float>(kSpan); };
  for_each_row(args.logits.rows, args.logits.cols, threads, make, body);
}

}  // namespace normfast::NORMFAST_ISA
