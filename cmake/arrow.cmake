# Builds lib/moxie/arrow_reader.so, which Moxie loads to read Parquet and Arrow files, and puts Apache
# Arrow's libraries beside it. Without those libraries, Moxie builds and reads every other format.
set(MOXIE_ARROW ${PROJECT_SOURCE_DIR}/build/arrow CACHE PATH
    "A folder with Arrow's libraries and include/, as scripts/fetch-arrow.sh makes it")
file(GLOB ARROW_LIBRARIES CONFIGURE_DEPENDS ${MOXIE_ARROW}/libarrow.so.* ${MOXIE_ARROW}/libparquet.so.*)
if(NOT ARROW_LIBRARIES OR CMAKE_CROSSCOMPILING)
  message(STATUS "Without Apache Arrow: this build does not read Parquet")
  return()
endif()

enable_language(CXX)
include(CheckCXXSourceCompiles)
set(CMAKE_REQUIRED_FLAGS -std=c++20)
set(CMAKE_REQUIRED_LIBRARIES ${ARROW_LIBRARIES})
check_cxx_source_compiles("#include <charconv>
int main() { char text[8]; std::to_chars(text, text + 8, 0.5); }" CAN_USE_ARROW)
unset(CMAKE_REQUIRED_FLAGS)
unset(CMAKE_REQUIRED_LIBRARIES)
if(NOT CAN_USE_ARROW)
  message(WARNING "Apache Arrow needs glibc and GCC 11's C++ library: this build does not read Parquet")
  return()
endif()

set(ARROW_READER_FOLDER ${PROJECT_BINARY_DIR}/lib/moxie)
file(COPY ${ARROW_LIBRARIES} DESTINATION ${ARROW_READER_FOLDER})
add_library(arrow_reader MODULE src/io/data/arrow/reader.cc)
target_include_directories(arrow_reader SYSTEM PRIVATE ${MOXIE_ARROW}/include)
target_link_libraries(arrow_reader PRIVATE ${ARROW_LIBRARIES})
# The module gets none of the project's flags: Arrow's headers take minutes under the sanitizers.
set_target_properties(
  arrow_reader
  PROPERTIES PREFIX "" CXX_STANDARD 20 CXX_VISIBILITY_PRESET hidden
             COMPILE_OPTIONS "-O1;-Wall;-Wextra;$<$<BOOL:${MOXIE_WERROR}>:-Werror>" LINK_OPTIONS ""
             LIBRARY_OUTPUT_DIRECTORY ${ARROW_READER_FOLDER}
             BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH $ORIGIN)
add_dependencies(commands arrow_reader) # so every program that is built can read Parquet

install(TARGETS arrow_reader DESTINATION lib/moxie)
install(FILES ${ARROW_LIBRARIES} DESTINATION lib/moxie)
install(DIRECTORY ${MOXIE_ARROW}/licenses/ DESTINATION ${CMAKE_INSTALL_DOCDIR}/apache-arrow OPTIONAL)
