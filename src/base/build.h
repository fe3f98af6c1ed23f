// The version and the Git commit that this program was built from.
#pragma once

const char *build_version(void);

// Forty hexadecimal digits, with "-dirty" after them if the sources had changed; or "unknown".
const char *build_commit(void);
