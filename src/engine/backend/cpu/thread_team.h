// How many threads to use while other programs want the same cores.
//
// Each op ends at a barrier, so a thread that waits for a core stalls all the others, and they spin
// meanwhile. So the team shrinks by as many cores as its threads were kept waiting for, and now and
// then tries to grow again. No result depends on its size.
#pragma once

// All zeros is a team that has not begun.
typedef struct {
    int size;
    double reviewed;     // when its threads' waiting was last read, in seconds
    double pause, retry; // how long it stays small, and when that ends
} ThreadTeam;

// Sets the size for the next window. In the last one its threads waited `waited` seconds in all.
void thread_team_review(ThreadTeam *team, int threads, double now, double waited);

// The size for the calling thread's next parallel region, of at most `threads`.
int thread_team_size(int threads);
