// Emulates cp.async with a queue of pending copies per thread. This file is built without
// sanitizers for speed, but AddressSanitizer still checks its calls of memcpy.
#include <string.h>

#include "emulator/block.h"

enum { MAX_THREADS = 1024, MAX_COPIES = 256 };

typedef struct {
    signed char bytes[16];
    void *to;
    int size;
    unsigned group;
} Copy;

typedef struct {
    unsigned started, landed, groups;
} Queue;

static Queue queues[MAX_THREADS];
static Copy rings[MAX_COPIES][MAX_THREADS];

static const Copy POISON = {{-1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1}};

static void fill(void *to, const Copy *copy, int size) {
    if (size == sizeof copy->bytes)
        memcpy(to, copy->bytes, sizeof copy->bytes);
    else
        memcpy(to, copy->bytes, (size_t)size);
}

void emulator_copy_start(void *to, const void *from, int size, int bytes) {
    Queue *q = &queues[threadIdx.x];
    RULE(((uintptr_t)to | (uintptr_t)from) % (unsigned)size == 0, "cp.async is misaligned");
    RULE(bytes >= 0 && bytes <= size, "cp.async reads %d bytes of %d", bytes, size);
    RULE(emulator_in_shared(to, (size_t)size) &&
             (from ? emulator_on_device(from, (size_t)bytes) : !bytes),
         "cp.async must go from global to shared memory");
    RULE(q->started - q->landed < MAX_COPIES, "a thread has too many copies in flight");
    Copy *copy = &rings[q->started++ % MAX_COPIES][threadIdx.x];
    *copy = (Copy){.to = to, .size = size, .group = q->groups};
    if (bytes)
        memcpy(copy->bytes, from, (size_t)bytes);
    fill(to, &POISON, size);
}

void emulator_copy_commit(void) {
    queues[threadIdx.x].groups++;
}

void emulator_copy_wait(int pending_groups) {
    Queue *q = &queues[threadIdx.x];
    for (; q->landed != q->started; q->landed++) {
        const Copy *copy = &rings[q->landed % MAX_COPIES][threadIdx.x];
        if (q->groups - copy->group <= (unsigned)pending_groups)
            return;
        fill(copy->to, copy, copy->size);
    }
    q->started = q->landed = 0;
}
