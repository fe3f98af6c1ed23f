cmake_minimum_required(VERSION 3.21)
project(moxie VERSION 0.1.0 LANGUAGES C)

option(MOXIE_TESTS "Build the tests" ON)
option(MOXIE_WERROR "Treat warnings in src/ as errors" OFF)
set(MOXIE_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_package(OpenMP REQUIRED COMPONENTS C)
find_package(PkgConfig REQUIRED)
pkg_check_modules(LIBRARIES REQUIRED IMPORTED_TARGET yaml-0.1 jansson libxxhash)

include_directories(src)
add_compile_definitions(_GNU_SOURCE)
# Multiply-adds are fused only where the source says so, whichever the compiler.
add_compile_options(-ffp-contract=off -fno-math-errno -Wall -Wextra -Wshadow -Wno-unused-parameter
                    -Wno-missing-field-initializers)
if(MOXIE_SANITIZE)
  add_compile_options(-fsanitize=${MOXIE_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${MOXIE_SANITIZE})
endif()
set(SOURCE_WARNINGS -Wconversion -Wstrict-prototypes -Wmissing-prototypes -Wvla
                    $<$<BOOL:${MOXIE_WERROR}>:-Werror>)

file(GLOB SHIPPED_FILES CONFIGURE_DEPENDS presets/*.yaml recipes/*.yaml)
add_custom_command(
  OUTPUT shipped_files.c
  COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR} -DOUTPUT=shipped_files.c -P
          ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
  DEPENDS ${SHIPPED_FILES} cmake/embed.cmake
  VERBATIM)

file(GLOB ENGINE_SOURCES CONFIGURE_DEPENDS
     src/base/*.c src/config/*.c src/backend/*.c src/backend/ref/*.c src/backend/cpu/*.c
     src/model/*.c src/data/*.c src/checkpoint/*.c src/train/*.c)
list(FILTER ENGINE_SOURCES EXCLUDE REGEX "/processor_[a-z0-9]+\\.c$")
add_library(engine STATIC ${ENGINE_SOURCES} shipped_files.c)
target_compile_options(engine PRIVATE ${SOURCE_WARNINGS})
target_link_libraries(engine PUBLIC PkgConfig::LIBRARIES OpenMP::OpenMP_C m)

# Compiles kernel sources against one simd.h. Only these objects get instruction-set flags, and
# they are entered only after the processor has been asked.
function(add_kernels name)
  cmake_parse_arguments(ARG "" "SIMD" "SOURCES;FLAGS" ${ARGN})
  add_library(${name} OBJECT ${ARG_SOURCES})
  target_include_directories(${name} PRIVATE src/backend/cpu/simd/${ARG_SIMD})
  target_compile_options(${name} PRIVATE ${SOURCE_WARNINGS} ${ARG_FLAGS})
  target_sources(engine PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

file(GLOB KERNEL_SOURCES CONFIGURE_DEPENDS src/backend/cpu/kernels/*.c)
add_kernels(kernels_portable SIMD portable SOURCES ${KERNEL_SOURCES})
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set(AVX512_FLAGS -mfma -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_kernels(kernels_avx2 SIMD avx2 SOURCES ${KERNEL_SOURCES} FLAGS -mavx2 -mfma)
  add_kernels(kernels_avx512 SIMD avx512 SOURCES ${KERNEL_SOURCES} FLAGS ${AVX512_FLAGS})
  add_kernels(kernels_avx512bf16 SIMD avx512 SOURCES src/backend/cpu/simd/avx512/gemm_bf16_pairs.c
              FLAGS ${AVX512_FLAGS} -mavx512bf16)
  target_sources(engine PRIVATE src/backend/cpu/processor_x86.c)
else()
  target_sources(engine PRIVATE src/backend/cpu/processor_other.c)
endif()

file(GLOB CLI_SOURCES CONFIGURE_DEPENDS src/cli/*.c)
add_executable(moxie ${CLI_SOURCES})
target_compile_definitions(moxie PRIVATE MOXIE_VERSION="${PROJECT_VERSION}")
target_compile_options(moxie PRIVATE ${SOURCE_WARNINGS})
target_link_libraries(moxie PRIVATE engine)

if(MOXIE_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
