#include "engine/backend/cpu/thread_team.h"

#include <math.h>

#include "base/host.h"

// Trying a larger team on cores that are still busy wastes a window, which is 1% of the longest
// pause.
static const double WINDOW_SECONDS = 0.02, LONGEST_PAUSE_SECONDS = 2;

// Of a core. A thread that shares one with a busy process waits half of the time.
static const double TOLERATED_WAIT = 0.25;

void thread_team_review(ThreadTeam *team, int threads, double now, double waited) {
    const double missing_cores = ceil(waited / (now - team->reviewed) - TOLERATED_WAIT);
    team->reviewed = now;
    if (team->size > 1 && missing_cores > 0) {
        team->size = (int)fmax(team->size - missing_cores, 1);
        team->pause = fmin(fmax(3 * team->pause, WINDOW_SECONDS), LONGEST_PAUSE_SECONDS);
        team->retry = now + team->pause;
    } else if (team->size == threads) {
        team->pause /= 2;
    } else if (now >= team->retry) {
        team->size += (threads - team->size + 1) / 2;
    }
}

// By all the team's threads together, since each was last asked.
static double waited_seconds(int size) {
    double total = 0;
#pragma omp parallel num_threads(size) reduction(+ : total)
    {
        static _Thread_local double before;
        const double waited = thread_waited_seconds();
        total += waited - before;
        before = waited;
    }
    return total;
}

int thread_team_size(int threads) {
    static _Thread_local ThreadTeam team; // as OpenMP has a pool of threads for each caller
    const double now = monotonic_seconds();
    const int before = team.size;
    if (!before || before > threads)
        team = (ThreadTeam){threads};
    else if (now - team.reviewed >= WINDOW_SECONDS)
        thread_team_review(&team, threads, now, before > 1 ? waited_seconds(before) : 0);
    if (team.size != before && team.size > 1) { // what came before says nothing of this team
        waited_seconds(team.size);
        team.reviewed = monotonic_seconds();
    }
    return team.size;
}
