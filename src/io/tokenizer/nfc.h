// Unicode normalization form C (NFC), with the same results as the tokenizers library.
//
// That library knows an older version of Unicode than utf8proc does, and leaves newer characters
// unchanged. Moxie therefore passes to utf8proc only the characters that the library's NFC acts on.
// Unicode never changes how an existing character is normalized, so token ids do not depend on
// which version of utf8proc is installed.
#pragma once

#include "base/bytes.h"

// The tables and the workspace of one thread.
typedef struct Nfc Nfc;

Nfc *nfc_create(void);
void nfc_free(Nfc *nfc); // accepts NULL

// Returns the normalized text, and sets `*size` to its size. The result is `text` itself or a
// buffer that lasts until the next call. Text that is not UTF-8 is returned unchanged.
const char *nfc_normalize(Nfc *nfc, const char *text, size_t *size);
