# Finds or fetches ONNXRUNTIME_INCLUDE_DIR. Sets OPGRAFT_ORT_HEADERS_VERSION if there is one.
if(NOT OPGRAFT_ORT)
  return()
endif()
include(${CMAKE_CURRENT_LIST_DIR}/FetchHeaders.cmake)

# No wheel has the headers. These are the oldest supported, so the library loads in every later ORT.
set(package "onnxruntime-cpp ==1.20.1 *cpu")
set(prefix "${CMAKE_BINARY_DIR}/onnxruntime-headers")
set(suffixes onnxruntime onnxruntime/core/session)

if(NOT "$ENV{ONNXRUNTIME_INCLUDE_DIR}" STREQUAL "")
  set(ONNXRUNTIME_INCLUDE_DIR "$ENV{ONNXRUNTIME_INCLUDE_DIR}")
endif()
macro(opgraft_find_ort_headers)
  find_path(ONNXRUNTIME_INCLUDE_DIR onnxruntime_cxx_api.h HINTS ${prefix}/include
            PATH_SUFFIXES ${suffixes} NO_CACHE)
endmacro()
opgraft_find_ort_headers()
if(NOT ONNXRUNTIME_INCLUDE_DIR)
  opgraft_fetch_headers(${package} ${prefix})
  opgraft_find_ort_headers()
endif()

if(NOT ONNXRUNTIME_INCLUDE_DIR)
  opgraft_skip(OPGRAFT_ORT "the ONNX Runtime headers could not be found or fetched. Set \
ONNXRUNTIME_INCLUDE_DIR to the folder that holds onnxruntime_cxx_api.h, version 1.20 or newer.")
  return()
elseif(NOT EXISTS "${ONNXRUNTIME_INCLUDE_DIR}/onnxruntime_cxx_api.h")
  message(FATAL_ERROR
          "ONNXRUNTIME_INCLUDE_DIR is ${ONNXRUNTIME_INCLUDE_DIR}, which has no onnxruntime_cxx_api.h.")
endif()

file(READ "${ONNXRUNTIME_INCLUDE_DIR}/onnxruntime_c_api.h" header)
string(REGEX MATCH "#define ORT_API_VERSION ([0-9]+)" _ "${header}")
set(OPGRAFT_ORT_HEADERS_VERSION "1.${CMAKE_MATCH_1}")
