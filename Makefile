PYTHON ?= $(shell command -v python$$(cat .python-version) || echo python3)
BIN := .venv/bin
DEMO := out/demo
PORT ?= 7077
SEAWEEDFS := $(CURDIR)/build/seaweedfs

.PHONY: setup demo test test-slow test-versions lint extras cluster cluster-stop

setup: .venv/installed
	@scripts/ensure-java.sh

.venv/installed: pyproject.toml
	@scripts/ensure-java.sh
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[spark,dev]'
	@echo "Compiling the kernels, once ..."
	-$(BIN)/python -m leaffold.warm_up
	touch $@

demo: setup
	$(BIN)/python -m leaffold.demo $(DEMO)
	$(BIN)/leaffold fit --data $(DEMO)/products.parquet --label clicked --out $(DEMO)/fit --overwrite
	$(BIN)/leaffold predict --model $(DEMO)/fit/model --data $(DEMO)/new_products.parquet --out $(DEMO)/scores --overwrite

test: setup
	$(BIN)/pytest --numprocesses 2 --dist loadfile

# The S3 tests need SeaweedFS, and are skipped without it.
test-slow: extras
	-command -v weed || test -x "$(SEAWEEDFS)/bin/weed" || micromamba create --quiet --yes --prefix "$(SEAWEEDFS)" -c conda-forge seaweedfs
	PATH="$$PATH:$(SEAWEEDFS)/bin" $(BIN)/pytest -m slow -rs

test-versions: setup
	scripts/test-versions.sh

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Every extra that pyproject.toml lists.
extras: setup
	$(BIN)/python -m pip install --quiet --editable ".[$$($(BIN)/python -c \
		"from importlib.metadata import metadata; print(*metadata('leaffold').get_all('Provides-Extra'), sep=',')")]"

cluster: setup
	@$(BIN)/python scripts/standalone.py start --port $(PORT)

cluster-stop:
	@$(BIN)/python scripts/standalone.py stop
