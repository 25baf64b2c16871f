PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

# FAISS has a build for each, and the two overwrite each other.
FAISS ?= $(if $(and $(filter Linux,$(shell uname)),$(shell nvidia-smi -L 2>/dev/null | grep ^GPU)),gpu,cpu)

.PHONY: install demo test quick gpu lint reference docs

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --editable ".[dev,$(FAISS)]"
	touch $@

demo: install
	$(BIN)/clefkit run build --tagger effnet --ensemble union

PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

test: install
	$(PYTEST)

# Every layer, without the tests that start many processes or train every plugin.
QUICK := $(addprefix tests/core/,api cli curation data/tables data/discovery/test_finding_data.py \
	nn scoring sharing loader/test_registry.py pipeline/test_build.py analysis/test_compare.py \
	store/test_migrations.py store/test_stored.py) \
	$(addprefix tests/plugins/,test_bundled.py ensemblers metrics/test_overlap.py \
	taggers/test_warm_start.py captioners/test_captioners.py postprocessors/test_dedupe.py)

quick: install
	$(PYTEST) $(QUICK)

# A compute node may have no network, so an environment that exists is used as it is.
gpu: $(if $(wildcard $(INSTALLED)),,install)
	@$(BIN)/python benchmarks/gpu.py $(if $(DATA),"$(DATA)")

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: install
	PYTHONPATH=docs $(BIN)/python -m generator docs/reference

# The theme's notice about MkDocs 2 is turned off, as pyproject.toml stays below that.
docs: install
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build
	@echo "Open build/site/index.html"

# The tests beside the oldest release of each dependency that pyproject.toml allows.
FLOORS ?= build/floors
.PHONY: floors
floors:
	test -x $(FLOORS)/bin/pip || $(PYTHON) -m venv $(FLOORS)
	sed -n '/^dependencies/,/^dev =/p' pyproject.toml | grep -oE '[a-z0-9-]+>=[0-9.]+' \
		| sed 's/>=/==/' > $(FLOORS)/floors.txt
	$(FLOORS)/bin/pip install --constraint $(FLOORS)/floors.txt --editable ".[dev,cpu]"
	$(FLOORS)/bin/pytest $(TESTS)
