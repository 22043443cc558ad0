"""Tasks that read their histories and questions from data files."""
