// Causal attention over a cache that rows reach through a table of slots, with an online softmax.
//
// A tile of one head's keys and values is widened to fp32 once, for all the queries that read it:
// the heads of its group and, in a prompt, many tokens. Both products are then small GEMMs. In a
// step, a row is divided among the threads by spans of keys, which are merged at the end.
// Tiles and spans start at fixed positions, so no result depends on the batch or the thread count.
#include "cpu/attention.h"

#include "cpu/activations.h"
#include "cpu/linear.h"

namespace normfast::NORMFAST_ISA {
namespace {

constexpr int kRows = 6, kVectors = kRegisters / 8, kCols = kVectors * kLanes;  // in registers
constexpr int kTile = 64, kSpan = 512;                                          // keys
constexpr int kQueries = 144;                                                   // that share a tile

// c[Rows, kCols] = a[Rows, depth] @ b[depth, kCols], plus c itself if Adds.
template <int Rows, bool Adds>
__attribute__((always_inline)) inline void multiply(const float* a, int64_t a_pitch, const float* b,
                                                    int64_t b_pitch, int64_t depth, float* c,
                                                    int64_t c_pitch) {
  Floats acc[Rows * kVectors] = {};
  const auto place = [&](int i) { return c + i / kVectors * c_pitch + i % kVectors * kLanes; };
#pragma GCC unroll 2
  for (int64_t k = 0; k < depth; ++k, b += b_pitch) {
    Floats row[kVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) row[v] = load_once(b + v * kLanes);
#pragma GCC unroll 24
    for (int i = 0; i < Rows * kVectors; ++i) {
      acc[i] += row[i % kVectors] * a[i / kVectors * a_pitch + k];
    }
  }
#pragma GCC unroll 24
  for (int i = 0; i < Rows * kVectors; ++i)
    store(place(i), Adds ? load(place(i)) + acc[i] : acc[i]);
}

// Some of a row's tokens, and the keys from position `begin` up to `end`.
struct Task {
  int64_t row, token, tokens, position;  // the last is the first token's
  int64_t begin, end;
  int64_t part, parts;  // if it is one of several spans: its place among all such, and how many
};

// A query's softmax so far, in powers of 2.
struct Running {
  Floats total;
  float max;
  int32_t begin, end;  // the keys that it sees
  const float* bias;
};

// A task, for one head of the cache. Its queries are each token's `group` heads.
class Attender {
 public:
  Attender(const AttentionArgs& args, const Task& task, int64_t kv_head, Worker& worker)
      : args_(args),
        task_(task),
        slots_(args.slots + task.row * args.capacity),
        kv_head_(kv_head),
        group_(args.heads * args.dim / args.keys.cols),
        pitch_(round_up(args.dim, kCols)),
        count_(int(task.tokens * group_)),
        keys_(worker.scratch<float, 0>(2 * (kTile + count_) * pitch_)),
        values_(keys_ + kTile * pitch_),
        queries_(values_ + kTile * pitch_),
        sums_(queries_ + count_ * pitch_),
        running_(worker.scratch<Running, 1>(count_)) {
    const float scale = args.softcap ? args.scale / args.softcap : args.scale * float(kLog2e);
    std::fill_n(sums_, count_ * pitch_, 0.f);
    for (int i = 0; i < count_; ++i) {
      const float* query = args.queries + offset(i);
      for (int64_t d = 0; d < args.dim; ++d) queries_[i * pitch_ + d] = query[d] * scale;
      const int64_t end = task.position + i / group_ + 1;
      const int64_t begin = args.window ? std::max(task.begin, end - args.window) : task.begin;
      running_[i] = {Floats{}, -FLT_MAX, int32_t(begin), int32_t(std::min(end, task.end)),
                     args.bias ? args.bias + head(i) * args.capacity : nullptr};
    }
  }

  template <Dtype D>
  void attend() {
    for (int64_t first = task_.begin / kTile * kTile; first < task_.end; first += kTile) {
      stage<D>(first);
      for_each_band(count_, kRows, [&](int i, int height) {
        const int64_t keys = std::min<int64_t>(kTile, running_[i + height - 1].end - first);
        if (keys <= 0 || running_[i].begin >= first + kTile) return;
        with_constant<kRows>(height, [&](auto n) { add_tile<n>(i, int32_t(first), int(keys)); });
      });
    }
  }

  // A span leaves each head's sums, maximum and total in `parts`. Any other task is finished.
  void write(float* parts) const {
    const int64_t dim = args_.dim;
    for (int i = 0; i < count_; ++i) {
      const float total = sum_lanes(running_[i].total), *sums = sums_ + i * pitch_;
      if (task_.parts > 1) {
        float* to =
            std::copy_n(sums, dim, parts + (task_.part * args_.heads + head(i)) * (dim + 2));
        to[0] = running_[i].max, to[1] = total;
      } else {
        const float inverse = 1 / total;
        std::transform(sums, sums + dim, static_cast<float*>(args_.out) + offset(i),
                       [=](float x) { return x * inverse; });
      }
    }
  }

 private:
  int64_t head(int i) const { return kv_head_ * group_ + i % group_; }
  int64_t offset(int i) const {
    return ((task_.token + i / group_) * args_.heads + head(i)) * args_.dim;
  }

  // Widens a tile: keys as [dim, kTile], and values as [kTile, pitch]. A position outside the task
  // repeats one inside it, since its own slot may hold anything.
  template <Dtype D>
  void stage(int64_t first) {
    const int64_t dim = args_.dim, whole = dim / kLanes * kLanes;
    const auto at = [&](const Matrix& cache, int64_t position) {
      const int64_t slot = slots_[std::clamp(position, task_.begin, task_.end - 1)];
      return static_cast<const Element<D>*>(cache.data) + slot * cache.row_stride + kv_head_ * dim;
    };
    const auto read = [&](const Element<D>* from, int64_t d) {
      if (d < whole) return load_as_floats<D>(from + d);
      Element<D> last[kLanes] = {};
      if (d < dim) std::copy(from + d, from + dim, last);
      return load_as_floats<D>(last);
    };
    const int64_t used = std::min<int64_t>(kTile, round_up(task_.end - first, kLanes));
    for (int64_t j = 0; j < used; j += kLanes) {
      const Element<D>* keys[kLanes];
      for (int i = 0; i < kLanes; ++i) {
        const int64_t position = first + j + i;
        keys[i] = at(args_.keys, position);
        for (const Matrix* cache : {&args_.keys, &args_.values}) {
          const Element<D>* next = at(*cache, position + kTile);
          for (int64_t d = 0; d < dim; d += 64 / sizeof *next) __builtin_prefetch(next + d, 0, 2);
        }
        const Element<D>* value = at(args_.values, position);
        for (int64_t d = 0; d < pitch_; d += kLanes) {
          store(values_ + (j + i) * pitch_ + d, read(value, d));
        }
      }
      for (int64_t d = 0; d < dim; d += kLanes) {
        Floats square[kLanes];
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) square[i] = read(keys[i], d);
        transpose(square);
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) store(keys_ + (d + i) * kTile + j, square[i]);
      }
    }
    for (int64_t j = used; j < round_up(used, kCols); j += kLanes) {
      for (int64_t d = 0; d < dim; ++d) store(keys_ + d * kTile + j, Floats{});
    }
  }

  // Turns a query's scores for the tile at `first` into weights, and rescales its sums to match.
  __attribute__((always_inline)) void weigh(int i, int32_t first, float* scores) {
    Running& own = running_[i];
    constexpr int kCount = kTile / kLanes;
    Floats* tile = reinterpret_cast<Floats*>(scores);
    if (const float cap = args_.softcap * float(kLog2e)) {
      for (int v = 0; v < kCount; ++v) tile[v] = cap * tanh(tile[v]);
    }
    for (int j = 0; own.bias && j < std::min(kTile, own.end - first); ++j) {
      scores[j] += own.bias[first + j] * float(kLog2e);
    }
    if (first < own.begin || first + kTile > own.end) {
      for (int v = 0; v < kCount; ++v) {
        const Ints positions = iota(first + v * kLanes);
        tile[v] = (positions >= own.begin) & (positions < own.end) ? tile[v] : splat(-kInf);
      }
    }
    Floats top = tile[0];
    for (int v = 1; v < kCount; ++v) top = max(top, tile[v]);
    if (bits(top > own.max)) {
      const float higher = max_lanes(top);
      const Floats shrink = exp2(splat(own.max - higher));
      own.max = higher, own.total *= shrink;
      for (float* sum = sums_ + i * pitch_; sum < sums_ + (i + 1) * pitch_; sum += kLanes) {
        store(sum, load(sum) * shrink);
      }
    }
    const float shift = own.max;
    Floats total = own.total;
    for (int v = 0; v < kCount; ++v) total += tile[v] = exp2(tile[v] - shift);
    own.total = total;
  }

  // For Rows queries from i on, of which none sees more than the tile's first `keys`.
  template <int Rows>
  __attribute__((noinline)) void add_tile(int i, int32_t first, int keys) {
    alignas(64) float scores[Rows][kTile];
    if (keys <= kTile - kCols) std::fill_n(&scores[0][0], Rows * kTile, 0.f);
    for (int j = 0; j < keys; j += kCols) {
      multiply<Rows, false>(queries_ + i * pitch_, pitch_, keys_ + j, kTile, args_.dim,
                            &scores[0][j], kTile);
    }
    for (int r = 0; r < Rows; ++r) weigh(i + r, first, scores[r]);
    for (int64_t d = 0; d < pitch_; d += kCols) {
      multiply<Rows, true>(scores[0], kTile, values_ + d, pitch_, keys, sums_ + i * pitch_ + d,
                           pitch_);
    }
  }

  const AttentionArgs& args_;
  const Task& task_;
  const int64_t* slots_;
  const int64_t kv_head_, group_, pitch_;
  const int count_;
  float *const keys_, *const values_, *const queries_, *const sums_;
  Running* const running_;
};

// Merges one head of the spans that begin with `task`.
void merge(const AttentionArgs& args, const Task& task, int64_t head, const float* parts) {
  const int64_t dim = args.dim, stride = args.heads * (dim + 2);
  const float* first = parts + task.part * stride + head * (dim + 2);
  float* out = static_cast<float*>(args.out) + (task.token * args.heads + head) * dim;
  float top = -FLT_MAX, total = 0;
  for (int64_t i = 0; i < task.parts; ++i) top = std::max(top, first[i * stride + dim]);
  std::fill_n(out, dim, 0.f);
  for (int64_t i = 0; i < task.parts; ++i) {
    const float *part = first + i * stride, weight = std::exp2(part[dim] - top);
    for (int64_t d = 0; d < dim; ++d) out[d] += part[d] * weight;
    total += part[dim + 1] * weight;
  }
  for (int64_t d = 0; d < dim; ++d) out[d] /= total;
}

// Every worker makes the same plan.
struct Plan {
  std::vector<Task> tasks;
  std::vector<int64_t> divided;  // the first task of each row that has several spans
  int64_t parts = 0;

  Plan(const AttentionArgs& args, int64_t tokens_per_task) {
    const auto oldest_key = [&](int64_t position) {
      return args.window ? std::max<int64_t>(0, position + 1 - args.window) : 0;
    };
    for (int64_t row = 0, token = 0; row < args.rows; ++row) {
      const int64_t count = args.counts ? args.counts[row] : 1, start = args.lengths[row] - count;
      if (!args.counts) {
        const int64_t begin = oldest_key(start), spans = start / kSpan - begin / kSpan + 1;
        if (spans > 1) divided.push_back(tasks.size());
        for (int64_t key = begin / kSpan * kSpan; key <= start; key += kSpan) {
          tasks.push_back({row, token, 1, start, std::max(begin, key),
                           std::min(start + 1, key + kSpan), parts, spans});
          parts += spans > 1;
        }
      } else {  // the longest tasks come first
        for (int64_t end = count; end > 0; end -= tokens_per_task) {
          const int64_t i = std::max<int64_t>(0, end - tokens_per_task);
          tasks.push_back(
              {row, token + i, end - i, start + i, oldest_key(start + i), start + end, 0, 1});
        }
      }
      token += count;
    }
  }
};

}  // namespace

void attention(const AttentionArgs& args, Worker& worker) {
  const int64_t kv_heads = args.keys.cols / args.dim;
  const Plan plan(args, ceil_div(kQueries, args.heads / kv_heads));
  float* parts =
      plan.parts ? worker.common<float>(plan.parts * args.heads * (args.dim + 2)) : nullptr;
  const auto body = [&](int64_t i) {
    Attender attender(args, plan.tasks[i / kv_heads], i % kv_heads, worker);
    switch (args.keys.dtype) {
      case Dtype::f32:
        attender.attend<Dtype::f32>();
        break;
      case Dtype::f16:
        attender.attend<Dtype::f16>();
        break;
      case Dtype::bf16:
        attender.attend<Dtype::bf16>();
    }
    attender.write(parts);
  };
  // A step's heads share cache lines and pages, so a worker takes several in a row.
  worker.share(plan.tasks.size() * kv_heads, body, args.counts ? 1 : kv_heads);
  if (!plan.parts) return;
  worker.barrier();
  worker.share(plan.divided.size() * args.heads, [&](int64_t i) {
    merge(args, plan.tasks[plan.divided[i / args.heads]], i % args.heads, parts);
  });
}

}  // namespace normfast::NORMFAST_ISA
