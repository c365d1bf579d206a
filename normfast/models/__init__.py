"""The model layer: what a model is, how it can run, and how it is loaded and saved."""
