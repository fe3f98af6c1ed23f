// A stand-in for the Hugging Face hub on a loopback port, with faults to order. It has one model,
// org/model, whose files are those in served/COMMIT/.
#pragma once

#include "support/check.h"

#define FIRST_COMMIT "1111111111111111111111111111111111111111"
#define SECOND_COMMIT "2222222222222222222222222222222222222222"

typedef struct {
    const char *on;      // the start of the line that a request has in the log
    int times;           // 0 for ever
    int status;          // to answer with, in place of the file
    const char *headers; // each with its CRLF; they replace those that describe the file
    int64_t cut_after;   // bytes of the body, if not 0
    double seconds;      // that the body takes
    bool stalls;         // at the cut, without closing
    bool hangs_up, corrupts, ignores_range;
} Fault;

typedef struct HubServer HubServer;

// Also points this process and its children at it. Its branch main is at FIRST_COMMIT. It stops
// with leave_hub_folder().
HubServer *hub_server_start(void);

// A second server, to which the first then redirects for safetensors files.
HubServer *hub_server_add_store(HubServer *hub);

// Points this process at a port that refuses connections, and is held by the socket returned.
int hub_put_out_of_reach(void);

int leave_hub_folder(void **state);
#define HUB_TEST(function) \
    cmocka_unit_test_setup_teardown(function, enter_scratch_folder, leave_hub_folder)

const char *hub_server_address(const HubServer *server); // http://HOST:PORT
void hub_server_move_main(HubServer *server, const char *commit);
void hub_server_fail(HubServer *server, Fault fault); // it replaces the last

// The requests since the last call, each as "METHOD FILE[ from BYTE][ with TOKEN]\n".
const char *hub_server_log(HubServer *server);

void serve_file(const char *commit, const char *file, const void *bytes, int64_t size);

// A fixture's config.json and model.safetensors.
void serve_model(const char *commit, const char *folder);
