// One list of test cases for each op, shared by every back end.
//
// A case builds its inputs, calls the op, and marks the tensors to compare. It runs once with F32
// as its `dtype` and once with BF16. New tensors start as NaN, and padded ones keep NaN between
// their rows, so an out-of-bounds read or write shows in the comparison.
#pragma once

#include "engine/backend/device.h"
#include "engine/backend/ref/ref.h"
#include "support/check.h"

enum { MAX_RESULTS = 8, MAX_TENSORS = 48 };

// The inputs that PREPARE computed in a case's first run, for later runs to copy. Free `bytes`.
typedef struct {
    char *bytes;
    size_t size;
} Tape;

typedef struct {
    Device device;
    Dtype dtype;
    bool aligns; // padded rows start on multiples of 16 bytes, which they otherwise avoid
    Tape *tape;  // optional: shared by runs with the same case, `dtype` and `aligns`
    size_t played;
    uint64_t counter;
    Tensor tensors[MAX_TENSORS]; // every tensor of the run, including padding
    int tensor_count;
    Tensor results[MAX_RESULTS];
    int result_count;
    bool exact;         // its BF16 results must be equal
    bool rounds_inside; // the op may round intermediate values to `dtype`
} Trial;

typedef struct {
    Op op;
    void (*run)(Trial *trial, const int64_t *n);
    int64_t n[9]; // sizes and flags, as each `run` describes
    enum {
        EVERYWHERE,
        ON_GPUS,      // at the edge of a GPU kernel's tiles, and nothing new for a CPU
        ON_REAL_GPUS, // too large to emulate often
    } reach;
} Case;

// Each ends with a NULL `run`.
extern const Case MATMUL_CASES[], GROUPED_CASES[], ROW_CASES[], ATTENTION_CASES[], ABSORBED_CASES[],
    EXPERT_CASES[], UPDATE_CASES[], MXFP8_CASES[];

// Case `number` of the op, or NULL past its last.
const Case *case_of(Op op, int number);

Case random_matmul(uint64_t *counter);

// Parses an argument I/N, which makes this process run every Nth case, starting with the Ith.
void take_share(const char *argument);
bool is_ours(void); // whether this process runs the next case

// Runs a case. Set `dtype` and `aligns` first, and close the device afterwards.
void trial_run(Trial *trial, const Case *c, Backend backend);

void assert_trial_agrees(const char *label, const Trial *trial, const Trial *expected);
void assert_same_bits(const char *label, const Trial *trial, const Trial *other);

typedef enum { DENSE, PADDED } Spacing;

Tensor blank(Trial *trial, Dtype dtype, int64_t rows, int64_t cols, Spacing spacing);
Tensor normal(Trial *trial, Dtype dtype, int64_t rows, int64_t cols, Spacing spacing,
              float deviation);

// Integers in [min, max], in any type. As floats their sums are exact, and often tie.
Tensor integers(Trial *trial, Dtype dtype, int64_t rows, int64_t cols, int64_t min, int64_t max);

// With a mean length of 0, each sequence is one document.
Tensor document_starts(Trial *trial, int64_t sequences, int64_t seq_len, int64_t mean_length);

// Uneven groups, a third of them empty; or with `collapsed`, all rows in one.
Tensor group_offsets(Trial *t, int64_t experts, int64_t rows, bool collapsed);

// Marks the tensor for comparison, and returns it.
Tensor result(Trial *trial, Tensor tensor);

// These restore and save the tensors from `first` on. Restoring fails if none are left to restore.
bool tape_play(Trial *trial, int first);
void tape_record(Trial *trial, int first);

// Runs an op on `ref`, to make inputs that are the same for every back end.
#define PREPARE(trial, op, args) PREPARE_FROM(trial, 0, op, args)

// Like PREPARE, for an op that writes to none of the tensors before `first`.
#define PREPARE_FROM(trial, first, op, args)            \
    do {                                                \
        if (tape_play(trial, first))                    \
            break;                                      \
        const Backend tested = (trial)->device.backend; \
        (trial)->device.backend = ref_backend();        \
        op_##op(&(trial)->device, args);                \
        (trial)->device.backend = tested;               \
        tape_record(trial, first);                      \
    } while (0)
