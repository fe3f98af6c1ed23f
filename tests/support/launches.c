#include "support/launches.h"

#include "run/checkpoint/distributed_checkpoint.h"
#include "run/checkpoint/store.h"

static void gather(void *context, const char *message) {
    Written *written = context;
    written->notes = text_of("%s%s\n", written->notes, message);
}

Written try_writing(const Launcher *launcher, const char *settings,
                    const char *(*view_of)(const Launch *)) {
    Written written = {.notes = ""};
    const Notes notes = {gather, &written};
    const Draft draft = {"tiny", split_words(settings)};
    Launch launch;
    Error error;
    if (launch_open(&launch, &draft, &notes, &error))
        written.text = keep(launcher->write(&launch, &notes, &error));
    if (!written.text)
        written.notes = text_of("%s: %s", error.kind == ERROR_INPUT ? "bad" : "?", error.message);
    else if (view_of)
        written.view = view_of(&launch);
    launch_free(&launch);
    return written;
}

void pretend_checkpoint(const char *out, int64_t step) {
    const char *folder = keep(store_step_folder(text_of("%s/checkpoints", out), step));
    assert_ok(folder_create(folder, &error));
    write_text(text_of("%s/%s", folder, CHECKPOINT_MANIFEST), "{}");
}
