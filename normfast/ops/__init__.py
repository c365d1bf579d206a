"""Ops on tensors: their checks, back ends, autograd and reference implementations."""
