# Finds the torch to build against: MYOP_TORCH_ROOT, or else the one in the user's Python environment.

function(myop_locate_torch out_root)
  if(MYOP_TORCH_ROOT)
    set(${out_root} "${MYOP_TORCH_ROOT}" PARENT_SCOPE)
    return()
  endif()

  if(NOT Python_EXECUTABLE AND NOT DEFINED ENV{VIRTUAL_ENV} AND NOT DEFINED ENV{CONDA_PREFIX}
     AND EXISTS "${PROJECT_SOURCE_DIR}/.venv/bin/python")
    set(Python_EXECUTABLE "${PROJECT_SOURCE_DIR}/.venv/bin/python")
  endif()
  find_package(Python REQUIRED COMPONENTS Interpreter)

  set(query "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])")
  # pip isolates a build through environment variables. -E ignores them, and so sees the user's torch.
  foreach(isolation_flag "" -E)
    execute_process(COMMAND "${Python_EXECUTABLE}" ${isolation_flag} -c "${query}"
                    OUTPUT_VARIABLE root OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE failed ERROR_QUIET)
    if(NOT failed)
      file(TO_CMAKE_PATH "${root}" root)
      set(${out_root} "${root}" PARENT_SCOPE)
      return()
    endif()
  endforeach()

  message(FATAL_ERROR
      "myop must be built against the torch that will load it, and ${Python_EXECUTABLE} has none. Run\n"
      "  pip install torch scikit-build-core cmake ninja\n"
      "  pip install --no-build-isolation <myop's folder or git URL>\n"
      "or, to build against libtorch, pass -DMYOP_TORCH_ROOT=<its folder> to CMake.")
endfunction()
