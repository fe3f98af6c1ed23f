// The section of runs' memory.
#include <stdlib.h>
#include <strings.h>

#include "tools/plan/local.h"
#include "tools/report/memory_chart.h"
#include "tools/report/run_sections.h"

static double field(const json_t *object, const char *key) {
    return json_number_value(json_object_get(object, key));
}

// Of that pipeline stage, or of all for -1. NULL if there is none.
static const json_t *peak_rank(const ReportedRun *run, int64_t stage) {
    const json_t *peak_rank = NULL;
    for (size_t i = 0; i < json_array_size(run->ranks); i++) {
        const json_t *rank = json_array_get(run->ranks, i);
        if ((stage < 0 || field(rank, "stage") == (double)stage) &&
            field(rank, "peak_bytes") > field(peak_rank, "peak_bytes"))
            peak_rank = rank;
    }
    return peak_rank;
}

static double capacity_of(const Hardware *hardware, const ReportedRun *run) {
    const int64_t ranks_per_device =
        hardware->kind == HARDWARE_CPU ? (int64_t)json_array_size(run->ranks) : 1;
    return hardware->memory_gib * 0x1p30 / (double)max_i64(ranks_per_device, 1);
}

// A recipe may name hardware that it did not run on, such as GPUs for a trial on a CPU.
static double capacity_in_recipe(const ReportedRun *run) {
    const char *name = run->recipe.cluster.hardware;
    Hardware hardware = {0};
    const bool suits = name && strcasecmp(name, LOCAL_HARDWARE) != 0 &&
                       hardware_read(&hardware, name, NULL, &(Error){0}) &&
                       (hardware.kind == HARDWARE_CPU) == (run->recipe.train.device == DEVICE_CPU);
    const double capacity = suits ? capacity_of(&hardware, run) : 0;
    hardware_free(&hardware);
    return capacity;
}

static MemoryRow row_of(const json_t *rank, double peak_bytes) {
    const json_t *kinds = json_object_get(rank, "memory");
    MemoryRow row = {.capacity = field(rank, "capacity_bytes")};
    for (MemoryKind kind = 0; kind < MEMORY_KINDS; kind++)
        row.bytes[kind] = field(kinds, memory_kind_name(kind));
    row.bytes[USE_STAGING] = field(rank, "staging_bytes");
    row.bytes[USE_OTHER] = kinds ? 0 : peak_bytes;
    return row;
}

// A row for each stage. Returns how many.
static size_t add_rows(MemoryRow *rows, const Runs *runs, int index, const Hardware *hardware) {
    const ReportedRun *run = &runs->items[index];
    // A job that is going on may have another layout than the one that last wrote ranks.json.
    const bool by_rank = field(peak_rank(run, -1), "peak_bytes") == run->peak_bytes;
    const int64_t stages = by_rank ? run->recipe.parallel.pp : 1;
    const double planned = hardware ? 0 : capacity_in_recipe(run);
    for (int64_t stage = 0; stage < stages; stage++) {
        const json_t *rank = by_rank ? peak_rank(run, stage) : NULL;
        MemoryRow *row = &rows[stage];
        *row = row_of(rank, by_rank ? field(rank, "peak_bytes") : run->peak_bytes);
        if (run->recipe.train.device != DEVICE_CPU) // a GPU's copy is in the host's memory
            row->bytes[USE_STAGING] = 0;
        if (hardware || row->capacity <= 0)
            row->capacity = hardware ? capacity_of(hardware, run) : planned;
        row->label = stages > 1 ? string_format("%s%sstage %lld", run_label(runs, index),
                                                runs->count > 1 ? ", " : "", (long long)stage)
                                : string_copy(run->name);
    }
    return (size_t)stages;
}

void draw_run_memory(Html *page, const Runs *runs, const Hardware *hardware) {
    size_t stages = 0, count = 0;
    for (int i = 0; i < runs->count; i++)
        stages += (size_t)runs->items[i].recipe.parallel.pp;
    MemoryRow *rows = allocate(stages, sizeof *rows);
    for (int i = 0; i < runs->count; i++)
        count += add_rows(rows + count, runs, i, hardware);
    bool is_capacity_missing = false;
    for (size_t i = 0; i < count; i++)
        is_capacity_missing |= rows[i].capacity <= 0;
    memory_chart_draw(page, rows, count, "all tensors");
    free(rows);
    html(page, "<p class=note>Measured, on the fullest device of each stage. Code, stacks and "
               "libraries take some more.");
    if (hardware)
        html(page, " The capacity is that of %s.", hardware->name);
    html(page, "</p>\n");
    if (is_capacity_missing)
        page_missing_data(page, "",
                          "A job records its capacity and the kinds of memory when it ends. For a "
                          "capacity without that, add",
                          "--hardware NAME");
}
