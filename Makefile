# Every target sets up what it needs: the environment in .venv, and system packages, which it names first.
# docs/contributing/testing.rst describes each target.

VENV ?= .venv
WORKERS ?= 2
export PYTHON := $(abspath $(VENV))/bin/python
# A timer thread ends a test that hangs, because a signal's handler may never get to run.
PYTEST := "$(PYTHON)" -m pytest --numprocesses=$(WORKERS) --dist=worksteal --timeout=900 --timeout-method=thread
KERNEL_TESTS := -m pytest tests/kernels/test_kernels.py
# NVIDIA's wheels need a driver for CUDA 12 or later. Those for 12 serve more cards than those for 13.
CUDA_EXTRA = $(shell nvidia-smi 2>/dev/null | grep -Eq 'CUDA Version: (9|10|11)\.' && echo cuda || echo cuda12)

MAKEFLAGS += --no-print-directory
.NOTPARALLEL:
.PHONY: help demo loaders hub test test-all fuzz lint docs test-arm test-second-compiler test-spills mali-check nvidia-check gpu-report bundle test-tools

help:
	@echo "make demo                  train a convnet on Fashion-MNIST"
	@echo "make test                  run the tests on every device present"
	@echo "make test-all              the same, with the exhaustive ones"
	@echo "make fuzz                  random programs against the reference, for MINUTES=10 from SEED="
	@echo "make loaders               install TensorFlow and PyTorch, for the tests of their data loaders"
	@echo "make hub                   install KerasHub, for the tests of language models"
	@echo "make lint                  ruff, mypy and the import layers"
	@echo "make docs                  build the manual, with warnings as errors"
	@echo "make test-arm              aarch64 and armhf, under qemu"
	@echo "make test-second-compiler  the kernel tests on Mesa's rusticl"
	@echo "make test-spills           the large workloads' registers, by NVIDIA's, AMD's and Intel's compilers"
	@echo "make mali-check            what Mesa's Mali compilers make of the kernels"
	@echo "make nvidia-check          what NVIDIA's compiler makes of them, and a step's estimated time"
	@echo "make gpu-report            tests and benchmark on your GPU, in one file"
	@echo "make bundle                pack that report for a machine without a network"

$(VENV)/with-%: setup.cfg
	@tools/venv.sh "$(VENV)" $*
	@touch "$@"

demo: $(VENV)/with-demo
	@tools/system.sh opencl
	@tools/system.sh fashion-mnist || echo "Keras will download Fashion-MNIST instead."
	@"$(PYTHON)" -m tools.device
	@KERAS_BACKEND=gpubackend "$(PYTHON)" examples/fashion_mnist.py

test-tools: $(VENV)/with-test
	@tools/system.sh opencl
	@tools/system.sh compiler opencl-headers oclgrind mpi iproute || [ -z "$$CI" ]
	@tools/system.sh fashion-mnist || [ -z "$$CI" ]

loaders: $(VENV)/with-loaders

hub: $(VENV)/with-test
	"$(PYTHON)" -m keras_gpubackend install-hub

test: test-tools
	$(PYTEST) $(ARGS)

test-all: test-tools
	$(PYTEST) --exhaustive $(ARGS)

fuzz: $(VENV)/with-report
	@tools/system.sh opencl
	"$(PYTHON)" -m tests.fuzz --workers=$(WORKERS) $(MINUTES:%=--minutes=%) $(SEED:%=--seed=%) $(ARGS)

lint: $(VENV)/with-lint
	"$(PYTHON)" -m ruff check .
	"$(PYTHON)" -m ruff format --check .
	"$(PYTHON)" -m mypy
	"$(VENV)/bin/lint-imports" --no-logo
	"$(PYTHON)" tools/check_layers.py

docs: $(VENV)/with-docs
	"$(PYTHON)" -m sphinx --quiet --fail-on-warning --fresh-env --write-all --conf-dir docs . build/manual
	@echo "The manual is in build/manual/docs/index.html"

test-arm: $(VENV)/with-report
	@tools/system.sh debian-roots arm
	tools/guest.sh arm64 tools/small_convnet.py
	tools/guest.sh armhf $(KERNEL_TESTS) tests/exported/test_files.py $(ARGS)

test-second-compiler: $(VENV)/with-report
	@tools/system.sh debian-roots bubblewrap
	tools/guest.sh rusticl $(KERNEL_TESTS) $(ARGS)

test-spills: test-tools
	@tools/system.sh amd-compiler intel-compiler
	$(PYTEST) --exhaustive tests/kernels/test_spills.py $(ARGS)

mali-check: $(VENV)/with-report
	@"$(PYTHON)" -m tools.mali_check $(ARGS)

nvidia-check: $(VENV)/with-nvidia-check
	@"$(PYTHON)" -m tools.nvidia_check $(ARGS)

gpu-report: $(VENV)/with-report
	@if command -v nvidia-smi >/dev/null; then $(MAKE) $(VENV)/with-$(CUDA_EXTRA) || echo "Going on without CUDA."; fi
	@"$(PYTHON)" -m tools.gpu_report $(ARGS)

bundle: $(VENV)/with-report
	@tools/system.sh fashion-mnist || true
	@"$(PYTHON)" -m tools.bundle $(ARGS)
