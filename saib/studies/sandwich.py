"""The plug-in covariance H⁻¹SH⁻¹, from Hessians and gradients averaged along a run."""

from dataclasses import replace
from typing import Any

import numpy as np

from saib.base.checks import Array
from saib.base.errors import SaibError
from saib.engine import seeds
from saib.engine.steps import Step
from saib.inference import extrapolation
from saib.inference.result import Result
from saib.inference.summary import dropped
from saib.problems.base import Problem
from saib.problems.sgd import Regression
from saib.studies.runs import Plan, Run
from saib.studies.simulation import simulate


def plug_in(
    problem: Problem,
    step: Step,
    n: int,
    seed: int | None = None,
    *,
    burn_in: float = 0,
    **settings: Any,
) -> Result:
    """Sandwich intervals for the run that `simulate` makes from the same arguments.

    They hold for a regression with independent rows, as the step tends to zero. Each row costs
    O(dim²).
    """
    seed = seeds.entropy(seed)
    path = simulate(problem, step, n, seed, **settings)
    summary = extrapolation.summarise(path, dropped(burn_in, len(path)))
    factor = root(Plan.of(problem, [step], seed, **settings), 0, 0, summary.skipped, len(path))
    return Result.of(replace(summary, sandwich=factor), "plug_in", None, None)


def root(plan: Plan, k: int, replication: int, skipped: int, n: int) -> Array:
    """A square root of the sandwich over updates `skipped` to n, along step k's smallest chain."""
    problem = plan.problem
    if not isinstance(problem, Regression):
        raise SaibError(f'"plug_in" is for regression with independent rows, not {problem!r}.')
    run = Run(
        replace(plan, schedules=[plan.schedules[plan.groups[k][0]]]), plan.sampler(replication)
    )
    for _ in run.chunks(skipped):
        pass
    sums, before = np.zeros((2, problem.dim, problem.dim)), run.chains.thetas.copy()
    for samples, (iterates,) in run.chunks(n):
        # Each gradient is the one that the run took: at the iterate before its row.
        sums += problem.sandwich_terms(np.concatenate([before, iterates[:-1]]), samples)
        before = iterates[-1:]
    if n - skipped <= problem.dim:
        raise SaibError(f'"plug_in" needs more rows than the {problem.dim} coefficients.')
    hessian, outer = sums / (n - skipped)
    return np.linalg.solve(hessian, np.linalg.cholesky(outer))
