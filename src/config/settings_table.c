// The table of all settings. The model's defaults are those of transformers for glm_moe_dsa;
// model_source.c has the defaults of the other model types.
#include <stddef.h>

#include "base/host.h"
#include "config/recipe.h"
#include "config/table_rows.h"

#define AT(field) offsetof(Recipe, field)

#define MODEL_INTEGER(field, ...) INTEGER("model." #field, model.field, __VA_ARGS__)
#define MODEL_REAL(field, ...) REAL("model." #field, model.field, __VA_ARGS__)
#define MODEL_FLAG(field, fallback, flags, help) \
    PLAIN(SETTING_FLAG, "model." #field, model.field, fallback, flags, help)
#define MODEL_LAYERS(field, choices, flags, help) \
    { "model." #field, SETTING_CHOICES, AT(model.field), NULL, help, flags, 0, 0, choices }

// A run's own recipe does not record how it was launched.
#define LAUNCH (MAY_CHANGE | INPUT_ONLY)
#define SLURM (LAUNCH | WITH_SLURM)
#define GKE (LAUNCH | WITH_GKE)

#define YARN(field, fallback, min, flags, help)                                 \
    REAL("model.rope_parameters." #field, model.yarn.field, fallback, min, 1e9, \
         (flags) | WITH_YARN, help)

// These limits are far above any real model, and low enough that no tensor's size overflows.
enum {
    WIDTH = 1 << 20,
    HEAD_WIDTH = 1 << 16,
    HEADS = 4096,
    LAYERS = MAX_LAYERS,
    RANKS = MAX_RANKS,
    EXPERTS = 1 << 14,
    TOKENS = 1 << 24
};
#define STEPS 1e11

_Static_assert(sizeof(Precision) == sizeof(int), "a choice is stored through an int");

// clang-format off
const Setting SETTINGS[] = {
    INTEGER("version", version, "2", 1, 1e9, MAY_CHANGE, "version of the recipe format"),
    PLAIN(SETTING_PATH, "out", out, "runs/default", MAY_CHANGE, "the run's folder"),
    CHOICE("storage", storage, "auto", "auto|disk|bucket", MAY_CHANGE, "what that folder is on; a bucket gets segments and a lease in place of appends and a lock, and auto goes by the mount"),
    CHOICE("precision", precision, "bf16", "fp32|bf16|mxfp8", 0, "type of weights and activations; mxfp8 is bf16 with 8-bit linear layers"),
    CHOICE("device", train.device, "cpu", "cpu|cuda", MAY_CHANGE, "where the model runs; cuda needs the program that `make CUDA=1` builds"),

    PLAIN(SETTING_PATHS, "data.path", data.path, NULL, MAY_CHANGE, "files of text or JSON Lines, plain, gzip or zstd; Megatron datasets; or folders or patterns of these. A run may follow them if they move"),
    {"data.weights", SETTING_REALS, AT(data.weights), NULL, "for each item of data.path, its weight among the sequences (default: the items are joined)", WITH_TEXT, 1e-12, 1e15, NULL},
    CHOICE("data.format", data.format, "auto", "auto|text|jsonl", MAY_CHANGE | WITH_TEXT, "how the files are read; auto goes by each one's name and first line"),
    PLAIN(SETTING_TEXT, "data.field", data.field, NULL, MAY_CHANGE | WITH_TEXT, "the key of a document's text in JSON Lines (default: text)"),
    PLAIN(SETTING_PATH, "data.tokenizer", data.tokenizer, NULL, MAY_CHANGE | MAY_BE_NAME, "a tokenizer.json, a tiktoken file, a model's folder or name, or bytes (default: that of model.weights, or else bytes)"),
    PLAIN(SETTING_TEXT, "data.chat", data.chat, "auto", MAY_CHANGE, "the chat format of conversations; auto goes by the tokenizer"),
    PLAIN(SETTING_FLAG, "data.isolate_documents", data.isolate_documents, "false", WITH_TEXT, "attention and positions start anew at each document, as they always do at each conversation"),
    PLAIN(SETTING_PATH, "data.cache", data.cache, NULL, MAY_CHANGE | PER_RANK | WITH_TEXT, "the folder for tokenized data (default: moxie/data in XDG_CACHE_HOME or ~/.cache)"),
    REAL("data.cache_gib", data.cache_gib, "20", 0, 1e9, MAY_CHANGE | PER_RANK | WITH_TEXT, "the size of that folder, above which the entries that were used longest ago are removed"),
    PLAIN(SETTING_FLAG, "data.mock", data.mock, "false", 0, "train on random tokens, for benchmarks"),
    REAL("data.validation", data.validation, "0.05", 0, 1, BELOW_MOST | WITH_TEXT, "share of each input that is held out, unless there are files for validation"),
    PLAIN(SETTING_PATHS, "data.validation_path", data.validation_path, NULL, MAY_CHANGE | WITH_TEXT, "held-out files, in place of a share of data.path (default: the validation split of a folder that has one)"),
    CHOICE("data.too_long", data.too_long, "auto", "auto|drop|truncate", WITH_TEXT, "what becomes of a conversation that is longer than train.seq_len; auto drops up to 5% of them, and refuses to lose more"),
    PLAIN(SETTING_TEXTS, "data.ignore_keys", data.ignore_keys, NULL, MAY_CHANGE | WITH_TEXT, "keys of a conversation or its messages to pass over, which would otherwise be refused as unknown"),
    INTEGER("data.version", data.version, "2", 1, 2, WITH_TEXT, "the rules by which files are found, read and split; a run keeps those that it began with"),

    INTEGER("train.steps", train.steps, "1000", 1, STEPS, MAY_CHANGE, "length of the run and of its schedule"),
    REAL("train.epochs", train.epochs, NULL, 0, 1e9, MAY_CHANGE | OPTIONAL | ABOVE_LEAST | INPUT_ONLY | FOR_NODES | WITH_TEXT, "the length in passes over the data, in place of train.steps (default: 3 with model.weights)"),
    INTEGER("train.stop_after", train.stop_after, NULL, 1, STEPS, MAY_CHANGE | OPTIONAL | INPUT_ONLY | FOR_NODES, "save and stop after this step, leaving the schedule as it is"),
    INTEGER("train.seq_len", train.seq_len, "256", 1, TOKENS, 0, "tokens in a sequence; left out, it follows the data and the model"),
    INTEGER("train.global_batch", train.global_batch, NULL, 1, TOKENS, OPTIONAL, "sequences in a step (default: micro_batch for each data rank, or else 8, rounded up to a multiple of them)"),
    INTEGER("train.micro_batch", train.micro_batch, NULL, 1, TOKENS, MAY_CHANGE | OPTIONAL, "sequences in one pass (default: as many as fit 2048 tokens, and leave four passes for each stage of a pipeline)"),
    INTEGER("train.seed", train.seed, "1234", 0, 0x1p63, 0, "seeds the initial weights and the data order"),
    INTEGER("train.threads", train.threads, NULL, 1, MAX_THREADS, MAY_CHANGE | OPTIONAL | PER_RANK, "threads of each rank (default: its share of the cores that it may use, and fewer while other programs want them)"),
    PLAIN(SETTING_TEXT, "train.backend", train.backend, "auto", MAY_CHANGE | PER_RANK, "auto, amx, avx512bf16, avx512, avx2, neonbf16, neon, portable, or ref (the slow oracle)"),
    CHOICE("train.recompute", train.recompute, "none", "none|selective|full", MAY_CHANGE, "what the backward pass redoes rather than keeps: the norms and MLA's up-projections, or whole layers"),
    CHOICE("train.attention", train.attention, "auto", "auto|absorbed|expanded", MAY_CHANGE, "the form of MLA; auto takes the one with fewer FLOPs, and a layer whose indexer is learning is always absorbed"),
    PLAIN(SETTING_FLAG, "train.repeatable", train.repeatable, "true", MAY_CHANGE, "every sum has a fixed order, so a run repeats bit for bit; false lets a GPU use atomic additions"),
    PLAIN(SETTING_FLAG, "train.force_balance", train.force_balance, "false", 0, "route tokens at random, for benchmarks"),
    PLAIN(SETTING_FLAG, "train.profile", train.profile, "false", MAY_CHANGE | INPUT_ONLY | FOR_NODES, "time each op, print a table at the end, and write trace.json to the run's folder"),
    INTEGER("train.max_skipped", train.max_skipped, "5", 1, STEPS, MAY_CHANGE, "stop after this many non-finite steps in a row"),
    INTEGER("train.max_diverged", train.max_diverged, "100", 0, STEPS, MAY_CHANGE, "stop after this many steps in a row whose loss is far above its earlier level; 0 for never"),

    REAL("loss.mtp", loss.mtp, NULL, 0, 1e6, OPTIONAL, "weight of the multi-token prediction loss; at 0 its layers are left out (default: 0.1, or 0 with LoRA or if model.weights lacks them)"),
    REAL("loss.indexer", loss.indexer, NULL, 0, 1e6, OPTIONAL | WITH_INDEXER, "weight of the indexer's loss; at 0 it is frozen (default: 0.001, or 0 with LoRA)"),
    REAL("loss.balance", loss.balance, NULL, 0, 1e6, OPTIONAL, "weight of the sequence-wise balance loss (default: model.aux_loss_alpha, or 0 with model.weights)"),
    INTEGER("loss.chunk", loss.chunk, NULL, 32, TOKENS, MAY_CHANGE | OPTIONAL, "most tokens whose logits exist at one time (default: 512, or fewer to keep them under 128 MiB; on a GPU, 2048 and 2 GiB)"),

    INTEGER("mtp.depth", mtp.depth, NULL, 1, MAX_MTP_DEPTH, OPTIONAL | WITH_MTP, "extra tokens to predict (default: one for each MTP layer); a single layer serves every depth"),
    INTEGER("indexer.dense_steps", indexer.dense_steps, "0", 0, STEPS, WITH_INDEXER, "first steps, with dense attention and the indexer idle"),
    INTEGER("indexer.warmup_steps", indexer.warmup_steps, "0", 0, STEPS, WITH_INDEXER, "next steps, with dense attention and only the indexer learning"),
    REAL("indexer.warmup_lr", indexer.warmup_lr, "1e-3", 0, 1e38, WITH_INDEXER_WARMUP, "the learning rate during those"),

    INTEGER("lora.rank", lora.rank, "0", 0, 4096, 0, "rank of the LoRA adapters, which then alone are trained; 0 for none"),
    REAL("lora.alpha", lora.alpha, NULL, 1e-6, 1e6, OPTIONAL | WITH_LORA, "an adapter's output is scaled by this over the rank (default: twice the rank)"),
    {"lora.targets", SETTING_CHOICES, AT(lora.targets), NULL, "the matrices that get adapters, by group or by name; mlp is the dense MLPs and shared experts, and a name such as up_proj means that matrix in every MLP and expert (default: all)", WITH_LORA, 0, 0, LORA_TARGET_CHOICES},

    PLAIN(SETTING_FLAG, "mxfp8.head", mxfp8.head, "false", WITH_MXFP8, "quantise the output projection too"),
    INTEGER("mxfp8.bf16_first_layers", mxfp8.bf16_first_layers, "0", 0, LAYERS, WITH_MXFP8, "leading layers to leave in BF16"),
    INTEGER("mxfp8.bf16_last_layers", mxfp8.bf16_last_layers, "0", 0, LAYERS, WITH_MXFP8, "trailing layers to leave in BF16; any also leaves MTP's"),
    INTEGER("mxfp8.report_every", mxfp8.report_every, "100", 0, STEPS, MAY_CHANGE | WITH_MXFP8, "steps between numerics reports in the metrics; the last step always has one"),

    CHOICE("optimizer.name", optimizer.name, "adamw", "adamw|muon", 0, "the update rule for hidden matrices; all else has AdamW"),
    CHOICE("optimizer.state", optimizer.state, "fp32", "fp32|bf16|lean", 0, "how the matrices' moments and master weights are kept"),
    CHOICE("optimizer.gradients", optimizer.gradients, "auto", "auto|fp32|bf16", 0, "type in which the matrices' gradients are kept and sent; auto follows the moments"),
    REAL("optimizer.lr", optimizer.lr, "3e-4", 0, 1e38, 0, "peak learning rate; with model.weights the default is 1e-5, or 1e-4 for LoRA"),
    CHOICE("optimizer.schedule", optimizer.schedule, "cosine", "cosine|linear|constant|wsd", 0, "how the rate falls after the warm-up"),
    REAL("optimizer.warmup", optimizer.warmup, "0.02", 0, STEPS, 0, "length of the warm-up: steps, or if below 1 a share of them"),
    REAL("optimizer.decay", optimizer.decay, "0.2", 0, STEPS, WITH_WSD, "length of wsd's final linear decay, given likewise"),
    REAL("optimizer.min_lr_ratio", optimizer.min_lr_ratio, "0.1", 0, 1, WITH_DECAY, "the last step's rate over the peak"),
    REAL("optimizer.beta1", optimizer.beta1, "0.9", 0, 1, BELOW_MOST, "decay of the first moment"),
    REAL("optimizer.beta2", optimizer.beta2, "0.95", 0, 1, BELOW_MOST, "decay of the second moment"),
    REAL("optimizer.eps", optimizer.eps, "1e-8", 1e-30, 1, 0, "added to the root of the second moment"),
    REAL("optimizer.weight_decay", optimizer.weight_decay, "0.1", 0, 1e3, 0, "decoupled decay of matrices; vectors have none. With model.weights the default is 0"),
    REAL("optimizer.clip", optimizer.clip, "1", 0, 1e38, 0, "largest gradient norm; 0 for no clipping"),
    REAL("optimizer.momentum", optimizer.momentum, "0.95", 0, 1, BELOW_MOST | WITH_MUON, "Muon's momentum"),
    PLAIN(SETTING_FLAG, "optimizer.nesterov", optimizer.nesterov, "false", WITH_MUON, "Muon looks one step ahead"),
    PLAIN(SETTING_FLAG, "optimizer.split_heads", optimizer.split_heads, "true", WITH_MUON, "Muon treats each head's up-projections apart"),
    REAL("optimizer.qk_clip", optimizer.qk_clip, "100", 0, 1e38, WITH_MUON, "shrink a head whose attention logits pass this; 0 for never"),
    REAL("optimizer.router_bias_rate", optimizer.router_bias_rate, "1e-3", 0, 1, WITH_ROUTER_BIAS, "how far a step moves each router bias towards balance; with model.weights the default is 0"),

    INTEGER("parallel.tp", parallel.tp, "1", 1, RANKS, MAY_CHANGE, "tensor ranks, which divide the heads, dense MLPs and vocabulary, and elsewhere the tokens"),
    INTEGER("parallel.cp", parallel.cp, "1", 1, RANKS, MAY_CHANGE, "context ranks, which divide each sequence"),
    INTEGER("parallel.pp", parallel.pp, "1", 1, LAYERS, MAY_CHANGE, "pipeline stages; data ranks are the job's ranks over tp x cp x pp"),
    INTEGER("parallel.vp", parallel.vp, NULL, 1, LAYERS, MAY_CHANGE | OPTIONAL, "chunks of the model on each stage (default: as parallel.layout has, or else 1)"),
    PLAIN(SETTING_TEXT, "parallel.layout", parallel.layout, NULL, MAY_CHANGE | WITH_PIPELINE, "the chunks, as a Megatron layout string (default: balanced by FLOPs)"),
    INTEGER("parallel.ep", parallel.ep, "1", 1, RANKS, MAY_CHANGE, "expert ranks, taken from a stage's tensor, context and data ranks"),
    INTEGER("parallel.domain", parallel.domain, NULL, 1, RANKS, MAY_CHANGE | OPTIONAL | WITH_EXPERT_RANKS, "consecutive ranks with fast links, to which a token crosses once (default: those of a host)"),
    REAL("parallel.capacity", parallel.capacity, "1.5", 0, 1e6, MAY_CHANGE | ABOVE_LEAST | WITH_EXPERT_RANKS, "an expert rank's buffers, over what even routing needs; the rest goes in further rounds"),
    CHOICE("parallel.dispatch", parallel.dispatch, "bf16", "bf16|mxfp8", MAY_CHANGE | WITH_EXPERT_RANKS | WITH_MXFP8, "type in which tokens go to their experts"),
    CHOICE("parallel.shard", parallel.shard, "optimizer", "optimizer|parameters", MAY_CHANGE, "what the ranks with the same weights divide: optimizer state, or weights and gradients too"),
    REAL("parallel.timeout", parallel.timeout, "600", 1, 1e9, MAY_CHANGE, "seconds that a rank may be silent or stalled before the job ends"),

    PLAIN(SETTING_TEXT, "cluster.hardware", cluster.hardware, NULL, MAY_CHANGE, "what `moxie plan` and `launch` plan for: a profile's name or file (default: this machine)"),
    INTEGER("cluster.devices", cluster.devices, NULL, 1, RANKS, MAY_CHANGE | OPTIONAL, "how many of those, each with one rank (default: the fewest that the layout needs)"),
    PLAIN(SETTING_TEXTS, "proxy.differences", proxy.differences, NULL, MAY_CHANGE, "how this differs from the run that it stands for, each as `KEY was VALUE` or in words; it adds to what the recipe extends, and cuts to model.config join it"),

    INTEGER("eval.every", eval.every, "250", 0, STEPS, MAY_CHANGE | WITH_TEXT, "steps between validation losses; the last step always has one. With train.epochs the default is an epoch, if that is less"),
    INTEGER("eval.sequences", eval.sequences, "64", 0, STEPS, MAY_CHANGE | WITH_TEXT, "most held-out sequences to use, evenly spaced; 0 for no validation"),
    INTEGER("checkpoint.every", checkpoint.every, "500", 0, STEPS, MAY_CHANGE, "steps between checkpoints; 0 for none at all"),
    INTEGER("checkpoint.keep", checkpoint.keep, "3", 0, STEPS, MAY_CHANGE | WITH_CHECKPOINTS, "how many of the newest to keep, beside the one with the best validation loss; 0 for all"),
    CHOICE("checkpoint.background", checkpoint.background, "auto", "auto|false|true", MAY_CHANGE | WITH_CHECKPOINTS, "write from a copy of the state while training goes on; auto does if the copy fits"),
    INTEGER("log.every", log.every, "10", 1, STEPS, MAY_CHANGE, "steps between progress lines when not on a terminal"),
    INTEGER("log.expert_load_every", log.expert_load_every, "1", 0, STEPS, MAY_CHANGE, "steps between expert loads in the metrics; 0 for none"),
    PLAIN(SETTING_FLAG, "log.tensorboard", log.tensorboard, "true", MAY_CHANGE, "write TensorBoard's event files too"),
    REAL("log.flush_seconds", log.flush_seconds, "30", 0, 1e6, MAY_CHANGE, "on a bucket, the longest that metrics wait for their segment"),
    REAL("lease.seconds", lease.seconds, "60", 1, 1e6, MAY_CHANGE, "on a bucket, how long the folder stays a job's after its last sign of life"),

    PLAIN(SETTING_VARIABLES, "env", env, NULL, MAY_CHANGE, "a section of environment variables for every rank, such as env.NCCL_DEBUG; only known tuning variables are written into files"),
    CHOICE("launch.target", launch.target, "local", "local|slurm|gke", LAUNCH, "where `moxie launch` takes the recipe"),
    PLAIN(SETTING_TEXT, "launch.name", launch.name, NULL, LAUNCH | WITH_SCHEDULER, "the job's name (default: from the recipe's)"),
    PLAIN(SETTING_TEXT, "launch.image", launch.image, NULL, LAUNCH | WITH_SCHEDULER, "the container image; GKE needs one"),
    PLAIN(SETTING_TEXT, "launch.program", launch.program, NULL, LAUNCH | WITH_SCHEDULER, "Moxie as the nodes find it (default: moxie in an image, and else this program)"),
    INTEGER("launch.devices_per_node", launch.devices_per_node, NULL, 1, 1024, LAUNCH | OPTIONAL | WITH_SCHEDULER, "ranks on each node (default: one for each of its GPUs; on CPUs, all on one node)"),
    INTEGER("launch.restarts", launch.restarts, "3", 0, 1e6, LAUNCH | WITH_SCHEDULER, "restarts in a row that may save no new checkpoint; on Slurm, also all restarts for a failure or the time limit; bad input gets none"),
    REAL("launch.hours", launch.hours, NULL, 0.01, 1e5, LAUNCH | OPTIONAL | WITH_SCHEDULER, "the time limit of one attempt (default: the site's)"),
    INTEGER("launch.grace", launch.grace, "300", 1, 65535, LAUNCH | FOR_NODES, "seconds that a job which is told to stop has to finish its step and save"),
    INTEGER("launch.port", launch.port, "29500", 1, 65535, LAUNCH | FOR_NODES, "where the ranks meet, on the first node"),
    PLAIN(SETTING_TEXTS, "launch.command_line", launch.command_line, NULL, LAUNCH | FOR_NODES, "in the recipe that a job's nodes get, the keys that were given on the command line; `moxie launch` writes it"),
    PLAIN(SETTING_FLAG, "launch.numa", launch.numa, "true", LAUNCH | FOR_NODES, "bind each rank to the cores and memory nearest its GPU"),

    PLAIN(SETTING_TEXT, "slurm.partition", slurm.partition, NULL, SLURM, "the partition (default: the site's)"),
    PLAIN(SETTING_TEXT, "slurm.account", slurm.account, NULL, SLURM, "the account to charge"),
    PLAIN(SETTING_TEXT, "slurm.qos", slurm.qos, NULL, SLURM, "the quality of service"),
    INTEGER("slurm.segment", slurm.segment, NULL, 0, RANKS, SLURM | OPTIONAL, "nodes that must share an NVLink domain, or 0 not to ask (default: as planned, where a domain has several nodes)"),
    PLAIN(SETTING_TEXT, "slurm.mpi", slurm.mpi, "pmix", SLURM, "how srun starts the ranks of a job on CPUs; `srun --mpi=list` names the ways"),
    CHOICE("slurm.containers", slurm.containers, "pyxis", "pyxis|apptainer", SLURM, "what runs launch.image"),
    PLAIN(SETTING_TEXTS, "slurm.mounts", slurm.mounts, NULL, SLURM, "further folders for the container, each as PATH or OUTSIDE:INSIDE"),
    PLAIN(SETTING_TEXTS, "slurm.options", slurm.options, NULL, SLURM, "further options for sbatch, such as --constraint=x"),

    PLAIN(SETTING_TEXT, "gke.machine", gke.machine, NULL, GKE, "a4x-max, a4x, a4, a3-ultra, a3-mega or a3-high (default: by cluster.hardware)"),
    PLAIN(SETTING_TEXT, "gke.namespace", gke.name_space, NULL, GKE, "the namespace (default: kubectl's)"),
    PLAIN(SETTING_TEXT, "gke.queue", gke.queue, NULL, GKE, "Kueue's local queue, which places the pods by topology"),
    PLAIN(SETTING_TEXT, "gke.priority_class", gke.priority_class, NULL, GKE, "the pods' priority class"),
    PLAIN(SETTING_TEXT, "gke.node_pool", gke.node_pool, NULL, GKE, "the node pool (default: any that suits)"),
    PLAIN(SETTING_TEXTS, "gke.requests", gke.requests, NULL, GKE, "what each pod asks for beside its GPUs, each RESOURCE=QUANTITY, such as memory=600Gi or ephemeral-storage=1Ti"),
    PLAIN(SETTING_TEXTS, "gke.node_labels", gke.node_labels, NULL, GKE, "further labels that the nodes must have, each KEY=VALUE, such as a reservation's"),
    PLAIN(SETTING_TEXTS, "gke.tolerations", gke.tolerations, NULL, GKE, "the keys of further taints that the pods tolerate"),
    CHOICE("gke.topology", gke.topology, "auto", "auto|required|preferred|none", GKE, "whether Kueue keeps the job in one block of the network; auto requires it on A4X and A4X MAX, and none asks for no placement at all"),
    INTEGER("gke.slice_nodes", gke.slice_nodes, NULL, 1, 1024, GKE | OPTIONAL, "nodes that are placed together in one NVLink domain (default: as the plan has it)"),
    PLAIN(SETTING_TEXT, "gke.service_account", gke.service_account, NULL, GKE, "the pods' service account, which may write to the bucket"),
    PLAIN(SETTING_TEXT, "gke.secret", gke.secret, NULL, GKE, "a Secret whose keys, such as HF_TOKEN, become the pods' variables"),
    PLAIN(SETTING_TEXT, "gke.pull_secret", gke.pull_secret, NULL, GKE, "a Secret for pulling the image"),
    PLAIN(SETTING_TEXT, "gke.bucket", gke.bucket, NULL, GKE, "the Cloud Storage bucket for the run's folder and its inputs"),
    PLAIN(SETTING_TEXT, "gke.mount", gke.mount, "/bucket", GKE, "where the pods see it"),
    PLAIN(SETTING_TEXTS, "gke.mount_options", gke.mount_options, NULL, GKE, "further options for gcsfuse"),
    PLAIN(SETTING_TEXTS, "gke.volumes", gke.volumes, NULL, GKE, "persistent volumes that all pods share, each CLAIM:PATH"),
    PLAIN(SETTING_FLAG, "gke.host_network", gke.host_network, "true", GKE, "the pods use their nodes' network; false claims the GPUs' interfaces instead"),
    PLAIN(SETTING_TEXTS, "gke.networks", gke.networks, NULL, GKE, "without that, the Networks of those interfaces (default: rdma-0 onwards, or vpc1 onwards on A3 Mega)"),
    PLAIN(SETTING_FLAG, "gke.privileged", gke.privileged, "true", GKE, "pods of several nodes are privileged, which RDMA on the nodes' network needs"),
    PLAIN(SETTING_TEXT, "gke.tcpxo_image", gke.tcpxo_image, NULL, GKE, "on A3 Mega, the TCPXO daemon that goes with the nodes' plugin (default: Google's v1.0.21)"),
    INTEGER("gke.shm_gib", gke.shm_gib, "250", 1, 1e5, GKE, "the limit of /dev/shm"),
    REAL("gke.keep_hours", gke.keep_hours, NULL, 0, 1e5, GKE | OPTIONAL, "how long a job that has ended stays on the cluster (default: until it is deleted)"),

    PLAIN(SETTING_TEXTS, "superseded", superseded, NULL, MAY_CHANGE | PER_RANK, "a run's record of the values that a command line replaced, which its recipe cannot bring back on resuming"),

    PLAIN(SETTING_TEXT, "model.config", model_config, NULL, MAY_CHANGE, "a config.json, a preset, or none (default: that of model.weights, or else glm-5.2-tiny)"),
    PLAIN(SETTING_PATH, "model.weights", model_weights, NULL, MAY_BE_NAME, "what to start from: a Hugging Face folder, a model's name on the hub, or a run's folder"),
    CHOICE("model.model_type", model.model_type, "glm_moe_dsa", "glm_moe_dsa|deepseek_v32|deepseek_v3|kimi_k2|glm4_moe_lite|deepseek_v2", 0, "the architecture"),
    MODEL_INTEGER(vocab_size, "154880", 2, TOKENS, MODEL_SIZE, "rows of the embedding and the head"),
    MODEL_INTEGER(hidden_size, "6144", 1, WIDTH, MODEL_SIZE, "width of the residual stream"),
    MODEL_INTEGER(num_hidden_layers, "78", 1, LAYERS, MODEL_SIZE, "layers; per-layer lists are cut to match"),
    MODEL_INTEGER(intermediate_size, "12288", 1, WIDTH, MODEL_SIZE, "width of a dense MLP"),
    MODEL_INTEGER(first_k_dense_replace, "3", 0, LAYERS, MODEL_PATTERN | INPUT_ONLY, "leading layers that have a dense MLP"),
    MODEL_LAYERS(mlp_layer_types, "dense|sparse", MODEL_PATTERN, "each layer's MLP, in place of that rule"),
    MODEL_REAL(rms_norm_eps, "1e-5", 1e-30, 1, 0, "epsilon of the norms on the residual stream"),
    MODEL_REAL(latent_norm_eps, "1e-6", 1e-30, 1, 0, "epsilon of MLA's two latent norms; GLM's default is rms_norm_eps"),
    MODEL_REAL(initializer_range, "0.02", 0, 1e38, ABOVE_LEAST, "standard deviation of the initial matrices"),
    MODEL_INTEGER(num_attention_heads, "64", 1, HEADS, MODEL_SIZE, "attention heads"),
    MODEL_INTEGER(num_key_value_heads, NULL, 1, HEADS, OPTIONAL | INPUT_ONLY, "must equal num_attention_heads"),
    MODEL_INTEGER(q_lora_rank, "2048", 1, HEAD_WIDTH, MODEL_SIZE | OPTIONAL, "width of the query latent; null for none"),
    MODEL_INTEGER(kv_lora_rank, "512", 1, HEAD_WIDTH, MODEL_SIZE, "width of the key-value latent"),
    MODEL_INTEGER(qk_nope_head_dim, "192", 1, HEAD_WIDTH, MODEL_SIZE, "a head's key width without RoPE"),
    MODEL_INTEGER(qk_rope_head_dim, "64", 2, HEAD_WIDTH, MODEL_SIZE, "a head's key width with RoPE"),
    MODEL_INTEGER(qk_head_dim, NULL, 1, WIDTH, OPTIONAL | INPUT_ONLY, "must be the sum of those two"),
    MODEL_INTEGER(v_head_dim, "256", 1, HEAD_WIDTH, MODEL_SIZE, "a head's value width"),
    MODEL_FLAG(rope_interleave, "true", 0, "RoPE pairs neighbours, rather than the two halves"),
    MODEL_INTEGER(max_position_embeddings, "202752", 1, 1e12, 0, "the intended context; a longer sequence gets a note"),
    MODEL_INTEGER(index_n_heads, "32", 1, HEADS, MODEL_SIZE | WITH_INDEXER, "indexer heads"),
    MODEL_INTEGER(index_head_dim, "128", 2, HEAD_WIDTH, MODEL_SIZE | WITH_INDEXER, "width of an indexer head"),
    MODEL_INTEGER(index_topk, "2048", 1, 1e12, MODEL_SIZE | WITH_INDEXER, "keys that each token attends to"),
    MODEL_FLAG(indexer_rope_interleave, "true", WITH_INDEXER, "as rope_interleave, for the indexer"),
    MODEL_INTEGER(index_topk_freq, "1", 1, LAYERS, MODEL_PATTERN | INPUT_ONLY | WITH_INDEXER, "one layer in this many has its own indexer"),
    MODEL_INTEGER(index_skip_topk_offset, "2", 0, LAYERS, INPUT_ONLY | WITH_INDEXER, "leading layers that all have one"),
    PLAIN(SETTING_TEXT, "model.index_topk_pattern", model.index_topk_pattern, NULL, INPUT_ONLY | WITH_INDEXER, "an F (full) or S (shared) for each layer, in place of that rule"),
    MODEL_LAYERS(indexer_types, "full|shared", MODEL_PATTERN | WITH_INDEXER, "the same as a list"),
    MODEL_INTEGER(n_routed_experts, "256", 1, EXPERTS, MODEL_SIZE, "experts in a MoE layer"),
    MODEL_INTEGER(num_experts_per_tok, "8", 1, EXPERTS, MODEL_SIZE, "experts that each token uses"),
    MODEL_INTEGER(n_shared_experts, "1", 0, 64, MODEL_SIZE, "experts that every token uses; may be 0"),
    MODEL_INTEGER(moe_intermediate_size, "2048", 1, WIDTH, MODEL_SIZE, "width of an expert"),
    MODEL_INTEGER(n_group, "1", 1, EXPERTS, MODEL_PATTERN | OPTIONAL, "groups of experts"),
    MODEL_INTEGER(topk_group, "1", 1, EXPERTS, MODEL_PATTERN | OPTIONAL, "groups that a token may use"),
    MODEL_FLAG(norm_topk_prob, "true", 0, "divide the chosen experts' scores by their sum"),
    MODEL_REAL(routed_scaling_factor, "2.5", 0, 1e38, ABOVE_LEAST, "scales the routed experts' output"),
    MODEL_INTEGER(num_nextn_predict_layers, "0", 0, MAX_MTP_DEPTH, MODEL_SIZE, "multi-token prediction layers; built only if loss.mtp is above 0"),
    MODEL_INTEGER(pad_token_id, NULL, 0, 1e12, OPTIONAL, "its embedding gets no gradient, as in transformers"),
    MODEL_INTEGER(bos_token_id, NULL, 0, 1e12, OPTIONAL, "recorded with the model"),
    {"model.eos_token_id", SETTING_INTEGERS, AT(model.eos_token_id), NULL, "recorded with the model", 0, 0, 1e12, NULL},
    CHOICE("model.scoring_func", model.scoring_func, "sigmoid", "sigmoid|softmax", 0, "the router's scores"),
    CHOICE("model.topk_method", model.topk_method, "noaux_tc", "noaux_tc|greedy|group_limited_greedy", 0, "how the router chooses; only the first has a bias"),
    MODEL_REAL(aux_loss_alpha, "0", 0, 1e6, INPUT_ONLY, "the default of loss.balance; 1e-4 for DeepSeek-V3 and its descendants"),
    FIXED("model.seq_aux", "true", INPUT_ONLY, "the balance loss is sequence-wise"),
    FIXED("model.moe_router_dtype", "float32", INPUT_ONLY, "the router's arithmetic"),
    FIXED("model.moe_layer_freq", "1", INPUT_ONLY, "use mlp_layer_types for other patterns"),
    FIXED("model.hidden_act", "silu|swish", INPUT_ONLY, "the MLPs' gate"),
    FIXED("model.attention_bias", "false", INPUT_ONLY, "no linear layer has a bias"),
    FIXED("model.mlp_bias", "false", INPUT_ONLY, "no linear layer has a bias"),
    FIXED("model.attention_dropout", "0", INPUT_ONLY, "there is no dropout"),
    FIXED("model.tie_word_embeddings", "false", INPUT_ONLY, "the head has its own weights"),
    FIXED("model.is_causal", "true", INPUT_ONLY, "no token attends to a later one"),
    FIXED("model.sliding_window", NULL, INPUT_ONLY, "attention has no window"),
    FIXED("model.attention_chunk_size", NULL, INPUT_ONLY, "attention has no chunks"),
    FIXED("model.per_layer_config", NULL, INPUT_ONLY, "all layers have the same sizes"),
    FIXED("model.configuration_files", NULL, INPUT_ONLY, "no other file replaces config.json"),
    CHOICE("model.rope_parameters.rope_type", model.rope_type, "default", "default|yarn", 0, "how RoPE is scaled; the section is also spelt rope_scaling"),
    YARN(factor, NULL, 1, OPTIONAL, "how far YaRN stretches the context"),
    INTEGER("model.rope_parameters.original_max_position_embeddings", model.yarn.original_max_position_embeddings, NULL, 1, 1e12, OPTIONAL | WITH_YARN, "the context before that"),
    YARN(beta_fast, "32", 0, ABOVE_LEAST, "pairs that turn more often than this in it are kept"),
    YARN(beta_slow, "1", 0, ABOVE_LEAST, "pairs that turn less often than this are slowed in full"),
    YARN(mscale, NULL, 0, OPTIONAL, "YaRN's gain on the rotary columns"),
    YARN(mscale_all_dim, NULL, 0, OPTIONAL, "YaRN's gain on all columns"),
    YARN(attention_factor, NULL, 0, OPTIONAL, "replaces the gain on the rotary columns"),
    FIXED("model.rope_parameters.truncate", "true", INPUT_ONLY | WITH_YARN, "YaRN's ramp starts and ends on whole pairs"),
    FIXED("model.rope_parameters.partial_rotary_factor", "1", INPUT_ONLY, "RoPE turns all of qk_rope_head_dim"),
    REAL("model.rope_parameters.rope_theta", model.rope_theta, "10000", 1, 1e30, ABOVE_LEAST, "RoPE's base; also spelt model.rope_theta"),
    {0},
};
// clang-format on

_Static_assert(COUNT_OF(SETTINGS) <= MAX_SETTINGS, "a Recipe keeps the source of each");
