"""Exact answers and bounds to hold simulations against."""

from saib.theory.contraction import contraction_factor, lyapunov_matrix
from saib.theory.covariance import long_run_covariance, stability_limit, stationary_covariance
from saib.theory.finite_time import mean_square_error
from saib.theory.markov import bias, bias_slope, mixing_time, noise_covariance
from saib.theory.td import td_bounds, td_optimal_covariance

__all__ = [
    "bias",
    "bias_slope",
    "contraction_factor",
    "long_run_covariance",
    "lyapunov_matrix",
    "mean_square_error",
    "mixing_time",
    "noise_covariance",
    "stability_limit",
    "stationary_covariance",
    "td_bounds",
    "td_optimal_covariance",
]
