#include "data/corpus.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/file.h"

enum { MOST_FOLDER_DEPTH = 32 };

static bool starts_with(const CorpusFile *file, const char *magic) {
    return file->size >= (int64_t)strlen(magic) && memcmp(file->bytes, magic, strlen(magic)) == 0;
}

static bool check_file(const CorpusFile *file, const char *path, int64_t vocab_size,
                       const Notes *notes, Error *error) {
    if (starts_with(file, "\x1F\x8B\x08") || starts_with(file, "\x28\xB5\x2F\xFD") ||
        starts_with(file, "PK\x03\x04"))
        return fail_input(error, "%s is compressed; unpack it first", path);
    if (starts_with(file, "\xFF\xFE") || starts_with(file, "\xFE\xFF"))
        note(notes,
             "%s is UTF-16, and is read byte by byte as it is; as UTF-8 it would train better",
             path);
    for (int64_t i = 0; vocab_size < 256 && i < file->size; i++) {
        if (file->bytes[i] >= vocab_size)
            return fail_input(error,
                              "%s has the byte %d at offset %lld, but model.vocab_size is %lld",
                              path, file->bytes[i], (long long)i, (long long)vocab_size);
    }
    return true;
}

static bool add_file(Corpus *corpus, const char *path, int64_t vocab_size, const Notes *notes,
                     Error *error) {
    int64_t size;
    const int fd = file_open_input(path, &size, error);
    if (fd < 0)
        return false;
    void *bytes = mmap(NULL, (size_t)size, PROT_READ, MAP_PRIVATE, fd, 0);
    const int cause = errno;
    close(fd);
    if (bytes == MAP_FAILED)
        return fail_input(error, "cannot map %s: %s", path, strerror(cause));
    corpus->files = reallocate(corpus->files, corpus->count + 1, sizeof *corpus->files);
    corpus->files[corpus->count] = (CorpusFile){bytes, corpus->size, size};
    corpus->size += size;
    return check_file(&corpus->files[corpus->count++], path, vocab_size, notes, error);
}

// NOLINTNEXTLINE(misc-no-recursion): bounded by MOST_FOLDER_DEPTH
static bool list_files(StringList *files, const char *path, const char *excluded, int depth,
                       Error *error) {
    if (!path_is_folder(path)) {
        string_list_take(files, string_copy(path));
        return true;
    }
    if (depth > MOST_FOLDER_DEPTH)
        return fail_input(error, "folders are nested too deeply, or in a loop, at %s", path);
    const size_t before = files->count;
    StringList names;
    bool ok = folder_list(path, &names, error);
    for (size_t i = 0; ok && i < names.count; i++) {
        char *inner = string_format("%s/%s", path, names.items[i]);
        ok = strcmp(inner, excluded) == 0 || list_files(files, inner, excluded, depth + 1, error);
        free(inner);
    }
    string_list_free(&names);
    return ok && (depth > 0 || files->count > before ||
                  fail_input(error, "the folder %s has no files", path));
}

bool corpus_open(Corpus *corpus, const StringList *paths, const char *excluded, int64_t vocab_size,
                 const Notes *notes, Error *error) {
    *corpus = (Corpus){0};
    StringList files = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < paths->count; i++)
        ok = strcmp(paths->items[i], excluded) != 0
                 ? list_files(&files, paths->items[i], excluded, 0, error)
                 : fail_input(error, "%s is the run's own folder", excluded);
    for (size_t i = 0; ok && i < files.count; i++)
        ok = add_file(corpus, files.items[i], vocab_size, notes, error);
    string_list_free(&files);
    return ok || fail_within(error, "data.path");
}

void corpus_close(Corpus *corpus) {
    for (size_t i = 0; i < corpus->count; i++)
        munmap((void *)corpus->files[i].bytes, (size_t)corpus->files[i].size);
    free(corpus->files);
    *corpus = (Corpus){0};
}

static const CorpusFile *file_at(const Corpus *corpus, int64_t place) {
    size_t low = 0, high = corpus->count;
    while (high - low > 1) {
        const size_t middle = (low + high) / 2;
        *(corpus->files[middle].start <= place ? &low : &high) = middle;
    }
    return &corpus->files[low];
}

void corpus_read(const Corpus *corpus, int64_t first, int64_t count, int32_t *tokens) {
    REQUIRE(first >= 0 && first + count <= corpus->size);
    const CorpusFile *file = file_at(corpus, first);
    for (int64_t i = 0; i < count; i++) {
        if (first + i == file->start + file->size)
            file++;
        tokens[i] = file->bytes[first + i - file->start];
    }
}

uint64_t corpus_fingerprint(const Corpus *corpus) {
    enum { BLOCK = 1 << 16, MOST_BLOCKS = 1024 };
    int32_t *tokens = allocate(BLOCK, sizeof *tokens);
    const int64_t step = max_i64(BLOCK, ceil_div(corpus->size, MOST_BLOCKS));
    uint64_t hash = (uint64_t)corpus->size;
    for (int64_t first = 0; first < corpus->size; first += step) {
        const int64_t count = min_i64(BLOCK, corpus->size - first);
        corpus_read(corpus, first, count, tokens);
        hash = XXH3_64bits_withSeed(tokens, (size_t)count * sizeof *tokens, hash);
    }
    free(tokens);
    return hash;
}
