# pip builds the Python extension from this. Run directly, it builds tests/native/compare.cpp.
cmake_minimum_required(VERSION 3.20)
project(treadle LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
option(TREADLE_WERROR "Treat warnings as errors" OFF)
option(TREADLE_EMULATE "For tests: run the AVX-512 and AMX kernels on AVX2" OFF)
option(TREADLE_SANITIZE "For tests: AddressSanitizer and UBSan, on kernels up to AVX2" OFF)

find_package(Threads REQUIRED)

# Left to itself, the compiler fuses multiplies and adds differently in a loop's body and its tail.
add_library(options INTERFACE)
target_include_directories(options INTERFACE csrc)
target_compile_options(options INTERFACE -ffp-contract=off -fno-math-errno -Wall -Wextra
                       $<$<BOOL:${TREADLE_WERROR}>:-Werror>)
if(TREADLE_SANITIZE)
  target_compile_options(options INTERFACE -O0 -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_link_options(options INTERFACE -fsanitize=address,undefined)
  target_compile_definitions(options INTERFACE TREADLE_NO_AVX512)  # each set takes long to build
endif()

if(SKBUILD)
  set(PRODUCT _kernels)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_kernels NB_SUPPRESS_WARNINGS csrc/bindings.cpp)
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

function(add_kernels name header)
  if(TREADLE_EMULATE AND ARGN MATCHES "avx512")
    list(FILTER ARGN EXCLUDE REGEX "^-m(avx512|amx)")
    list(APPEND ARGN -isystem ${CMAKE_SOURCE_DIR}/tests/native/emulation -Wno-psabi)
  endif()
  add_library(${name} OBJECT csrc/kernels/kernels.cpp)
  target_compile_definitions(${name} PRIVATE TREADLE_ISA=${name}
                             TREADLE_SIMD_HEADER="simd/${header}.h")
  target_compile_options(${name} PRIVATE ${ARGN})
  target_link_libraries(${name} PRIVATE options)
  target_link_libraries(${PRODUCT} PRIVATE ${name})
endfunction()

# Keep these in rising order. The linker keeps the first copy of an inline function that several
# of them use, and that copy must run on the oldest CPU.
add_kernels(portable portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(AVX2 -mavx2 -mfma -mf16c)
  set(AVX512 ${AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  set(VNNI ${AVX512} -mavx512vnni -DTREADLE_VNNI)
  add_kernels(avx2 avx2 ${AVX2})
  if(NOT TREADLE_SANITIZE)
    add_kernels(avx512 avx512 ${AVX512})
    add_kernels(avx512_vnni avx512 ${VNNI})
    add_kernels(amx amx ${VNNI} -mamx-tile -mamx-int8 -mamx-bf16 -DTREADLE_AMX)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernels(neon neon)
  add_kernels(neon_dotprod neon -march=armv8.2-a+dotprod -DTREADLE_DOTPROD)
  add_kernels(neon_i8mm neon -march=armv8.2-a+dotprod+i8mm -DTREADLE_DOTPROD -DTREADLE_I8MM)
else()
  message(FATAL_ERROR "Treadle runs on x86-64 and Arm64, not on ${CMAKE_SYSTEM_PROCESSOR}")
endif()
