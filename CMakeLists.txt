cmake_minimum_required(VERSION 3.24)

include(cmake/RequireCompiler.cmake)
project(opgraft LANGUAGES CXX)

# AUTO builds a part when what it needs is found. ON makes it mandatory.
set(OPGRAFT_ORT AUTO CACHE STRING "The ONNX Runtime library: AUTO, ON or OFF")
set(OPGRAFT_CUDA AUTO CACHE STRING "The CUDA kernels: AUTO, ON or OFF")
set(OPGRAFT_TENSORRT AUTO CACHE STRING "The TensorRT plugins: AUTO, ON or OFF")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

include(cmake/Targets.cmake)
include(cmake/Cuda.cmake)
include(cmake/OnnxRuntimeHeaders.cmake)
include(cmake/TensorRTHeaders.cmake)

if(SKBUILD)
  set(library_destination opgraft/lib)
else()
  include(GNUInstallDirs)
  set(library_destination ${CMAKE_INSTALL_LIBDIR})
endif()

function(opgraft_add_shipped_library name exports)
  add_library(${name} SHARED ${ARGN})
  # Runtimes keep pointers into these libraries, so they are never unloaded.
  target_link_options(${name} PRIVATE "LINKER:--version-script=${OPGRAFT_PLUGINS}/${exports}"
                      "LINKER:--no-undefined" "LINKER:-z,nodelete")
  install(TARGETS ${name} LIBRARY DESTINATION ${library_destination})
endfunction()

opgraft_add_core_and_cpu()

if(OPGRAFT_CUDA_VERSION)
  add_library(opgraft_cuda STATIC ${OPGRAFT_CUDA_SOURCES})
  target_link_libraries(opgraft_cuda PUBLIC opgraft_core CUDA::cudart_static)
  target_compile_definitions(opgraft_cuda PUBLIC OPGRAFT_WITH_CUDA)
  opgraft_add_operators(opgraft_cuda)
else()
  opgraft_add_operators()
endif()

if(OPGRAFT_ORT_HEADERS_VERSION)
  opgraft_add_shipped_library(opgraft_ort onnxruntime/exports.map ${OPGRAFT_ORT_SOURCES})
  target_include_directories(opgraft_ort SYSTEM PRIVATE ${ONNXRUNTIME_INCLUDE_DIR})
  target_link_libraries(opgraft_ort PRIVATE opgraft_operators)
  if(SKBUILD)
    # Users need these for operators of their own, and no other wheel has them.
    file(GLOB headers ${ONNXRUNTIME_INCLUDE_DIR}/onnxruntime_*.h)
    install(FILES ${headers} DESTINATION opgraft/include)
    install(FILES cmake/OnnxRuntimeHeaders.LICENSE DESTINATION opgraft/include RENAME LICENSE)
  endif()
endif()

foreach(version headers IN ZIP_LISTS OPGRAFT_TENSORRT_VERSIONS OPGRAFT_TENSORRT_FOLDERS)
  string(REGEX MATCH "^[0-9]+" major ${version})
  opgraft_add_plugins(opgraft_plugins${major} ${headers})
  # Each holds all of the code, so that either can be copied or embedded in an engine alone.
  opgraft_add_shipped_library(opgraft_trt${major} tensorrt/exports_loadable.map
                              plugins/tensorrt/entry_loadable.cpp)
  opgraft_add_shipped_library(opgraft_trt${major}_autoload tensorrt/exports_autoload.map
                              plugins/tensorrt/entry_autoload.cpp)
  target_link_libraries(opgraft_trt${major} PRIVATE opgraft_plugins${major})
  target_link_libraries(opgraft_trt${major}_autoload PRIVATE opgraft_plugins${major})
endforeach()

if(SKBUILD)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_native NB_SUPPRESS_WARNINGS plugins/bindings/module.cpp
                      plugins/bindings/memory.cpp)
  target_link_libraries(_native PRIVATE opgraft_operators)
  # torch has a CUDA runtime of its own, and the two must not mix.
  target_link_options(_native PRIVATE "LINKER:--exclude-libs,ALL")
  foreach(fact CUDA_VERSION CUDA_ARCHITECTURES ORT_HEADERS_VERSION TENSORRT_HEADERS_VERSION)
    target_compile_definitions(_native PRIVATE OPGRAFT_${fact}="${OPGRAFT_${fact}}")
  endforeach()
  install(TARGETS _native LIBRARY DESTINATION opgraft)
endif()
