# pip builds the Python extension from this. Run directly, it builds tests/native/compare.cpp.
cmake_minimum_required(VERSION 3.20)
project(treadle LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
option(TREADLE_WERROR "Treat warnings as errors" OFF)
option(TREADLE_EMULATE "For tests: run the AVX-VNNI, AVX-512 and AMX kernels on AVX2" OFF)
option(TREADLE_SANITIZE "For tests: AddressSanitizer and UBSan" OFF)
set(TREADLE_BUILD_ISAS all CACHE STRING
    "The instruction sets to compile kernels for: all, native, or names separated by commas")

find_package(Threads REQUIRED)

# Left to itself, the compiler fuses multiplies and adds differently in a loop's body and its tail.
add_library(options INTERFACE)
target_include_directories(options INTERFACE csrc)
target_compile_options(options INTERFACE -ffp-contract=off -fno-math-errno -Wall -Wextra
                       $<$<BOOL:${TREADLE_WERROR}>:-Werror>)
if(TREADLE_SANITIZE)
  target_compile_options(options INTERFACE -O0 -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_link_options(options INTERFACE -fsanitize=address,undefined)
endif()

if(SKBUILD)
  set(PRODUCT _kernels)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
               ${SKBUILD_SABI_COMPONENT})
  find_package(nanobind CONFIG REQUIRED)
  # nanobind ignores STABLE_ABI before Python 3.12.
  nanobind_add_module(_kernels STABLE_ABI NB_SUPPRESS_WARNINGS csrc/bindings.cpp)
  install(TARGETS _kernels LIBRARY DESTINATION treadle/backends/cpu)
else()
  set(PRODUCT compare)
  add_executable(compare tests/native/compare.cpp)
  target_compile_definitions(compare PRIVATE $<$<BOOL:${TREADLE_EMULATE}>:TREADLE_EMULATE>)
endif()

add_library(runtime OBJECT csrc/runtime/dispatch.cpp csrc/runtime/memory.cpp csrc/runtime/numa.cpp
            csrc/runtime/thread_pool.cpp)
target_link_libraries(runtime PRIVATE options)
target_link_libraries(${PRODUCT} PRIVATE options runtime Threads::Threads)

# Sets `result` to the instruction set that Treadle would use on this machine: the one that the
# environment's TREADLE_ISA names, or else the best that dispatch.cpp detects.
function(detect_native_isa result)
  try_run(status compiled ${CMAKE_BINARY_DIR}/detect ${CMAKE_SOURCE_DIR}/csrc/runtime/dispatch.cpp
          CMAKE_FLAGS -DINCLUDE_DIRECTORIES=${CMAKE_SOURCE_DIR}/csrc
          COMPILE_DEFINITIONS -DTREADLE_DETECT
          COMPILE_OUTPUT_VARIABLE log RUN_OUTPUT_VARIABLE output)
  if(NOT compiled OR NOT status EQUAL 0)
    message(FATAL_ERROR "Could not detect this CPU's instruction sets:\n${log}${output}")
  endif()
  string(REGEX MATCHALL "[^\n]+" supported "${output}")
  set(isa "$ENV{TREADLE_ISA}")
  if(isa STREQUAL "")
    list(GET supported -1 isa)
  elseif(NOT isa IN_LIST supported)
    list(JOIN supported ", " names)
    message(FATAL_ERROR "TREADLE_ISA is '${isa}', but this CPU runs only ${names}.")
  endif()
  set(${result} ${isa} PARENT_SCOPE)
endfunction()

if(TREADLE_BUILD_ISAS STREQUAL "native")
  detect_native_isa(REQUESTED_ISAS)
else()
  string(REPLACE "," ";" REQUESTED_ISAS "${TREADLE_BUILD_ISAS}")
endif()

# Compiles the kernels for one instruction set, if it was requested, and adds it to BUILT_ISAS.
# The remaining arguments are compiler flags.
function(add_kernels name header)
  if(NOT REQUESTED_ISAS STREQUAL "all" AND NOT name IN_LIST REQUESTED_ISAS)
    return()
  endif()
  set(BUILT_ISAS ${BUILT_ISAS} ${name} PARENT_SCOPE)
  if(TREADLE_EMULATE AND ARGN MATCHES "avx512|avxvnni")
    list(FILTER ARGN EXCLUDE REGEX "^-m(avx512|avxvnni|amx)")
    list(APPEND ARGN -isystem ${CMAKE_SOURCE_DIR}/tests/native/emulation -Wno-psabi)
  endif()
  add_library(${name} STATIC csrc/kernels/kernels.cpp)
  target_compile_definitions(${name} PRIVATE TREADLE_ISA=${name}
                             TREADLE_SIMD_HEADER="simd/${header}.h")
  target_compile_options(${name} PRIVATE ${ARGN})
  target_link_libraries(${name} PRIVATE options)
  target_link_libraries(${PRODUCT} PRIVATE ${name})
endfunction()

# Keep these in rising order. The linker keeps the first copy of an inline function that several
# of them use, and that copy must run on the oldest CPU. They are static libraries so that they
# also link after nanobind, which has to run far enough on any CPU to report that none of them can.
add_kernels(portable portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(AVX2 -mavx2 -mfma -mf16c)
  set(AVX512 ${AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  set(VNNI ${AVX512} -mavx512vnni -DTREADLE_VNNI)
  add_kernels(avx2 avx2 ${AVX2})
  add_kernels(avx_vnni avx2 ${AVX2} -mavxvnni -DTREADLE_VNNI)
  add_kernels(avx512 avx512 ${AVX512})
  add_kernels(avx512_vnni avx512 ${VNNI})
  add_kernels(amx amx ${VNNI} -mamx-tile -mamx-int8 -mamx-bf16 -DTREADLE_AMX)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernels(neon neon)
  add_kernels(neon_dotprod neon -march=armv8.2-a+dotprod -DTREADLE_DOTPROD)
  add_kernels(neon_i8mm neon -march=armv8.2-a+dotprod+i8mm -DTREADLE_DOTPROD -DTREADLE_I8MM)
else()
  message(FATAL_ERROR "Treadle runs on x86-64 and Arm64, not on ${CMAKE_SYSTEM_PROCESSOR}")
endif()

list(REMOVE_ITEM REQUESTED_ISAS all ${BUILT_ISAS})
if(REQUESTED_ISAS OR NOT BUILT_ISAS)
  message(FATAL_ERROR "TREADLE_BUILD_ISAS is '${TREADLE_BUILD_ISAS}', but must be all, native, or "
          "instruction sets that docs/kernels.md lists for ${CMAKE_SYSTEM_PROCESSOR}.")
endif()
list(JOIN BUILT_ISAS ", " NAMES)
message(STATUS "Compiling kernels for ${NAMES}")

list(TRANSFORM BUILT_ISAS REPLACE ".+" "TREADLE_KERNELS(\\0)" OUTPUT_VARIABLE CALLS)
list(JOIN CALLS " " CALLS)
set_source_files_properties(csrc/runtime/dispatch.cpp PROPERTIES
                            COMPILE_DEFINITIONS "TREADLE_BUILT_KERNELS=${CALLS}")
