"""Pipelines of several stages, described in TOML."""
