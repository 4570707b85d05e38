# Each target first builds jaxkv into its own environment. ARGS goes to the example or to pytest.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
PYTEST = $(BIN)/python -m pytest -n auto --maxprocesses 16 --dist worksteal
CC_FILES = $(shell find cc -type f)
SOURCES = pyproject.toml CMakeLists.txt $(CC_FILES) $(wildcard cmake/* jaxkv/*.py jaxkv/*/*.py)

# With a GPU, build for that GPU alone and install JAX's CUDA build. Without one, leave CUDA out.
GPU := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | grep -m1 '^[0-9]' | tr -d .)
ifeq ($(GPU),)
export JAXKV_CUDA ?= OFF
EXTRAS = examples
else
export JAXKV_CUDA_ARCHITECTURES ?= $(GPU)
EXTRAS = examples,cuda13
PYTEST += --require-gpu
endif

.PHONY: demo test test-levanter benchmark lint sanitize-gpu sanitize-cpu wheel test-wheel

demo: $(VENV)/built
	$(BIN)/python examples/generate.py $(ARGS)

test: $(VENV)/installed
	$(PYTEST) -m "not large" $(if $(GPU),--hypothesis-profile=long) $(ARGS)
	$(if $(GPU),$(PYTEST) -n 0 -m large $(ARGS) || test $$? = 5)

# Levanter needs Python 3.12, and an older JAX and safetensors than the other targets take.
LEVANTER_VENV ?= .venv-levanter
test-levanter: $(LEVANTER_VENV)/installed
	$(LEVANTER_VENV)/bin/python -m pytest tests/project/test_levanter.py $(ARGS)

benchmark: $(VENV)/installed
	$(BIN)/python -m benchmarks $(ARGS)

lint: $(VENV)/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CC_FILES)

# One run for each tool and file, as the sanitizer cannot follow pytest's workers: use `make -j`.
TOOLS ?= memcheck racecheck initcheck synccheck
# These launch none of jaxkv's kernels, or test only how a handler reads its plan.
NOT_SANITIZED = architectures build imports loaders plan_fields pool_cases pool_states refusals
# These run on the CPU or in other processes, or spend their time in cuBLAS.
NOT_SANITIZED += benchmarks ecosystem examples levanter rollout_example
FILES ?= $(filter-out $(NOT_SANITIZED:%=test_%.py),$(notdir $(wildcard tests/*/test_*.py)))
RUNS = $(filter-out racecheck/test_endurance.py,$(foreach tool,$(TOOLS),$(FILES:%=$(tool)/%)))
sanitize-gpu: $(RUNS)

# XLA's default and `platform` allocators hide small overruns. With XLA's CUDA graphs and autotuning
# on, racecheck crashes. Host backtraces can crash memcheck, and a child process hangs. Only
# initcheck needs to watch XLA's kernels. In CUDA 13.0, its check of copies takes XLA's constants for
# unwritten memory. racecheck is too slow for long contexts and for a thousand steps. On a busy
# machine, Python can take longer to reach CUDA than the sanitizer waits by default.
# CONTRIBUTING.md explains the options of memcheck and initcheck.
UNFIT = not uses_no_device_memory and not cuda_graph and not many_faint_keys
OPTIONS = --kernel-name kns=jaxkv
memcheck/%: OPTIONS += --track-stream-ordered-races $(if $(filter test_stream_order.py,$(@F)),all,no)
initcheck/%: OPTIONS = --check-api-memory-access no --force-blocking-launches
racecheck/%: SKIPPED = and not 1000_steps and not long_context
$(RUNS): $(VENV)/installed
	XLA_PYTHON_CLIENT_ALLOCATOR=cuda_async \
	  XLA_FLAGS="--xla_gpu_enable_command_buffer= --xla_gpu_autotune_level=0" \
	  JAX_COMPILATION_CACHE_DIR=build/compiled JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS=0 \
	  compute-sanitizer --tool $(@D) --error-exitcode 1 --show-backtrace device --print-limit 5 \
	  --target-processes application-only --max-connections 256 --launch-timeout 600 $(OPTIONS) \
	  $(BIN)/python -m pytest -q --require-gpu -m "not large" -k "$(UNFIT) $(SKIPPED)" \
	  $(ARGS) tests/*/$(@F)

sanitize-cpu: $(VENV)/installed
	JAXKV_CUDA=OFF JAXKV_SANITIZE=ON $(BIN)/pip install -q --no-deps --upgrade --target build/asan .
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  ASAN_OPTIONS=detect_leaks=0 JAX_PLATFORMS=cpu PYTHONPATH=$(CURDIR)/build/asan \
	  $(filter-out --require-gpu,$(PYTEST)) -m "not large" --capture=sys $(ARGS)

# One wheel for every supported GPU, Python 3.12 and later, and glibc 2.28 and later. conda-forge has
# a compiler for that glibc. Its C++ library is newer than such systems', so it is linked in.
TOOLCHAIN = $(CURDIR)/build/toolchain
wheel: export PATH := $(TOOLCHAIN)/bin:$(PATH)
wheel: $(TOOLCHAIN)/installed
	rm -rf build/wheel dist/jaxkv-*.whl
	CXX=x86_64-conda-linux-gnu-g++ CUDAHOSTCXX=x86_64-conda-linux-gnu-g++ \
	  LDFLAGS="-static-libstdc++ -static-libgcc -Wl,--exclude-libs,ALL" \
	  JAXKV_CUDA=ON JAXKV_CUDA_ARCHITECTURES= \
	  python -m build -C wheel.py-api=cp312 --outdir build/wheel
	python -m zipfile --extract build/wheel/*.whl build/wheel/files
	test -z "$$(patchelf --print-rpath build/wheel/files/jaxkv/*.so)"
	auditwheel repair --plat manylinux_2_28_x86_64 --only-plat --wheel-dir dist build/wheel/*.whl

# The suite on the wheel in dist/, in a fresh environment of PYTHON's.
test-wheel:
	$(PYTHON) -m venv --clear build/test-wheel
	build/test-wheel/bin/pip install "$$(ls dist/jaxkv-*.whl)[test,$(EXTRAS)]"
	build/test-wheel/bin/python -I -c "import jaxkv; print(jaxkv.build_info())"
	$(MAKE) test VENV=build/test-wheel -o build/test-wheel/installed

$(VENV)/built: $(SOURCES)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install ".[$(EXTRAS)]"
	touch $@

# pip adds these extras to the jaxkv that is there, and builds nothing.
$(VENV)/installed: $(VENV)/built
	$(BIN)/pip install "jaxkv[test,lint]"
	touch $@

# The compiler's `specs` file would make the wheel search this folder for libraries, on every machine.
$(TOOLCHAIN)/installed:
	rm -rf $(TOOLCHAIN)
	micromamba create --yes --quiet --prefix $(TOOLCHAIN) --override-channels --channel conda-forge \
	  gxx_impl_linux-64=13 sysroot_linux-64=2.28 python=3.12 pip
	rm $(TOOLCHAIN)/lib/gcc/*/*/specs
	$(TOOLCHAIN)/bin/pip install auditwheel build patchelf
	touch $@

$(LEVANTER_VENV)/installed: $(SOURCES)
	$(PYTHON) -m venv $(LEVANTER_VENV)
	JAXKV_CUDA=OFF $(LEVANTER_VENV)/bin/pip install . hypothesis pytest \
	  marin-levanter==0.2.227.dev40316220070
	touch $@
