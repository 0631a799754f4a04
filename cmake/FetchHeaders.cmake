# Unpacks one package of conda-forge, or of the mirror in OPGRAFT_CONDA_CHANNEL, into `prefix`.
# A failure is left for the caller to find.
include_guard()

function(opgraft_fetch_headers package prefix)
  set(channel "$ENV{OPGRAFT_CONDA_CHANNEL}")
  if(NOT channel)
    set(channel conda-forge)
  endif()
  message(STATUS "opgraft: fetching ${package} from ${channel}")
  find_package(Python 3.9 QUIET COMPONENTS Interpreter)
  find_program(conda NAMES micromamba mamba conda NO_CACHE)
  if(Python_FOUND AND (SKBUILD OR NOT conda))
    execute_process(COMMAND ${Python_EXECUTABLE} ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/fetch_headers.py
                            ${package} ${prefix} ${channel} TIMEOUT 600)
  elseif(conda)
    execute_process(COMMAND ${conda} create --yes --quiet --no-deps --prefix ${prefix}
                            --override-channels --channel ${channel} ${package} TIMEOUT 600)
  endif()
endfunction()
