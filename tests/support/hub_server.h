// A mock of the Hugging Face hub on a loopback port, with fault injection. It has one model,
// org/model, whose files are those in served/COMMIT/.
#pragma once

#include "support/check.h"

#define FIRST_COMMIT "1111111111111111111111111111111111111111"
#define SECOND_COMMIT "2222222222222222222222222222222222222222"

typedef struct {
    const char *on;      // a prefix of the log line of the requests to affect
    int times;           // 0 for every request
    int status;          // to answer with, in place of the file
    const char *headers; // each with its CRLF; they replace those that describe the file
    int64_t cut_after;   // bytes of the body, if not 0
    double seconds;      // the time that sending the body takes
    bool stalls;         // at the cut, without closing
    bool hangs_up, corrupts, ignores_range;
} Fault;

typedef struct HubServer HubServer;

// Starts the server, and sets HF_ENDPOINT to it for this process and its children. The branch main
// is at FIRST_COMMIT. leave_hub_folder() stops the server.
HubServer *hub_server_start(void);

// A second server, to which the first then redirects for safetensors files.
HubServer *hub_server_add_store(HubServer *hub);

// Points this process at a port that refuses connections, and is held by the socket returned.
int hub_make_unreachable(void);

int leave_hub_folder(void **state);
#define HUB_TEST(function) \
    cmocka_unit_test_setup_teardown(function, enter_scratch_folder, leave_hub_folder)

const char *hub_server_address(const HubServer *server); // http://HOST:PORT
void hub_server_move_main(HubServer *server, const char *commit);
void hub_server_fail(HubServer *server, Fault fault); // replaces the previous fault

// The requests since the last call, each as "METHOD FILE[ from BYTE][ with TOKEN]\n".
const char *hub_server_log(HubServer *server);

void serve_file(const char *commit, const char *file, const void *bytes, int64_t size);

// Serves a fixture's config.json and model.safetensors.
void serve_model(const char *commit, const char *folder);
