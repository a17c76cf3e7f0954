PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: install quickstart test lint typecheck

install: $(INSTALLED)

$(INSTALLED): setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[test]"
	touch $@

quickstart: install
	$(BIN)/accelerate launch training/pretrain.py --output_dir runs/quickstart --overwrite
	$(BIN)/python -m mapvl.quickstart runs/quickstart
	$(BIN)/mapvl plot runs/quickstart --output runs/quickstart.png --overwrite

# The test models are too small for threads to help, so each core gets its own files.
test: lint typecheck
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# mypy does not follow setup.cfg's package_dir, so it reads a folder of links laid out as the installed package.
typecheck: install
	tree=$$(mktemp -d) && trap 'rm -r "$$tree"' EXIT && mkdir "$$tree/mapvl" && \
	for part in mapvl/*.py hub_cards modeling processing training; do ln -s "$(CURDIR)/$$part" "$$tree/mapvl/"; done && \
	ln -s "$(CURDIR)/benchmarks" "$$tree/" && cd "$$tree" && \
	"$(CURDIR)/$(BIN)/mypy" --config-file "$(CURDIR)/pyproject.toml" --cache-dir "$(CURDIR)/.mypy_cache" -p mapvl -p benchmarks
