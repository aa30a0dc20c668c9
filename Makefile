PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test

# The detector runs in half a millisecond, of which further threads would spend much on waking up.
demo: $(VENV)/.installed
	@test -f out/gate.mp4 || $(BIN)/python models/demo_pictures.py out/gate.mp4 --count 300 --seed 1
	$(BIN)/onnxprune prune models/demo_detector.onnx -o out/fast.onnx --data out/gate.mp4 \
		--keep-macs 0.3 --reshape --threads 1 --report out/report.html

test: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -q -n auto --dist worksteal

$(VENV)/.installed: pyproject.toml
	@echo "Setting up $(VENV)"
	@$(PYTHON) -m venv $(VENV)
	@$(BIN)/pip install -q -e .
	@touch $@

# Without torch the recovery tests are skipped. `make test TORCH=torch` installs it.
$(VENV)/.installed-dev: $(VENV)/.installed
	@$(BIN)/pip install -q -e '.[dev]' $(TORCH)
	@touch $@
