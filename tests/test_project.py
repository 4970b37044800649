"""The project's files agree with each other."""

import re
import tomllib
from pathlib import Path

import yaml

import saib

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
ON_PYPI = {"matplotlib-base": "matplotlib", "python-duckdb": "duckdb", "seaborn-base": "seaborn"}
REQUIRED = {*PROJECT["dependencies"], *sum(PROJECT["optional-dependencies"].values(), [])}


def name(requirement):
    return re.split("[<=>]", requirement)[0]


def test_conda_and_pip_users_get_the_same_packages():
    *conda, pip = yaml.safe_load((ROOT / "environment.yml").read_text())["dependencies"]
    listed = {line.replace(name(line), ON_PYPI.get(name(line), name(line))) for line in conda}
    assert {*listed, *pip["pip"]} - {"python=3.12", "make", "pip", "-e ."} == REQUIRED


def test_every_requirement_is_pinned():
    pinned = (ROOT / "constraints.txt").read_text().lower().replace("_", "-").split()
    assert set(map(name, REQUIRED)) <= set(map(name, pinned))


def test_the_version():
    assert saib.__version__ == PROJECT["version"]


def test_the_readmes_example_runs(capsys):
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    namespace = {}
    exec(example, namespace)
    lower, upper = namespace["result"].conf_int(1e-4).to_numpy().T
    assert (lower < namespace["problem"].solution).all()
    assert (namespace["problem"].solution < upper).all()
    assert "95% intervals" in capsys.readouterr().out
