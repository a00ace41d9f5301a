PYTHON ?= python3
BIN := .venv/bin

.PHONY: install test test-long test-invariance bytecode lint docs wheel-check versions-check clients-check demo accuracy bench bench-predict gpu-check

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# With `worksteal`, a file's tests mostly stay with one worker, so that the runs they share are trained once.
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

test: bytecode
	$(PYTEST) -m 'not long'

test-long: bytecode
	$(PYTEST) -m long

# make test-invariance DRAWS=100
test-invariance: bytecode
	BT_DRAWS=$(or $(DRAWS),20) $(PYTEST) tests/e2e/test_invariance.py tests/e2e/test_other_scans.py tests/e2e/test_partial_labels.py

# Where PYTHONDONTWRITEBYTECODE is set, every process that a test starts would compile the package again.
bytecode: install
	$(BIN)/python -m compileall -q -x /template/ bundle_trainer

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff check --preview --select PLC2701 .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/python scripts/options.py

wheel-check:
	PYTHON='$(PYTHON)' scripts/install_check.sh wheel

versions-check: install
	scripts/versions_check.sh

# make clients-check SPLEEN=model-zoo/models/spleen_ct_segmentation CHECK='2.5d ensemble'
clients-check: install
	$(if $(SPLEEN),,$(error Give the zoo's bundle, as in SPLEEN=model-zoo/models/spleen_ct_segmentation))
	scripts/clients_check.sh '$(SPLEEN)' $(CHECK)

demo: install
	test -d demo/scans || $(BIN)/python scripts/phantoms.py demo/scans
	cd demo && ../$(BIN)/bt train --data scans --time-limit 1m

# make accuracy CHECKOUTS=checkouts CHECK='bonbid kvasir'
accuracy: install
	$(if $(CHECKOUTS),,$(error Give the folder with the clones that docs/accuracy.md lists, as in CHECKOUTS=checkouts))
	$(BIN)/python scripts/accuracy.py '$(CHECKOUTS)' "$${BT_TEST_DATA:-../shared/data}" $(CHECK)

# make bench SPLEEN=model-zoo/models/spleen_ct_segmentation
bench: install
	$(BIN)/python scripts/bench.py $(if $(SPLEEN),--spleen '$(SPLEEN)') $(BENCH)
	$(BIN)/python scripts/bench_steps.py $(BENCH)

bench-predict: install
	$(BIN)/python scripts/bench_predict.py --spleen '$(SPLEEN)' $(BENCH)

# It installs nothing, since a GPU's machine may have no network. make gpu-check CHECK='planned-3d prediction'
gpu-check:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) scripts/gpu_check.py $(CHECK)
