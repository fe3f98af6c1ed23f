#include "base/util.h"
#include "engine/backend/backend.h"
#include "engine/backend/poison.h"

// Under AddressSanitizer each part is followed by a gap that may not be touched.
#ifdef WITH_ASAN
enum { GAP = MEMORY_ALIGNMENT };
#else
enum { GAP = 0 };
#endif

void *workspace_take(Workspace *workspace, int64_t bytes) {
    char *part = workspace->base ? workspace->base + workspace->used : NULL;
    const int64_t padded = bytes ? round_up(bytes, MEMORY_ALIGNMENT) + GAP : 0;
    workspace->used += padded;
    if (part) {
        ASAN_POISON_MEMORY_REGION(part + bytes, (size_t)(padded - bytes));
        ASAN_UNPOISON_MEMORY_REGION(part, (size_t)bytes);
    }
    return part;
}
