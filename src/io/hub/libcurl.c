#include "io/hub/libcurl.h"

#include <dlfcn.h>

#include "base/util.h"

static bool find_functions(Libcurl *curl, void *library) {
    bool found = true;
#define X(name)                                                         \
    curl->name = (__typeof__(curl->name))dlsym(library, "curl_" #name); \
    found &= curl->name != NULL;
    LIBCURL_FUNCTIONS(X)
#undef X
    return found;
}

bool libcurl_load(Libcurl *curl, Error *error) {
    static const char *const NAMES[] = {"libcurl.so.4", "libcurl-gnutls.so.4"};
    *curl = (Libcurl){0};
    for (size_t i = 0; i < COUNT_OF(NAMES); i++) {
        // It stays mapped, since its TLS library leaves handlers to be run at exit.
        void *library = dlopen(NAMES[i], RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
        if (library && find_functions(curl, library) &&
            curl->global_init(CURL_GLOBAL_DEFAULT) == CURLE_OK) {
            curl->library = library;
            return true;
        }
        if (library)
            dlclose(library);
    }
    return fail_input(error, "downloads need libcurl 7.66 or later, which cannot be loaded; on "
                             "Debian or Ubuntu, install libcurl4");
}

void libcurl_unload(Libcurl *curl) {
    if (curl->library) {
        curl->global_cleanup();
        dlclose(curl->library);
    }
    *curl = (Libcurl){0};
}
