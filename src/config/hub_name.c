#include "config/hub_name.h"

#include <string.h>
#include <sys/stat.h>

#include "base/text.h"

#define WORD "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_"

enum { MAX_PART_LENGTH = 96, MAX_ETAG_LENGTH = 128 };

// Returns the number of slash-separated parts of `text`, or 0 if any part is invalid. A part may
// contain the characters in WORD and in `marks`, but may not start or end with one from `marks`.
static int count_parts(const char *text, const char *marks) {
    for (int parts = 1;; parts++) {
        const size_t length = strcspn(text, "/");
        if (!length || length > MAX_PART_LENGTH)
            return 0;
        for (size_t i = 0; i < length; i++) {
            if (!strchr(WORD, text[i]) && (i == 0 || i + 1 == length || !strchr(marks, text[i])))
                return 0;
        }
        if (!text[length])
            return parts;
        text += length + 1;
    }
}

bool hub_name_parse(HubName *name, const char *text) {
    const size_t length = strcspn(text, "@");
    const char *revision = text[length] ? text + length + 1 : "main";
    if (length >= sizeof name->repository || strlen(revision) >= sizeof name->revision)
        return false;
    *name = (HubName){0};
    memcpy(name->repository, text, length);
    memcpy(name->revision, revision, strlen(revision) + 1);
    // The hub forbids "--" in names, because its cache writes the slash as "--" in folder names.
    return count_parts(name->repository, ".-") == 2 && !strstr(name->repository, "--") &&
           !strstr(text, "..") && count_parts(revision, ".-+=") > 0;
}

bool is_commit(const char *text) {
    return text_is_hexadecimal(text, COMMIT_LENGTH);
}

bool is_sha1(const char *text) {
    return text_is_hexadecimal(text, 40);
}

bool is_sha256(const char *text) {
    return text_is_hexadecimal(text, 64);
}

bool is_etag(const char *text) {
    const size_t length = strspn(text, WORD "-");
    return length && length <= MAX_ETAG_LENGTH && !text[length];
}

bool is_file_name(const char *text) {
    return *text && !strchr(text, '/') && strcmp(text, ".") != 0 && strcmp(text, "..") != 0;
}

bool hub_is_name(const char *text) {
    static const char *const EXTENSIONS[] = {".json",     ".yaml",        ".yml", ".model",
                                             ".tiktoken", ".safetensors", NULL};
    const char *dot = strrchr(text, '.');
    return hub_name_parse(&(HubName){0}, text) &&
           !(dot && text_is_among_any_case(dot, EXTENSIONS)) && lstat(text, &(struct stat){0}) != 0;
}
