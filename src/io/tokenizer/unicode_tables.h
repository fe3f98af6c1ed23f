// Unicode properties that match the tokenizers and tiktoken libraries, independent of PCRE2.
#pragma once

// Each table is run-length encoded over all code points. A run is a label, a length and a space.
extern const char UNICODE_CATEGORIES[], UNICODE_SCRIPTS[], UNICODE_SPACES[], UNICODE_NUMERALS[];
