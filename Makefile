PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow test-upstream test-browser lint

demo: .venv/installed
	$(BIN)/refengine run HuggingFaceTB/SmolLM2-135M-Instruct -q q8_0 -f examples/question.txt \
		--temp 0 -n 160 --no-display-prompt

test: .venv/installed-test
	$(BIN)/pytest -q -n 2 --dist worksteal
	$(BIN)/refengine check

test-slow: .venv/installed-test
	$(BIN)/pytest -q -n 2 --dist worksteal -m slow

# The first time, this compiles llama.cpp and downloads SmolLM2 and PyTorch.
test-upstream: .venv/installed-test .venv/installed-upstream .venv/installed-transformers
	$(BIN)/refengine check --upstream --exact-layout
	$(BIN)/pytest -q -n 2 -m "(upstream or real_model) and not benchmark"

test-browser: .venv/installed-test .venv/installed-browser
	$(BIN)/pytest -q -m browser

lint: .venv/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PATH="$(BIN):$$PATH" $(BIN)/cython-lint refengine/weights/*.pyx
	$(BIN)/mypy
	$(BIN)/lint-imports

SOURCES := pyproject.toml setup.py refengine/weights/_scan.pyx

.venv/installed: $(SOURCES) | $(BIN)/pip
	$(BIN)/pip install -q -e .
	touch $@

.venv/installed-transformers: TESTED_WITH := torch==2.13.0
.venv/installed-%: $(SOURCES) | $(BIN)/pip
	$(BIN)/pip install -q -e ".[$*]" $(TESTED_WITH)
	touch $@ .venv/installed

$(BIN)/pip:
	$(PYTHON) -m venv .venv
