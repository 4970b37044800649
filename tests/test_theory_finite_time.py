import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import saib
from saib import SaibError, problems, theory

A = np.array([[[2, 1], [0, 1]], [[0, 1], [-1, 2]], [[1, 0], [0, 0]]], dtype=float)
B = np.array([[1, 0], [0, 1], [2, -1]], dtype=float)
F = problems.LinearSystem(A, B)
CHAIN = problems.LinearSystem(A, B, transition=[[0.7, 0.3, 0], [0, 0.7, 0.3], [0.3, 0, 0.7]])
seeds = st.integers(0, 10**6)


def random_system(seed, markov=False):
    """Three outcomes in one to three dimensions, at any scale, with Ā far from symmetric."""
    rng = np.random.default_rng(seed)
    dim = rng.integers(1, 4)
    matrices, b = rng.normal(size=(3, dim, dim)), rng.normal(size=(3, dim))
    laws = rng.dirichlet([2, 2, 2], size=3)
    draws = {"transition": laws} if markov else {"probabilities": laws[0]}
    mean = problems.LinearSystem(matrices + 20 * np.eye(dim), b, **draws).mean_A - 20 * np.eye(dim)
    shift = rng.uniform(0.1, 2) - np.linalg.eigvals(mean).real.min()
    return problems.LinearSystem((matrices + shift * np.eye(dim)) * rng.lognormal(), b, **draws)


def coin_td(sampling="independent", window=1, reward_sd=0.0, size=1.0):
    mdp = saib.MDP([[[0.9, 0.1]], [[0.1, 0.9]]], [[1], [0]], 0.9, reward_sd)
    return problems.TD(mdp, [0, 0], size * np.array([[0.5], [1]]), sampling, window)


def every_path(problem, step, n, start):
    """The probability, the errors θ_k − θ* and the product of matrices, of each sequence."""
    draws = np.array(list(itertools.product(range(len(problem.b)), repeat=n)))
    if problem.transition is None:
        chances = problem.probabilities[draws].prod(axis=1)
    else:
        moves = problem.transition[draws[:, :-1], draws[:, 1:]].prod(axis=1)
        chances = problem.probabilities[draws[:, 0]] * moves
    theta, product, errors = np.tile(start, (len(draws), 1)), np.eye(problem.dim), []
    for z in draws.T:
        theta = theta - step * (np.einsum("rij,rj->ri", problem.A[z], theta) - problem.b[z])
        product = product - step * problem.A[z] @ product
        errors.append(theta - problem.solution)
    return chances, np.array(errors), product


@pytest.mark.parametrize(
    ("first", "end", "expected", "digits"), [(4, 8, 0.1878933950472, 13), (50, 100, 0.0337733, 7)]
)
def test_reference_errors(first, end, expected, digits):
    """The references average θ_first..θ_{end−1}."""
    assert round(theory.mean_square_error(F, 0.2, end - 1, burn_in=first - 1), digits) == expected


@given(seeds, st.booleans(), st.integers(0, 4))
def test_error_is_the_mean_over_every_path(seed, markov, burn_in):
    problem, rng = random_system(seed, markov), np.random.default_rng(seed + 1)
    start, root = rng.normal(size=problem.dim), rng.normal(size=(problem.dim, problem.dim))
    weight = root @ root.T + root - root.T  # the skew part must not count
    chances, errors, _ = every_path(problem, 0.3, 5, start)
    average = errors[burn_in:].mean(axis=0)
    exact = theory.mean_square_error(problem, 0.3, 5, burn_in=burn_in, start=start, weight=weight)
    assert exact == pytest.approx(chances @ np.sum(average @ weight * average, axis=1), rel=1e-9)


@pytest.mark.parametrize(("step", "n"), [(0.2, 1e9), (1e-6, 1e13)])
def test_long_runs_reach_the_long_run_covariance(step, n):
    limit = np.trace(theory.long_run_covariance(F, step))
    assert theory.mean_square_error(F, step, n, burn_in=0.5) * n / 2 == pytest.approx(limit, 1e-6)


def test_long_markov_runs_are_left_with_the_bias():
    error = theory.mean_square_error(CHAIN, 0.2, 1e13)
    assert error == pytest.approx(0.002224**2 + 0.171946**2, rel=1e-5)


@pytest.mark.parametrize("problem", [F, coin_td("trajectory", 3, reward_sd=1.0)], ids=["F", "TD"])
def test_error_follows_the_convention_of_ensemble(problem):
    runs = saib.ensemble(problem, 0.3, [3, 9], 3000, seed=0, burn_in=0.5, progress=False)
    squares = ((runs.average - problem.solution) ** 2).sum(axis=2)
    exact = theory.mean_square_error(problem, 0.3, runs.n, burn_in=0.5)
    assert (np.abs(squares.mean(axis=0) - exact) < 4 * squares.std(axis=0) / 3000**0.5).all()


def test_error_has_the_shape_of_n_and_overflows_to_infinity():
    errors = theory.mean_square_error(F, 2, [[1e6, 1]])
    assert errors.tolist() == [[np.inf, pytest.approx(((2 * B - F.solution) ** 2).sum() / 3)]]
    assert isinstance(theory.mean_square_error(F, 0.2, "1e3"), float)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"problem": problems.LogisticRegression(2)}, "needs a LinearSystem"),
        ({"problem": problems.LinearSystem([np.eye(31)], np.ones((1, 31)))}, "limit is 2,000"),
        ({"step": saib.Decay(1)}, "step must"),
        ({"n": 0}, "n must"),
        ({"n": []}, "n must"),
        ({"n": 1e14}, "at most"),
        ({"burn_in": 10}, "leaves no iterate"),
        ({"start": [1]}, "start must"),
        ({"weight": [1, 1]}, "weight must"),
    ],
)
def test_error_refusals(change, message):
    with pytest.raises(SaibError, match=message):
        theory.mean_square_error(**{"problem": F, "step": 0.1, "n": 10, **change})
