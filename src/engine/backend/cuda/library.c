// The library's matrices are column-major, so it sees each of ours transposed, and is asked for
// out^T = b^T * a^T: its A is our b, and its B our a.
#include "engine/backend/cuda/library.h"

#include <cublasLt.h>
#include <stdlib.h>

#include "engine/backend/cuda/check.h"
#include "engine/backend/cuda/staging.h"

enum { A, B, C, D, OPERANDS };

// In the library's terms. Every field is as wide, so that a Problem can be compared as bytes.
typedef struct {
    int64_t type, rows, cols, leading, step, transposed, alignment;
} Operand;

typedef struct {
    Operand operands[OPERANDS];
    int64_t batch, room_bytes;
} Problem;

typedef struct {
    Problem problem;
    cublasLtMatmulHeuristicResult_t best; // it has an algorithm only if its state is success
    int64_t last_use;                     // 0 while it is empty
} Choice;

enum { SETS = 1024, WAYS = 4 };

// The descriptors are made once and rewritten for each call, which takes a few dozen stores.
struct Library {
    cublasLtHandle_t handle;
    cublasLtMatmulDesc_t plain, scaled;
    cublasLtMatrixLayout_t layouts[OPERANDS];
    cublasLtMatmulPreference_t preference;
    int64_t calls;
    Choice choices[SETS][WAYS];
};

static void check(cublasStatus_t status, const char *call) {
    if (status != CUBLAS_STATUS_SUCCESS)
        gpu_failed(cublasLtGetStatusString(status), call);
}

#define CHECKED(call) check(call, #call)

// The library refuses a value that is not of the attribute's own size.
#define SET(Kind, object, attribute, Type, value)                                                \
    check(cublasLt##Kind##SetAttribute(object, attribute, &(Type){(Type)(value)}, sizeof(Type)), \
          #attribute)

struct Library *library_open(Error *error) {
    cublasLtHandle_t handle;
    const cublasStatus_t status = cublasLtCreate(&handle);
    if (status != CUBLAS_STATUS_SUCCESS) {
        error_set(error, ERROR_RUN, "cuBLASLt cannot start: %s", cublasLtGetStatusString(status));
        return NULL;
    }
    struct Library *library = allocate(1, sizeof *library);
    library->handle = handle;
    // This compute type allows neither TF32 nor narrower sums.
    CHECKED(cublasLtMatmulDescCreate(&library->plain, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    CHECKED(cublasLtMatmulDescCreate(&library->scaled, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    SET(MatmulDesc, library->scaled, CUBLASLT_MATMUL_DESC_A_SCALE_MODE, int32_t,
        CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0);
    SET(MatmulDesc, library->scaled, CUBLASLT_MATMUL_DESC_B_SCALE_MODE, int32_t,
        CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0);
    for (int i = 0; i < OPERANDS; i++)
        CHECKED(cublasLtMatrixLayoutCreate(&library->layouts[i], CUDA_R_32F, 1, 1, 1));
    CHECKED(cublasLtMatmulPreferenceCreate(&library->preference));
    // A sum may be split only if its parts stay in FP32, and a later pass adds them.
    SET(MatmulPreference, library->preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t,
        CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
    return library;
}

void library_close(struct Library *library) {
    CHECKED(cublasLtMatmulPreferenceDestroy(library->preference));
    for (int i = 0; i < OPERANDS; i++)
        CHECKED(cublasLtMatrixLayoutDestroy(library->layouts[i]));
    CHECKED(cublasLtMatmulDescDestroy(library->scaled));
    CHECKED(cublasLtMatmulDescDestroy(library->plain));
    CHECKED(cublasLtDestroy(library->handle));
    free(library);
}

static Operand operand_of(Tensor t, int64_t step, bool transposed) {
    REQUIRE(t.rows > 0 && t.cols > 0 && t.rows <= INT32_MAX && t.cols <= INT32_MAX && step >= 0);
    // A single row may have any stride.
    const int64_t leading = t.rows > 1 ? t.stride : max_i64(t.stride, t.cols);
    const uintptr_t bits =
        (uintptr_t)t.data | (uintptr_t)((leading | step) * dtype_size(t.dtype)) | MEMORY_ALIGNMENT;
    return (Operand){.type = t.dtype == DTYPE_F32    ? CUDA_R_32F
                             : t.dtype == DTYPE_BF16 ? CUDA_R_16BF
                                                     : CUDA_R_8F_E4M3,
                     .rows = t.cols,
                     .cols = t.rows,
                     .leading = leading,
                     .step = step,
                     .transposed = transposed,
                     .alignment = (int64_t)(bits & -bits)};
}

static void describe(struct Library *library, cublasLtMatmulDesc_t product, const Problem *p) {
    SET(MatmulDesc, product, CUBLASLT_MATMUL_DESC_TRANSA, int32_t,
        p->operands[A].transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    SET(MatmulDesc, product, CUBLASLT_MATMUL_DESC_TRANSB, int32_t,
        p->operands[B].transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    for (int i = 0; i < OPERANDS; i++) {
        const Operand *o = &p->operands[i];
        cublasLtMatrixLayout_t layout = library->layouts[i];
        SET(MatrixLayout, layout, CUBLASLT_MATRIX_LAYOUT_TYPE, uint32_t, o->type);
        SET(MatrixLayout, layout, CUBLASLT_MATRIX_LAYOUT_ROWS, uint64_t, o->rows);
        SET(MatrixLayout, layout, CUBLASLT_MATRIX_LAYOUT_COLS, uint64_t, o->cols);
        SET(MatrixLayout, layout, CUBLASLT_MATRIX_LAYOUT_LD, int64_t, o->leading);
        SET(MatrixLayout, layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, int32_t, p->batch);
        SET(MatrixLayout, layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, int64_t, o->step);
    }
}

// Of the problem that the descriptors hold. Nothing is timed, so every run chooses the same.
static cublasLtMatmulHeuristicResult_t ask(struct Library *library, cublasLtMatmulDesc_t product,
                                           const Problem *p) {
    static const cublasLtMatmulPreferenceAttributes_t ALIGNMENTS[OPERANDS] = {
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES};
    const Operand *o = p->operands;
    for (int i = 0; i < OPERANDS; i++)
        SET(MatmulPreference, library->preference, ALIGNMENTS[i], uint32_t, o[i].alignment);
    SET(MatmulPreference, library->preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t,
        p->room_bytes);
    cublasLtMatmulHeuristicResult_t best = {0};
    int found = 0;
    const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
        library->handle, product, library->layouts[A], library->layouts[B], library->layouts[C],
        library->layouts[D], library->preference, 1, &best, &found);
    if (status != CUBLAS_STATUS_SUCCESS || !found)
        best.state = status ? status : CUBLAS_STATUS_NOT_SUPPORTED;
    return best;
}

static Choice *set_of(struct Library *library, const Problem *p) {
    uint64_t words[sizeof *p / sizeof(uint64_t)], hash = 0;
    memcpy(words, p, sizeof words);
    for (size_t i = 0; i < COUNT_OF(words); i++)
        hash = (hash ^ hash >> 32 ^ words[i]) * 0x9E3779B97F4A7C15;
    return library->choices[(hash >> 32) % SETS];
}

static const cublasLtMatmulHeuristicResult_t *
choose(struct Library *library, cublasLtMatmulDesc_t product, const Problem *p) {
    Choice *set = set_of(library, p), *oldest = set;
    for (Choice *choice = set; choice < set + WAYS; choice++) {
        if (memcmp(&choice->problem, p, sizeof *p) == 0) {
            choice->last_use = ++library->calls;
            return &choice->best;
        }
        oldest = choice->last_use < oldest->last_use ? choice : oldest;
    }
    *oldest = (Choice){*p, ask(library, product, p), ++library->calls};
    return &oldest->best;
}

// A large product would be so slow without the library that it is better to say so.
static void do_without(const MatmulArgs *a, const uint8_t *a_scales, const uint8_t *b_scales,
                       cublasStatus_t status) {
    enum { MAX_TERMS = 1 << 30 };
    const int64_t depth = a->transpose_a ? a->a.rows : a->a.cols;
    if (status != CUBLAS_STATUS_NOT_SUPPORTED ||
        max_i64(a->batch, 1) * tensor_elements(a->out) > MAX_TERMS / depth)
        gpu_failed(cublasLtGetStatusString(status),
                   string_format("cuBLASLt's product of %lld x %lld x %lld "
                                 "(CUBLASLT_LOG_LEVEL=5 says more)",
                                 (long long)a->out.rows, (long long)a->out.cols, (long long)depth));
    multiply_plainly(a, a_scales, b_scales);
}

static void multiply(struct Library *library, const MatmulArgs *a, const uint8_t *a_scales,
                     const uint8_t *b_scales, LibraryWorkspace room) {
    if (tensor_elements(a->out) == 0)
        return;
    const bool batched = a->batch > 1;
    const Tensor addend = tensor_present(a->addend) ? a->addend : a->out;
    REQUIRE(addend.dtype == a->out.dtype && a->batch <= INT32_MAX);
    const Problem problem = {{[A] = operand_of(a->b, batched * a->b_step, a->transpose_b),
                              [B] = operand_of(a->a, batched * a->a_step, a->transpose_a),
                              [C] = operand_of(addend, batched * a->out_step, false),
                              [D] = operand_of(a->out, batched * a->out_step, false)},
                             max_i64(a->batch, 1),
                             room.bytes};
    cublasLtMatmulDesc_t product = a_scales ? library->scaled : library->plain;
    describe(library, product, &problem);
    const float alpha = 1, beta = tensor_present(a->addend) ? 1 : 0;
    const cublasLtMatmulHeuristicResult_t *best = choose(library, product, &problem);
    const cublasLtMatrixLayout_t *layouts = library->layouts;
    cublasStatus_t status = best->state;
    if (status == CUBLAS_STATUS_SUCCESS)
        status = cublasLtMatmul(
            library->handle, product, &alpha, a->b.data, layouts[A], a->a.data, layouts[B], &beta,
            addend.data, layouts[addend.data == a->out.data ? D : C], a->out.data, layouts[D],
            &best->algo, room.memory, (size_t)room.bytes, COMPUTE_STREAM);
    if (status != CUBLAS_STATUS_SUCCESS)
        do_without(a, a_scales, b_scales, status);
}

void library_multiply(const Backend *backend, const MatmulArgs *args, LibraryWorkspace room) {
    multiply(gpu_of(backend)->library, args, NULL, NULL, room);
}

static Tensor codes_of(PackedMx packed, int64_t lanes) {
    REQUIRE(lanes <= packed.lanes);
    return (Tensor){(char *)packed.codes, DTYPE_E4M3, lanes, packed.depth, packed.depth};
}

void library_multiply_packed(const Backend *backend, Tensor out, PackedMx a, PackedMx b,
                             Tensor addend, LibraryWorkspace room) {
    struct Library *library = gpu_of(backend)->library;
    // The choice of an algorithm needs these too, though not what they point to.
    SET(MatmulDesc, library->scaled, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, void *, b.scales);
    SET(MatmulDesc, library->scaled, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, void *, a.scales);
    multiply(library,
             &(MatmulArgs){.out = out,
                           .a = codes_of(a, out.rows),
                           .b = codes_of(b, out.cols),
                           .addend = addend,
                           .transpose_b = true},
             a.scales, b.scales, room);
}
