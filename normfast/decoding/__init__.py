"""The cache, the decoding loop, sampling, beam search and stopping."""
