# docs/contributing.md says what each target does and needs.

PYTHON ?= python3
VENV ?= .venv
# Many tests only wait on sockets and child processes, so more workers than cores pay off.
JOBS ?= 4
WARNINGS ?= -Wall -Wextra
CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/batchproc-dev

BIN := $(VENV)/bin
NATIVE := $(wildcard batchproc/_native/*.[ch] batchproc/_native/*/*.[ch])
PYTEST := $(abspath $(BIN))/python -m pytest -q -n $(JOBS) --dist worksteal
MATRIX := $(CACHE)/matrix-$(firstword $(shell pwd | cksum))
# The tests start thousands of interpreters, which under PYTHONDONTWRITEBYTECODE would each compile every import.
export UV_COMPILE_BYTECODE := 1
COMPILE := -m compileall -q batchproc tests/support
WITHOUT_PEERS := -m "not collector and not fleet and not backends and not libraries"


# ---- Build and lint

.PHONY: build demo lint lint-platforms

build: $(VENV)/.built
	@$(BIN)/python $(COMPILE)

$(VENV)/.installed: pyproject.toml
	@echo "Installing dependencies into $(VENV)"
	@test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	@$(BIN)/python -m pip install --quiet "pip>=25.1"
	@PYTHONWARNINGS=ignore $(BIN)/python -m pip install --quiet --group dev --editable ".[daemon,redis,postgres,kafka]"
	@touch $@

# CPPFLAGS adds to the interpreter's own compiler flags, where CFLAGS would replace them.
$(VENV)/.built: $(VENV)/.installed setup.py $(NATIVE)
	@echo "Compiling the C extension"
	@CPPFLAGS="$(CPPFLAGS) $(WARNINGS)" $(BIN)/python setup.py --quiet build_ext --inplace --force
	@touch $@

demo: build
	@$(BIN)/python -m benchmarks.demo

lint: build
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python -m mypy.stubtest --concise --mypy-config-file pyproject.toml \
		--allowlist .ci/stubtest-allowlist batchproc._native

lint-platforms: build
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32
	$(BIN)/mypy --platform darwin --cache-dir .mypy_cache/darwin


# ---- Tests

.PHONY: test test-alerts test-collector test-fleet test-backends test-libraries test-crashes test-sanitizers test-sanitizers-short test-tsan test-mutants

test: build
	$(PYTEST) $(WITHOUT_PEERS)

test-collector: build collector web build/node/.installed build/go-client
	$(PYTEST) -m collector

test-fleet: build kafka
	$(PYTEST) --dist loadgroup -m fleet tests/fleet tests/manual/test_commands.py

test-backends: nginx build backends
	$(PYTEST) -m backends tests/backends

# Real tracing libraries under `install`. CI names two of them in LIBRARIES.
LIBRARIES ?= langfuse phoenix traceloop mlflow sentry logfire
test-libraries: build $(LIBRARIES:%=build/libraries/%/.installed)
	LIBRARIES="$(LIBRARIES)" $(PYTEST) -m libraries tests/libraries

# Each alerting rule must stay quiet and then fire.
test-alerts:
	promtool test rules deploy/alerts_test.yml

test-crashes: export CRASHES ?= 1000
test-crashes: build
	$(PYTEST) tests/wal/test_recovery.py -k a_kill_at_any_instant

# The tests marked `native`, and those that import the extension, under ASan and UBSan with C assertions on.
# They run in a copy of the tree, so that the processes they start load the instrumented build too.
SANITIZED := build/sanitizers
SANITIZE := -fsanitize=address,undefined -fno-sanitize-recover=all
NATIVE_TESTS = $(shell grep -rlE --include='test_*.py' '^(from|import) .*\b_native\b|mark\.native' tests)

# CI leaves out the files that mostly wait on timers or start processes.
WAITING := pipeline/test_refusals pipeline/test_flush_and_shutdown pipeline/test_model pipeline/test_idle_threads \
	stores/spool/test_folder daemon/test_store_recovery host/% internals/% sdk/test_open_spans \
	sdk/accelerator/test_unknown_sdk
test-sanitizers-short: LEFT_OUT = $(WAITING:%=tests/%.py)

test-sanitizers test-sanitizers-short: $(VENV)/.installed
	@test -n "$(NATIVE_TESTS)" || { echo "No test is marked native" >&2; exit 1; }
	@rm -rf $(SANITIZED) && mkdir -p $(SANITIZED)
	@cp -Rp batchproc deploy docs tests pyproject.toml setup.py README.md $(SANITIZED)
	@cd $(SANITIZED) && CFLAGS="-g -fno-omit-frame-pointer $(SANITIZE)" LDFLAGS="$(SANITIZE)" \
		$(abspath $(BIN))/python setup.py --quiet build_ext --inplace --force
	cd $(SANITIZED) && PYTHONPATH=$$PWD PYTHONMALLOC=malloc \
		ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:handle_sigbus=0:handle_segv=0 \
		UBSAN_OPTIONS=print_stacktrace=1 \
		LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CC) -print-file-name=libstdc++.so)" \
		$(PYTEST) --capture=sys $(WITHOUT_PEERS) $(filter-out $(LEFT_OUT),$(NATIVE_TESTS))

# Races under ThreadSanitizer, without the GIL. It runs in a copy of the tree, as test-sanitizers does.
TSAN := build/tsan
TSAN_ROUNDS ?= 3
test-tsan test-mutants: export TSAN_PYTHON = $(MATRIX)/3.14t-newest/bin/python

test-tsan: build/matrix/3.14t-newest
	@rm -rf $(TSAN) && mkdir -p $(TSAN)
	@cp -Rp batchproc tests $(TSAN)
	@tests/trust/tsan $(TSAN) $(TSAN_ROUNDS)

# Each mutant breaks one guarantee in a copy of the tree, and a test must notice. MUTANTS selects as pytest's -k does.
test-mutants: build build/matrix/3.14t-newest
	$(BIN)/python -m pytest -q -rP -n $(JOBS) --timeout=0 --tb=short tests/trust/mutants.py -k "$(MUTANTS)"


# ---- Other Pythons and SDKs

.PHONY: matrix matrix-short

# A pair is PYTHON-SDK, and `make matrix-3.12-1.39` tests one. Each SDK here changed something that we read.
PAIRS := 3.10-1.30 3.11-1.35 3.12-1.39 3.13-1.41 3.14-1.43 3.10-1.44 3.12-1.45 3.14-newest 3.14t-newest
# This pair also has the oldest release that we allow of each dependency.
AT_THE_FLOORS := $(firstword $(PAIRS))
MATRIX_TESTS ?= tests $(addprefix --ignore=tests/,applications backends fleet libraries manual)
pair_python = $(firstword $(subst -, ,$*))
pair_sdk = $(patsubst %,==%.*,$(filter-out newest,$(lastword $(subst -, ,$*))))
free_threaded = $(filter %t,$(pair_python))
# None of gevent, RE2 and grpcio has a free-threaded build, and the tests in these folders need grpcio.
WITHOUT_GIL := -k "not grpc and not gevent and not the_daemon" $(addprefix --ignore=tests/,cli daemon otlp peers settings view pipeline/test_first_failure.py sdk/test_stock_exporters.py)

matrix: $(addprefix matrix-,$(PAIRS))

matrix-short: MATRIX_TESTS = tests/internals/test_versions.py tests/native/test_*_encoding.py tests/sdk/test_logs.py \
	tests/sdk/test_drop_in.py tests/sdk/exit_hooks/test_exit.py tests/sdk/installed/test_processors.py \
	tests/sdk/accelerator tests/stores/spool/test_open_files.py tests/otlp/rules/test_model.py
matrix-short: matrix-3.10-1.30 matrix-3.13-1.41 matrix-3.14t-newest

matrix-%: build/matrix/%
	@$(MATRIX)/$*/bin/python $(COMPILE)
	$(MATRIX)/$*/bin/python -m pytest -q -n $(JOBS) --dist worksteal -W error::DeprecationWarning \
		$(WITHOUT_PEERS) $(if $(free_threaded),$(WITHOUT_GIL)) $(MATRIX_TESTS)

.PRECIOUS: build/matrix/%
build/matrix/%: $(VENV)/.installed setup.py $(NATIVE)
	@echo "Installing Python $(pair_python) and opentelemetry-sdk$(pair_sdk) into $(MATRIX)/$*"
	@python=$$(.ci/python $(pair_python) $(CACHE)) && \
		$(BIN)/uv venv --quiet --allow-existing --python $$python $(MATRIX)/$*
	@CPPFLAGS="$(CPPFLAGS) $(WARNINGS)" $(BIN)/uv pip install --quiet --python $(MATRIX)/$* --upgrade \
		--reinstall-package batchproc --editable ".[daemon]" --group test pip "opentelemetry-sdk$(pair_sdk)" \
		$(if $(free_threaded),,gevent google-re2) tomli
	@test $* != $(AT_THE_FLOORS) || $(BIN)/uv pip install --quiet --python $(MATRIX)/$* --upgrade \
		--resolution lowest-direct --requirements pyproject.toml
	@mkdir -p $(@D) && touch $@


# ---- Other platforms

.PHONY: test-windows test-arm test-unmapped wheel

# zig compiles for any platform, and for an old glibc.
TOOLS := build/tools
WITH_TOOLS := PATH="$(abspath $(BIN)):$(abspath $(TOOLS))/bin:$$PATH"

$(TOOLS)/.installed: pyproject.toml | $(VENV)/.installed
	@echo "Installing zig and the wheel tools into $(@D)"
	@$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(@D)
	@$(BIN)/uv pip install --quiet --python $(@D) --group platforms
	@touch $@

PORTABLE_TESTS ?= tests/native tests/otlp/rules tests/sdk/test_rules.py $(wildcard tests/pipeline/test_*.py) \
	tests/wal tests/stores tests/sdk/exit_hooks/test_exit.py tests/sdk/installed
PORTABLE = -m pytest -q -n $(JOBS) --dist worksteal $(WITHOUT_PEERS) $(PORTABLE_TESTS)

test-windows: $(TOOLS)/.installed
	$(WITH_TOOLS) .ci/cross win-64 $(CACHE) build/windows $(PORTABLE)

test-arm: $(TOOLS)/.installed
	$(WITH_TOOLS) .ci/cross linux-aarch64 $(CACHE) build/arm $(PORTABLE)

# Linux on the paths that macOS takes, in a copy of the tree. tests/wal/test_unmapped.py fails on any other build.
UNMAPPED_TREE := build/unmapped
UNMAPPED_FLAGS ?= -DBATCHPROC_UNMAPPED
UNMAPPED_TESTS ?= tests/wal/test_unmapped.py tests/stores/spool/test_shared_files.py tests/stores/spool/test_limit.py \
	tests/sdk/exit_hooks/test_forks.py

test-unmapped: $(VENV)/.installed
	@rm -rf $(UNMAPPED_TREE) && mkdir -p $(UNMAPPED_TREE)
	@cp -Rp batchproc tests pyproject.toml setup.py README.md docs $(UNMAPPED_TREE)
	@cd $(UNMAPPED_TREE) && CFLAGS=-g0 CPPFLAGS="$(CPPFLAGS) $(WARNINGS) $(UNMAPPED_FLAGS)" \
		$(abspath $(BIN))/python setup.py --quiet build_ext --inplace --force
	cd $(UNMAPPED_TREE) && UNMAPPED=1 PYTHONPATH=$$PWD $(PYTEST) $(WITHOUT_PEERS) $(UNMAPPED_TESTS)

wheel: $(TOOLS)/.installed
	$(WITH_TOOLS) .ci/wheel $(BIN)/python dist


# ---- Benchmarks

.PHONY: bench bench-grid bench-short bench-canary bench-soak soak

# BENCH passes options to pytest, as in `make bench-grid BENCH="-k replay"`.
BENCHMARK = mkdir -p build && $(BIN)/python -m pytest -q --tb=short benchmarks --benchmark-json=build/$@.json \
	--tables=build/$@.md --benchmark-columns=min,median,max,rounds --benchmark-sort=name $(BENCH)

FOR_BENCHMARKS := build collector web build/peers/.installed $(patsubst %,build/libraries/%/.installed,langfuse phoenix)

# Three runs of the rows in docs/performance.md. It rewrites that page's table and the chart.
bench: $(FOR_BENCHMARKS)
	@$(BIN)/python -m benchmarks.publish

bench-grid: $(FOR_BENCHMARKS)
	@$(BENCHMARK)

bench-short: build collector
	@$(BENCHMARK) -m short

# Passes if the short form notices that the native path is not in use.
bench-canary: build
	@$(BENCHMARK) -m short -k "not daemon" --without-native --exitfirst | grep "^E.*under the floor"

# The daemon under load, for ten minutes.
bench-soak: export SOAK_SECONDS ?= 600
bench-soak: build
	@$(BENCHMARK) --timeout=0 -k "test_relay_memory and http"

# The library and the daemon together, with faults, for twenty minutes.
soak: export SOAK_SECONDS ?= 1200
soak: build
	@$(BENCHMARK) --timeout=0 -k test_faults


# ---- Peers, for the tests and the benchmarks

.PHONY: collector backends nginx kafka web

# The binary is named after its sources, so that every checkout shares one build. build/otelcol links to it.
COLLECTOR := $(CACHE)/otelcol-$(firstword $(shell cat $(addprefix tests/collector/,main.go go.mod go.sum) | cksum))

$(COLLECTOR):
	@echo "Building the OpenTelemetry Collector; the first time takes a few minutes"
	@mkdir -p $(CACHE)
	@go build -C tests/collector -trimpath -buildvcs=false -ldflags="-s -w" -o $@.$$$$ . && mv $@.$$$$ $@

collector: $(COLLECTOR)
	@mkdir -p build && ln -sf $(COLLECTOR) build/otelcol

# Each backend is the one `tool` in its folder's go.mod, and is cached and linked as the Collector is.
BACKENDS := prometheus jaeger victoria-logs
backend_binary = $(CACHE)/$(1)-$(firstword $(shell cat $(addprefix tests/backends/$(1)/,go.mod go.sum) | cksum))

backends: $(addprefix backend-,$(BACKENDS))

backend-%:
	@binary=$(call backend_binary,$*) && mkdir -p $(CACHE) build && if ! test -x $$binary; then \
		echo "Building $*; the first time takes a few minutes" && \
		go build -C tests/backends/$* -trimpath -buildvcs=false -ldflags="-s -w" -o $$binary.$$$$ tool && \
		mv $$binary.$$$$ $$binary; \
	fi && ln -sf $$binary build/$*

# Debian installs nginx in /usr/sbin, which is not on an ordinary user's PATH.
nginx:
	@program=$$(PATH="$$PATH:/usr/sbin" && command -v nginx) || \
		{ echo "nginx is missing. Install it, on Debian with: apt-get install nginx" >&2; exit 1; }; \
		mkdir -p build && ln -sf $$program build/nginx

# The tests start Redis and PostgreSQL from the system's programs, and Kafka from these jars.
KAFKA := $(CACHE)/kafka-$(firstword $(shell cksum < tests/fleet/kafka/pom.xml))

$(KAFKA):
	@echo "Fetching Kafka with Maven"
	@mvn -q -B -f tests/fleet/kafka/pom.xml -DoutputDirectory=$@.$$$$ \
		org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies && mv $@.$$$$ $@

kafka: $(KAFKA)
	@mkdir -p build && ln -sfn $(KAFKA) build/kafka

# The instrumented applications of docs/recipes.md, and their servers.
web: build/web/.installed

build/web/.installed: pyproject.toml | $(VENV)/.built
	@echo "Installing web frameworks and servers into $(@D)"
	@$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(@D)
	@$(BIN)/uv pip install --quiet --python $(@D) --editable . --group web
	@touch $@

# Our dependencies are resolved together with the library's, and our code comes from this tree.
build/libraries/%/.installed: tests/libraries/versions.txt pyproject.toml | $(VENV)/.built
	@echo "Installing $* into $(@D)"
	@$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(@D)
	@grep "# $*$$" $< | $(BIN)/uv pip install --quiet --python $(@D) --requirements pyproject.toml --requirements -
	@touch $@

# The Node and Go SDKs, as clients of the daemon.
build/node/.installed: tests/peers/node/package.json tests/peers/node/package-lock.json
	@mkdir -p $(@D) && cp $^ $(@D) && cd $(@D) && npm ci --silent --ignore-scripts
	@touch $@

build/go-client: $(wildcard tests/peers/go/*)
	@go build -C tests/peers/go -trimpath -buildvcs=false -ldflags="-s -w" -o $(abspath $@) .

# Kept out of the environment, where ddtrace would load itself into pytest.
build/peers/.installed: benchmarks/peers.txt $(VENV)/.installed
	@rm -rf $(@D) && $(BIN)/python -m pip install --quiet --no-deps --target $(@D) --requirement $<
	@touch $@
