"""Run a problem once or many times."""
