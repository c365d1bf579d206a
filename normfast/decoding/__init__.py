"""The KV cache, the decoding loop, sampling, beam search, and scoring a batch."""
