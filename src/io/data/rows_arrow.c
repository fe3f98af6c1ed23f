// Reads Parquet and Arrow files through arrow_reader.so, which is loaded when it is first needed.
#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <stdlib.h>

#include "base/file.h"
#include "io/data/arrow/reader.h"
#include "io/data/rows.h"

static const ArrowReader *arrow;
static Error load_error;

// Returns the path of the file that holds this code: the program, or libmoxie.so.
static char *own_path(void) {
    Dl_info info;
    struct link_map *object = NULL;
    REQUIRE(dladdr1(&load_error, &info, (void **)&object, RTLD_DL_LINKMAP));
    return path_absolute(*object->l_name ? object->l_name : "/proc/self/exe");
}

static void load(void) {
    // The module's path relative to this program or libmoxie.so. The three cases are a build folder
    // or a copy of one, an installed bin/ or lib/, and an installed lib/x86_64-linux-gnu/.
    static const char *const PLACES[] = {
        "lib/moxie/arrow_reader.so", "../lib/moxie/arrow_reader.so", "../moxie/arrow_reader.so"};
    char *own = own_path();
    error_set(&load_error, ERROR_INPUT,
              "Parquet and Arrow files need Apache Arrow, and there is no %s beside %s; run `make` "
              "with a network connection, and keep build/lib with the program, or convert the file "
              "to JSON Lines",
              PLACES[0], own);
    bool found = false;
    for (size_t i = 0; !found && i < COUNT_OF(PLACES); i++) {
        char *path = path_beside(own, PLACES[i]);
        found = path_exists(path);
        void *module = found ? dlopen(path, RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE) : NULL;
        arrow = module ? dlsym(module, ARROW_READER_SYMBOL) : NULL;
        if (found && !arrow)
            error_set(&load_error, ERROR_RUN,
                      "cannot load the reader of Parquet and Arrow files (%s); run `make` again",
                      dlerror());
        free(path);
    }
    free(own);
}

static bool open_table(RowReader *reader, Error *error) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    if (!arrow) {
        *error = load_error;
        return fail_with_context(error, "%s", reader->path);
    }
    const int fd = file_open_input(reader->path, &reader->size, error);
    if (fd >= 0)
        reader->arrow = allocated(arrow->open(fd, reader->format == ROWS_PARQUET));
    return fd >= 0;
}

static void append_syntax(void *lines, const char *bytes, size_t size) {
    bytes_append(lines, bytes, size);
}

static void append_string(void *lines, const char *bytes, size_t size) {
    append_json_string(lines, bytes, size);
}

bool arrow_rows_append(RowReader *reader, Bytes *lines, size_t size, Error *error) {
    if (!reader->arrow && !open_table(reader, error))
        return false;
    const JsonSink sink = {lines, append_syntax, append_string};
    for (int64_t row = reader->row; lines->size < size && !reader->has_ended; row++) {
        const ArrowResult result = arrow->next_row(reader->arrow, &sink);
        if (result == ARROW_NO_MEMORY)
            memory_ran_out();
        if (result == ARROW_FAILED)
            return fail_input(error, "%s cannot be read from row %lld on: %s", reader->path,
                              (long long)row, arrow->problem(reader->arrow));
        reader->has_ended = result == ARROW_END;
        bytes_append(lines, "\n", !reader->has_ended);
    }
    reader->position = (int64_t)(arrow->share_read(reader->arrow) * (double)reader->size);
    return true;
}

void arrow_rows_close(ArrowTable *table) {
    if (table)
        arrow->close(table);
}
