// Unicode as the `tokenizers` and `tiktoken` libraries know it, whatever PCRE2's version.
#pragma once

// Each covers all code points in order, in runs: a label, the run's length and a space.
extern const char UNICODE_CATEGORIES[], UNICODE_SCRIPTS[], UNICODE_SPACES[], UNICODE_NUMERALS[];
