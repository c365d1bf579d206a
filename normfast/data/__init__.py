"""Reading users' files, and the starter prompts."""
