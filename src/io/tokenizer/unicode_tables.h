// Unicode properties as the tokenizers and tiktoken libraries see them, whatever PCRE2's version.
#pragma once

// Each table is run-length encoded over all code points. A run is a label, a length and a space.
extern const char UNICODE_CATEGORIES[], UNICODE_SCRIPTS[], UNICODE_SPACES[], UNICODE_NUMERALS[];
