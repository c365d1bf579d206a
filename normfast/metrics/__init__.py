"""Pure functions of tokens and scores."""
