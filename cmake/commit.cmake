# Writes OUTPUT, a C file that defines build_version() and build_commit(). The commit is COMMIT if
# that is given, and otherwise ROOT's HEAD. An unchanged file is not rewritten, to avoid relinking.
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
