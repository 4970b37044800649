"""Exact answers and bounds to hold simulations against."""

from saib.theory.contraction import contraction_factor, lyapunov_matrix
from saib.theory.covariance import long_run_covariance, stability_limit, stationary_covariance

__all__ = [
    "contraction_factor",
    "long_run_covariance",
    "lyapunov_matrix",
    "stability_limit",
    "stationary_covariance",
]
