"""Prefill, the cache, the sampling loop and stopping."""
