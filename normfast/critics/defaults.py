"""The defaults of Learning to Write's search, and of its critics."""

BEAMS, PROPOSALS, TEMPERATURE, MAX_NEW_TOKENS = 10, 10, 1.8, 150
CRITICS = ("repetition", "relevance", "style", "entailment")
NLI_MODEL = "cross-encoder/nli-deberta-v3-xsmall"
