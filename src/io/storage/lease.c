// To take or renew the lease, a process writes a file and then lists the folder. If two processes
// do so at once, at least one sees the other's file and backs off. A process's first file is called
// its claim, and its later files are renewals.
#include "io/storage/lease.h"

#include <ctype.h>
#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "base/backoff.h"
#include "base/entropy.h"
#include "base/file.h"
#include "base/host.h"
#include "base/json.h"

// The fields of a lease file's name, which is all that locking needs. The file's content only
// identifies the holder's host and process, for messages.
typedef struct {
    unsigned long long id;  // random, and new for each attempt to take the lease
    long long serial;       // 0 for the claim, and higher for each renewal
    long long milliseconds; // the lease's duration
} LeaseFile;

typedef struct {
    LeaseFile *items;
    size_t count;
} LeaseFiles;

enum { LEASE_VERSION = 1 };

static char *name_of(LeaseFile file) {
    return string_format("v%d-%016llx-%lld-%lldms.json", LEASE_VERSION, file.id, file.serial,
                         file.milliseconds);
}

static char *path_of(const char *folder, LeaseFile file) {
    char *name = name_of(file), *path = string_format("%s/%s", folder, name);
    free(name);
    return path;
}

// Returns the format version in a lease file's name, or 0 if the name is not that of a lease file.
static long version_of(const char *name) {
    char *end = NULL;
    const long version = name[0] == 'v' ? strtol(name + 1, &end, 10) : 0;
    return end && *end == '-' ? version : 0;
}

static bool parse_name(const char *name, LeaseFile *file) {
    char *end = strchr(name, '-');
    file->id = strtoull(end + 1, &end, 16);
    file->serial = *end ? strtoll(end + 1, &end, 10) : -1;
    file->milliseconds = *end ? strtoll(end + 1, &end, 10) : -1;
    char *canonical = name_of(*file);
    const bool matches = strcmp(canonical, name) == 0 && file->milliseconds > 0;
    free(canonical);
    return matches;
}

// Lists the lease files in the folder. It fails if one was written by a newer version of Moxie. The
// caller frees `files->items`, whether or not this succeeds.
static bool lease_files_list(const char *folder, LeaseFiles *files, Error *error) {
    StringList names = {0};
    bool exists;
    bool ok = path_find(folder, &exists, error) &&
              (!exists || folder_list(folder, &names, error) ||
               (error->kind == ERROR_INPUT && !path_exists(folder))); // the folder was just removed
    *files = (LeaseFiles){allocate(names.count, sizeof *files->items)};
    for (size_t i = 0; ok && i < names.count; i++) {
        const long version = version_of(names.items[i]);
        if (version > LEASE_VERSION)
            ok = fail_input(error,
                            "%s/%s is the lease of a newer Moxie; remove it if that job has ended",
                            folder, names.items[i]);
        else if (version == LEASE_VERSION)
            files->count += parse_name(names.items[i], &files->items[files->count]);
    }
    string_list_free(&names);
    return ok;
}

static bool lease_file_write(const char *folder, LeaseFile file, Error *error) {
    const HostName host = host_name();
    json_t *json =
        json_pack("{s:s, s:i, s:o, s:i}", "format", "moxie-lease", "version", LEASE_VERSION, "host",
                  json_from_bytes(host.text, strlen(host.text)), "process", (int)getpid());
    char *text = json_dumps(json, 0), *path = path_of(folder, file);
    const bool ok = file_create(path, text, error);
    free(path);
    free(text);
    json_decref(json);
    return ok;
}

static bool lease_file_remove(const char *folder, LeaseFile file, Error *error) {
    char *name = name_of(file);
    const bool ok = file_remove(folder, name, error);
    free(name);
    return ok;
}

// Returns a text such as "process 7 on node-3", which the caller frees.
static char *lease_file_holder(const char *folder, LeaseFile file) {
    char *path = path_of(folder, file);
    json_t *json = json_object_read(path, 1 << 16, &(Error){0});
    const char *host;
    int process;
    char *holder = json && json_unpack(json, "{s:s, s:i}", "host", &host, "process", &process) == 0
                       ? string_format("process %d on %.72s", process, host)
                       : string_copy("an unknown process");
    for (char *c = holder; *c; c++)
        *c = iscntrl((unsigned char)*c) ? '?' : *c;
    json_decref(json);
    free(path);
    return holder;
}

// Fractions of a lease's duration: the time between renewals, the time between polls, and how long
// the holder trusts a renewal.
static const double RENEWAL_FRACTION = 1.0 / 8, POLL_FRACTION = 1.0 / 32, SAFE_FRACTION = 2.0 / 3;

// A holder counts as alive once two renewals have been seen. One is not proof, because a write may
// become visible after the holder has died.
enum { RENEWALS_TO_PROVE_ALIVE = 2, MAX_FAILED_CLAIMS = 4 };

struct Lease {
    char *folder;
    double seconds;
    const Notes *notes;
    // The file of our last successful claim or renewal. A process that takes over the lease removes
    // this file, which is how we learn that the lease is lost.
    LeaseFile confirmed;
    pthread_t thread;

    pthread_mutex_t mutex; // guards the fields below
    pthread_cond_t changed;
    double safe_until; // until this time, lease_check() succeeds without waiting for a renewal
    bool is_lost, is_released;
    Error last_error;
};

// This clock keeps running while the machine is suspended, as other hosts' clocks do.
static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_BOOTTIME, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static void wait_for_change(Lease *lease, double seconds) {
    condition_wait_until(&lease->changed, &lease->mutex, monotonic_seconds() + fmax(seconds, 0));
}

// Another process that has files in the lease's folder: it holds the lease, is claiming it, or has
// died.
typedef struct {
    LeaseFile newest;
    double since; // when `newest` was first listed
    int renewals; // how many times it has been seen to renew
    char *name;   // its process and host, for messages
} Contender;

typedef struct {
    LeaseFiles files;
    Contender *contenders;
    size_t count;
    // A contender whose lease has not expired, or NULL. If there are several, this is the one that
    // has been seen to renew most often.
    const Contender *blocker;
} LeaseView;

static Contender *find_contender(const LeaseView *view, unsigned long long id) {
    for (size_t i = 0; i < view->count; i++) {
        if (view->contenders[i].newest.id == id)
            return &view->contenders[i];
    }
    return NULL;
}

static void view_free(LeaseView *view) {
    for (size_t i = 0; i < view->count; i++)
        free(view->contenders[i].name);
    free(view->contenders);
    free(view->files.items);
}

// Lists the folder, and updates `view`, which holds what the earlier listings showed. A contender's
// lease has expired if its newest file has stayed the same for the lease's duration, by our clock.
static bool scan_folder(const Lease *lease, LeaseView *view, Error *error) {
    const double start = now();
    LeaseView next = {0};
    const bool ok = lease_files_list(lease->folder, &next.files, error);
    next.contenders = allocate(next.files.count, sizeof *next.contenders);
    for (size_t i = 0; i < next.files.count; i++) {
        const LeaseFile file = next.files.items[i];
        Contender *contender = find_contender(&next, file.id);
        if (!contender && file.id != lease->confirmed.id)
            next.contenders[next.count++] = (Contender){file, now()};
        else if (contender && file.serial > contender->newest.serial)
            contender->newest = file;
    }
    for (Contender *contender = next.contenders; contender < next.contenders + next.count;
         contender++) {
        const Contender *before = find_contender(view, contender->newest.id);
        if (before && before->newest.serial == contender->newest.serial)
            contender->since = before->since;
        if (before)
            contender->renewals =
                before->renewals + (contender->newest.serial > before->newest.serial);
        contender->name = before && !(contender->renewals > before->renewals)
                              ? string_copy(before->name)
                              : lease_file_holder(lease->folder, contender->newest);
        if (start - contender->since < 1e-3 * (double)contender->newest.milliseconds &&
            (!next.blocker || contender->renewals > next.blocker->renewals))
            next.blocker = contender;
    }
    view_free(view);
    *view = next;
    return ok;
}

typedef enum { WON, CONTESTED, FAILED } ClaimResult;

// Writes our claim and lists the folder. If no other process has an unexpired lease, this removes
// the expired files and we hold the lease. Otherwise it removes our claim again.
static ClaimResult claim(Lease *lease, LeaseView *view, Error *error) {
    lease->confirmed = (LeaseFile){entropy_bits(), 0, (long long)ceil(1e3 * lease->seconds)};
    lease->safe_until = now() + SAFE_FRACTION * lease->seconds;
    bool ok = folder_create(lease->folder, error) &&
              lease_file_write(lease->folder, lease->confirmed, error) &&
              scan_folder(lease, view, error);
    bool is_listed = false;
    for (size_t i = 0; ok && !view->blocker && i < view->files.count; i++) {
        const LeaseFile file = view->files.items[i];
        is_listed |= file.id == lease->confirmed.id;
        ok = file.id == lease->confirmed.id || lease_file_remove(lease->folder, file, error);
    }
    if (ok && is_listed)
        return WON;
    lease_file_remove(lease->folder, lease->confirmed, &(Error){0});
    if (ok && !view->blocker)
        ok = fail_run(error, "%s does not list a file that was just written", lease->folder);
    return ok ? CONTESTED : FAILED;
}

static bool acquire(Lease *lease, const LeaseRequest *request, LeaseView *view, Error *error) {
    const double pause = fmin(POLL_FRACTION * lease->seconds, 1);
    bool has_printed_note = false;
    for (int collisions = 0, failures = 0; scan_folder(lease, view, error);) {
        const Contender *contender = view->blocker;
        if (contender && contender->renewals >= RENEWALS_TO_PROVE_ALIVE &&
            !request->is_still_wanted)
            return fail_input(error, "it is in use by another process: %s keeps renewing its lease",
                              contender->name);
        if (contender) {
            const double length = 1e-3 * (double)contender->newest.milliseconds;
            if (!has_printed_note)
                note(
                    lease->notes,
                    "waiting for the lease of %s in %s, which expires in %g s unless it is renewed",
                    contender->name, lease->folder, length);
            has_printed_note = true;
            sleep_with_keepalive(fmin(pause, POLL_FRACTION * length), lease->notes);
            continue;
        }
        if (request->is_still_wanted && !request->is_still_wanted(request->context, error))
            return false;
        const ClaimResult outcome = claim(lease, view, error);
        if (outcome == WON || (outcome == FAILED && ++failures == MAX_FAILED_CLAIMS))
            return outcome == WON;
        // Wait for a random time, so that processes that collided do not collide again.
        // entropy_bits() / 2^64 is uniform in [0, 1), so the longest wait starts at `pause` and
        // doubles with each collision, up to 16 times `pause`.
        collisions += collisions < 5;
        sleep_with_keepalive(pause * ldexp((double)entropy_bits(), collisions - 65), lease->notes);
    }
    return false;
}

typedef enum { RENEWED, UNCERTAIN, LOST } RenewalResult;

// Writes the renewal file `next`, and lists the folder to check that the lease is still ours. The
// lease is lost if our last confirmed file has been removed. Otherwise, a renewal that finishes
// before `safe_until` succeeds even if another process has written a claim: that process cannot
// have seen our lease expire, so it will back off. A later renewal succeeds only if the folder has
// no other process's file.
static RenewalResult renew(Lease *lease, LeaseFile next, double safe_until, Error *error) {
    LeaseFiles files = {0};
    const bool ok = (lease_file_write(lease->folder, next, error) || !path_exists(lease->folder)) &&
                    lease_files_list(lease->folder, &files, error);
    bool has_confirmed = false, has_next = false, has_contender = false;
    for (const LeaseFile *file = files.items; file < files.items + files.count; file++) {
        has_confirmed |= file->id == next.id && file->serial == lease->confirmed.serial;
        has_next |= file->id == next.id && file->serial == next.serial;
        has_contender |= file->id != next.id;
    }
    const RenewalResult outcome = ok && !has_confirmed ? LOST
                                  : ok && has_next && (now() < safe_until || !has_contender)
                                      ? RENEWED
                                      : UNCERTAIN;
    if (ok && outcome != RENEWED)
        error_set(error, ERROR_RUN, "another process has taken it, or its file was removed");
    for (size_t i = 0; outcome == RENEWED && i < files.count; i++) {
        if (files.items[i].id == next.id && files.items[i].serial != next.serial)
            lease_file_remove(lease->folder, files.items[i], &(Error){0});
    }
    free(files.items);
    return outcome;
}

static void *keep_renewing(void *context) {
    Lease *lease = context;
    LeaseFile next = lease->confirmed;
    pthread_mutex_lock(&lease->mutex);
    // The first renewal is due RENEWAL_FRACTION of the lease's duration after the claim was made.
    double due = lease->safe_until - (SAFE_FRACTION - RENEWAL_FRACTION) * lease->seconds;
    while (!lease->is_released && !lease->is_lost) {
        const double start = now(), safe_until = lease->safe_until;
        if (start < due) {
            wait_for_change(lease, due - start);
            continue;
        }
        pthread_mutex_unlock(&lease->mutex);
        Error error;
        next.serial++;
        const RenewalResult outcome = renew(lease, next, safe_until, &error);
        pthread_mutex_lock(&lease->mutex);
        if (outcome == RENEWED) {
            lease->confirmed = next;
            lease->safe_until = start + SAFE_FRACTION * lease->seconds;
        }
        lease->last_error = outcome == RENEWED ? (Error){0} : error;
        lease->is_lost |= outcome == LOST;
        due = start + (outcome == RENEWED ? RENEWAL_FRACTION : POLL_FRACTION) * lease->seconds;
        pthread_cond_broadcast(&lease->changed);
    }
    pthread_mutex_unlock(&lease->mutex);
    return NULL;
}

static void lease_free(Lease *lease) {
    pthread_cond_destroy(&lease->changed);
    pthread_mutex_destroy(&lease->mutex);
    free(lease->folder);
    free(lease);
}

Lease *lease_take(LeaseRequest request, Error *error) {
    Lease *lease = allocate(1, sizeof *lease);
    *lease = (Lease){string_copy(request.folder), request.seconds, request.notes};
    condition_init(&lease->changed);
    pthread_mutex_init(&lease->mutex, NULL);
    LeaseView view = {0};
    const bool won = acquire(lease, &request, &view, error);
    view_free(&view);
    if (won && pthread_create(&lease->thread, NULL, keep_renewing, lease) == 0)
        return lease;
    if (won) {
        lease_file_remove(lease->folder, lease->confirmed, error);
        error_set(error, ERROR_RUN, "cannot start a thread to renew the lease");
    }
    lease_free(lease);
    return NULL;
}

bool lease_is_present(const char *folder) {
    LeaseFiles files;
    const bool listed = lease_files_list(folder, &files, &(Error){0});
    free(files.items);
    return !listed || files.count;
}

bool lease_check(Lease *lease, Error *error) {
    if (!lease)
        return true;
    pthread_mutex_lock(&lease->mutex);
    // If a renewal is overdue, wait for it. After one full duration without it, the lease counts as
    // lost.
    for (const double end = now() + lease->seconds;
         !lease->is_lost && now() >= lease->safe_until;) {
        lease->is_lost = now() >= end;
        watchdog_keepalive(lease->notes);
        wait_for_change(lease, fmin(end - now(), 0.2));
    }
    const bool holds =
        !lease->is_lost ||
        fail_run(error, "lost the lease in %s, so nothing more is written: %s", lease->folder,
                 lease->last_error.kind ? lease->last_error.message
                                        : "it was not renewed in time; see lease.seconds");
    pthread_mutex_unlock(&lease->mutex);
    return holds;
}

void lease_release(Lease *lease) {
    if (!lease)
        return;
    pthread_mutex_lock(&lease->mutex);
    lease->is_released = true;
    pthread_cond_broadcast(&lease->changed);
    pthread_mutex_unlock(&lease->mutex);
    pthread_join(lease->thread, NULL);
    LeaseFiles files;
    Error unused; // a file that cannot be removed will expire
    if (!lease_files_list(lease->folder, &files, &unused))
        lease_file_remove(lease->folder, lease->confirmed, &unused);
    for (size_t i = 0; i < files.count; i++) {
        if (files.items[i].id == lease->confirmed.id)
            lease_file_remove(lease->folder, files.items[i], &unused);
    }
    free(files.items);
    lease_free(lease);
}
