"""Rewards: classifiers, the built-in norm model, and users' functions."""
