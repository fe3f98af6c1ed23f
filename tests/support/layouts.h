// A model and a batch that stress every layout, and commands that run with threads as ranks.
#pragma once

#include "support/arrays.h"
#include "support/process.h"

// Layers 3 and 4 share layer 2's indexer, one MTP layer serves two depths, every loss is on, and no
// tensor-parallel size divides the vocabulary.
#define SPLIT_MODEL                                                                               \
    SMALL_MODEL "model.num_hidden_layers=5 model.num_attention_heads=8 model.qk_nope_head_dim=6 " \
                "model.v_head_dim=5 model.vocab_size=131 model.initializer_range=0.15 "           \
                "model.num_nextn_predict_layers=1 mtp.depth=2 loss.balance=0.1 loss.indexer=0.5 " \
                "train.seq_len=48 train.global_batch=8 precision=fp32 train.threads=1 "

// A model of each type with grouped-query attention. Each has 8 query heads and 2 key-value heads,
// so parallel.tp=2 shards the key-value heads, and a larger parallel.tp replicates them.
#define GQA_SIZES                                                                              \
    "model.config=none model.hidden_size=24 model.intermediate_size=40 model.head_dim=6 "      \
    "model.num_hidden_layers=5 model.num_attention_heads=8 model.num_key_value_heads=2 "       \
    "model.vocab_size=131 model.initializer_range=0.15 train.seq_len=48 train.global_batch=8 " \
    "precision=fp32 train.threads=1 "
#define GQA_EXPERTS                                                                        \
    "model.n_routed_experts=8 model.num_experts_per_tok=2 model.moe_intermediate_size=12 " \
    "loss.balance=0.1 "
#define TIED "model.tie_word_embeddings=true "
#define SPLIT_LLAMA                                                                        \
    GQA_SIZES TIED "model.model_type=llama model.attention_bias=true model.mlp_bias=true " \
                   "model.pad_token_id=70 "
#define SPLIT_QWEN2 GQA_SIZES "model.model_type=qwen2 "
#define SPLIT_QWEN3 GQA_SIZES TIED "model.model_type=qwen3 "
#define SPLIT_QWEN3_MOE \
    GQA_SIZES GQA_EXPERTS "model.model_type=qwen3_moe model.decoder_sparse_step=2 "
#define SPLIT_GLM4_MOE                                                             \
    GQA_SIZES GQA_EXPERTS TIED "model.model_type=glm4_moe model.head_dim=8 "       \
                               "model.attention_bias=true model.use_qk_norm=true " \
                               "model.num_nextn_predict_layers=1 mtp.depth=2 "

// AdamW divides a gradient by its own size plus this epsilon. With the default, the last bits of a
// gradient that nearly cancels decide much of a weight's first step, and FP32 runs drift apart.
#define STEADY_UPDATES "optimizer.eps=1e-5 "

// Packed documents of uneven lengths, with padding, and with label masks that differ widely from
// sequence to sequence.
void write_packed_batch(const char *path, int64_t sequences, int64_t seq_len, uint64_t seed);

typedef struct {
    int ranks;
    const char *settings;
} Split;

// `moxie probe` on batch.st.
Arrays probe_on(int ranks, const char *settings);

// `moxie train`.
void train_on(int ranks, const char *settings, const char *out);
void train_recipe_on(int ranks, const char *recipe, const char *settings, const char *out);

// Run those commands on one rank in FP32. Later runs replay this run's choices of keys and experts;
// see support/choices.h.
Arrays reference_probe(const char *settings);
void reference_run(const char *settings, const char *out);

// Names the settings if a tensor is off by more than `tolerance`. Returns the largest error.
double assert_probes_agree(Arrays values, Arrays expected, double tolerance, const char *settings);

void assert_curves_agree(const char *out, const char *expected, const char *field,
                         double tolerance);
