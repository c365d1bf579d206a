"""Comparing two models on the same prompts, and the guards on a result."""
