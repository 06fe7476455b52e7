VENV ?= .venv
BIN := $(VENV)/bin
# uv finds or downloads the interpreter that .python-version names. If it is not on PATH, it is installed in .uv.
LOCAL_UV := .uv/bin/uv
UV ?= $(or $(shell command -v uv),$(LOCAL_UV))
UV_TARGET := $(filter $(LOCAL_UV),$(UV))
INSTALL := "$(UV)" pip install --quiet --python $(VENV) --constraints constraints.txt --editable
CREATED := $(VENV)/.created
INSTALLED := $(VENV)/.installed
READY := $(VENV)/.installed-dev

# Without cached bytecode, each process spends several times as long on imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install lock demo test lint lint-source api tutorials install-check validate bench bench-sphere bench-transforms bench-sky bench-full

install: $(READY)

# Run from /, where pyenv does not apply this project's .python-version to python3.
$(LOCAL_UV):
	cd / && python3 -m venv "$(CURDIR)/.uv"
	.uv/bin/pip install --quiet --disable-pip-version-check uv

# An existing environment is never deleted: it is kept if it has the right Python, and refused otherwise.
$(CREATED): .python-version | $(UV_TARGET)
	$(BIN)/python --version 2> /dev/null | grep -qF "Python $$(cat .python-version)." || \
		"$(UV)" venv --quiet --seed $(VENV)
	touch $@

$(INSTALLED): pyproject.toml constraints.txt $(CREATED)
	$(INSTALL) .
	touch $@

$(READY): pyproject.toml constraints.txt $(CREATED)
	$(INSTALL) '.[dev]'
	touch $@ $(INSTALLED)

# Pins the latest release of every dependency.
lock: | $(UV_TARGET)
	"$(UV)" pip compile --quiet --upgrade --universal --all-extras --no-header --no-annotate \
		--output-file constraints.txt pyproject.toml

demo: $(INSTALLED)
	$(BIN)/skymuse demo

test: $(READY)
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: lint-source
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# Static tools find the three directories under their installed name through links.
lint-source: $(READY)
	links=$$(mktemp -d) && trap 'rm -r "$$links"' EXIT && ln -s "$(CURDIR)" "$$links/skymuse" && \
	PYTHONPATH="$$links" $(BIN)/lint-imports --no-cache && \
	MYPYPATH="$$links" $(BIN)/mypy -p skymuse.model -p skymuse.inference -p skymuse.analysis

# Writes the API reference of the modules that docs/api.md lists.
api: $(READY)
	$(BIN)/pdoc --docformat numpy --no-show-source --output-directory build/api \
		$$(sed -n 's/^| `\(skymuse[a-z_.]*\)` |.*/\1/p' docs/api.md)

# Runs each notebook from top to bottom. SAVE=--inplace stores the new outputs in it.
SAVE ?= --stdout > /dev/null
tutorials: $(READY)
	PATH="$(abspath $(BIN)):$$PATH" jupyter nbconvert --to notebook --execute \
		--ExecutePreprocessor.record_timing=False tutorials/*.ipynb $(SAVE)

install-check: | $(UV_TARGET)
	UV="$$(realpath "$$(command -v "$(UV)")")" .ci/install-check

validate: $(READY)
	$(BIN)/pytest -m validation --capture no

bench: $(READY)
	$(BIN)/python benchmarks/solves.py
	$(BIN)/python benchmarks/funnel.py
	$(BIN)/python benchmarks/features.py
	$(BIN)/python benchmarks/repeated_fit.py $(BASELINE)
	$(BIN)/python benchmarks/commands.py $(BASELINE)
	$(BIN)/python benchmarks/polarisation.py
	$(BIN)/python benchmarks/bands.py
	$(BIN)/python benchmarks/sphere.py
	$(BIN)/python benchmarks/catalogues.py
	$(BIN)/python benchmarks/car_patches.py
	PYTHONPATH=tests/support $(BIN)/python benchmarks/flows.py
	PYTHONPATH=tests/support $(BIN)/python benchmarks/real_survey.py
	$(BIN)/python benchmarks/lensing.py
	PYTHONPATH=tests/support $(BIN)/python benchmarks/curved.py fit
	PYTHONPATH=tests/support $(BIN)/python benchmarks/curved.py map

bench-sphere: $(READY)
	$(BIN)/python benchmarks/largest_sphere.py $(OPTIONS)

bench-transforms: $(READY)
	$(BIN)/python benchmarks/sphere_transforms.py

bench-sky: $(READY)
	$(BIN)/python benchmarks/full_sky.py

bench-full: $(READY)
	$(BIN)/python benchmarks/full_problem.py $(FOLDER) $(if $(BASELINE),--baseline $(BASELINE)) $(if $(SHAPE),--shape $(SHAPE))
