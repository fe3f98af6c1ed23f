#include "run/checkpoint/shards.h"

#include <stdlib.h>

const SafetensorsReader *shards_open(Shards *shards, const char *name, Error *error) {
    if (shards->name && strcmp(shards->name, name) == 0)
        return &shards->reader;
    if (strchr(name, '/')) {
        error_set(error, ERROR_INPUT, "the shard '%s' is not a file in %s", name, shards->folder);
        return NULL;
    }
    safetensors_close(&shards->reader);
    free(shards->name);
    char *path = string_format("%s/%s", shards->folder, name);
    shards->name = safetensors_open(&shards->reader, path, error) ? string_copy(name) : NULL;
    free(path);
    return shards->name ? &shards->reader : NULL;
}

void shards_close(Shards *shards) {
    safetensors_close(&shards->reader);
    free(shards->name);
    free(shards->folder);
    *shards = (Shards){0};
}
