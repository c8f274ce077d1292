PYTHON ?= python3
BIN := .venv/bin
DEMO_LAYERS := resnet-stem resnet-3x3-56 mobilenet-3x3 whisper-first dcgan-up unet3d-3x3x3 blur-1080p

.PHONY: demo test test-slow test-platforms lint clean

demo: .venv/installed-onnx
	$(BIN)/faltung bench $(DEMO_LAYERS) --peers
	$(BIN)/python benchmarks/write_resnet.py build/resnet-18.onnx
	$(BIN)/faltung bench build/resnet-18.onnx

test: .venv/installed-test
	$(BIN)/pytest --numprocesses 2 --dist worksteal $(PYTEST_FLAGS)

test-slow: .venv/installed-test
	$(BIN)/pytest -m "slow and not gpu" $(PYTEST_FLAGS)

test-platforms: .venv/installed-test
	tests/platforms/run.sh

lint: .venv/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

clean:
	rm -rf .venv build dist .hypothesis .mypy_cache .pytest_cache .ruff_cache

.venv/installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	touch $@

.venv/installed-onnx: .venv/installed
	$(BIN)/pip install --quiet --disable-pip-version-check --editable ".[onnx]"
	touch $@

# PyTorch goes first, so that nothing else picks another version of it.
.venv/installed-test: .venv/installed
	$(BIN)/pip install --quiet --disable-pip-version-check torch==2.13.0
	$(BIN)/pip install --quiet --disable-pip-version-check --editable ".[test]"
	touch $@
