// The parameter table. It alone knows Hugging Face's names and shapes, and it drives allocation,
// initialisation, the optimizer, checkpoints and import.
//
// Every rank has the whole table. Of each parameter it computes with a part, which is empty if that
// is another stage's. The ranks with the same part are replicas, and each owns some of its rows: it
// alone sums their gradients, updates them and saves them.
#pragma once

#include "engine/backend/device.h"
#include "engine/parallel/layout.h"

typedef enum { INIT_NORMAL, INIT_ONES, INIT_ZEROS } Init;

// The axis that model parallelism divides: a linear layer's outputs or inputs, or whole experts.
typedef enum { SHARD_NONE, SHARD_ROWS, SHARD_COLS, SHARD_EXPERTS } ShardAxis;

// Groups may learn at different steps, so each counts its own updates.
typedef enum { GROUP_MAIN, GROUP_INDEXER, GROUP_COUNT } ParamGroup;

// A parameter is one matrix in memory, and may be several tensors on disk: parts that multiply the
// same input are stacked so that one product serves them, and so are experts.
typedef struct {
    struct {
        const char *name; // a literal
        int64_t rows;     // 0 for a vector
    } parts[2];
    int64_t cols;
    int64_t experts; // if not 0, the parts repeat as PREFIX{e}.NAME
    Init init;
    ShardAxis shard;
    bool fp32;   // at any precision, as vectors are
    bool frozen; // no gradient and no optimizer state
    ParamGroup group;
    bool over_vocabulary;    // the embedding or the head, and so no hidden matrix
    const char *lora_matrix; // of an adapter: "lora_A" or "lora_B", which goes before ".weight"
    float deviation;         // for INIT_NORMAL, if it is not the model's
    int64_t head_rows[2]; // if not 0, the rows repeat for each head in one or two blocks of these
} ParamSpec;

enum { NAME_SIZE = 128 };

typedef enum { OPERAND_INPUT, OPERAND_WEIGHT, OPERAND_GRADIENT, OPERANDS } LinearOperand;

typedef struct ParamTable ParamTable;
typedef struct Param Param;

// LoRA: one part of a frozen matrix W stands for W + scale * B A.
typedef struct {
    Param *a, *b; // [rank, inputs] and [outputs, rank], for each expert
} Adapter;

struct Param {
    ParamTable *table;
    ParamSpec spec;
    char prefix[NAME_SIZE / 2];
    size_t index; // in the table

    // This rank's part: `rows` of these experts' parts.
    Range experts, part_rows[2], cols;
    int64_t rows;
    Group replicas;
    Range own;

    // A dispersed parameter has these two only while its block runs, though they keep their shapes.
    Tensor value; // what the model computes with
    Tensor grad;  // absent if frozen, or if streamed and not held
    bool fsdp_sharded;
    Tensor own_value, own_grad; // of a dispersed one

    Adapter adapters[2]; // by part, with NULLs where there is none; they follow it in the table
    int adapter_count;

    bool mxfp8;      // whether its products are
    Tensor numerics; // F64 [OPERANDS, MX_STATISTICS]; present if so
    int holds;
    bool grad_started, own_grad_started; // whether this step has written them yet
};

// Is given each streamed gradient once it is whole and its weights have had their last use.
typedef struct {
    void (*take)(void *context, Param *param);
    void *context;
} GradientStream;

struct ParamTable {
    Device *device;
    Dtype dtype, grad_dtype;  // of the matrices
    GradientStream stream;    // optional; with it, the matrices' gradients are scratch memory
    const Layout *layout;     // NULL for one rank
    bool fsdp;                // replicas keep only their own rows of the matrices
    bool trains;              // else every parameter is frozen
    const LoraSettings *lora; // optional; with it, all but the adapters are frozen
    Param **items;
    size_t count;
};

// Where a module declares its parameters: a table, and the start of their names.
typedef struct {
    ParamTable *table;
    char prefix[NAME_SIZE / 2];
    bool mxfp8;          // for the matrices declared in it
    bool on_other_stage; // they are another stage's
} Scope;

Scope scope_within(Scope outer, const char *name);
Scope scope_numbered(Scope outer, const char *name, int64_t number);

// Allocates the value and the gradient. The table owns the result.
Param *param_add(Scope scope, ParamSpec spec);
void params_free(ParamTable *table);

bool param_is_small(const Param *param); // and so is FP32 throughout
bool param_decays(const Param *param);

// The rows that a replica owns.
Range param_share(const Param *param, int replica);

// This rank's own rows. The gradient is whole once it has been summed over the replicas.
Tensor param_own_value(const Param *param);
Tensor param_own_grad(const Param *param);

int64_t param_global_elements(const Param *param);

// The first micro-batch of a step overwrites each gradient, which saves zeroing and reading it.
void params_start_step(ParamTable *table);
bool param_grad_accumulates(Param *param);              // false once per step
Tensor param_grad_to_add(Device *device, Param *param); // for ops that can only add

// Whoever writes a gradient holds it meanwhile. Holds nest, and if gradients are streamed, the
// outermost one gives it memory and finally hands it on. A parameter's hold covers its adapters.
typedef struct {
    ParamTable *table;
    size_t first, end; // it may have opened those of the group among these
    ParamGroup group;
    ArenaMark mark;
} GradHold;

GradHold grad_hold(Param *param);
GradHold grad_hold_range(ParamTable *table, size_t first, size_t end, ParamGroup group);
void grad_release(GradHold hold);
