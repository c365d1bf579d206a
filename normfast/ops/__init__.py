"""Tensors in, tensors out: checks, the choice of back end, autograd and the plain-torch twins."""
