#include <sys/mman.h>

#include "base/host.h"
#include "engine/backend/backend.h"

static void *reserve(int64_t bytes) {
    void *memory =
        mmap(NULL, (size_t)bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED)
        return NULL;
    madvise(memory, (size_t)bytes, MADV_HUGEPAGE); // gathered rows miss the TLB without them
    return memory;
}

static void release(void *memory, int64_t bytes) {
    munmap(memory, (size_t)bytes);
}

static void copy(const Backend *backend, void *to, const void *from, int64_t bytes) {
    memcpy(to, from, (size_t)bytes);
}

const MemoryTable HOST_MEMORY = {
    .available = host_available_memory,
    .reserve = reserve,
    .release = release,
    .upload = copy,
    .download = copy,
};
