// All the blocks of a transformer, in one parallel region with a barrier after each stage.
//
// Through Python, a step's calls and small ops cost more than its products do. States stay in fp32
// between the stages, and only the KV cache has the model's dtype.
#include "cpu/activations.h"
#include "cpu/attention.h"
#include "cpu/kernels.h"
#include "cpu/linear.h"

namespace normfast::NORMFAST_ISA {
namespace {

Matrix dense(float* data, int64_t rows, int64_t cols) {
  return {data, Dtype::f32, rows, cols, cols, 1};
}

int64_t width_of(const Projections& layers) {
  int64_t width = 0;
  for (const Projection& layer : layers) width += layer.weight.values.rows;
  return width;
}

int64_t rank_of(const Projections& layers) {
  int64_t rank = 0;
  for (const Projection& layer : layers) {
    for (const Lora& lora : layer.adapters) rank += lora.down.values.rows;
  }
  return rank;
}

// Calls visit(the next vector of x, its place, how many lanes are x's). The others are `filler`.
template <class Visit>
void sweep(const float* x, int64_t n, float filler, Visit visit) {
  int64_t i = 0;
  for (; i + kLanes <= n; i += kLanes) visit(load(x + i), i, kLanes);
  if (i == n) return;
  Floats last = splat(filler);
  std::memcpy(&last, x + i, (n - i) * sizeof(float));
  visit(last, i, int(n - i));
}

// `out` may be x.
void normalize(const Norm& norm, const float* x, int64_t n, float* out, Worker& worker) {
  if (!norm.weight.data) return void(std::memmove(out, x, n * sizeof(float)));
  const int64_t run = norm.weight.cols;
  const int padded = int(round_up(run, kLanes));
  float* buffer = worker.scratch<float>(2 * padded);
  const float* weight = read_span(norm.weight, 0, 0, padded, buffer);
  const float* bias =
      norm.bias.data ? read_span(norm.bias, 0, 0, padded, buffer + padded) : nullptr;
  const float offset = norm.offset;
  for (const float* end = x + n; x < end; x += run, out += run) {
    Floats sums{}, squares{};
    if (norm.subtracts_mean) sweep(x, run, 0, [&](Floats v, int64_t, int) { sums += v; });
    const float mean = sum_lanes(sums) / run;
    sweep(x, run, mean, [&](Floats v, int64_t, int) { squares += (v - mean) * (v - mean); });
    const float scale = 1 / std::sqrt(sum_lanes(squares) / run + norm.epsilon);
    sweep(x, run, 0, [&](Floats v, int64_t i, int lanes) {
      v = (v - mean) * scale * (load(weight + i) + offset);
      if (bias) v += load(bias + i);
      std::memcpy(out + i, &v, lanes * sizeof(float));
    });
  }
}

// Turns each pair (i, i + pairs) of every head by its angle.
void rotate(float* __restrict x, int64_t heads, int64_t dim, const Matrix& table,
            int64_t position) {
  const int64_t pairs = table.cols / 2;
  const float *cos = table.floats(position, 0), *sin = cos + pairs;
  for (float* end = x + heads * dim; x < end; x += dim) {
#pragma GCC ivdep
    for (int64_t i = 0; i < pairs; ++i) {
      const float a = x[i], b = x[i + pairs];
      x[i] = a * cos[i] - b * sin[i], x[i + pairs] = b * cos[i] + a * sin[i];
    }
  }
}

// In place. With a gate, x is multiplied by the n values after it.
template <Floats (*Function)(Floats)>
void activate(float* x, int64_t n, bool gated) {
  sweep(x, n, 0, [&](Floats v, int64_t i, int lanes) {
    v = Function(v);
    if (gated) {
      Floats up{};
      std::memcpy(&up, x + n + i, lanes * sizeof(float));
      v *= up;
    }
    std::memcpy(x + i, &v, lanes * sizeof(float));
  });
}

void write_row(const Matrix& to, int64_t row, const float* x) {
  write_span(to, row, 0, int(to.cols), [&](int i) {
    if (i + kLanes <= to.cols) return load(x + i);
    Floats last{};
    std::memcpy(&last, x + i, (to.cols - i) * sizeof(float));
    return last;
  });
}

// The states between stages, which the team shares. Each has a row for every token.
struct Workspace {
  struct Token {
    int64_t position, slot;
  };

  std::vector<Token> tokens;
  std::vector<int64_t> last_tokens;  // of each row
  Buffer<float> storage{0};
  float *normed, *mlp_input, *update, *wide, *queries, *mixed, *low_rank;

  explicit Workspace(const BlocksArgs& args) {
    for (int64_t row = 0; row < args.rows; ++row) {
      const int64_t end = args.lengths[row], count = args.counts ? args.counts[row] : 1;
      for (int64_t i = end - count; i < end; ++i) {
        const size_t t = tokens.size();
        tokens.push_back(
            {args.positions ? args.positions[t] : i,
             args.new_slots ? args.new_slots[t] : args.slots[row * args.capacity + i]});
      }
      last_tokens.push_back(tokens.size() - 1);
    }
    int64_t widest = 0, heads = 0, rank = 0;
    for (const auto& [attention, mlp, parallel, scale] : args.model.blocks) {
      widest = std::max({widest, width_of(attention.qkv), width_of(mlp.up)});
      heads = std::max(heads, attention.heads * attention.dim);
      rank = std::max({rank, rank_of(attention.qkv), rank_of(attention.out), rank_of(mlp.up),
                       rank_of(mlp.down)});
    }
    const int64_t width = args.hidden.cols;
    const std::pair<float**, int64_t> parts[] = {
        {&normed, width},  {&mlp_input, width}, {&update, width}, {&wide, widest},
        {&queries, heads}, {&mixed, heads},     {&low_rank, rank}};
    const auto size = [&](int64_t cols) { return round_up(tokens.size() * cols, 16); };
    int64_t total = 0;
    for (const auto& part : parts) total += size(part.second);
    storage = Buffer<float>(total);
    float* next = storage.data();
    for (const auto& [place, cols] : parts) *place = next, next += size(cols);
  }
};

// One worker's way through the blocks.
class Pass {
 public:
  Pass(const BlocksArgs& args, const Workspace& space, Worker& worker)
      : args_(args),
        space_(space),
        worker_(worker),
        width_(args.hidden.cols),
        tokens_(args.hidden.rows),
        counts_(args.counts) {}

  void run() {
    const auto& blocks = args_.model.blocks;
    const auto& [cache, rotations, kept, kept_blocks] = args_.buffers;
    each_token([&](int64_t t) { normalize_input(blocks[0], t); });
    for (size_t i = 0; i < blocks.size(); ++i) {
      const auto& [attention, mlp, parallel, scale] = blocks[i];
      const bool is_last = i + 1 == blocks.size();
      const bool is_kept = kept.data && int64_t(i) + 1 == kept_blocks;
      prepare_attention(attention, cache[2 * i], cache[2 * i + 1]);
      if (is_last && !is_kept && !args_.every_token) drop_earlier_tokens(blocks[i]);
      attend(attention, cache[2 * i], cache[2 * i + 1]);
      each_token([&, &block = blocks[i]](int64_t t) {
        add_update(block.attention.after, block.residual_scale, t);
        if (!block.parallel) normalize_into(space_.mlp_input, block.mlp.before, t);
      });
      feed_forward(mlp);
      each_token([&, &block = blocks[i]](int64_t t) {
        add_update(block.mlp.after, block.residual_scale, t);
        if (is_kept) write_row(args_.buffers.kept, space_.tokens[t].slot, hidden(t));
        if (!is_last) normalize_input(blocks[i + 1], t);
      });
    }
    worker_.share(args_.every_token ? tokens_ : args_.rows, [&](int64_t i) {
      const float* state = hidden(counts_ && !args_.every_token ? space_.last_tokens[i] : i);
      normalize(args_.model.final_norm, state, width_, args_.out + i * width_, worker_);
    });
  }

 private:
  float* hidden(int64_t token) const { return args_.hidden.floats(token, 0); }

  template <class Body>
  void each_token(Body body) {
    worker_.share(tokens_, body);
    worker_.barrier();
  }

  void normalize_into(float* out, const Norm& norm, int64_t t) {
    normalize(norm, hidden(t), width_, out + t * width_, worker_);
  }

  void normalize_input(const Block& block, int64_t t) {
    normalize_into(space_.normed, block.attention.before, t);
    if (block.parallel) normalize_into(space_.mlp_input, block.mlp.before, t);
  }

  void add_update(const Norm& norm, float scale, int64_t t) {
    float *update = space_.update + t * width_, *state = hidden(t);
    if (norm.weight.data) normalize(norm, update, width_, update, worker_);
    for (int64_t i = 0; i < width_; ++i) state[i] += update[i] * scale;
  }

  // x's rows are `pitch` apart.
  void project(const Projections& layers, float* x, int64_t pitch, float* out) {
    const Matrix in{x, Dtype::f32, tokens_, layers[0].weight.values.cols, pitch, 1};
    const int64_t width = width_of(layers);
    // Calls visit(a layer, its columns of `out`, the room for its first adapter's states).
    const auto each_layer = [&](auto visit) {
      float *columns = out, *low_rank = space_.low_rank;
      for (const Projection& layer : layers) {
        const int64_t cols = layer.weight.values.rows;
        visit(layer, Matrix{columns, Dtype::f32, tokens_, cols, width, 1}, low_rank);
        columns += cols;
      }
      worker_.barrier();
    };
    const auto take = [&](float*& room, const Lora& lora) {
      const int64_t rank = lora.down.values.rows;
      return dense(std::exchange(room, room + tokens_ * rank), tokens_, rank);
    };
    each_layer([&](const Projection& layer, const Matrix& y, float*& room) {
      linear({in, layer.weight, layer.bias, y}, worker_);
      for (const Lora& lora : layer.adapters)
        linear({in, lora.down, {}, take(room, lora)}, worker_);
    });
    if (rank_of(layers) == 0) return;
    each_layer([&](const Projection& layer, const Matrix& y, float*& room) {
      for (const Lora& lora : layer.adapters) {
        if (&lora != &layer.adapters[0]) worker_.barrier();  // they add to the same outputs
        linear({take(room, lora), lora.up, y, y, lora.scale}, worker_);
      }
    });
  }

  // Makes the queries, and stores the keys and values.
  void prepare_attention(const Attention& layer, const Matrix& keys, const Matrix& values) {
    const int64_t dim = layer.dim, q_width = layer.heads * dim, kv_width = layer.kv_heads * dim;
    const int64_t width = q_width + 2 * kv_width;
    project(layer.qkv, space_.normed, width_, space_.wide);
    each_token([&](int64_t t) {
      float* qkv = space_.wide + t * width;
      if (layer.qkv_by_head) {
        float* sorted = worker_.scratch<float, 1>(width);
        for (int64_t i = 0; i < 3 * layer.heads; ++i) {
          std::copy_n(qkv + i * dim, dim, sorted + i % 3 * q_width + i / 3 * dim);
        }
        qkv = sorted;
      }
      float *query = space_.queries + t * q_width, *key = qkv + q_width;
      normalize(layer.query_norm, qkv, q_width, query, worker_);
      normalize(layer.key_norm, key, kv_width, key, worker_);
      const auto [position, slot] = space_.tokens[t];
      if (layer.rotation >= 0) {
        rotate(query, layer.heads, dim, args_.buffers.rotations[layer.rotation], position);
        rotate(key, layer.kv_heads, dim, args_.buffers.rotations[layer.rotation], position);
      }
      write_row(keys, slot, key);
      write_row(values, slot, key + kv_width);
    });
  }

  // Once the last block has its keys and values, only each row's last token is needed.
  void drop_earlier_tokens(const Block& block) {
    if (!counts_) return;
    const std::pair<float*, int64_t> states[] = {
        {hidden(0), width_},
        {space_.queries, block.attention.heads * block.attention.dim},
        {space_.mlp_input, block.parallel ? width_ : 0}};
    worker_.share(std::size(states), [&](int64_t i) {
      const auto [x, cols] = states[i];
      for (int64_t row = 0; row < args_.rows; ++row) {
        std::memmove(x + row * cols, x + space_.last_tokens[row] * cols, cols * sizeof(float));
      }
    });
    worker_.barrier();
    tokens_ = args_.rows, counts_ = nullptr;
  }

  void attend(const Attention& layer, const Matrix& keys, const Matrix& values) {
    attention({space_.queries, keys, values, args_.slots, args_.lengths, nullptr, space_.mixed,
               args_.rows, layer.heads, layer.dim, args_.capacity, layer.window, layer.scale,
               layer.softcap, counts_},
              worker_);
    worker_.barrier();
    project(layer.out, space_.mixed, layer.heads * layer.dim, space_.update);
  }

  void feed_forward(const Mlp& mlp) {
    constexpr decltype(&activate<silu>) kActivate[] = {activate<silu>, activate<gelu>,
                                                       activate<gelu_tanh>};
    const int64_t width = width_of(mlp.up), inner = mlp.gated ? width / 2 : width;
    project(mlp.up, space_.mlp_input, width_, space_.wide);
    each_token([&](int64_t t) {
      kActivate[int(mlp.activation)](space_.wide + t * width, inner, mlp.gated);
    });
    project(mlp.down, space_.wide, width, space_.update);
  }

  const BlocksArgs& args_;
  const Workspace& space_;
  Worker& worker_;
  const int64_t width_;
  int64_t tokens_;
  const int64_t* counts_;
};

}  // namespace

void blocks(const BlocksArgs& args, int threads) {
  const Workspace space(args);
  const int64_t work = args.hidden.rows * args.hidden.cols * width_of(args.model.blocks[0].mlp.up);
  Worker::run(Worker::worth(threads, work),
              [&](Worker& worker) { Pass(args, space, worker).run(); });
}

}  // namespace normfast::NORMFAST_ISA
