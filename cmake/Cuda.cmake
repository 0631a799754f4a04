# Enables CUDA if it can. Sets OPGRAFT_CUDA_VERSION and OPGRAFT_CUDA_ARCHITECTURES, or leaves them empty.
if(NOT OPGRAFT_CUDA)
  return()
endif()

# A failed search is cached, which would hide an nvcc that was installed since.
if(NOT CMAKE_CUDA_COMPILER)
  unset(CMAKE_CUDA_COMPILER CACHE)
endif()
include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  opgraft_skip(OPGRAFT_CUDA "no working nvcc was found. Put it on PATH or set CUDACXX. With \
OPGRAFT_CUDA=ON in the environment, pip fetches one, whose code needs driver 580 or newer.")
  return()
endif()

execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE nvcc_banner)
string(REGEX MATCH "release ([0-9]+\\.[0-9]+)" _ "${nvcc_banner}")
set(nvcc_release "${CMAKE_MATCH_1}")
if(nvcc_release VERSION_LESS 12.0)
  opgraft_skip(OPGRAFT_CUDA "nvcc is release ${nvcc_release}. Install CUDA 12 or newer.")
  return()
endif()

# The PTX is for the oldest target, so that the driver can compile it for any GPU not listed.
if(NOT CMAKE_CUDA_ARCHITECTURES AND "$ENV{CUDAARCHS}" STREQUAL "")
  set(CMAKE_CUDA_ARCHITECTURES 75 80-real 86-real 89-real 90-real)
  if(nvcc_release VERSION_GREATER_EQUAL 12.8)
    list(APPEND CMAKE_CUDA_ARCHITECTURES 100-real 120-real)
  endif()
endif()

set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
# Static, so that the libraries load on a machine with no CUDA at all.
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)
# PyPI's packages lack the link libcudart.so, without which CMake does not accept a toolkit.
find_library(CUDA_CUDART NAMES cudart libcudart.so.13 NO_DEFAULT_PATH
             PATHS ${CMAKE_CUDA_HOST_IMPLICIT_LINK_DIRECTORIES} ENV LIBRARY_PATH)
find_package(CUDAToolkit REQUIRED)

set(OPGRAFT_CUDA_VERSION ${CMAKE_CUDA_COMPILER_VERSION})
string(REPLACE "-real" "" OPGRAFT_CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}")
string(REPLACE ";" "," OPGRAFT_CUDA_ARCHITECTURES "${OPGRAFT_CUDA_ARCHITECTURES}")
