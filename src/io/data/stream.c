#include "io/data/stream.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <zstd_errors.h>

#include "base/file.h"
#include "base/text.h"

static bool refill(InputStream *s, Error *error) {
    if (s->input.pos < s->input.size)
        return true;
    const int64_t count = min_i64(STREAM_BLOCK, s->size - s->position);
    s->input = (ZSTD_inBuffer){s->raw, (size_t)count};
    s->position += count;
    return file_read_at(s->fd, s->path, s->position - count, s->raw, count, error);
}

static bool starts_zstd(const unsigned char *bytes, size_t size) {
    const bool is_skippable =
        size >= 4 && bytes[0] >> 4 == 5 && bytes_start_with(bytes + 1, 3, "\x2A\x4D\x18");
    return is_skippable || bytes_start_with(bytes, size, "\x28\xB5\x2F\xFD");
}

InputStream *stream_open(const char *path, bool decodes, Error *error) {
    InputStream *s = allocate(1, sizeof *s);
    s->path = path;
    s->decodes = decodes;
    s->fd = file_open_input(path, &s->size, error);
    if (s->fd < 0 || !refill(s, error)) {
        stream_close(s);
        return NULL;
    }
    s->is_gzip = bytes_start_with(s->raw, s->input.size, "\x1F\x8B\x08");
    if (s->is_gzip)
        REQUIRE(inflateInit2(&s->gzip, MAX_WBITS + 16) == Z_OK); // 16 asks for gzip's wrapper
    if (starts_zstd(s->raw, s->input.size)) {
        s->zstd = ZSTD_createDCtx();
        REQUIRE(s->zstd);
        ZSTD_DCtx_setParameter(s->zstd, ZSTD_d_windowLogMax, // for `zstd --long` files
                               ZSTD_dParam_getBounds(ZSTD_d_windowLogMax).upperBound);
    }
    s->is_compressed = s->is_gzip || s->zstd;
    return s;
}

void stream_close(InputStream *s) {
    if (!s)
        return;
    if (s->fd >= 0)
        close(s->fd);
    if (s->is_gzip)
        inflateEnd(&s->gzip);
    ZSTD_freeDCtx(s->zstd);
    bytes_free(&s->block);
    free(s);
}

// Each step function moves bytes from `raw` to `out`, and returns an error message or NULL.
static const char *step_plain(InputStream *s, ZSTD_outBuffer *out) {
    const size_t count =
        (size_t)min_i64((int64_t)(out->size - out->pos), (int64_t)(s->input.size - s->input.pos));
    memcpy((char *)out->dst + out->pos, s->raw + s->input.pos, count);
    out->pos += count;
    s->input.pos += count;
    return NULL;
}

static const char *step_gzip(InputStream *s, ZSTD_outBuffer *out) {
    if (!s->within_member && s->raw[s->input.pos] == 0) { // zero padding, which gzip allows
        s->input.pos++;
        return NULL;
    }
    z_stream *z = &s->gzip;
    z->next_in = s->raw + s->input.pos;
    z->avail_in = (uInt)(s->input.size - s->input.pos);
    z->next_out = (Bytef *)out->dst + out->pos;
    z->avail_out = (uInt)(out->size - out->pos);
    const int status = inflate(z, Z_NO_FLUSH);
    if (status == Z_MEM_ERROR)
        memory_ran_out();
    s->input.pos = s->input.size - z->avail_in;
    out->pos = out->size - z->avail_out;
    s->within_member = status != Z_STREAM_END;
    if (status == Z_STREAM_END)
        inflateReset(z);
    else if (status != Z_OK && status != Z_BUF_ERROR)
        return z->msg ? z->msg : zError(status);
    return NULL;
}

static const char *step_zstd(InputStream *s, ZSTD_outBuffer *out) {
    const size_t status = ZSTD_decompressStream(s->zstd, out, &s->input);
    if (ZSTD_getErrorCode(status) == ZSTD_error_memory_allocation)
        memory_ran_out();
    s->within_member = status != 0;
    return ZSTD_isError(status) ? ZSTD_getErrorName(status) : NULL;
}

// Decompresses one full block, or less at the end of the content.
static bool unpack_block(InputStream *s, Error *error) {
    ZSTD_outBuffer out = {bytes_reserve(&s->block, STREAM_BLOCK), STREAM_BLOCK};
    while (out.pos < out.size) {
        if (!refill(s, error))
            return false;
        s->has_ended = !s->input.size && !s->within_member;
        if (s->has_ended)
            break;
        const size_t before = out.pos;
        const char *problem = (s->is_gzip ? step_gzip : s->zstd ? step_zstd : step_plain)(s, &out);
        if (problem)
            return fail_input(error, "%s: the compressed data is damaged (%s)", s->path, problem);
        if (!s->input.size && s->within_member && out.pos == before)
            return fail_input(error, "%s: the compressed data is cut short", s->path);
    }
    s->block.size += out.pos;
    return true;
}

static bool choose_decoding(InputStream *s, Error *error) {
    const char *text = s->block.data;
    const size_t size = s->block.size;
    if (size >= 4 && (memcmp(text, "\xFF\xFE\0\0", 4) == 0 || memcmp(text, "\0\0\xFE\xFF", 4) == 0))
        return fail_input(error, "%s is UTF-32; save it as UTF-8", s->path);
    if (bytes_start_with(text, size, "\xEF\xBB\xBF"))
        bytes_drop(&s->block, 3);
    else if ((s->utf16 = utf16_by_mark(text, size)))
        bytes_drop(&s->block, 2);
    else if (size >= 2 && !text[0] != !text[1]) // no BOM, but it starts like UTF-16 ASCII
        s->utf16 = text[0] ? "UTF-16LE" : "UTF-16BE";
    return true;
}

bool stream_fill(InputStream *s, Bytes *bytes, size_t size, Error *error) {
    bytes_reserve(bytes, 0);
    while (bytes->size < size && !s->has_ended) {
        if (!unpack_block(s, error) || (s->decodes && !s->has_begun && !choose_decoding(s, error)))
            return false;
        s->has_begun = true;
        const char *problem =
            s->utf16 ? utf16_convert(s->utf16, &s->block, s->has_ended, bytes) : NULL;
        if (problem)
            return fail_input(error, "%s %s", s->path, problem);
        if (!s->utf16) {
            bytes_append(bytes, s->block.data, s->block.size);
            s->block.size = 0;
        }
    }
    return true;
}
