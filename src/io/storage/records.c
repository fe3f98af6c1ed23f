#include "io/storage/records.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

bool log_truncate(const LogFormat *format, const char *path, int64_t last_step, Error *error) {
    FILE *stream = fopen(path, "r+e");
    if (!stream)
        return errno == ENOENT || fail_input(error, "cannot write %s: %s", path, strerror(errno));
    Record record = {0};
    int64_t read = 0, kept = 0;
    while (last_step && format->read(stream, &record) && record.step <= last_step) {
        read += (int64_t)record.bytes.size;
        if (record.step)
            kept = read;
    }
    const bool ok = (!ferror(stream) && ftruncate(fileno(stream), kept) == 0) ||
                    fail_input(error, "cannot write %s: %s", path, strerror(errno));
    bytes_free(&record.bytes);
    fclose(stream);
    return ok;
}
