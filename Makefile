# .venv uses the version in .python-version, and the gpu-* targets use the host's python3.
# PYTHON=... overrides both.
VERSION := $(shell cat .python-version)
VENV_PYTHON := $(or $(PYTHON),python$(VERSION))
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python

# The version and location of the interpreter $(1), or nothing if it does not run.
identify = $(shell $(1) -c 'import sys; print(sys.version_info[:2], sys.base_prefix)' 2>/dev/null)

export ORT_DISABLE_TELEMETRY := 1
export HF_HUB_DISABLE_TELEMETRY := 1

.PHONY: demo test lint gpu-wheels gpu-check gpu-rehearsal FORCE

demo: .venv/train
	$(BIN)/stainline demo -o demo

# The tests start hundreds of processes, and uv installs no bytecode. Unless Python may cache it,
# each process compiles its libraries again, which triples the time of its imports.
test: .venv/dev .venv/nvidia
	PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Checked on every run. This file changes only with a new .venv, which reinstalls everything below.
$(BIN)/uv: FORCE
	$(if $(call identify,$(VENV_PYTHON)),,$(error $(VENV_PYTHON) was not found. Install Python \
	  $(VERSION) from python.org, or run: uv python install $(VERSION)))
	@if [ "$(call identify,$(BIN)/python)" != "$(call identify,$(VENV_PYTHON))" ]; then \
	  echo "Creating .venv with $(VENV_PYTHON), in place of any that another Python made"; \
	  $(VENV_PYTHON) -m venv --clear .venv; \
	fi
	@test -x $@ || $(BIN)/pip install --quiet uv

# Each of these files records that its extra is installed.
.venv/train .venv/dev: pyproject.toml $(BIN)/uv
	$(INSTALL) --editable ".[$(@F)]"
	touch $@

# NVIDIA's packages for the tests without a GPU. They are kept off the path, and without their
# gigabytes of requirements; cuda-bindings and NVRTC come with torch. TensorRT 10's bindings have no
# build for Python 3.14.
.venv/nvidia: Makefile $(BIN)/uv
	rm -rf $@ $@.part
	$(INSTALL) --no-deps --target $@.part/cupy cupy-cuda13x
	$(INSTALL) --no-deps --target $@.part/decoders cucim-cu13 lazy-loader nvidia-nvimgcodec-cu13
	$(INSTALL) --no-deps --target $@.part/tensorrt10 \
	  "tensorrt-cu13-bindings==10.*; python_version < '3.14'"
	$(INSTALL) --no-deps --target $@.part/tensorrt11 "tensorrt-cu13-bindings==11.*"
	$(INSTALL) --no-deps --target $@.part/tensorrt_rtx \
	  "tensorrt-rtx-cu13-bindings==1.7.1.*" "tensorrt-rtx-cu13-libs==1.7.1.*"
	rm $@.part/decoders/nvidia/__init__.py  # It would hide NVIDIA's packages elsewhere on the path.
	mv $@.part $@

# For a GPU host without a network: run this elsewhere, and bring wheels/ along. See docs/gpu.md.
gpu-wheels:
	$(PYTHON) -m pip download --quiet --no-deps --only-binary=:all: --python-version 3.12 \
	  $(foreach glibc,2014 _2_12 _2_17 _2_27 _2_28,--platform manylinux$(glibc)_x86_64) \
	  --dest wheels --requirement benchmarks/gpu-wheels.txt

# These use $(PYTHON) as it is, with the checkout and any wheels/ on its path.
gpu-check gpu-rehearsal:
	rm -rf build/site
	for wheel in $(wildcard wheels/*.whl); do $(PYTHON) -m zipfile -e $$wheel build/site; done
	rm -f build/site/nvidia/__init__.py
	PYTHONPATH=$(CURDIR)/src:$(CURDIR)/build/site$(DOUBLES) \
	  $(PYTHON) -m stainline bench gpu --tests tests/engine/gpu -o bench $(OPTIONS)

gpu-rehearsal: DOUBLES := :$(CURDIR)/tests/engine/gpu/doubles
gpu-rehearsal: OPTIONS := --tiles 6 --encoder test_resnet --seconds 2700
