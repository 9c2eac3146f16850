# make demo        set up, build, install and run the main example
# make test        set up, build, install and run the tests
# make test-built  run the tests offline against build/stage, which may come from another machine
# make test-all    also the slow suites: sanitizers, packaging, AOTInductor, ONNX, other versions of torch
# make test-ptx    test the code for sm_75 and sm_80 on any later GPU, through PTX
# make test-torch  build for the CPU and test on the oldest and the newest torch, each in its own environment
# make test-arm    cross-compile for aarch64, and compare with this machine's results under qemu
# make wheel       build a wheel for the torch in use, in dist/
# make docs        build the manual, in build/site
# make bench       run the benchmarks
# make lint        clang-format, ruff, mypy and clang-tidy (make format applies the first two)

SHELL := bash
.SHELLFLAGS := -o pipefail -c

TORCH_VERSION ?= 2.11.0
TORCH_VERSIONS ?= 2.8.0 $(TORCH_VERSION) newest
BUILD ?= build
STAGE ?= $(BUILD)/stage
DIST ?= dist

# An active environment that has torch is used as it is. Otherwise everything goes into .venv.
has_module = $(shell $(1) -c "import importlib.util as u; print(u.find_spec('$(2)') and 'yes' or '')" 2>/dev/null)
ifndef PYTHON
  ifneq ($(call has_module,python3,torch),)
    PYTHON := $(shell python3 -c "import sys; print(sys.executable)")
  else
    PYTHON := $(CURDIR)/.venv/bin/python
    VENV := .venv/.torch-$(TORCH_VERSION)
  endif
endif

# For the cmake and ninja that pip installs.
export PATH := $(shell dirname $(shell command -v $(PYTHON) || echo $(PYTHON))):$(PATH)

PIP = $(PYTHON) -m pip
TORCH_LIB = $(shell $(PYTHON) -c "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])")/lib
HAS_GPU = $(PYTHON) -c "import torch; exit(not torch.cuda.is_available())"
STAGED = PYTHONPATH="$(abspath $(STAGE))$${PYTHONPATH:+:$$PYTHONPATH}"
# Idle threads sleep, so that they leave the cores to the other workers.
WORKERS ?= logical
PYTEST = OMP_WAIT_POLICY=passive $(PYTHON) -m pytest \
  $(if $(call has_module,$(PYTHON),xdist),-n $(WORKERS) --maxprocesses 10 --dist worksteal)
CXX_FILES = $(shell find ops kernels test -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')
TIDY_FILES ?= $(filter %.cpp,$(CXX_FILES))
CORES = $(shell getconf _NPROCESSORS_ONLN)
step = @printf '\n== %s\n' '$(1)'

.PHONY: demo build test test-built test-all test-sanitize test-cuda-sanitize build-ptx test-ptx test-ptx-built
.PHONY: test-torch test-arm build-jetson check-windows wheel docs bench tools lint format clean
.NOTPARALLEL:

# Unless there is a whole build already, it compiles only what this machine runs: one instruction set, and CUDA
# only for a GPU.
WHAT_RUNS_HERE = import torch; isa = torch.backends.cpu.get_cpu_capability(); \
  print("-C cmake.define.MYOP_CPU_ISA=" + (isa if isa.startswith("AVX") else "DEFAULT"), \
        "-C cmake.define.MYOP_CUDA=" + ("AUTO" if torch.cuda.is_available() else "OFF"))
demo: tools
	$(call step,Building and installing myop)
ifeq ($(wildcard $(BUILD)/install/CMakeCache.txt),)
	$(call install,examples,$(BUILD)/demo,$$($(PYTHON) -c '$(WHAT_RUNS_HERE)'))
else
	$(call install,examples,$(BUILD)/install,-C cmake.define.MYOP_BUILD_TESTS=OFF)
endif
	$(call step,Running the example)
	$(PYTHON) examples/register_mri.py $(ARGS)

# The tests compare with torchvision. It is no extra, because there pip would replace the user's torch to suit it.
.venv/.torch-%:
	$(call step,Creating .venv with torch $*)
	python3 -m venv .venv
	$(PIP) install torch==$* torchvision
	@rm -f .venv/.torch-*
	@touch $@

tools: $(VENV)
	$(call step,Installing the build tools)
	$(PIP) install --quiet 'scikit-build-core>=0.11' 'cmake>=3.24' ninja

# Installs myop into the environment, and leaves a copy that can be moved to another machine in $(STAGE).
EXTRAS ?= examples,test
build: tools
	$(call step,Building and installing myop)
	$(call install,$(EXTRAS),$(BUILD)/install,-C cmake.define.MYOP_BUILD_TESTS=$(if $(findstring test,$(EXTRAS)),ON,OFF))
	@[ $(BUILD) != build ] || ln -sf build/install/compile_commands.json .
	@$(call stage,$(BUILD)/install,$(STAGE),--strip)

wheel: tools
	$(call step,Building the wheel)
	$(PIP) install --quiet auditwheel patchelf
	rm -rf $(BUILD)/wheel
	$(PIP) wheel --no-deps --no-build-isolation --wheel-dir $(BUILD)/wheel -C build-dir=$(BUILD)/install .
	$(PYTHON) -m auditwheel repair --exclude 'libtorch*' --exclude 'libc10*' --wheel-dir $(DIST) $(BUILD)/wheel/*.whl

# The extras, the build folder, and further options.
define install
	$(PIP) install --verbose --no-build-isolation '.[$(1)]' -C build-dir=$(2) $(3) 2>&1 \
	  | grep --line-buffered -v -E 'already satisfied|-- (Installing|Up-to-date)'
endef

define stage
	rm -rf $(2) && mkdir -p $(2) && cp -R python/myop $(2)/ && \
	cmake --install $(1) --prefix $(2)/myop --component Unspecified $(3) >/dev/null && \
	cmake --install $(1) --prefix $(2) --component Tests $(3) >/dev/null
endef

test: build test-built

test-built:
	$(call step,GoogleTest)
	@test -f $(STAGE)/bin/myop_tests || { echo "$(STAGE) holds no tests: copy it here, or run make build."; exit 1; }
	LD_LIBRARY_PATH="$(TORCH_LIB):$$LD_LIBRARY_PATH" $(STAGE)/bin/myop_tests
	$(call step,pytest and the C++ consumer)
	$(STAGED) $(PYTHON) -m myop
	$(STAGED) $(PYTEST) $(ARGS)

test-all: test test-sanitize test-cuda-sanitize test-ptx test-torch-newest
	$(call step,Slow tests)
	$(STAGED) $(PYTHON) -m pytest -m slow

test-torch: $(TORCH_VERSIONS:%=test-torch-%)

test-torch-%:
	$(call step,torch $*)
	python3 -m venv build/torch-$*/venv
	build/torch-$*/venv/bin/python -m pip install --quiet --upgrade torch$(if $(filter newest,$*),,==$*) torchvision
	CMAKE_ARGS=-DMYOP_CUDA=OFF $(MAKE) test PYTHON=$(CURDIR)/build/torch-$*/venv/bin/python BUILD=build/torch-$*

# Another platform's torch, to compile against. On Arm, later wheels need CUDA's libraries to load.
$(BUILD)/torch-manylinux_2_28_aarch64: FOREIGN_TORCH = 2.10.0
$(BUILD)/torch-win_amd64: FOREIGN_TORCH = $(TORCH_VERSION)
$(BUILD)/torch-manylinux_2_28_aarch64 $(BUILD)/torch-win_amd64: $(BUILD)/torch-%:
	$(PIP) install --quiet --no-deps --no-compile --only-binary :all: --platform $* --target $@ torch==$(FOREIGN_TORCH)

# It needs Debian's g++-aarch64-linux-gnu, googletest and qemu-user. torch's libgfortran names zlib, which the
# cross compiler lacks, and calls nothing in it: an empty library will do.
test-arm: build $(BUILD)/torch-manylinux_2_28_aarch64
	$(call step,aarch64 under qemu)
	cmake --preset arm -DMYOP_TORCH_ROOT=$(abspath $(lastword $^))/torch
	cmake --build --preset arm
	$(STAGED):test/python $(PYTHON) test/python/support/record_calls.py build/arm/calls.pt
	aarch64-linux-gnu-gcc -shared -x c /dev/null -o build/arm/libz.so.1
	QEMU_SET_ENV=LD_LIBRARY_PATH=$(CURDIR)/build/arm MYOP_RECORDED_CALLS=$(CURDIR)/build/arm/calls.pt \
	  ctest --preset arm --verbose

# The GPUs of Jetson Orin and Thor. This only compiles, with CUDA 13.
build-jetson: tools
	cmake --preset release -B $(BUILD)/jetson -DPython_EXECUTABLE=$(PYTHON) -DMYOP_CUDA=ON \
	  '-DCMAKE_CUDA_ARCHITECTURES=87-real;110-real'
	cmake --build $(BUILD)/jetson --target myop_cuda

# It needs Debian's g++-mingw-w64-x86-64-posix, which cannot link against torch's MSVC libraries.
check-windows: $(BUILD)/torch-win_amd64
	$(call step,The syntax for Windows)
	{ find ops -name '*.cpp' | xargs -n 22; find kernels -name '*.cpp'; } | xargs -t -L 1 -P $(CORES) sh -c \
	  'printf "#include <%s>\n" "$$@" | x86_64-w64-mingw32-g++-posix -std=c++20 -fsyntax-only -mavx2 -mfma -mf16c \
	  -DNDEBUG -Dmyop_EXPORTS -DMYOP_WITH_AVX2 -DCPU_CAPABILITY=AVX2 -DCPU_CAPABILITY_AVX2 -I. -isystem $</torch/include \
	  -isystem $</torch/include/torch/csrc/api/include -x c++ -' sh

# Python is not built with the sanitizers, so their runtime is preloaded; it needs libstdc++ for exceptions.
test-sanitize: export ASAN_OPTIONS = detect_leaks=0:allocator_may_return_null=1:protect_shadow_gap=0
test-sanitize: STAGE = build/sanitize/stage
test-sanitize: tools
	$(call step,AddressSanitizer and UBSan)
	cmake --preset sanitize -DPython_EXECUTABLE=$(PYTHON)
	cmake --build --preset sanitize
	ctest --preset sanitize
	@$(call stage,build/sanitize,$(STAGE))
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  CUDA_VISIBLE_DEVICES= $(STAGED) $(PYTEST) --capture=sys -m 'kernel and not slow'

# Without the caching allocator, each tensor is an allocation of its own whose bounds can be checked.
# racecheck crashes in cuBLAS's kernels for sm_90 (nvjet) if they are left out, even on a plain torch.bmm.
# Left in, they report races of their own, so only the reports that name myop count.
# Unless launches block, racecheck hangs when several threads launch kernels, even torch's own.
# initcheck must see every kernel, or it takes what the others wrote for uninitialised. A result that myop leaves
# unwritten shows only where torch reads it, so torch's kernels count too: see test/python/support/compute_sanitizer.py.
# memcheck reports a refused allocation as an error, so the tests that ask for one are left out.
CUDA_SANITIZERS ?= memcheck racecheck initcheck
test-cuda-sanitize:
	$(call step,compute-sanitizer)
	@if command -v compute-sanitizer >/dev/null && $(HAS_GPU); then \
	  for tool in $(CUDA_SANITIZERS); do \
	    options='--kernel-name kns=myop --kernel-name kns=nvjet' fault='myop::|libmyop' blocking=0; \
	    [ $$tool != racecheck ] || blocking=1; \
	    [ $$tool != initcheck ] || options='--show-backtrace device' \
	      fault='Host API|^=+ +at (?!void at::native::(reduce_kernel|mbtopk::)|.*splitKreduce_kernel)'; \
	    MYOP_COMPUTE_SANITIZER="$$tool $$(compute-sanitizer --version)" PYTORCH_NO_CUDA_MEMORY_CACHING=1 $(STAGED) \
	      CUDA_LAUNCH_BLOCKING=$$blocking compute-sanitizer --tool $$tool --print-limit 0 --log-file build/$$tool.log $$options \
	      $(PYTHON) -m pytest -q -m 'kernel and not slow' -k 'cuda and not cannot_be_allocated' $(ARGS); failed=$$?; \
	    ! grep -m 20 -B 2 -A 8 -P "$$fault|Sanitizer Error" build/$$tool.log && [ $$failed = 0 ] || exit 1; \
	  done; \
	else echo "Skipped: this needs a GPU and compute-sanitizer."; fi

# A build that holds only an older GPU's PTX runs that GPU's code paths on any later one.
PTX_ARCHITECTURES ?= 75 80
build-ptx: tools
	for architecture in $(PTX_ARCHITECTURES); do \
	  cmake --preset release -B $(BUILD)/ptx -DPython_EXECUTABLE=$(PYTHON) -DMYOP_CUDA=ON -DMYOP_CPU_ISA=DEFAULT \
	    -DCMAKE_CUDA_ARCHITECTURES=$$architecture-virtual && cmake --build $(BUILD)/ptx && \
	  $(call stage,$(BUILD)/ptx,$(BUILD)/stage-ptx$$architecture,--strip) || exit 1; \
	done

test-ptx-built:
	for architecture in $(PTX_ARCHITECTURES); do \
	  $(MAKE) test-built STAGE=$(BUILD)/stage-ptx$$architecture ARGS="$(or $(subst ",\",$(ARGS)),-k cuda)" || exit 1; \
	done

test-ptx:
	$(call step,The code for older GPUs)
	@if $(HAS_GPU); then $(MAKE) build-ptx test-ptx-built; else echo "Skipped: this needs a GPU."; fi

# The Python reference is read from the sources, so this needs no build of myop.
docs: $(VENV)
	$(call step,The manual)
	$(PIP) install --quiet 'mkdocs==1.6.*' 'mkdocs-material==9.*' 'mkdocstrings[python]' 'ruff==0.17.*'
	NO_MKDOCS_2_WARNING=1 $(PYTHON) -m mkdocs build --strict

bench: build
	$(PYTHON) -m bench $(ARGS)

lint: tools
	$(call step,Formatters and linters)
	$(PIP) install --quiet 'ruff==0.17.*' 'mypy==2.5.*' numpy matplotlib nibabel scikit-image tqdm types-tqdm \
	  'mkdocs==1.6.*'
	clang-format --dry-run --Werror $(CXX_FILES)
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m ruff check .
	$(PYTHON) -m mypy
	cmake --preset lint -DPython_EXECUTABLE=$(PYTHON) >/dev/null
	printf '%s\n' $(TIDY_FILES) | xargs -r -t -n 1 -P $(CORES) clang-tidy --quiet -p build/lint

format:
	clang-format -i $(CXX_FILES)
	$(PYTHON) -m ruff check --select I --fix --quiet .
	$(PYTHON) -m ruff format .

clean:
	rm -rf build compile_commands.json
