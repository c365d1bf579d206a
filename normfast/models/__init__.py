"""Loading models, saving them, their adapters, and turning text into their tokens."""
