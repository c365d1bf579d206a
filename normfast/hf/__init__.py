"""transformers' `generate`, on normfast's loops."""
