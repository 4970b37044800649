"""Files that a release wrote must open and continue in every later one. Never remake them."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import saib

FOLDER = Path(__file__).with_name("saved")
DRAWS = np.random.RandomState(0).standard_normal((20_000, 3))  # this stream is frozen by NumPy
PATH = DRAWS[:2000, :1]
FRAME = pd.DataFrame({"x": DRAWS[:, 0], "group": np.where(DRAWS[:, 1] > 0, "u", "v")})
FRAME["y"] = 1.0 * (DRAWS[:, 0] + DRAWS[:, 2] > 0)
FORMULA = "y ~ x + group"


def test_a_tracker_of_format_1():
    tracker = saib.load(FOLDER / "tracker-1.npz")
    tracker.update(PATH[700:])
    expected = saib.infer(pd.Series(PATH[:, 0], name="a"), "random_scaling").conf_int()
    pd.testing.assert_frame_equal(tracker.infer("random_scaling").conf_int(), expected)


@pytest.mark.parametrize(("name", "rows"), [("regression-1", 9000), ("regression-pilot-1", 100)])
def test_a_regression_of_format_1(name, rows):
    loaded = saib.load(FOLDER / f"{name}.npz")
    assert loaded.nobs == rows
    loaded.update(FRAME[rows:])
    result, full = loaded.result(), smf.logit(FORMULA, FRAME).fit(cov_type="HC0", disp=0)
    assert result.nobs == len(FRAME)
    assert ((result.params - full.params).abs() / full.bse).max() < 0.75
