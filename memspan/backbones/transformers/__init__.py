"""Models loaded with the transformers library."""
