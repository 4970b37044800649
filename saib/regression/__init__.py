"""One-pass regression on tables and streams."""
