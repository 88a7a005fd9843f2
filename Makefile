PYTHON ?= python3
CONDA ?= micromamba
CLANG ?= 19
FUZZ_SECONDS ?= 600
VENV := .venv
BUILD := build/dev
PIP = $(VENV)/bin/python -m pip --disable-pip-version-check
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)

.PHONY: demo example-flower example-flower-lora example-lora example-torchft test test-interop test-asan test-tsan test-arm fuzz package setup lint \
  format docs bench clean

demo: setup
	$(VENV)/bin/shoestring demo

# Flower and Ray stay on loopback. Without that file, Ray asks the clouds' metadata addresses.
example-flower example-flower-lora: example-%: setup $(VENV)/test.installed
	mkdir -p build/flower
	echo '{}' > build/flower/ray_bootstrap_config.yaml
	HF_HOME=$${HF_HOME:-$$HOME/.cache/huggingface} HOME=$(CURDIR)/build/flower \
	  FLWR_TELEMETRY_ENABLED=0 FLWR_DISABLE_UPDATE_CHECK=1 HF_HUB_DISABLE_TELEMETRY=1 \
	  FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION=1 RAY_USAGE_STATS_ENABLED=0 \
	  RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 $(VENV)/bin/flwr run examples/$* --stream

# The first run fetches the model, since the slow link leads nowhere else.
example-lora: setup $(VENV)/test.installed
	scripts/install-system-packages $(PYTHON) iproute2
	$(VENV)/bin/python examples/lora.py --steps 0
	HF_HUB_OFFLINE=1 scripts/on-slow-link 10mbit $(VENV)/bin/torchrun --nproc-per-node 2 \
	  --master-addr 127.0.0.1 examples/lora.py $(LORA_FLAGS)

# torchft logs every quorum.
example-torchft: setup $(VENV)/test.installed
	$(VENV)/bin/python examples/torchft_replicas.py 2>build/torchft.log \
	  || { tail -n 40 build/torchft.log; exit 1; }

test: setup $(VENV)/test.installed
	$(VENV)/bin/cmake --build $(BUILD)
	$(VENV)/bin/ctest --test-dir $(BUILD) --output-on-failure
	$(VENV)/bin/pytest --numprocesses auto --maxprocesses 4

# These hosts' pins clash with each other and with Flower's, so each has an environment of its own.
test-interop: interop-fl4health interop-hivemind

interop-%: .venv-%/installed
	.venv-$*/bin/python -m pip install --quiet --config-settings build-dir=build/$* .
	.venv-$*/bin/python -m pytest -W default tests/interop/test_$*.py tests/surface -k $* \
	  --noconftest tests/python/test_docs.py tests/python/test_docstrings.py

.venv-hivemind/installed: VENV := .venv-hivemind
.venv-hivemind/installed: requirements/hivemind.txt | system-packages
	$(PYTHON) -m venv $(VENV)
	$(PIP) install --quiet $$(grep ^torch requirements/test.txt) --requirement $<
	touch $@

.venv-fl4health/installed: VENV := .venv-fl4health
.venv-fl4health/installed: requirements/fl4health.txt | system-packages
	$(CONDA) create --quiet --yes --prefix $(CURDIR)/$(VENV) --channel conda-forge \
	  python=3.10 pip 'pytorch=2.6=cpu_generic*' 'numpy<2'
	$(PIP) install --quiet --requirement $<
	$(PIP) install --quiet --no-deps fl4health==0.4.2
	touch $@

# At -Og, gcc cannot do the inlining that xxHash asks for.
SANITIZED := -Og -g1 -DXXH_NO_INLINE_HINTS=1 -D_GLIBCXX_ASSERTIONS -fno-sanitize-recover=all
ASAN := $(SANITIZED) -fsanitize=address,undefined,float-cast-overflow

test-asan: FLAGS := $(ASAN)
test-tsan: FLAGS := $(SANITIZED) -fsanitize=thread
test-tsan: CHOSEN := --tests-regex Thread
test-asan test-tsan: test-%: $(VENV)/build.installed
	$(VENV)/bin/cmake -B build/$* -G Ninja -DSHOESTRING_TESTS=ON -DCMAKE_BUILD_TYPE=None \
	  -DCMAKE_CXX_FLAGS="$(FLAGS)"
	$(VENV)/bin/cmake --build build/$*
	$(VENV)/bin/ctest --test-dir build/$* --output-on-failure --parallel 2 $(CHOSEN)

# One after another, or side by side with `make -j`.
fuzz: fuzz-packet fuzz-state fuzz-sync fuzz-recipe fuzz-schedule fuzz-interop fuzz-deflate \
  fuzz-containers fuzz-manifests

fuzz-containers fuzz-manifests: fuzz-%: setup $(VENV)/test.installed $(VENV)/fuzz.installed
	scripts/fuzz build/fuzz $* $(FUZZ_SECONDS)

fuzz-%: fuzzers
	scripts/fuzz build/fuzz $* $(FUZZ_SECONDS)

.PHONY: fuzzers
fuzzers: $(VENV)/build.installed
	scripts/install-system-packages $(PYTHON) clang-$(CLANG) libclang-rt-$(CLANG)-dev llvm-$(CLANG)
	CXX=clang++-$(CLANG) $(VENV)/bin/cmake -B build/fuzz -G Ninja -DSHOESTRING_FUZZ=ON \
	  -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS="$(ASAN) -fsanitize=fuzzer-no-link"
	$(VENV)/bin/cmake --build build/fuzz

test-arm: $(VENV)/build.installed | build/arm/libraries
	scripts/install-system-packages $(PYTHON) g++-aarch64-linux-gnu qemu-user
	$(VENV)/bin/cmake -B build/arm -G Ninja --toolchain $(CURDIR)/cmake/aarch64-linux-gnu.cmake \
	  -DCMAKE_FIND_ROOT_PATH=$(CURDIR)/build/arm/libraries -DSHOESTRING_TESTS=ON
	$(VENV)/bin/cmake --build build/arm
	$(VENV)/bin/ctest --test-dir build/arm --output-on-failure

build/arm/libraries:
	scripts/unpack-arm-libraries $@

package: $(VENV)/package.installed
	scripts/install-system-packages $(PYTHON) git
	scripts/build-packages dist
	scripts/check-packages dist

# One build tree serves the editable package, the C++ tests and clang-tidy.
setup: $(VENV)/build.installed
	$(PIP) install --quiet --no-build-isolation --editable '.[plot]' \
	  --config-settings build-dir=$(BUILD) \
	  --config-settings cmake.define.SHOESTRING_TESTS=ON \
	  --config-settings cmake.define.SHOESTRING_WERROR=$(if $(CI),ON,OFF) \
	  --config-settings cmake.define.CMAKE_EXPORT_COMPILE_COMMANDS=ON

lint: setup $(VENV)/lint.installed $(VENV)/docs.installed
	scripts/lint $(BUILD)

format: $(VENV)/lint.installed
	git ls-files -z '*.cpp' '*.h' | xargs -0 $(VENV)/bin/clang-format -i
	$(VENV)/bin/ruff format

# The API pages are read from the sources, so this needs no build.
docs: $(VENV)/docs.installed
	$(VENV)/bin/mkdocs build --strict

# The peers' pins stay out of the environment that the tests run in. NNCodec's coder needs none of
# the frameworks that its package asks for.
bench: VENV := .venv-bench
bench:
	scripts/install-system-packages $(PYTHON) iproute2 zstd
	$(PYTHON) -m venv $(VENV)
	$(PIP) install --quiet --requirement requirements/test.txt
	$(PIP) install --quiet --requirement requirements/peers.txt || echo "Going on without the peers."
	$(PIP) install --quiet --no-deps nncodec==2.1.3 || echo "Going on without NNCodec."
	$(PIP) install --quiet --config-settings build-dir=build/bench '.[plot]'
	$(VENV)/bin/python bench/run.py $(BENCH_FLAGS)

clean:
	rm -rf build .venv .venv-*

.PHONY: system-packages
system-packages:
	scripts/install-system-packages $(PYTHON)

$(VENV)/pyvenv.cfg: | system-packages
	$(PYTHON) -m venv $(VENV)

$(VENV)/%.installed: requirements/%.txt | $(VENV)/pyvenv.cfg
	$(PIP) install --quiet --requirement $<
	touch $@
