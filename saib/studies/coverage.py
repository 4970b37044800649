"""How often do the intervals cover, over many runs of a problem with a known answer?"""

from collections.abc import Iterator, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from saib.base import checks
from saib.base.checks import Array, Indices
from saib.base.errors import SaibError
from saib.inference import diagnostics, extrapolation
from saib.inference.methods import Method, resolve
from saib.inference.paths import side_by_side
from saib.inference.summary import Summary, dropped
from saib.problems.base import Problem
from saib.studies import sandwich
from saib.studies.pool import replicate
from saib.studies.runs import Plan, Run


def coverage_study(
    problem: Problem,
    steps: Any,
    n: Any,
    methods: Any = "auto",
    reps: int = 1000,
    seed: int | None = None,
    coords: Any = None,
    workers: int | None = None,
    *,
    alpha: float = 0.05,
    target: Any = None,
    start: Any = None,
    burn_in: float | None = None,
    extrapolate: bool | int = False,
    order: float | None = None,
    options: Mapping[str, Mapping[str, Any]] | None = None,
    executor: Executor | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """Coverage and length of intervals, with one row for each step, n, method and coordinate.

    Each replication has one random stream, which all steps, lengths and methods share. The table
    does not depend on the workers.

    Parameters
    ----------
    steps, n, methods
        One value or a list. Methods are those of `infer`, "parallel_runs" and "plug_in".
    coords
        The coordinates to report, by default all. The methods see only these.
    workers, executor
        A number of threads, by default one for each core; or any `concurrent.futures` executor.
    target
        What should be covered, in place of the solution: (dim,), or (steps, dim) for one at each
        step. A dict of these scores the same intervals against each, in a column `target`.
    options
        Each method's own, by its name: `{"spectral_variance": {"bandwidth": 200}}`.
        "parallel_runs" takes `runs`, which is 8 by default.
    start, burn_in, extrapolate, order
        As in `simulate` and `infer`.

    Returns
    -------
    DataFrame
        `coverage`, `coverage_se`, `length` and `length_sd` are over the runs that did not diverge,
        and NaN if all did. A run with no interval does not cover. `diverged`, `flagged` (diverged,
        or with a warning) and `silent_miss` (missed with no warning) are shares of all runs.
    """
    plan = Plan.of(problem, _listed(steps, "steps"), seed, start, extrapolate, order)
    lengths = [checks.count(length, "n") for length in _listed(n, "n")]
    columns = _coordinates(coords, problem.dim)
    options = {name: dict(values) for name, values in (options or {}).items()}
    runs = checks.count(options.get("parallel_runs", {}).pop("runs", 8), "runs", least=2)
    named = _methods(methods, options)
    for length in lengths:
        dropped(burn_in, length // runs if "parallel_runs" in named else length)
    checks.fits_in_memory(
        max(lengths) * len(columns) * len(plan.schedules),
        "Each worker's paths",
        "Use fewer coords or steps, or feed a saib.Tracker from your own loop.",
    )
    targets = target if isinstance(target, Mapping) else {None: target}
    aims = np.array([_aim(aim, plan)[:, columns] for aim in targets.values()])
    reps = checks.count(reps, "reps")
    study = _Study(plan, lengths, named, columns, aims, checks.level(alpha), burn_in, runs)
    work = max(lengths) * problem.dim * len(plan.schedules)
    tallies = sum(replicate(study.tally, reps, work, workers, executor, progress), np.zeros(()))

    constant = not any(step.power for step in plan.steps)
    labels = {
        "target": list(targets),
        "step": [step.scale if constant else str(step) for step in plan.steps],
        "n": lengths,
        "method": list(named),
        "coord": columns,
    }
    table = pd.MultiIndex.from_product(labels.values(), names=list(labels)).to_frame(index=False)
    alive, covered, flagged, silent, answered, total, square = tallies.reshape(7, -1)
    with np.errstate(invalid="ignore", divide="ignore"):
        coverage, mean = covered / alive, total / answered
        table = table.assign(
            coverage=coverage,
            coverage_se=np.sqrt(coverage * (1 - coverage) / alive),
            length=mean,
            length_sd=np.sqrt(np.maximum(square - total * mean, 0) / (answered - 1)),
            diverged=1 - alive / reps,
            flagged=flagged / reps,
            silent_miss=silent / reps,
        )
    return table if isinstance(target, Mapping) else table.drop(columns="target")


@dataclass(frozen=True)
class _Study:
    """What a worker needs. It is sent whole to other processes."""

    plan: Plan
    lengths: list[int]
    methods: dict[str, Method | None]
    coords: Indices
    aims: Array  # (targets, steps, coords)
    alpha: float
    burn_in: float | None
    runs: int

    def tally(self, batch: range) -> Array:
        """Seven sums over the runs, each (targets, steps, lengths, methods, coords)."""
        centre, half, flags = np.stack([self._intervals(rep) for rep in batch], axis=1)[:, :, None]
        alive, answered, flagged = ~np.isnan(centre), ~np.isnan(half), flags != 0
        covered = np.abs(centre - self.aims[:, :, None, None]) <= half
        length = np.where(answered, 2 * half, 0)
        terms = alive, covered, flagged, ~covered & ~flagged, answered, length, length**2
        return np.sum(np.broadcast_arrays(*terms), axis=1)

    def _intervals(self, replication: int) -> Array:
        """Centres, half-lengths and flags. They stay NaN where the run diverged."""
        plan, names = self.plan, list(self.methods)
        shape = len(plan.steps), len(self.lengths), len(names), len(self.coords)
        out = np.full((3, *shape), np.nan)
        for k, j, name, summary, estimator, health in self._cases(replication):
            spread = estimator(summary)
            variance, flags = health.judge(spread)
            half = spread.pivot.quantile(self.alpha) * np.sqrt(variance / summary.n)
            cell = out[:, k, j, names.index(name)]
            cell[0], cell[1], cell[2] = summary.average, half, flags
        out[2, [plan.unstable(step) for step in plan.steps]] = diagnostics.Flag.HEAVY
        return out

    def _cases(self, replication: int) -> Iterator[Any]:
        plan = self.plan
        live = [k for k, step in enumerate(plan.steps) if not plan.explodes(step)]
        single = {name: method for name, method in self.methods.items() if method is not None}
        if single and live:
            iterates = Run(plan, plan.sampler(replication)).iterates(max(self.lengths), self.coords)
            for k in live:
                path = plan.combine(iterates, k)
                for j, n in enumerate(self.lengths):
                    if np.abs(path[n - 1]).max() <= plan.bound:  # and so not NaN
                        for case in self._on_path(path, n, single, k, replication):
                            yield k, j, *case
        if "parallel_runs" in self.methods:
            for j, n in enumerate(self.lengths):
                draw = plan.sampler(replication)  # the same n samples, shared out among the runs
                parts = [
                    Run(plan, draw).iterates(n // self.runs, self.coords) for _ in range(self.runs)
                ]
                for k in live:
                    paths = np.array([plan.combine(part, k) for part in parts])
                    if not np.isnan(paths[:, -1]).any():
                        summary, name, estimator, witness = side_by_side(paths, self.burn_in)
                        yield k, j, name, summary, estimator, diagnostics.examine(witness)

    def _on_path(
        self, path: Array, n: int, methods: dict[str, Method], k: int, replication: int
    ) -> Iterator[tuple[str, Summary, Method, diagnostics.Health]]:
        whole = extrapolation.summarise(path, dropped(self.burn_in, n), n)
        health = None
        for name, estimator in methods.items():
            if name == "auto" and self.burn_in is None:
                tail = diagnostics.settled(whole)
                yield name, tail, estimator, diagnostics.examine(tail)
                continue
            health, summary = health or diagnostics.examine(whole), whole
            if name == "plug_in":
                root = sandwich.root(self.plan, k, replication, whole.skipped, n)
                summary = replace(whole, sandwich=root[self.coords])
            yield name, summary, estimator, health


def _listed(values: Any, name: str) -> list[Any]:
    if not (items := checks.several(values)):
        raise SaibError(f"{name} is empty. Give at least one.")
    return items


def _coordinates(coords: Any, dim: int) -> Indices:
    given = range(dim) if coords is None else _listed(coords, "coords")
    columns = np.array([checks.count(coord, "Each of coords", -dim) for coord in given])
    if columns.max() >= dim:
        raise SaibError(f"coords holds {columns.max()}, and the coordinates are 0 to {dim - 1}.")
    return (columns % dim).astype(np.int64)


def _methods(methods: Any, options: Mapping[str, Mapping[str, Any]]) -> dict[str, Method | None]:
    named: dict[str, Method | None] = {}
    for method in _listed(methods, "methods"):
        name = method if method == "parallel_runs" else resolve(method)[0]
        if name in named:
            raise SaibError(f"Two methods are called {name!r}. Give each a name of its own.")
        own = options.get(name, {})
        if method == "parallel_runs" and own:
            raise SaibError(f"parallel_runs has only the option 'runs', not {list(own)}.")
        named[name] = None if method == "parallel_runs" else resolve(method, **own)[1]
    if unused := sorted(set(options) - set(named)):
        raise SaibError(f"options names {unused[0]!r}, which is not among {list(named)}.")
    return named


def _aim(target: Any, plan: Plan) -> Array:
    """One target as (steps, dim)."""
    shape = len(plan.steps), plan.problem.dim
    aim = np.atleast_1d(
        plan.problem.solution if target is None else checks.floats(target, "target")
    )
    return np.broadcast_to(checks.finite(aim, "target", shape[-min(aim.ndim, 2) :]), shape)
