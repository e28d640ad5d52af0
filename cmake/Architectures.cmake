# Sets THOR_TRT_ARCHS, such as "90a;110a": from the option, the environment, or this machine's GPUs.
if(NOT DEFINED THOR_TRT_ARCHS AND DEFINED ENV{THOR_TRT_ARCHS})
  set(THOR_TRT_ARCHS "$ENV{THOR_TRT_ARCHS}")
endif()

if(NOT DEFINED THOR_TRT_ARCHS AND NOT THOR_TRT_FAKE_GPU)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
    OUTPUT_VARIABLE capabilities RESULT_VARIABLE status ERROR_QUIET)
  if(status EQUAL 0)
    string(REGEX MATCHALL "[0-9]+\\.[0-9]" THOR_TRT_ARCHS "${capabilities}")
    list(TRANSFORM THOR_TRT_ARCHS REPLACE "\\." "")
    list(TRANSFORM THOR_TRT_ARCHS APPEND a REGEX "^(9.|1..)$")
    list(REMOVE_DUPLICATES THOR_TRT_ARCHS)
  endif()
  if(NOT THOR_TRT_ARCHS AND EXISTS /etc/nv_tegra_release)
    message(FATAL_ERROR "nvidia-smi did not name this Jetson's GPU. On Thor, set THOR_TRT_ARCHS=110a.")
  endif()
endif()

foreach(arch IN LISTS THOR_TRT_ARCHS)
  if(NOT arch MATCHES "^(8[0-9]|(9[0-9]|1[0-9][0-9])a)$")
    message(FATAL_ERROR "There are no kernels for '${arch}'. Set THOR_TRT_ARCHS to a list such as "
      "'90a;110a' (80 or later, with 'a' from 90 on), or to '' to build none.")
  endif()
endforeach()
