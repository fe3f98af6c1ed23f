// libcurl, loaded only to download: linking it would add its thirty libraries to every start, and
// to what a machine must have.
#pragma once

#include <curl/curl.h>

#include "base/error.h"

// clang-format off
#define LIBCURL_FUNCTIONS(X)                                                               \
    X(global_init) X(global_cleanup) X(free) X(slist_append) X(slist_free_all)             \
    X(easy_init) X(easy_setopt) X(easy_getinfo) X(easy_strerror) X(easy_cleanup)           \
    X(multi_init) X(multi_add_handle) X(multi_perform) X(multi_poll) X(multi_info_read)    \
    X(multi_remove_handle) X(multi_cleanup) X(url) X(url_set) X(url_get) X(url_cleanup)
// clang-format on

typedef struct {
    void *library;
#define X(name) __typeof__(curl_##name) *name;
    LIBCURL_FUNCTIONS(X)
#undef X
} Libcurl;

// Unload it whether or not this succeeds.
bool libcurl_load(Libcurl *curl, Error *error);
void libcurl_unload(Libcurl *curl);
