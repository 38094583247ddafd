cmake_minimum_required(VERSION 3.25)
file(STRINGS pyproject.toml version REGEX "^version = ")
string(REGEX MATCH "[0-9.]+" version "${version}")
project(kiln VERSION ${version} LANGUAGES CXX)

option(KILN_EXTENSION "Build the Python extension, and install all else inside its package" ON)
option(KILN_FUZZER "Build tests/runtime/fuzz.cpp with libFuzzer" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
# The compiler's own speed hardly matters, and our build's does. src/host asks for more.
set(CMAKE_CXX_FLAGS_RELEASE "-O1 -DNDEBUG")

find_package(Threads REQUIRED)
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
include(cmake/dependencies.cmake)
include(cmake/embed.cmake)

file(GLOB_RECURSE kiln_sources CONFIGURE_DEPENDS src/*.cpp)
list(FILTER kiln_sources EXCLUDE REGEX "/src/(bindings|cli|runtime)/")
file(GLOB kernel_sources CONFIGURE_DEPENDS src/cuda/kernels/*)
embed_kernels(${CMAKE_BINARY_DIR}/embedded_kernels.cpp ${kernel_sources})

add_library(kiln STATIC ${kiln_sources} ${CMAKE_BINARY_DIR}/embedded_kernels.cpp)
set_target_properties(kiln PROPERTIES OUTPUT_NAME kiln_core)
target_include_directories(kiln PUBLIC include src)
target_include_directories(kiln SYSTEM PUBLIC ${FMT_INCLUDE} ${EIGEN_INCLUDE} ${CUDA_INCLUDE})
target_compile_options(kiln PUBLIC -Wall -Wextra -Wno-missing-field-initializers -Wno-sign-compare)
target_precompile_headers(kiln PRIVATE src/base/common.h)
target_link_libraries(kiln PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

file(GLOB host_kernels CONFIGURE_DEPENDS src/host/kernels/*.cpp)
set_source_files_properties(${host_kernels} PROPERTIES
  COMPILE_OPTIONS "-O3;-ffp-contract=off;-fwrapv;-fno-math-errno" SKIP_PRECOMPILE_HEADERS ON)

set_source_files_properties(src/engine/checkpoints.cpp src/engine/file.cpp
  src/engine/refitting.cpp src/runtime/tensor_files.cpp PROPERTIES
  COMPILE_OPTIONS "-isystem;${JSON_INCLUDE};-DKILN_VERSION=\"${PROJECT_VERSION}\"")

set(KILN_PREFIX "")
if(KILN_EXTENSION)
  set(KILN_PREFIX torch_kiln/native/)
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  find_in_wheels(nanobind_DIR nanobind-config.cmake nanobind/cmake)
  find_package(nanobind CONFIG REQUIRED)
  file(GLOB binding_sources CONFIGURE_DEPENDS src/bindings/*.cpp)
  nanobind_add_module(_core NOSTRIP ${binding_sources})
  target_link_libraries(_core PRIVATE kiln)
  install(TARGETS _core LIBRARY DESTINATION torch_kiln)
endif()
include(cmake/native.cmake)

if(KILN_FUZZER)
  add_executable(fuzz tests/runtime/fuzz.cpp)
  target_link_libraries(fuzz PRIVATE kiln_runtime -fsanitize=fuzzer)
endif()
