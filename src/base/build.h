// The version and the Git commit that this program was built from.
#pragma once

const char *build_version(void);

// Returns the commit's hash in 40 hexadecimal digits, followed by "-dirty" if there were
// uncommitted changes. Returns "unknown" if the build could not determine the commit.
const char *build_commit(void);
