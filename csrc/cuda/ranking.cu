#include "cuda/ranking.cuh"

namespace normfast::cuda {
namespace {

__global__ void summarize_kernel(Matrix logits, BatchFilters filters, Chunk* chunks) {
  const ChunkGrid at(logits);
  const int count = chunks_in(logits.cols);
  if (at.chunk >= count) return;
  const Group g = read_group(logits, at.row, at.chunk * kChunk + lane() * kGroup);
  const float top = warp_reduce(group_max(g), Max{});
  const float sum = warp_reduce(Softmax(top, filters[at.row].temperature).sum(g), Sum{});
  if (lane() == 0) chunks[at.row * count + at.chunk] = {top, sum, 0};
}

}  // namespace

int64_t workspace_bytes(int64_t rows, int64_t vocab, int64_t offers) {
  return chunk_bytes(rows, vocab) + rows * (sizeof(Cutoff) + offers * sizeof(Candidate));
}

Chunk* summarize(const Matrix& logits, const BatchFilters& filters, Launch on) {
  auto* chunks = static_cast<Chunk*>(on.workspace);
  ChunkGrid::run(summarize_kernel, logits, on, logits, filters, chunks);
  return chunks;
}

}  // namespace normfast::cuda
