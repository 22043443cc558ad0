"""LaTeX for tables and figure captions."""
