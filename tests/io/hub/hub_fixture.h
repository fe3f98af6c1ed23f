// The model and the mock hub that the hub's tests share.
#pragma once

#include "support/hub_server.h"
#include "support/process.h"

#define WEIGHTS "model.safetensors"
#define SERVED "served/" FIRST_COMMIT "/"
#define CACHED "hub/models--org--model/"
#define SNAPSHOT CACHED "snapshots/" FIRST_COMMIT "/"
#define TOKEN "hf_MadeUpForThisTest"
#define TRAIN \
    "train data.mock=true train.seq_len=8 train.steps=3 train.global_batch=1 train.threads=1 "

static inline void empty_cache(void) {
    assert_int_equal(finish(start_command("rm -rf hub")).status, 0);
}

// The timeouts are long, so that a busy machine does not look like a fault.
static inline HubServer *start_hub(void) {
    serve_model(FIRST_COMMIT, FIXTURES "/glm");
    setenv("MOXIE_HUB_BACKOFF", "0.0005", 1);
    setenv("HF_HUB_ETAG_TIMEOUT", "120", 1);
    setenv("HF_HUB_DOWNLOAD_TIMEOUT", "120", 1);
    return hub_server_start();
}
