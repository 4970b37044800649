from pathlib import Path

import nbformat
import pandas as pd
import pytest

import saib
from saib import sweep

CODE = """
import pathlib, pandas as pd, saib.notebook
with pathlib.Path("log").open("a") as log:
    print(x, file=log)
if x == 2 and not pathlib.Path("mended").exists():
    raise ValueError("two is broken")
saib.notebook.record(pd.DataFrame({"y": [x / 3 * k], "gap": [None]}))
"""


@pytest.fixture
def grid(tmp_path):
    cells = [nbformat.v4.new_code_cell(source) for source in ("x = 1.0\nk = 1", CODE)]
    cells[0].metadata.tags = ["parameters"]
    book = nbformat.v4.new_notebook(cells=cells, metadata={"language_info": {"name": "python"}})
    nbformat.write(book, tmp_path / "toy.ipynb")

    def write(text):
        (tmp_path / "grid.yml").write_text("notebook: toy.ipynb\n" + text)
        return tmp_path / "grid.yml"

    return write


@pytest.mark.parametrize("file", sorted(Path(__file__).parents[1].glob("notebooks/sweeps/*.yml")))
def test_the_shipped_grids_fit_their_notebook(file):
    assert len(sweep.read(file).points) > 1


def test_values_take_the_notebooks_types(grid):
    points = sweep.read(grid("parameters: {k: 1e5}\ngrid: {x: [1e-3, 010]}")).points
    assert repr(points) == "[{'k': 100000, 'x': 0.001}, {'k': 100000, 'x': 10.0}]"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("grid: {xx: [1]}", "no parameter 'xx'"),
        ("grid: {k: [1, 1.5]}", "k must be a whole number"),
        ("grid: {x: []}", "0 points"),
        ("grid: [1, 2]", "must have the keys"),
        ("grid: {x: [1]}\nparameter: {k: 2}", "must have the keys"),
        ("grid: {x: [1]}\nparameters: {x: 2}", "both"),
        ("grid: {x: [1}", "Cannot read"),
        (f"grid: {{x: {list(range(200))}, k: {list(range(200))}}}", "40,000 points"),
    ],
    ids=range(8),
)
def test_a_bad_grid_is_refused_before_anything_runs(grid, tmp_path, text, cause):
    with pytest.raises(saib.SaibError, match=cause):
        sweep.sweep(grid(text), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.papermill
def test_a_failed_point_loses_nothing_and_alone_is_run_again(grid, tmp_path):
    file, out = grid("parameters: {k: 2}\ngrid: {x: [1, 2, 4]}"), tmp_path / "out"
    first = sweep.sweep(file, out, workers=2)
    assert first.error.tolist() == ["", "ValueError: two is broken", ""]
    assert first.y.dropna().tolist() == [2 / 3, 8 / 3]
    (tmp_path / "mended").touch()
    second = sweep.sweep(file, out, workers=2)
    assert second.y.tolist() == [2 / 3, 4 / 3, 8 / 3]
    assert sorted((tmp_path / "log").read_text().split()) == ["1.0", "2.0", "2.0", "4.0"]
    assert pd.read_csv(out / "table.csv").x.tolist() == [1, 2, 4] and (out / "figure.png").exists()


@pytest.mark.papermill
def test_a_sweep_on_a_dask_cluster(grid, tmp_path, cluster):
    table = sweep.sweep(grid("grid: {x: [3, 6]}"), tmp_path, executor=cluster.get_executor())
    assert table.y.tolist() == [1, 2]
