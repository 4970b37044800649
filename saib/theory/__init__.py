"""Exact answers and bounds to hold simulations against."""
