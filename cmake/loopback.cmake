# Builds the library that Moxie preloads into mpirun, to bind mpirun's sockets to the loopback address.
# engine/comm/mpi/transport.c embeds the library, so it need not be installed. It is built without
# sanitizers, because mpirun does not link their runtime.
add_library(loopback MODULE src/engine/comm/mpi/loopback.c)
set_target_properties(loopback PROPERTIES COMPILE_OPTIONS "-Wall;-Wextra;${SOURCE_WARNINGS};-g0"
                                          LINK_OPTIONS "")
set(LOOPBACK_FILE ${PROJECT_BINARY_DIR}/libloopback.so)
add_dependencies(with_mpi loopback)
target_compile_definitions(with_mpi PRIVATE LOOPBACK_LIBRARY_FILE="${LOOPBACK_FILE}")
set_source_files_properties(src/engine/comm/mpi/transport.c PROPERTIES OBJECT_DEPENDS ${LOOPBACK_FILE})
