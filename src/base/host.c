#include "base/host.h"

#include <fcntl.h>
#include <math.h>
#include <omp.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/util.h"

// Returns the rest of the line after the first occurrence of `label` in the file, or NULL.
static char *line_after(const char *path, const char *label) {
    FILE *file = fopen(path, "re");
    char line[4096], *rest = NULL;
    while (file && !rest && fgets(line, sizeof line, file)) {
        line[strcspn(line, "\n")] = '\0';
        const char *found = strstr(line, label);
        if (found)
            rest = string_copy(found + strlen(label));
    }
    if (file)
        fclose(file);
    return rest;
}

// Reads the number that follows `label` in a cgroup, /proc or /sys file. Returns infinity, meaning
// no limit, if the value is "max" or -1 or the file is missing.
static double read_limit(const char *folder, const char *name, const char *label) {
    char *path = string_format("%s/%s", folder, name), *text = line_after(path, label);
    const double limit = text ? strtod(text, NULL) : 0;
    free(text);
    free(path);
    return limit > 0 ? limit : INFINITY;
}

static double memory_limit(const char *group) {
    return fmin(read_limit(group, "memory.max", ""),
                read_limit(group, "memory.limit_in_bytes", ""));
}

// Returns the number of cores that a cgroup's CPU quota allows, which is the quota divided by its
// period. cgroup v2 stores "QUOTA PERIOD" in one file, and cgroup v1 has a file for each number.
static double core_limit(const char *group) {
    const double quota =
        fmin(read_limit(group, "cpu.max", ""), read_limit(group, "cpu.cfs_quota_us", ""));
    const double period =
        fmin(read_limit(group, "cpu.max", " "), read_limit(group, "cpu.cfs_period_us", ""));
    return isinf(period) ? INFINITY : quota / period;
}

// Returns the lowest value of `limit` over this process's cgroup and that cgroup's ancestors. The
// cgroup hierarchy is mounted at `mount`, and `label` identifies its line in /proc/self/cgroup.
static double hierarchy_limit(const char *mount, const char *label, double (*limit)(const char *)) {
    char *relative = line_after("/proc/self/cgroup", label);
    char *group = string_format("%s%s", mount, relative ? relative : "");
    double tightest = limit(group);
    for (char *slash; (slash = strrchr(group + strlen(mount), '/'));) {
        *slash = '\0';
        tightest = fmin(tightest, limit(group));
    }
    free(group);
    free(relative);
    return tightest;
}

HostName host_name(void) {
    HostName name = {0};
    gethostname(name.text, sizeof name.text - 1);
    for (char *c = name.text; *c; c++) { // the name goes into messages and JSON
        if (*c < ' ' || *c > '~')
            *c = '?';
    }
    return name;
}

uint64_t host_affinity(void) {
    cpu_set_t mask;
    return sched_getaffinity(0, sizeof mask, &mask) == 0 ? XXH3_64bits(&mask, sizeof mask) : 0;
}

int host_cores(void) {
    // With OMP_PROC_BIND, OpenMP has already narrowed this thread's affinity mask. Unlike
    // sched_getaffinity(), omp_get_num_procs() still counts the CPUs of the original mask.
    double cores = omp_get_num_procs();
    cores = fmin(cores, hierarchy_limit("/sys/fs/cgroup", "0::", core_limit));
    cores = fmin(cores, hierarchy_limit("/sys/fs/cgroup/cpu", ":cpu,cpuacct:", core_limit));
    return cores < 1 ? 1 : (int)cores;
}

int64_t host_cache_bytes(void) {
    static const char CPU[] = "/sys/devices/system/cpu/cpu0";
    const double kibibytes = read_limit(CPU, "cache/index2/size", "");
    char *path = string_format("%s/topology/thread_siblings_list", CPU),
         *siblings = line_after(path, "");
    const int sharers = siblings && strpbrk(siblings, ",-") ? 2 : 1;
    free(siblings);
    free(path);
    return (isinf(kibibytes) ? 512 : (int64_t)kibibytes) * 1024 / sharers;
}

int64_t host_available_memory(void) {
    double bytes = 1024 * read_limit("/proc", "meminfo", "MemAvailable:");
    bytes = fmin(bytes, (double)sysconf(_SC_PHYS_PAGES) * (double)sysconf(_SC_PAGESIZE));
    bytes = fmin(bytes, hierarchy_limit("/sys/fs/cgroup", "0::", memory_limit));
    bytes = fmin(bytes, hierarchy_limit("/sys/fs/cgroup/memory", ":memory:", memory_limit));
    return (int64_t)bytes;
}

int64_t host_page_faults(void) {
    struct rusage usage;
    return getrusage(RUSAGE_SELF, &usage) == 0 ? usage.ru_minflt + usage.ru_majflt : 0;
}

// The schedstat file holds the nanoseconds spent running, and then the nanoseconds spent waiting
// for a CPU. This function runs during training steps, which must not allocate memory, so it uses
// read() rather than stdio.
double thread_waited_seconds(void) {
    char text[80] = "";
    const int fd = open("/proc/thread-self/schedstat", O_RDONLY | O_CLOEXEC);
    const bool has_text = fd >= 0 && read(fd, text, sizeof text - 1) > 0;
    if (fd >= 0)
        close(fd);
    return has_text ? 1e-9 * (double)strtoull(text + strcspn(text, " "), NULL, 10) : 0;
}

double monotonic_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

void condition_init(pthread_cond_t *condition) {
    pthread_condattr_t attributes;
    REQUIRE(pthread_condattr_init(&attributes) == 0 &&
            pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC) == 0 &&
            pthread_cond_init(condition, &attributes) == 0);
    pthread_condattr_destroy(&attributes);
}

void condition_wait_until(pthread_cond_t *condition, pthread_mutex_t *mutex, double deadline) {
    const struct timespec time = {(time_t)deadline, (long)((deadline - floor(deadline)) * 1e9)};
    pthread_cond_timedwait(condition, mutex, &time);
}

ShortText date_now(void) {
    ShortText date;
    struct tm parts;
    strftime(date.text, sizeof date.text, "%Y-%m-%dT%H:%M:%SZ",
             gmtime_r(&(time_t){time(NULL)}, &parts));
    return date;
}
