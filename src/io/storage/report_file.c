#include "io/storage/report_file.h"

#include <stdio.h>
#include <string.h>

#include "base/text.h"

enum { START_BYTES = 160, BYTE_ORDER_MARK_BYTES = 3 };

bool file_is_report(const char *path) {
    char start[START_BYTES + 1] = "";
    FILE *stream = fopen(path, "re");
    const char *tag = stream && fread(start, 1, START_BYTES, stream) ? strchr(start, '<') : NULL;
    if (stream)
        fclose(stream);
    return tag && tag - start <= BYTE_ORDER_MARK_BYTES && starts_with(tag, "<!DOCTYPE html>") &&
           strstr(tag, REPORT_GENERATOR);
}
