PYTHON ?= python3
VENV ?= .venv
MODEL ?= swin_tiny
BIN := $(VENV)/bin

# onnxruntime's CPU and GPU builds overwrite each other, so an environment has one of them.
DEVICE ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo gpu || echo cpu)
# Drivers before 580 run CUDA 12, which has extras of its own.
DRIVER := $(firstword $(subst ., ,$(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null)))
CUDA ?= $(shell test '$(DRIVER)' -lt 580 2>/dev/null && echo -cu12)
# tensorrt-rtx builds with no GPU, and has wheels for x86-64 only.
TENSORRT := $(if $(filter Linux-x86_64,$(shell uname -s)-$(shell uname -m)),tensorrt-rtx$(CUDA)$(shell echo ,))

.PHONY: demo test lint bench gpu-check

demo: $(VENV)/has-demo
	$(BIN)/vitforge deploy $(MODEL) -o demo/swin-t --images "$${IMAGES:-demo/images}"

test: $(VENV)/has-dev
	$(BIN)/pytest $(ARGS)

lint: $(VENV)/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Rewrites docs/comparison.md. With EVAL and LABELS it gives top-1 too.
bench: $(VENV)/has-bench
	$(BIN)/python -m benchmarks.cpu -o docs/comparison.md --images "$${IMAGES:-demo/images}" \
		$${EVAL:+--eval "$$EVAL"} $${LABELS:+--labels "$$LABELS"} $(ARGS)

ifndef IMAGES
demo bench: demo/images
endif

demo/images: | $(VENV)/has-demo
	$(BIN)/python examples/demo_images.py $@

gpu-check: $(VENV)/has-gpu-check
	$(BIN)/python -m benchmarks.gpu_check $(ARGS)

$(VENV)/has-%: setup.cfg
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --editable '.[$(DEVICE:gpu=gpu$(CUDA)),$(TENSORRT)$*]'
	touch $@
