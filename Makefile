PYTHON ?= python3
BIN := .venv/bin
# Compiling every installed module takes minutes, so Python caches just those that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all test-libraries test-oldest test-newest lint docs

demo: .venv/.examples
	$(BIN)/python examples/quickstart.py

test: .venv/.dev
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m "not slow"

test-all: .venv/.dev test-libraries
	$(BIN)/python -m pytest -q -n 2 --dist worksteal

# These packages pin older versions of others, so they get an environment of their own.
test-libraries:
	test -d .venv-$@ || $(PYTHON) -m venv .venv-$@
	.venv-$@/bin/python -m pip install -q --no-compile -r constraints.txt
	.venv-$@/bin/python -m pip install -q --no-compile -c constraints.txt -e ".[libraries]"
	.venv-$@/bin/python -m pip install -q --no-deps tyxe  # only its examples need torchvision
	.venv-$@/bin/python -m pytest -q tests/manual/test_libraries_page.py

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/python .ci/modes.py

docs: .venv/.dev
	$(BIN)/sphinx-build -q -W -b html docs docs/_build

# These two need micromamba, since conda-forge has small CPU builds of every torch.
test-oldest: CONDA = python=3.10 pytorch-cpu=2.6 numpy=1.26 pandas=2.1
test-oldest: PIP = pyro-ppl==1.9.1 "numpy<2" "pandas<2.2"
test-newest: CONDA = python=3.13 pytorch-cpu=2.14.1
test-oldest test-newest:
	test -d .venv-$@ || micromamba create -q -y -p ./.venv-$@ -c conda-forge pip $(CONDA)
	.venv-$@/bin/python -m pip install -q $(PIP) -e ".[test]"
	micromamba run -p ./.venv-$@ python -m pytest -q -n 2 --dist worksteal

# One stamp file for each extra of setup.cfg.
.venv/.%: setup.cfg constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q --no-compile -r constraints.txt
	$(BIN)/python -m pip install -q --no-compile -c constraints.txt -e ".[$*]"
	touch $@
