# The CPU kernels, as one library per instruction set. They are loaded with ctypes, so they need no Python headers.
# Separate libraries keep the linker from lending one set's copy of an inline function to another.
cmake_minimum_required(VERSION 3.20)
project(ds4serve LANGUAGES CXX)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(SANITIZERS "" CACHE STRING "For -fsanitize=, such as address,undefined or thread")
find_package(Threads REQUIRED)
file(GLOB sources CONFIGURE_DEPENDS ds4serve/devices/cpu/native/*.cpp)

function(add_kernels name)
  add_library(${name} MODULE ${sources})
  set_target_properties(${name} PROPERTIES SUFFIX .so CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
  target_compile_features(${name} PRIVATE cxx_std_20)
  # A multiply and an add are fused only where the source says so, or a row's bits would depend on its tile.
  target_compile_options(${name} PRIVATE -Wall -Wextra -ffp-contract=off -fno-math-errno -fno-strict-aliasing ${ARGN})
  target_include_directories(${name} PRIVATE ds4serve/devices)
  target_link_libraries(${name} PRIVATE Threads::Threads)
  if(SANITIZERS)
    target_compile_options(${name} PRIVATE -fsanitize=${SANITIZERS} -fno-sanitize-recover=all -O1 -g1)
    target_link_options(${name} PRIVATE -fsanitize=${SANITIZERS})
  endif()
  install(TARGETS ${name} LIBRARY DESTINATION ds4serve/devices/cpu)
endfunction()

add_kernels(kernels)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernels(kernels_avx2 -mavx2 -mfma -mf16c -DSIMD_AVX2)
endif()
