# A thin front for CMake. Each target first installs any system package that it lacks.
JOBS ?= $(shell nproc)
MAKEFLAGS += --no-print-directory
export TEXT

.PHONY: all demo test test-hosts test-arm sanitize lint format bench mpi clean

all:
	@scripts/configure.sh release build $(CMAKE_FLAGS)
	@cmake --build build --target moxie -j $(JOBS)

demo: all
	@scripts/demo.sh

test: mpi
	@scripts/configure.sh release build $(CMAKE_FLAGS)
	@cmake --build build -j $(JOBS)
	@ctest --test-dir build --output-on-failure -j $(JOBS)

test-hosts: mpi
	@$(MAKE) all
	@scripts/test-hosts.sh

test-arm:
	@scripts/test-arm.sh

sanitize: mpi
	@scripts/configure.sh sanitize build/sanitize $(CMAKE_FLAGS)
	@cmake --build build/sanitize -j $(JOBS)
	@ctest --test-dir build/sanitize --output-on-failure -j $(JOBS) $(if $(QUICK),-LE long,-E a_third)

lint: all
	@scripts/lint.sh

format: all
	@scripts/lint.sh --fix

bench: all
	@cmake --build build --target time_matmul >/dev/null
	@$(or $(PYTHON),python3) bench/$(or $(BENCH),compare).py $(BENCH_FLAGS)

clean:
	rm -rf build

# Moxie builds without it, but its tests start real jobs.
mpi:
	@scripts/setup.sh mpirun:openmpi-bin mpicc:libopenmpi-dev
