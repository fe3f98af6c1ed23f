// Published training speeds. The table omits runs that their publishers call untuned, a run of
// GLM-5.3, whose shape is not published, and a run on 256 GB200 that lists an impossible layout (8
// stages of 64 expert-parallel ranks). Megatron-Bridge's recomputation mode comes from its recipes.
// If a run's mode is not published, its row does not set train.recompute.
//
// The figures are from: Megatron-Bridge's performance summaries, verification cards and pull
// requests 5095 and 5401; DeepSeek's arXiv 2505.09343, table 4; Google's tpu-recipes for Ironwood;
// the PyTorch blog on MXFP8 and DeepEP in torchtitan; and NeMo AutoModel's performance summary.
#pragma once

#include <stdbool.h>

enum { MAX_REPEATS = 8 };

typedef struct {
    const char *name; // runs with the same name are held out together
    const char *recipe, *settings;
    double tokens_per_s[MAX_REPEATS]; // per device, for each repeat or software release
    bool aside;                       // excluded from every fit; `name` gives the reason
} PublishedRun;

// Blockwise and per-tensor FP8 count as MXFP8.
#define V3(hardware, devices, precision, batch)                                             \
    "deepseek-v3",                                                                          \
        "cluster.hardware=" #hardware " cluster.devices=" #devices " precision=" #precision \
        " train.global_batch=" #batch " train.seq_len=4096 train.micro_batch=1 "            \
        "optimizer.state=bf16 "
#define SPLIT(pp, vp, ep) "parallel.pp=" #pp " parallel.vp=" #vp " parallel.ep=" #ep " "
#define SELECTIVE "train.recompute=selective "
#define NO_MTP "loss.mtp=0 "
#define FSDP NO_MTP "parallel.shard=parameters "
#define MAXTEXT FSDP "train.micro_batch=16 train.recompute=full"
#define TORCHTITAN FSDP SPLIT(2, 1, 32) "parallel.tp=2 train.seq_len=8192"

// clang-format off
static const PublishedRun PUBLISHED_RUNS[] = {
    {"GLM-5.2 50B, 8 GB200, MXFP8", "glm-5.2-50b-mxfp8", "", {11828, 11781}},
    {"GLM-5.2 50B, 8 GB200, BF16", "glm-5.2-50b", "", {9792}},
    {"GLM-5.2, 192 GB200, MXFP8, pp 6", "glm-5.2-pretrain", "precision=mxfp8 train.global_batch=3072 train.recompute=none loss.indexer=0 optimizer.state=bf16 parallel.layout=Et*10|(t*12|)*3t*16|t*16mL", {1662.1}},

    {"V3, 256 GB300, MXFP8, pp 2 x 8", V3(GB300, 256, mxfp8, 4096) SPLIT(2, 8, 32) "train.recompute=none", {6143.6, 6288, 6304, 6338}},
    {"V3, 256 GB300, MXFP8, pp 2 x 8", V3(GB300, 256, mxfp8, 15360) SPLIT(2, 8, 32), {6422}},
    {"V3, 256 GB300, MXFP8, pp 2 x 8", V3(GB300, 256, mxfp8, 4096) SPLIT(2, 8, 32) SELECTIVE "train.micro_batch=2", {4992, 4965, 4691, 4612}},
    {"V3, 256 GB300, MXFP8, pp 2 x 4", V3(GB300, 256, mxfp8, 4096) SPLIT(2, 4, 32) NO_MTP, {4357}},
    {"V3, 256 GB300, BF16, pp 2 x 4", V3(GB300, 256, bf16, 4096) SPLIT(2, 4, 32) NO_MTP, {3848}},

    {"V3, 256 GB200, MXFP8, pp 4 x 4", V3(GB200, 256, mxfp8, 4096) SPLIT(4, 4, 64) SELECTIVE, {4734.9, 4912, 4928, 4969, 4256, 4193, 4021, 3955}},
    {"V3, 256 GB200, BF16, pp 4 x 4", V3(GB200, 256, bf16, 4096) SPLIT(4, 4, 64) SELECTIVE NO_MTP, {3139}},
    {"V3, 256 GB200, MXFP8, pp 8 x 4", V3(GB200, 256, mxfp8, 4096) SPLIT(8, 4, 32) NO_MTP, {4018}},

    {"V3, 256 B300, MXFP8, pp 8", V3(B300, 256, mxfp8, 4096) SPLIT(8, 1, 8) SELECTIVE "train.micro_batch=2", {3541, 3456}},
    {"V3, 256 B300, MXFP8, pp 16", V3(B300, 256, mxfp8, 4096) SPLIT(16, 1, 8) SELECTIVE, {3131, 3099, 2983}},
    {"V3, 256 B200, MXFP8, pp 8 x 2", V3(B200, 256, mxfp8, 4096) SPLIT(8, 2, 32) SELECTIVE, {3328}},
    {"V3, 256 B200, MXFP8, pp 16", V3(B200, 256, mxfp8, 4096) SPLIT(16, 1, 8) SELECTIVE, {2815, 2790, 2689}},
    {"V3, 256 B200, MXFP8, pp 16", V3(B200, 256, mxfp8, 2048) SPLIT(16, 1, 8) SELECTIVE, {2139}},

    {"V3, 1,024 H100, BF16, tp 2, pp 8 x 4", V3(H100, 1024, bf16, 16384) SPLIT(8, 4, 64) SELECTIVE "parallel.tp=2", {1061.2}},
    {"V3, 1,024 H100, FP8, tp 2, pp 8 x 4", V3(H100, 1024, mxfp8, 8192) SPLIT(8, 4, 64) SELECTIVE "parallel.tp=2", {1297, 1269}},
    {"V3, 2,048 H800, FP8, DeepSeek's DualPipe", V3(H800, 2048, mxfp8, 15360) SPLIT(16, 1, 64) SELECTIVE "parallel.dispatch=mxfp8", {1541.7, 1540.1}},

    {"V3, TPU7x, BF16, MaxText", V3(TPU7x-chip, 128, bf16, 2048) MAXTEXT, {2381.9}},
    {"V3, TPU7x, BF16, MaxText", V3(TPU7x-chip, 256, bf16, 4096) MAXTEXT, {2477.5}},
    {"V3, TPU7x, FP8, MaxText", V3(TPU7x-chip, 128, mxfp8, 2048) MAXTEXT, {2910.3}},
    {"V3, TPU7x, FP8, MaxText", V3(TPU7x-chip, 256, mxfp8, 4096) MAXTEXT, {2953.1}},

    {"V3, H100, BF16, AutoModel", V3(H100, 1024, bf16, 8192) SPLIT(4, 8, 64) FSDP, {865}},
    {"V3, H100, BF16, AutoModel", V3(H100, 256, bf16, 512) SPLIT(4, 8, 64) FSDP, {1002}},
    {"V3, 64 GB200, MXFP8, AutoModel", V3(GB200, 64, mxfp8, 128) SPLIT(1, 1, 64) FSDP "train.micro_batch=2", {2743.5}},

    {"V3, FP8, which drop tokens", V3(GB200, 256, mxfp8, 2048) SPLIT(4, 4, 64), {3454}, true},
    {"V3, FP8, which drop tokens", V3(B200, 256, mxfp8, 2048) SPLIT(16, 1, 8) SELECTIVE, {2265, 2159}, true},
    {"V3, 256 B200, torchtitan, whose batch and unit are guesses", V3(B200, 256, bf16, 4096) TORCHTITAN, {651, 859}, true},
    {"V3, 256 B200, torchtitan, whose batch and unit are guesses", V3(B200, 256, mxfp8, 4096) TORCHTITAN, {918}, true},
    {"V3, 64 GB200, AutoModel's baseline with plain attention", V3(GB200, 64, mxfp8, 128) SPLIT(1, 1, 64) FSDP "train.micro_batch=2", {1355.4}, true},
};
// clang-format on
