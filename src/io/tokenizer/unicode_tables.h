// Unicode properties that match the tokenizers and tiktoken libraries, independent of PCRE2.
#pragma once

// Each table is run-length encoded over all code points: "Lu26 " is 26 code points of class Lu.
extern const char UNICODE_CATEGORIES[], UNICODE_SCRIPTS[], UNICODE_SPACES[], UNICODE_NUMERALS[];
extern const char UNICODE_NFC[];
