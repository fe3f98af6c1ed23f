// Runs the moxie program as a user would. The arguments are one string, which split_words() splits.
#pragma once

#include <jansson.h>
#include <sys/types.h>

#include "support/check.h"

// Small enough that a step takes a millisecond or two. Top-k is below the sequence length.
#define SMALL_MODEL                                                                   \
    "model.hidden_size=32 model.intermediate_size=40 model.moe_intermediate_size=12 " \
    "model.q_lora_rank=16 "                                                           \
    "model.kv_lora_rank=12 model.num_attention_heads=2 model.index_topk=10 train.seq_len=16 "

#define EVERY_LOSS "model.num_nextn_predict_layers=1 mtp.depth=3 loss.balance=0.1 loss.indexer=0.5 "

typedef struct {
    pid_t id;
    const char *log;
} Process;

typedef struct {
    int status;         // negative: the signal that ended it
    const char *output; // both streams
} Outcome;

const char *moxie_program(void); // MOXIE_PROGRAM if it is set, or else the default build

Process start_command(const char *command);
Process start_moxie(const char *arguments);
Outcome finish(Process process);

// Returns the output, having checked the exit status.
const char *run_moxie(int status, const char *format, ...) PRINTF_LIKE(2);

const char *after_notes(const char *output);

void wait_for_steps(const char *folder, int64_t steps);

// One field of each line of a run's metrics. A null or missing value is NaN.
typedef struct {
    double *values;
    int64_t count;
} Series;

Series read_metric(const char *folder, const char *field);
void assert_same_metric(const char *folder, const char *other, const char *field);

// Returns a port on the loopback address that is free at the moment.
int unused_port(void);

// Writes a text that is easy for a small model to learn.
void write_corpus(const char *path);
