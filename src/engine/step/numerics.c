#include "engine/step/numerics.h"

#include <math.h>
#include <stdio.h>

#include "engine/comm/collectives.h"

static const char *const OPERAND_NAMES[OPERANDS] = {"input", "weight", "gradient"};

typedef struct {
    char layer[NAME_SIZE];
    double underflow[OPERANDS], error[OPERANDS];
} Numerics;

void numerics_join(const ParamTable *params, Comm *comm) {
    for (size_t p = 0; p < params->count; p++) {
        const Tensor numerics = params->items[p]->numerics;
        double sums[OPERANDS * MX_STATISTICS];
        if (tensor_present(numerics)) {
            device_read(params->device, sums, numerics);
            comm_all_reduce(comm, comm_world(comm), ALL_REDUCE_SUM, sums, COUNT_OF(sums));
            device_write(params->device, numerics, sums);
        }
    }
}

// False if the step did not quantise the parameter. Stacked matrices go by their first's name.
static bool read_numerics(const Param *param, Numerics *numerics) {
    if (!tensor_present(param->numerics))
        return false;
    double sums[OPERANDS][MX_STATISTICS];
    device_read(param->table->device, sums, param->numerics);
    const char *name = param->spec.parts[0].name;
    snprintf(numerics->layer, sizeof numerics->layer, "%s%.*s", param->prefix,
             (int)strcspn(name, "."), name);
    for (int i = 0; i < OPERANDS; i++) {
        numerics->underflow[i] = sums[i][MX_UNDERFLOWED] / fmax(sums[i][MX_NONZERO], 1);
        numerics->error[i] =
            sums[i][MX_SQUARES] == 0 ? 0 : sqrt(sums[i][MX_ERROR_SQUARES] / sums[i][MX_SQUARES]);
    }
    return sums[OPERAND_WEIGHT][MX_NONZERO] > 0;
}

char *numerics_json(const ParamTable *params) {
    char *text = NULL;
    size_t size = 0;
    FILE *stream = open_memstream(&text, &size);
    REQUIRE(stream);
    const char *separator = "";
    Numerics n;
    fputc('{', stream);
    for (size_t p = 0; p < params->count; p++) {
        if (!read_numerics(params->items[p], &n))
            continue;
        fprintf(stream, "%s\"%s\":", separator, n.layer);
        for (int i = 0; i < OPERANDS; i++) {
            fprintf(stream, "%c\"%s\":{\"underflow\":%.4g,\"error\":", i ? ',' : '{',
                    OPERAND_NAMES[i], n.underflow[i]);
            if (isfinite(n.error[i]))
                fprintf(stream, "%.4g}", n.error[i]);
            else
                fputs("null}", stream);
        }
        fputc('}', stream);
        separator = ",";
    }
    fputc('}', stream);
    fclose(stream);
    return text;
}

void numerics_note_worst(const ParamTable *params, const Notes *notes) {
    Numerics n, lossy = {0}, rough = {0};
    int lossy_operand = 0, rough_operand = 0;
    for (size_t p = 0; p < params->count; p++) {
        const bool quantized = read_numerics(params->items[p], &n);
        for (int i = 0; quantized && i < OPERANDS; i++) {
            if (n.underflow[i] >= lossy.underflow[lossy_operand])
                lossy = n, lossy_operand = i;
            if (n.error[i] >= rough.error[rough_operand])
                rough = n, rough_operand = i;
        }
    }
    if (*rough.layer)
        note(notes,
             "MXFP8 at its worst: %.2g%% underflow in the %s of %s, and %.2g%% error in the %s of "
             "%s",
             100 * lossy.underflow[lossy_operand], OPERAND_NAMES[lossy_operand], lossy.layer,
             100 * rough.error[rough_operand], OPERAND_NAMES[rough_operand], rough.layer);
}
