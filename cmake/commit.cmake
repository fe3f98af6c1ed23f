# Writes OUTPUT, a C file that names VERSION and ROOT's commit, or COMMIT if that is given. An unchanged file is
# left alone, so that nothing is linked again.
if(NOT COMMIT AND EXISTS "${ROOT}/.git")
  execute_process(COMMAND git rev-parse HEAD WORKING_DIRECTORY "${ROOT}" OUTPUT_VARIABLE COMMIT
                  OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  execute_process(COMMAND git --no-optional-locks status --porcelain -- src presets recipes hardware
                          cmake CMakeLists.txt
                  WORKING_DIRECTORY "${ROOT}" OUTPUT_VARIABLE changes ERROR_QUIET)
  if(changes)
    string(APPEND COMMIT -dirty)
  endif()
endif()
if(NOT COMMIT MATCHES "^[0-9a-f]+(-dirty)?$")
  set(COMMIT unknown)
endif()
file(CONFIGURE OUTPUT "${OUTPUT}" CONTENT [[
#include "base/build.h"

const char *build_version(void) {
    return "@VERSION@";
}

const char *build_commit(void) {
    return "@COMMIT@";
}
]] @ONLY)
