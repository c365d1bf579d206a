// Causal attention of each row's newest tokens, over a cache that rows reach through a table of
// slots.
//
// It is bound by reading the cache. A team of lanes reads one key and its value, 16 bytes to a
// lane, with several keys in flight, and uses them for all of its block's queries: the heads of a
// group and, in a draft, the next tokens. Each team has its own online softmax. A row's keys are
// divided among blocks in spans, so that one long row fills the chip, and a second kernel merges
// those.
#include "cuda/block.cuh"
#include "cuda/convert.cuh"

namespace normfast::cuda {
namespace {

constexpr int kWarps = 4, kMaxDim = kWarp * kGroup;
constexpr int kQueries = 4, kInFlight = 4;

// A block's share: some of one row's queries for one head of the cache, and a span of its keys.
struct Tile {
  int64_t row, first_token;
  int kv_head, group, span, first, count;  // the last two are of the row's queries for that head
  int position;                            // of the row's first new token

  __device__ explicit Tile(const AttentionArgs& args) {
    const unsigned kv_heads = unsigned(args.keys.cols) / unsigned(args.dim);
    group = unsigned(args.heads) / kv_heads;
    const unsigned tiles = (unsigned(args.most) * group + kQueries - 1) / kQueries;
    unsigned index = blockIdx.x;  // blocks that read the same keys are neighbours, and meet in L2
    first = index % tiles * kQueries, index /= tiles;
    kv_head = index % kv_heads, index /= kv_heads;
    span = index % unsigned(args.spans), row = index / unsigned(args.spans);
    const int tokens = args.counts ? int(args.counts[row]) : 1;
    count = tokens * group - first < kQueries ? tokens * group - first : kQueries;
    position = int(args.lengths[row]) - tokens, first_token = args.counts ? 0 : row;
    for (int64_t r = 0; args.counts && r < row; ++r) first_token += args.counts[r];
  }

  // A spare query repeats the last.
  __device__ int query(int q) const { return first + (q < count ? q : count - 1); }
  __device__ int head(int q) const { return kv_head * group + query(q) % group; }
  __device__ int end(int q) const { return position + query(q) / group + 1; }  // of its keys
  __device__ int64_t index(int q, int64_t heads) const {
    return (first_token + query(q) / group) * heads + head(q);
  }
};

// A lane's elements of one head, with zeros past the head's end.
template <bool kAligned>
__device__ Group read_head(const Matrix& m, int64_t slot, int col, int left) {
  Group g{};
  if constexpr (kAligned) {
    if (left > 0) g = read_vector(m, slot, col);
  } else {
#pragma unroll
    for (int i = 0; i < kGroup; ++i) g.x[i] = i < left ? read(m, slot, col + i) : 0;
  }
  return g;
}

// One query's softmax so far, in powers of 2, and a lane's elements of its weighted values.
struct Running {
  float top = -FLT_MAX, total = 0;
  Group sums{};

  __device__ void raise(float higher) {
    const float fade = exp2f(top - higher);
    top = higher, total *= fade;
#pragma unroll
    for (int i = 0; i < kGroup; ++i) sums.x[i] *= fade;
  }

  // Adds up the teams of a warp.
  __device__ void merge(int team) {
    float higher = top;
    for (int step = team; step < kWarp; step *= 2) {
      higher = fmaxf(higher, __shfl_xor_sync(kAllLanes, higher, step));
    }
    raise(higher);
    for (int step = team; step < kWarp; step *= 2) {
      total += __shfl_xor_sync(kAllLanes, total, step);
#pragma unroll
      for (int i = 0; i < kGroup; ++i) sums.x[i] += __shfl_xor_sync(kAllLanes, sums.x[i], step);
    }
  }
};

// Element d of `count` results together. They are `stride` apart, and each is `dim` sums, their
// maximum and their total.
struct Merged {
  float sum = 0, top = -FLT_MAX, total = 0;

  __device__ Merged(const float* parts, int count, int64_t stride, int dim, int d) {
    for (int i = 0; i < count; ++i) top = fmaxf(top, parts[i * stride + dim]);
    for (int i = 0; i < count; ++i) {
      const float *part = parts + i * stride, weight = exp2f(part[dim] - top);
      sum += weight * part[d], total += weight * part[dim + 1];
    }
  }

  __device__ void write_to(const AttentionArgs& args, int64_t query, int d) const {
    write({args.out, args.values.dtype, 0, args.dim, args.dim, 1}, query, d, sum / total);
  }
};

template <Dtype dtype, bool kAligned>
__global__ void __launch_bounds__(kWarps* kWarp) attention_kernel(AttentionArgs args, int team) {
  __shared__ float results[kWarps][kQueries][kMaxDim + 2];
  args.keys.dtype = args.values.dtype = dtype, args.keys.col_stride = args.values.col_stride = 1;
  const Tile tile(args);
  if (tile.count <= 0) return;
  const int dim = int(args.dim), window = int(args.window ? args.window : args.capacity);
  const int d = lane() % team * kGroup, col = tile.kv_head * dim + d;

  Group queries[kQueries];
  Running running[kQueries];
  int ends[kQueries];
  const float scale = args.softcap ? args.scale / args.softcap : args.scale * float(kLog2e);
#pragma unroll
  for (int q = 0; q < kQueries; ++q) {
    const float* own = args.queries + tile.index(q, args.heads) * dim + d;
    ends[q] = tile.end(q);
#pragma unroll
    for (int i = 0; i < kGroup; ++i) queries[q].x[i] = d + i < dim ? own[i] * scale : 0;
  }

  // The spans divide the keys that the tile sees, so none is idle however large the table is.
  const int oldest = Max{}(0, ends[0] - window), teams = kWarps * kWarp / team;
  const int each = (ends[kQueries - 1] - oldest + int(args.spans) - 1) / int(args.spans);
  const int begin = oldest + tile.span * each, end = -Max{}(-begin - each, -ends[kQueries - 1]);
  const int64_t* slots = args.slots + tile.row * args.capacity;
  for (int base = begin; base < end; base += teams * kInFlight) {
    Group keys[kInFlight], values[kInFlight];
    const int own = base + int(threadIdx.x) / team;
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {  // past the end, a slot may hold anything
      const int64_t slot = slots[own + k * teams < end ? own + k * teams : end - 1];
      keys[k] = read_head<kAligned>(args.keys, slot, col, dim - d);
      values[k] = read_head<kAligned>(args.values, slot, col, dim - d);
    }
#pragma unroll
    for (int q = 0; q < kQueries; ++q) {
      if (q >= tile.count) break;
      float scores[kInFlight] = {}, higher = running[q].top;
#pragma unroll
      for (int i = 0; i < kInFlight * kGroup; ++i) {
        scores[i / kGroup] += queries[q].x[i % kGroup] * keys[i / kGroup].x[i % kGroup];
      }
      for (int step = 1; step < team; step *= 2) {
#pragma unroll
        for (float& score : scores) score += __shfl_xor_sync(kAllLanes, score, step);
      }
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        const int at = own + k * teams;
        const bool is_seen = at < end && at < ends[q] && at >= ends[q] - window;
        if (args.softcap) scores[k] = args.softcap * float(kLog2e) * tanhf(scores[k]);
        if (args.bias && is_seen) {
          scores[k] += args.bias[tile.head(q) * args.capacity + at] * float(kLog2e);
        }
        scores[k] = is_seen ? scores[k] : -INFINITY, higher = fmaxf(higher, scores[k]);
      }
      running[q].raise(higher);
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        const float weight = exp2f(scores[k] - higher);
        running[q].total += weight;
#pragma unroll
        for (int i = 0; i < kGroup; ++i) running[q].sums.x[i] += weight * values[k].x[i];
      }
    }
  }

#pragma unroll
  for (int q = 0; q < kQueries; ++q) {
    running[q].merge(team);
    float* result = results[warp()][q];
    if (lane() == 0) result[dim] = running[q].top, result[dim + 1] = running[q].total;
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      if (lane() < team && d + i < dim) result[d + i] = running[q].sums.x[i];
    }
  }
  __syncthreads();
  for (int i = threadIdx.x; i < tile.count * dim; i += blockDim.x) {
    const int q = i / dim, element = i % dim;
    const Merged merged(results[0][q], kWarps, kQueries * (kMaxDim + 2), dim, element);
    const int64_t index = tile.index(q, args.heads);
    if (args.spans == 1) {
      merged.write_to(args, index, element);
      continue;
    }
    float* part = args.parts + (index * args.spans + tile.span) * (dim + 2);
    part[element] = merged.sum;
    if (element == 0) part[dim] = merged.top, part[dim + 1] = merged.total;
  }
}

// A block to a query.
__global__ void merge_spans_kernel(AttentionArgs args) {
  const int dim = int(args.dim);
  if (int(threadIdx.x) >= dim) return;
  const float* parts = args.parts + blockIdx.x * args.spans * (dim + 2);
  const Merged merged(parts, int(args.spans), dim + 2, dim, threadIdx.x);
  merged.write_to(args, blockIdx.x, threadIdx.x);
}

template <Dtype dtype>
auto kernel_for(const AttentionArgs& args) {
  const uintptr_t addresses = uintptr_t(args.keys.data) | uintptr_t(args.values.data);
  const bool is_aligned = args.dim % kGroup == 0 && addresses % sizeof(uint4) == 0;
  return is_aligned ? attention_kernel<dtype, true> : attention_kernel<dtype, false>;
}

}  // namespace

void attention(const AttentionArgs& args, Launch on) {
  if (args.dim > kMaxDim) throw std::length_error("attention heads have at most 256 dimensions");
  int team = 1;
  while (team * kGroup < args.dim) team *= 2;
  const Dtype dtype = args.keys.dtype;
  const auto kernel = dtype == Dtype::f32   ? kernel_for<Dtype::f32>(args)
                      : dtype == Dtype::f16 ? kernel_for<Dtype::f16>(args)
                                            : kernel_for<Dtype::bf16>(args);
  const int64_t kv_heads = args.keys.cols / args.dim;
  const int64_t tiles = (args.most * (args.heads / kv_heads) + kQueries - 1) / kQueries;
  launch(kernel, args.rows * args.spans * kv_heads * tiles, kWarps * kWarp, on, args, team);
  if (args.spans == 1) return;
  const int threads = threads_for((args.dim + kWarp - 1) / kWarp);
  launch(merge_spans_kernel, args.tokens * args.heads, threads, on, args);
}

}  // namespace normfast::cuda
