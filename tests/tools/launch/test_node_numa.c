// Finding a GPU's cores, in made-up sysfs trees.
#include "tools/launch/node/numa.h"

#include <pthread.h>
#include <unistd.h>

#include "support/check.h"

static void put(const char *folder, const char *name, const char *text) {
    assert_ok(folder_create(folder, &error));
    write_text(text_of("%s/%s", folder, name), text_of("%s\n", text));
}

static void put_node(int node, const char *cores, const char *distances) {
    const char *folder = text_of("sys/devices/system/node/node%d", node);
    put(folder, "cpulist", cores);
    put(folder, "distance", distances);
}

static void put_gpu(const char *address, const char *node) {
    put(text_of("sys/bus/pci/devices/%s", address), "numa_node", node);
}

// Returns the node, its number of cores and its first core as text, or else the error.
static const char *place_of(const char *address, size_t first_allowed, size_t last_allowed) {
    cpu_set_t allowed;
    CPU_ZERO(&allowed);
    for (size_t core = first_allowed; core <= last_allowed; core++)
        CPU_SET(core, &allowed);
    NumaPlacement place;
    Error error;
    if (!numa_find(&place, "sys", address, &allowed, &error))
        return text_of("%s", error.message);
    size_t first = 0;
    while (!CPU_ISSET(first, &place.cores))
        first++;
    return text_of("%d: %d from %zu", place.node, CPU_COUNT(&place.cores), first);
}

static void a_gpu_gets_the_allowed_cores_of_its_socket(void **state) {
    put_node(0, "0-51,104-155", "10 21");
    put_node(1, "52-103,156-207", "21 10");
    put_gpu("0000:04:00.0", "0");
    put_gpu("0000:8b:00.0", "1");
    put_gpu("0000:8c:00.0", "-1");
    assert_string_equal(place_of("0000:04:00.0", 0, 207), "0: 104 from 0");
    assert_string_equal(place_of("0000:8b:00.0", 0, 207), "1: 104 from 52");
    assert_string_equal(place_of("0000:8b:00.0", 100, 157), "1: 6 from 100");
    assert_contains(place_of("0000:8b:00.0", 0, 51), "affinity excludes NUMA node 1");
    assert_contains(place_of("0000:8c:00.0", 0, 207), "does not say");
    assert_contains(place_of("0000:ff:00.0", 0, 207), "does not say");
}

static void a_node_without_cores_leads_to_the_nearest_with_some(void **state) {
    put("sys/devices/system/node", "online", "0,2,10,18");
    put_node(0, "0-71", "10 40 80 120");
    put_node(2, "72-143", "40 10 120 80");
    put_node(10, "", "80 120 10 11");
    put_node(18, "", "120 80 11 10");
    put_gpu("0008:01:00.0", "10");
    put_gpu("0018:01:00.0", "18");
    assert_string_equal(place_of("0008:01:00.0", 0, 143), "0: 72 from 0");
    assert_string_equal(place_of("0018:01:00.0", 0, 143), "2: 72 from 72");
}

static void *wait_for_lock(void *lock) {
    pthread_mutex_lock(lock);
    pthread_mutex_unlock(lock);
    return NULL;
}

static void remember(void *said, const char *message) {
    *(const char **)said = text_of("%s", message);
}

static void binding_moves_threads_that_already_run(void **state) {
    const int core = sched_getcpu();
    put_node(0, text_of("%d", core), "10");
    put_gpu("0000:04:00.0", "0");
    pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_t thread;
    pthread_mutex_lock(&lock);
    assert_int_equal(pthread_create(&thread, NULL, wait_for_lock, &lock), 0);
    const char *said = "";
    numa_bind("sys", "0000:05:00.0", &(Notes){remember, &said});
    assert_contains(said, "is not bound");
    numa_bind("sys", "0000:04:00.0", NULL);
    const pthread_t threads[] = {pthread_self(), thread};
    for (size_t i = 0; i < COUNT_OF(threads); i++) {
        cpu_set_t cores;
        assert_int_equal(pthread_getaffinity_np(threads[i], sizeof cores, &cores), 0);
        assert_true(CPU_COUNT(&cores) == 1 && CPU_ISSET((size_t)core, &cores));
    }
    pthread_mutex_unlock(&lock);
    pthread_join(thread, NULL);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(a_gpu_gets_the_allowed_cores_of_its_socket),
        TEST(a_node_without_cores_leads_to_the_nearest_with_some),
        TEST(binding_moves_threads_that_already_run),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
