PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo wheel test test-install test-wheel test-targets test-oldest test-sklearn test-arm lint bench figures

demo: $(VENV)/has-core
	$(BIN)/python -m fastproto.demo

test: $(VENV)/has-test
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal $(ARGS)

# The kernels' tests again: as generic and as Haswell code, and with every array access checked.
# The other slow tests run here too.
test-targets:
	$(MAKE) test ARGS="-m slow $(ARGS)"

# `pip install .` into a new environment, where the README's examples must compile nothing.
test-install:
	$(PYTHON) -m venv --clear .venv-install
	.venv-install/bin/python -m pip install --quiet .
	.venv-install/bin/python -I tests/installed.py

# One wheel, with every listed kernel for every target of this architecture.
wheel: | $(BIN)/python
	rm -f dist/*.whl
	FASTPROTO_PRECOMPILE=all $(BIN)/python -m pip wheel --no-deps --wheel-dir dist .

# That wheel beside the oldest and the newest dependencies, as this processor and as one with only AVX2.
test-wheel: .venv-oldest/pins.txt
	for pins in .venv-oldest/pins.txt /dev/null; do \
		$(PYTHON) -m venv --clear .venv-install \
		&& .venv-install/bin/python -m pip install --quiet --constraint $$pins dist/*.whl \
		&& .venv-install/bin/python -I tests/installed.py \
		&& NUMBA_CPU_NAME=haswell NUMBA_CPU_FEATURES=+avx2 .venv-install/bin/python -I tests/installed.py \
		|| exit 1; \
	done

test-oldest: .venv-oldest/pins.txt
	PIP_CONSTRAINT=.venv-oldest/pins.txt $(MAKE) test VENV=.venv-oldest

# Pins each `name>=version` in pyproject.toml to that version.
.venv-oldest/pins.txt: pyproject.toml
	$(PYTHON) -m venv .venv-oldest
	grep -oE '"[a-z-]+(\[[a-z,]+\])?>=[0-9.]+' pyproject.toml | grep -v -e setuptools -e pytest -e hypothesis \
		| sed -E 's/"|\[.*\]//g; s/>=/==/' > $@

# The installed scikit-learn's own neighbours tests, with our classes in place of its own.
test-sklearn: $(VENV)/has-test
	PYTHONPATH=tests/estimators/neighbors $(BIN)/python -m pytest -q -c /dev/null -p swap_in -p no:cacheprovider \
		--pyargs $(addprefix sklearn.neighbors.tests.,test_neighbors test_graph test_neighbors_pipeline \
		test_lof test_nearest_centroid test_kde test_nca test_neighbors_tree test_kd_tree test_ball_tree) \
		sklearn.impute.tests.test_knn \
		$(ARGS)

# The search tests on an emulated Arm processor. It needs Debian's apt.
test-arm: .arm-root/packages
	.arm-root/python -c "from fastproto._jit.target import TARGET; assert TARGET.has_int8_dots"
	.arm-root/python -m pytest -p no:cacheprovider --hypothesis-profile brief \
		tests/arm tests/search/test_search.py tests/search/test_bounds.py \
		tests/search/test_fused.py tests/search/test_bits.py tests/search/test_class_weighted.py \
		tests/sparse_rows/test_sparse_search.py tests/index/test_halves.py tests/search/test_products.py \
		tests/search/test_counting.py \
		tests/search/test_terms.py::test_each_tile_against_the_oracle $(ARGS)

.arm-root/packages: pyproject.toml tests/arm/make-root | $(BIN)/python
	PYTHON=$(BIN)/python tests/arm/make-root .arm-root

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Measures everything, and rewrites the tables in bench/results.md, the manual and the README.
figures: $(VENV)/has-bench
	$(BIN)/python bench/publish.py $(ARGS)

bench: $(VENV)/has-bench
	$(BIN)/python -m pytest bench -q --benchmark-columns=min,median,rounds $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".$(if $(filter core,$*),,[$*])"
	touch $@
