"""Retrievers, and the document store that `rag` and `memspan retrieve` search."""
