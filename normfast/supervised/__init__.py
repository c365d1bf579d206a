"""Supervised training of language models, classifiers and critics."""
