#include "cpu/kernels.h"

#include "cpu/attention.h"
#include "cpu/linear.h"

namespace normfast::NORMFAST_ISA {
namespace {

void run_linear(const LinearArgs& args, int threads) {
  const int64_t work = args.x.rows * args.x.cols * args.out.cols;
  Worker::run(Worker::worth(threads, work), [&](Worker& worker) { linear(args, worker); });
}

void run_attention(const AttentionArgs& args, int threads) {
  const int64_t work = args.rows * args.heads * args.dim * args.capacity;
  Worker::run(Worker::worth(threads, work), [&](Worker& worker) { attention(args, worker); });
}

}  // namespace

const Kernels kernels{sample,     filter_logits, beam_step, cross_entropy,
                      run_linear, run_attention, blocks};

}  // namespace normfast::NORMFAST_ISA
