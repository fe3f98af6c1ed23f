#include "train/history.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/util.h"

bool history_read(const char *run_folder, StepVisitor visit, void *context, Error *error) {
    char *path = string_format("%s/metrics.jsonl", run_folder), *text = NULL;
    FILE *stream = fopen(path, "re");
    bool ok = stream || fail_input(error, "cannot read %s: %s", path, strerror(errno));
    size_t capacity = 0, number = 1;
    for (ssize_t length; ok && (length = getline(&text, &capacity, stream)) > 0; number++) {
        json_t *line = json_loads(text, 0, NULL);
        if (json_is_integer(json_object_get(line, "step")))
            ok = visit(context, line, error);
        else if (text[length - 1] == '\n' && text[strspn(text, " \t\r\n")])
            ok = fail_input(error, "%s:%zu: this is not a step's metrics", path, number);
        json_decref(line);
    }
    if (stream)
        fclose(stream);
    free(text);
    free(path);
    return ok;
}
