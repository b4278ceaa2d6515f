# Each target sets up what it needs, so Python 3.11+ and make are enough.

PYTHON ?= python3
VENV ?= .venv
# PyTorch takes several GB and brings CUDA libraries of its own, so it is kept apart.
SLOW_VENV ?= .venv-slow
CUDA12_VENV ?= .venv-cuda12
KERAS_VENV ?= .venv-keras
# OpenVINO is kept apart, since with it a processor that has bf16 would run every other test in bf16.
OPENVINO_VENV ?= .venv-openvino
PYTHON312 ?= python3.12
PY312_VENV ?= .venv-py312
# Further arguments for pytest, such as ARGS="-k jpeg".
ARGS ?=

BIN := $(if $(filter Windows_NT,$(OS)),Scripts,bin)
INSTALL = $(@D)/$(BIN)/python -m pip install --disable-pip-version-check --quiet --constraint constraints.txt
SOURCES := pyproject.toml constraints.txt
# The tests that open ONNX Runtime sessions in ways of their own. The broken hosts imitate CUDA 13's libraries.
RUNTIME_TESTS := tests/backends tests/compatibility tests/tools/quantization tests/models/test_convert.py \
	tests/models/test_loader.py tests/cli/test_doctor.py tests/test_classifier.py tests/test_runtime.py \
	--ignore tests/backends/test_broken_hosts.py

.PHONY: sample test test-slow test-py312 test-cuda12 test-keras test-openvino lint

sample: $(VENV)/.installed
	@$(VENV)/$(BIN)/classify samples/sample.jpg

test: $(VENV)/.installed-test
	$(VENV)/$(BIN)/python -m pytest -n 2 $(ARGS)

test-slow: $(SLOW_VENV)/.installed-slow
	$(SLOW_VENV)/$(BIN)/python -m pytest -m slow $(ARGS)

test-py312: $(PY312_VENV)/.installed-py312
	$(PY312_VENV)/$(BIN)/python -m pytest -n 2 $(ARGS)

test-cuda12: $(CUDA12_VENV)/.installed-cuda12
	$(CUDA12_VENV)/$(BIN)/python -m pytest -n 2 $(RUNTIME_TESTS) $(ARGS)

test-keras: $(KERAS_VENV)/.installed-keras
	$(KERAS_VENV)/$(BIN)/python -m pytest -m keras tests/models/test_keras.py $(ARGS)

test-openvino: $(OPENVINO_VENV)/.installed-openvino
	$(OPENVINO_VENV)/$(BIN)/python -m pytest -n 2 tests/backends/test_openvino.py $(ARGS)

lint: $(VENV)/.installed-test
	$(VENV)/$(BIN)/ruff check
	$(VENV)/$(BIN)/ruff format --check
	$(VENV)/$(BIN)/mypy
	@# mypy cannot follow an editable install's mapping, so a link gives app/ its installed name.
	@mkdir -p $(VENV)/names && ln -sfn "$(CURDIR)/app" $(VENV)/names/onnx_classify
	MYPYPATH=$(VENV)/names $(VENV)/$(BIN)/mypy benchmarks
	$(VENV)/$(BIN)/lint-imports --no-cache

$(VENV)/$(BIN)/pip $(SLOW_VENV)/$(BIN)/pip $(CUDA12_VENV)/$(BIN)/pip $(KERAS_VENV)/$(BIN)/pip \
		$(OPENVINO_VENV)/$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11+ is needed; name one, as in: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(@:/$(BIN)/pip=)

$(PY312_VENV)/$(BIN)/pip:
	$(PYTHON312) -m venv $(PY312_VENV)

$(VENV)/.installed: $(SOURCES) | $(VENV)/$(BIN)/pip
	$(INSTALL) --editable .
	@touch $@

$(VENV)/.installed-test: $(VENV)/.installed
	$(INSTALL) --editable '.[test]'
	@touch $@

$(SLOW_VENV)/.installed-slow: $(SOURCES) | $(SLOW_VENV)/$(BIN)/pip
	$(INSTALL) --editable '.[test,export,ray]' playwright skl2onnx 'moto[s3]' flask flask-cors \
		'nvidia-cuda-nvrtc~=13.0; sys_platform != "darwin"'
	@touch $@

# The Docker image's Python, with the older OpenCV and Pillow that hosts often have, and the PyAV that 3.11 cannot.
$(PY312_VENV)/.installed-py312: $(SOURCES) | $(PY312_VENV)/$(BIN)/pip
	grep -Ev '^(pillow|av=)' constraints.txt > $(@D)/constraints.txt
	$(subst constraints.txt,$(@D)/constraints.txt,$(INSTALL)) --editable '.[test]' 'opencv-python-headless==5.0.*' 'pillow==12.*' 'av>=19'
	@touch $@

# The runtime of the `cuda12` extra, without NVIDIA's libraries, which a CPU does not use.
$(CUDA12_VENV)/.installed-cuda12: $(SOURCES) | $(CUDA12_VENV)/$(BIN)/pip
	$(INSTALL) --editable '.[test]' 'onnxruntime-gpu==1.26.*' sympy
	@touch $@

$(KERAS_VENV)/.installed-keras: $(SOURCES) | $(KERAS_VENV)/$(BIN)/pip
	$(INSTALL) --editable . pytest pytest-timeout tensorflow-cpu tf2onnx
	@touch $@

$(OPENVINO_VENV)/.installed-openvino: $(SOURCES) | $(OPENVINO_VENV)/$(BIN)/pip
	$(INSTALL) --editable '.[openvino]' pytest pytest-timeout pytest-xdist
	@touch $@
