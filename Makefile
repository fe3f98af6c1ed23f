# A thin front for CMake. Each target first installs any system package that it lacks.
JOBS ?= $(shell nproc)
MAKEFLAGS += --no-print-directory
export TEXT

.PHONY: all demo test test-arm sanitize lint format bench clean

all: build/Makefile
	@cmake --build build --target moxie -j $(JOBS)

demo: all
	@scripts/demo.sh

test: build/Makefile
	@cmake --build build -j $(JOBS)
	@ctest --test-dir build --output-on-failure -j $(JOBS)

test-arm:
	@scripts/test-arm.sh

sanitize: build/sanitize/Makefile
	@cmake --build build/sanitize -j $(JOBS)
	@ctest --test-dir build/sanitize --output-on-failure -j $(JOBS)

lint: all
	@scripts/lint.sh

format: all
	@scripts/lint.sh --fix

bench: all
	@cmake --build build --target time_matmul >/dev/null
	@$(or $(PYTHON),python3) bench/$(or $(BENCH),compare).py $(BENCH_FLAGS)

clean:
	rm -rf build

build/Makefile: scripts/setup.sh CMakePresets.json
	@scripts/setup.sh
	@cmake --preset release -G "Unix Makefiles" $(CMAKE_FLAGS)

build/sanitize/Makefile: scripts/setup.sh CMakePresets.json
	@scripts/setup.sh
	@cmake --preset sanitize -G "Unix Makefiles" $(CMAKE_FLAGS)
