# make demo | test | wheel | sanitize | bench | lint | release-check | build | clean
#
# Each creates .venv and installs what it needs. With PYTHON=/path/to/python it uses that environment as it is, with no
# network. ARGS=... goes to the demo, to pytest or to the benchmarks.

ifeq ($(origin PYTHON),undefined)
PYTHON := .venv/bin/python
ENVIRONMENT := .venv/test.installed
LINTERS := .venv/lint.installed
INSTALL_NVCC := --install
endif

# Asked once, when first needed: by then the environment exists.
TOOLKIT = $(eval TOOLKIT := $$(shell "$(PYTHON)" -m buildsupport.toolkit))$(TOOLKIT)
SOURCES = $(shell find csrc tests examples -name '*.h' -o -name '*.cuh' -o -name '*.cpp' -o -name '*.cu')
HAS_GPU := $(wildcard /dev/nvidiactl /dev/dxg)
# GPU test programs are built only on a machine with a GPU.
NATIVE_TESTS := host own_activation own_epilogue $(if $(HAS_GPU),families guarded_allocator stress tensor_map two_files wmma)
NATIVE_TESTS := $(addprefix build/tests/,$(NATIVE_TESTS))
HEADERS := $(shell find csrc/include csrc/kernels -name '*.h' -o -name '*.cuh')
IN_PARALLEL = --numprocesses=auto --maxprocesses=$(1) --dist=worksteal
SANITIZERS := memcheck racecheck synccheck initcheck
GPU_CHECKS := check-tests $(SANITIZERS) check-stored check-ptx check-figures
PACKAGE_CHECKS := check-wheel check-sdist check-git

.PHONY: demo test wheel sanitize bench lint release-check $(GPU_CHECKS) $(PACKAGE_CHECKS) check-architectures
.PHONY: gpu toolkit build clean
.DELETE_ON_ERROR:

# Without a GPU no product of ours could run, so none is compiled.
demo: export WARPGEMM_KERNELS ?= $(if $(HAS_GPU),,none)
demo: build
	"$(PYTHON)" -m warpgemm $(ARGS)

test: build $(NATIVE_TESTS)
	OMP_NUM_THREADS=1 "$(PYTHON)" -m pytest --numprocesses=2 --dist=loadfile $(ARGS)

# Without the caching allocator, each tensor is an allocation whose bounds the tools know. initcheck must see PyTorch's
# kernels too, since they write our inputs. docs/building.md says which cases it cannot judge.
sanitize: $(SANITIZERS)
memcheck racecheck synccheck: KERNELS = --kernel-name kns=warpgemm
initcheck: CASES = -m "not misleads_initcheck"
$(SANITIZERS): gpu build
	OMP_NUM_THREADS=1 PYTORCH_NO_CUDA_MEMORY_CACHING=1 PATH="$(TOOLKIT)/bin:$$PATH" \
	  compute-sanitizer --tool $@ --target-processes all --error-exitcode 1 $(KERNELS) \
	  "$(PYTHON)" -m pytest tests/kernels/test_each_family.py $(CASES) $(call IN_PARALLEL,8) $(ARGS)

bench: build
	"$(PYTHON)" -m benchmarks $(ARGS)

toolkit: $(ENVIRONMENT)
	@"$(PYTHON)" -m buildsupport.toolkit $(INSTALL_NVCC)

build: toolkit
	"$(PYTHON)" setup.py --quiet build_ext --inplace

# In a folder of its own, since its objects are for other architectures than the checkout's. Without --skip-build,
# everything would be compiled twice. The warning is about a step of setuptools' own.
WHEEL_ARCHITECTURES ?= 8.0 8.6 8.9 9.0 10.0 12.0+PTX
wheel: toolkit
	rm -rf build/wheel/lib.*
	WARPGEMM_KERNELS= TORCH_CUDA_ARCH_LIST="$(WHEEL_ARCHITECTURES)" "$(PYTHON)" -W "ignore:setup.py install" setup.py --quiet \
	  egg_info --tag-build "$$("$(PYTHON)" -m buildsupport.wheel)" build --build-base build/wheel bdist_wheel --skip-build

lint: toolkit $(LINTERS)
	"$(PYTHON)" -m ruff check .
	"$(PYTHON)" -m ruff format --check .
	"$(PYTHON)" -m mypy
	PATH="$$(dirname "$(PYTHON)"):$$PATH" clang-format --dry-run --Werror $(SOURCES)
	"$(PYTHON)" -m buildsupport.tidy

clean:
	rm -rf build dist warpgemm/*.so warpgemm/_built_for.txt

# Torch-free programs. Two need Hopper; for the others, the driver compiles PTX for any later GPU.
CODE = 'arch=compute_80,code=[sm_80,compute_80]'
build/tests/stress build/tests/tensor_map: CODE = arch=compute_90a,code=sm_90a
build/tests/own_epilogue: CODE += -gencode=arch=compute_90a,code=sm_90a
build/tests/families: CODE += -DONE_OF_EACH
build/tests/guarded_allocator: CODE = 'arch=compute_75,code=compute_75' -shared -Xcompiler=-fPIC
vpath %.cu tests/native examples
NVCC = "$(TOOLKIT)/bin/nvcc" -std=c++20 -O2 --expt-relaxed-constexpr -gencode=$(CODE) -Icsrc -Icsrc/include -L"$(TOOLKIT)/lib"
build/tests/%: %.cu $(HEADERS) | build
	@mkdir -p $(@D)
	$(NVCC) $< $(filter %.o,$^) -o $@
build/tests/two_files: build/tests/second_file.o
build/tests/second_file.o: two_files.cu $(HEADERS) | toolkit
	@mkdir -p $(@D)
	$(NVCC) -DSECOND_FILE -c $< -o $@

# Each older architecture's own code, as PTX alone for the driver to compile. nvcc 13 starts at compute_75: the others
# need a CUDA 12 toolkit, version 12.4 or later, in OLD_TOOLKIT.
OLD = 50 60 61 70 72
NEW = 75 80 86 89
PTX_TESTS = $(foreach number,$(if $(OLD_TOOLKIT),$(OLD)) $(NEW),build/ptx/families_$(number) $(if $(filter 5% 6%,$(number)),,build/ptx/wmma_$(number)))
NUMBER = $(lastword $(subst _, ,$*))
PTX_TOOLKIT = $(if $(filter $(OLD),$(NUMBER)),$(OLD_TOOLKIT),$(TOOLKIT))

.SECONDEXPANSION:
build/ptx/%: tests/native/$$(firstword $$(subst _, ,$$*)).cu $(HEADERS) | toolkit
	@mkdir -p $(@D)
	"$(PTX_TOOLKIT)/bin/nvcc" -std=c++20 -O1 -Wno-deprecated-gpu-targets -gencode=arch=compute_$(NUMBER),code=compute_$(NUMBER) \
	  -Icsrc -Icsrc/include -L"$(PTX_TOOLKIT)/lib" $< -o $@

# One part after another, since the figures need the GPU to themselves.
release-check:
	for part in $(GPU_CHECKS) $(PACKAGE_CHECKS) check-architectures; do $(MAKE) $$part || exit; done

# Without this, a check would skip every test, and pass.
gpu: $(ENVIRONMENT)
	@"$(PYTHON)" -c 'import sys, torch; torch.cuda.is_available() or sys.exit("this check needs a GPU, and none was found")'

# The largest tensors come alone, since they would be skipped while other processes hold the memory.
HUGE = tests/linear/test_huge.py
check-tests: gpu build $(NATIVE_TESTS)
	OMP_NUM_THREADS=1 "$(PYTHON)" -m pytest -m gpu --ignore $(HUGE) $(call IN_PARALLEL,16) $(ARGS)
	"$(PYTHON)" -m pytest $(HUGE) $(ARGS)

check-stored: gpu build
	"$(PYTHON)" -m pytest -m stored $(ARGS)

check-ptx: gpu $(PTX_TESTS)
	for program in $(PTX_TESTS); do $$program || exit; done

check-figures: gpu build
	"$(PYTHON)" -m benchmarks.published $(ARGS)

# Each of the rest compiles the whole library, in a folder of its own, and needs no GPU.
$(PACKAGE_CHECKS): check-%: $(ENVIRONMENT)
	"$(PYTHON)" -m buildsupport.packages $*
check-git: $(NATIVE_TESTS)

check-architectures: toolkit
	TORCH_CUDA_ARCH_LIST="7.5 8.0 8.6 8.9 9.0 10.0 12.0+PTX" "$(PYTHON)" setup.py --quiet build_ext \
	  --build-temp build/release/temp --build-lib build/release

.venv/bin/pip:
	python3 -m venv .venv

.venv/%.installed: requirements/%.txt | .venv/bin/pip
	.venv/bin/python -m pip install -r $<
	@touch $@

.venv/lint.installed: | .venv/test.installed
