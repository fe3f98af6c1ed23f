#include "backend/backend.h"
#include "base/util.h"

void *workspace_take(Workspace *workspace, int64_t bytes) {
    char *part = workspace->base ? workspace->base + workspace->used : NULL;
    workspace->used += round_up(bytes, MEMORY_ALIGNMENT);
    return part;
}
