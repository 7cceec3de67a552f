PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
WORKERS ?= 2
# Stealing keeps neighbouring tests on one worker, so a module's fixtures are seldom made twice.
PARALLEL := --numprocesses $(WORKERS) --dist worksteal
# Each of these markers has a target below. `test` and `test-slow` divide the other tests.
ORDINARY := not (elsewhere or gpu or install or models or torch)
# Where the machine has no node, one from conda-forge is put here.
WITH_NODE := PATH="$$PATH:$(CURDIR)/build/node/bin"

.PHONY: demo test test-slow test-models fuzz test-torch test-native test-install test-elsewhere gpu-check docs picture models bench

demo: $(VENV)/.with-dev
	$(BIN)/python -m models.demo build/demo

test: $(VENV)/.with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -q $(PARALLEL) -m 'not slow and $(ORDINARY)'

# The exhaustive sweeps, and the tests that need large models or many processes.
test-slow: $(VENV)/.with-dev
	$(BIN)/pytest -q $(PARALLEL) -m 'slow and $(ORDINARY)'

# Five small real models, downloaded into models/cache, through the optimizer and the runner.
test-models: $(VENV)/.with-dev
	$(BIN)/pytest -q -m models

# The property tests, on many more examples and with new ones each time.
fuzz: $(VENV)/.with-dev
	$(BIN)/pytest -q tests/properties --hypothesis-profile fuzz

# The jagged ops against FBGEMM and TorchRec.
test-torch: $(VENV)/.with-dev $(VENV)/.fbgemm
	$(BIN)/pytest -q $(PARALLEL) -m 'torch and not gpu'

# The ABI against onnxruntime's header, the kernels under sanitizers, and nvcc on the GPU check.
test-native:
	$(MAKE) -C customops test

# The sdist, the wheel, a git URL and the oldest versions. One worker, since the tests share a build.
test-install: $(VENV)/.with-dev
	$(BIN)/pytest -q -m install

# Results in onnxruntime-web under node, and in onnxruntime 1.18.
test-elsewhere: $(VENV)/.with-dev build/onnxruntime-web/.ready build/onnxruntime-1.18/.ready
	$(WITH_NODE) $(BIN)/pytest -q -m elsewhere tests/elsewhere

# Stage one needs only nvcc and a GPU. Stage two installs CUDA and cuDNN for onnxruntime.
gpu-check:
	@$(MAKE) -C customops gpu-check || { echo "Stage one failed, so stage two did not run."; exit 1; }
	@$(MAKE) $(VENV)/.with-dev $(VENV)/.with-cuda || \
		{ echo "Stage one passed. Stage two did not run, since its install failed."; exit 1; }
	@$(BIN)/pytest -q -rs --require-gpu -m 'gpu and not torch' || \
		{ echo "Stage one passed. Stage two failed or did not run; the reason is above."; exit 1; }
	@echo "Both stages passed."

docs: $(VENV)/.with-dev
	$(BIN)/python -m onnxopt.cli.manual > docs/rules.md

# The README's picture, from a real run. It shows times, so make it on an idle machine.
picture: $(VENV)/.with-models
	$(BIN)/python -m models.picture docs/report.svg

models: $(VENV)/.with-models .venv-optimum/.ready
	$(BIN)/python -m models

# ONLY takes sections, model names or `all`; see docs/benchmarks.md. These choose what is installed.
BENCH_FBGEMM := $(filter all jagged tables torchrec serving,$(or $(ONLY),all))
BENCH_MODELS := $(filter-out jagged tables torchrec,$(or $(ONLY),all))
bench: $(VENV)/.with-dev $(if $(BENCH_FBGEMM),$(VENV)/.fbgemm) \
		$(if $(BENCH_MODELS),models $(VENV)/.with-peers)
	$(BIN)/python -m benchmarks $(ONLY) $(if $(PEERS),--peers $(PEERS)) \
		$(if $(THREADS),--threads $(THREADS)) --output build/bench

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.built: pyproject.toml customops/CMakeLists.txt $(wildcard customops/src/* customops/src/*/*) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

# The project is installed by now, so pip adds only the extra and compiles nothing.
$(VENV)/.with-%: $(VENV)/.built
	$(BIN)/python -m pip install --quiet 'onnxopt[$*]'
	touch $@

# Their own requirements would bring the CUDA builds.
$(VENV)/.fbgemm: $(VENV)/.with-torchrec
	$(BIN)/python -m pip install --quiet --no-deps fbgemm-gpu-cpu==1.8.0 torchrec==1.8.0
	touch $@

build/onnxruntime-web/.ready:
	command -v npm >/dev/null || micromamba create --quiet --yes --prefix $(CURDIR)/build/node -c conda-forge nodejs
	mkdir -p $(@D)
	$(WITH_NODE) npm install --prefix $(@D) --no-audit --no-fund --ignore-scripts onnxruntime-web@1.31.1
	touch $@

# That release has wheels up to Python 3.12, and its sessions need only numpy.
build/onnxruntime-1.18/.ready: | $(VENV)/.built
	if $(BIN)/python -c 'import sys; sys.exit(sys.version_info >= (3, 13))'; \
		then $(BIN)/python -m venv --without-pip $(@D); \
		else micromamba create --quiet --yes --prefix $(CURDIR)/$(@D) -c conda-forge python=3.12; fi
	$(BIN)/python -m pip --python $(@D)/bin/python install --quiet --no-deps --no-compile \
		onnxruntime==1.18.1 'numpy<2'
	touch $@

# optimum needs an older transformers than the extra `models` has.
.venv-optimum/.ready:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet torch==2.13.0 'optimum-onnx[onnxruntime]==0.1.0'
	touch $@
