# Which GPUs to build for. Lists are in CMake's spelling: 80-real is machine code, 80-virtual PTX, and 80 both.

set(MYOP_MIN_ARCHITECTURE 75)

# Turns torch's spelling, such as "8.0 9.0+PTX" or "Ampere", into CMake's.
function(myop_parse_torch_arch_list text out_architectures)
  foreach(name_and_numbers
          "Kepler+Tesla=3.7" "Kepler=3.5+PTX" "Maxwell+Tegra=5.3" "Maxwell=5.0 5.2+PTX" "Pascal=6.0 6.1+PTX"
          "Volta+Tegra=7.2" "Volta=7.0+PTX" "Turing=7.5+PTX" "Ampere+Tegra=8.7" "Ampere=8.0 8.6+PTX" "Ada=8.9+PTX"
          "Hopper=9.0+PTX" "Blackwell+Tegra=11.0" "Blackwell=10.0 10.3 12.0 12.1+PTX")
    string(REGEX MATCH "^(.*)=(.*)$" _ "${name_and_numbers}")
    string(REPLACE "${CMAKE_MATCH_1}" "${CMAKE_MATCH_2}" text "${text}")
  endforeach()
  string(REGEX MATCHALL "[^ ;,\n]+" entries "${text}")
  set(architectures)
  foreach(entry IN LISTS entries)
    if(NOT entry MATCHES "^([0-9]+)\\.([0-9][af]?)(\\+PTX)?$")
      message(FATAL_ERROR "myop: TORCH_CUDA_ARCH_LIST takes 'native', or numbers and names such as "
                          "'Ampere 9.0+PTX'. It has '${entry}'.")
    elseif(CMAKE_MATCH_3)
      list(APPEND architectures "${CMAKE_MATCH_1}${CMAKE_MATCH_2}")
    else()
      list(APPEND architectures "${CMAKE_MATCH_1}${CMAKE_MATCH_2}-real")
    endif()
  endforeach()
  set(${out_architectures} "${architectures}" PARENT_SCOPE)
endfunction()

# The GPUs of this machine, if any.
function(myop_visible_architectures out_architectures)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE visible ERROR_QUIET)
  string(REGEX MATCHALL "(^|\n)[0-9]+\\.[0-9]" visible "${visible}")
  string(REGEX REPLACE "[.\n]" "" visible "${visible}")
  set(${out_architectures} "${visible}" PARENT_SCOPE)
endfunction()

# Machine code runs only within its major version, and PTX on every later GPU. So the PTX is no newer than 10.0,
# or nothing would run on 11.0. That one is found only beside Arm processors, and gets machine code there.
function(myop_default_architectures known out_architectures)
  if(NOT 100 IN_LIST known)
    set(architectures 75-real 80-real 90)
  elseif(110 IN_LIST known AND CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64")
    set(architectures 75-real 80-real 90-real 100 110-real 120-real)
  else()
    set(architectures 75-real 80-real 90-real 100 120-real)
  endif()
  set(${out_architectures} "${architectures}" PARENT_SCOPE)
endfunction()

# Leaves out what is too old for myop, and gives what is too new for nvcc the latest PTX that runs on it.
function(myop_buildable_architectures wanted known out_architectures)
  list(SORT known COMPARE NATURAL)
  set(architectures)
  foreach(entry IN LISTS wanted)
    string(REGEX MATCH "^[0-9]+" number "${entry}")
    if(NOT number OR (number IN_LIST known AND number GREATER_EQUAL MYOP_MIN_ARCHITECTURE))
      list(APPEND architectures "${entry}")  # CMake's own "all" or "native" has no number
    elseif(number LESS MYOP_MIN_ARCHITECTURE)
      message(WARNING "myop: sm_${number} is left out, because the kernels need sm_${MYOP_MIN_ARCHITECTURE} or later.")
    else()
      foreach(candidate IN LISTS known)
        if(candidate LESS number)
          set(fallback ${candidate})
        endif()
      endforeach()
      message(WARNING "myop: this nvcc does not know sm_${number}, which will run the PTX of sm_${fallback}.")
      list(APPEND architectures ${fallback}-virtual)
    endif()
  endforeach()
  list(REMOVE_DUPLICATES architectures)
  set(${out_architectures} "${architectures}" PARENT_SCOPE)
endfunction()

# `requested` is CMAKE_CUDA_ARCHITECTURES, and `known` the numbers that nvcc has.
function(myop_choose_architectures requested known out_architectures)
  string(STRIP "$ENV{TORCH_CUDA_ARCH_LIST}" torch_list)
  if(NOT requested AND torch_list AND NOT torch_list STREQUAL "native")
    myop_parse_torch_arch_list("${torch_list}" requested)
  elseif(NOT requested)
    myop_visible_architectures(requested)
  endif()
  myop_buildable_architectures("${requested}" "${known}" architectures)
  if(NOT architectures)
    myop_default_architectures("${known}" architectures)
  endif()
  set(${out_architectures} "${architectures}" PARENT_SCOPE)
endfunction()
