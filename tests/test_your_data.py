"""The report template, on files as people and spreadsheets save them."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
import nbformat
import numpy as np
import pandas as pd
import papermill
import pytest
import statsmodels.formula.api as smf

from saib import SaibError

TEMPLATE = Path(__file__).parents[1] / "notebooks/templates/your_data.ipynb"
FORMULA = "y ~ x + group"


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    x, noise = rng.normal(size=(2, 2_000)).round(2)
    group = rng.choice(["north", "Zürich"], 2_000)
    return pd.DataFrame({"y": (1 + 2 * x + noise).round(2), "x": x, "group": group})


def report(file, **parameters):
    """The template's result, from its own cells up to the fit, with no kernel."""
    first, *rest = (c.source for c in nbformat.read(TEMPLATE, 4).cells if c.cell_type == "code")
    names = {}
    exec(first, names)
    names |= {"file": str(file), "formula": FORMULA} | parameters
    with plt.rc_context(), pd.option_context("display.width", None):
        while "result" not in names:
            exec(rest.pop(0), names)
    return names["result"]


def assert_exact(result, frame):
    full = smf.ols(FORMULA, frame).fit()
    assert result.nobs == full.nobs
    assert np.allclose(result.params["x"], full.params["x"], atol=0.1 * full.bse["x"], rtol=0)


def decimal_commas(text):
    return text.replace(",", ";").replace(".", ",")


def padded_title(text):
    return "Survey of 2024,,\n,,\n" + text


def other_mark(text):
    return text + "1.5,n/a,north\n"


@pytest.mark.parametrize(
    ("change", "parameters"),
    [
        (str, {}),
        (lambda text: text.replace(",", ";"), {}),
        (lambda text: "\ufeff" + text.replace("\n", "\r\n"), {}),
        (lambda text: "Survey of 2024\n\n" + text, {}),
        (lambda text: text.replace("\n", "\n\n", 9).replace("\n\n", "\n,,\n", 4), {}),
        (lambda text: text + "1.5,NA,north\n", {}),
        (decimal_commas, {"decimal": ","}),
        (padded_title, {"skip_rows": 2}),
        (other_mark, {"missing": ["n/a"]}),
        (str, {"encoding": "latin-1"}),
    ],
)
def test_variants_give_the_same_fit(frame, tmp_path, change, parameters):
    file = tmp_path / "data.csv"
    file.write_bytes(change(frame.to_csv(index=False)).encode(parameters.get("encoding", "utf-8")))
    assert_exact(report(file, **parameters), frame)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (decimal_commas, "'[xy]'.*decimal commas"),
        (padded_title, "Survey of 2024.*skip_rows"),
        (other_mark, "'x'.*n/a"),
        (lambda text: text + "#DIV/0!,1,north\n", "'y'.*missing"),  # not a comment, to be skipped
        (lambda text: text + "Total,5\n", "y,x,group.*footer"),
    ],
)
def test_other_variants_name_their_cause(frame, tmp_path, change, message):
    file = tmp_path / "data.csv"
    file.write_text(change(frame.to_csv(index=False)), "utf-8")
    with pytest.raises(SaibError, match=re.compile(message, re.DOTALL)):
        report(file)


def test_a_late_decimal_is_not_rounded(frame, tmp_path):
    long = pd.concat([frame.assign(x=frame.x.round())] * 12 + [frame])
    long.to_csv(tmp_path / "data.csv", index=False, float_format="%g")
    assert_exact(report(tmp_path / "data.csv"), long)


def test_a_path_is_only_a_path(frame, tmp_path):
    """It is no SQL, no pattern that matches its neighbour, and no partition that sets a column."""
    folder = tmp_path / "x=3"
    folder.mkdir()
    frame.to_parquet(folder / "Ann's [1].parquet")
    frame[:500].to_parquet(folder / "Ann's 1.parquet")
    assert_exact(report(folder / "Ann's [1].parquet"), frame)
    with pytest.raises(SaibError, match="There is no file"):
        report(folder / "*.parquet")


@pytest.mark.papermill
def test_papermill_reports_from_any_folder(frame, tmp_path):
    frame = frame.assign(sold=np.where(frame.y > 1, "yes", "no"), one=1 * (frame.y > 1))
    frame.to_csv(tmp_path / "sales.csv", sep=";", decimal=",", index=False)
    given = {"file": str(tmp_path / "sales.csv"), "formula": "sold ~ x", "loss": "logistic"}
    book = papermill.execute_notebook(
        TEMPLATE, tmp_path / "out.ipynb", given | {"decimal": ","}, cwd=tmp_path, progress_bar=False
    )
    outputs = [output for cell in book.cells for output in cell.get("outputs", [])]
    assert "sales.csv: 2,000 rows" in str(outputs) and str(tmp_path) not in str(outputs)
    ratio = re.search(
        r"Odds ratios.*\nx +([\d.]+)", "".join(o.get("text", "") for o in outputs), re.S
    )
    full = smf.logit("one ~ x", frame).fit(disp=0)
    assert abs(np.log(float(ratio[1])) - full.params["x"]) < 0.1 * full.bse["x"]
