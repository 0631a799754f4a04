# Settings, sources and static libraries that the product and the native tests share.
option(OPGRAFT_WERROR "Treat warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
find_package(Threads REQUIRED)

cmake_path(SET OPGRAFT_PLUGINS NORMALIZE "${CMAKE_CURRENT_LIST_DIR}/../plugins")
foreach(part IN ITEMS "CORE;core/*.cpp" "CPU;cpu/*.cpp" "OPERATOR;operators/*.cpp"
                      "CUDA;operators/*.cu" "ORT;onnxruntime/*.cpp" "TENSORRT;tensorrt/*.cpp")
  list(POP_FRONT part name)
  file(GLOB_RECURSE OPGRAFT_${name}_SOURCES CONFIGURE_DEPENDS "${OPGRAFT_PLUGINS}/${part}")
endforeach()
# These are compiled once per instruction set.
set(OPGRAFT_SIMD_SOURCES ${OPGRAFT_OPERATOR_SOURCES})
list(FILTER OPGRAFT_SIMD_SOURCES INCLUDE REGEX "/simd\\.cpp$")
list(REMOVE_ITEM OPGRAFT_OPERATOR_SOURCES ${OPGRAFT_SIMD_SOURCES})
list(FILTER OPGRAFT_TENSORRT_SOURCES EXCLUDE REGEX "/entry_[a-z]+\\.cpp$")

# Reports a part that cannot be built: as an error if it was made mandatory.
function(opgraft_skip option reason)
  if(${option} STREQUAL "AUTO")
    message(STATUS "opgraft: skipping ${option}: ${reason}")
  else()
    message(FATAL_ERROR "${option} is ${${option}}, but ${reason}")
  endif()
endfunction()

function(opgraft_add_cpu_level level vector_bytes)
  add_library(opgraft_${level} OBJECT ${OPGRAFT_SIMD_SOURCES})
  target_link_libraries(opgraft_${level} PRIVATE opgraft_core)
  target_compile_options(opgraft_${level} PRIVATE -fno-math-errno ${ARGN})
  target_compile_definitions(opgraft_${level} PRIVATE OPGRAFT_LEVEL=${level}
                             OPGRAFT_VECTOR_BYTES=${vector_bytes})
  target_sources(opgraft_cpu PRIVATE $<TARGET_OBJECTS:opgraft_${level}>)
endfunction()

function(opgraft_add_core_and_cpu)
  add_library(opgraft_core STATIC ${OPGRAFT_CORE_SOURCES})
  target_include_directories(opgraft_core PUBLIC ${OPGRAFT_PLUGINS})
  # Everything of ours links the core, and so gets these warnings.
  target_compile_options(opgraft_core PUBLIC
    "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;$<$<BOOL:${OPGRAFT_WERROR}>:-Werror>>"
    "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Wall,-Wextra;$<$<BOOL:${OPGRAFT_WERROR}>:-Werror=all-warnings>>")

  add_library(opgraft_cpu STATIC ${OPGRAFT_CPU_SOURCES})
  target_link_libraries(opgraft_cpu PUBLIC opgraft_core Threads::Threads)
  opgraft_add_cpu_level(portable 16)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    set(avx2 -mavx2 -mfma -mf16c)
    opgraft_add_cpu_level(avx2 32 ${avx2})
    opgraft_add_cpu_level(avx512 64 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  endif()
endfunction()

# The descriptions, with the CPU kernels and, if it is given, this library of CUDA kernels.
function(opgraft_add_operators)
  add_library(opgraft_operators STATIC ${OPGRAFT_OPERATOR_SOURCES})
  target_link_libraries(opgraft_operators PUBLIC opgraft_cpu ${ARGN})
endfunction()

function(opgraft_add_plugins name headers)
  add_library(${name} STATIC ${OPGRAFT_TENSORRT_SOURCES})
  target_include_directories(${name} SYSTEM PUBLIC ${headers})
  target_link_libraries(${name} PUBLIC opgraft_operators ${CMAKE_DL_LIBS})
endfunction()
