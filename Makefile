# Needs Python 3.11+ and make. In an environment of your own, such as conda's, add VENV= to
# any target. NOTEBOOKS=notebooks/02_random_scaling.ipynb narrows run, refresh and nbval.
PYTHON ?= python3
VENV ?= .venv
NOTEBOOKS ?= $(sort $(wildcard notebooks/*.ipynb notebooks/templates/*.ipynb))

ifneq ($(VENV),)
READY := $(VENV)/.installed
PY := $(abspath $(VENV))/bin/python
export PATH := $(abspath $(VENV))/bin:$(PATH)
else
PY := python
endif

.PHONY: run test lab refresh lint unit nbval papermill

run: $(READY)  ## Execute the notebooks into build/notebooks
	@set -e; for notebook in $(NOTEBOOKS); do \
	    mkdir -p build/$$(dirname $$notebook); echo $$notebook; \
	    "$(PY)" -m papermill -k python3 --cwd $$(dirname $$notebook) $$notebook build/$$notebook; \
	done

test: lint unit nbval papermill  ## Everything that CI checks

lab: $(READY)  ## Open JupyterLab
	"$(PY)" -m jupyterlab notebooks

refresh: $(READY)  ## Execute the notebooks in place, to store new outputs
	TQDM_DISABLE=1 "$(PY)" -m nbconvert --to notebook --execute --inplace \
	    --ExecutePreprocessor.record_timing=False --CoalesceStreamsPreprocessor.enabled=True \
	    $(NOTEBOOKS)

lint: $(READY)
	"$(PY)" -m ruff check .
	"$(PY)" -m ruff format --check .
	"$(PY)" -m mypy
	lint-imports

unit: $(READY)
	"$(PY)" -m pytest -q --doctest-modules saib tests -m "not papermill"

nbval: $(READY)
	"$(PY)" -m pytest -q --nbval --nbval-current-env $(NOTEBOOKS)

papermill: $(READY)
	"$(PY)" -m pytest -q tests -m papermill

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	"$(PY)" -m pip install -q -c constraints.txt -e ".[notebooks,dask,test,site]"
	touch $@
