"""The adapter between transformers' `generate` and normfast's loops."""
