// cmocka, and the assertions and files that every test uses.
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"

#define FIXTURES ROOT "/tests/fixtures"

_Noreturn void fail_test(const char *file, int line, const char *format, ...) PRINTF_LIKE(3);
#define CHECK(condition, ...) ((condition) ? (void)0 : fail_test(__FILE__, __LINE__, __VA_ARGS__))

// `call` reports into a variable called `error`.
#define assert_ok(call)                   \
    do {                                  \
        Error error = {0};                \
        CHECK(call, "%s", error.message); \
    } while (0)

#define assert_contains(text, part) CHECK(strstr(text, part), "expected '%s' in: %s", part, text)

#define assert_lacks(text, part) CHECK(!strstr(text, part), "found '%s' in: %s", part, text)

#define assert_refused(call, part)                       \
    do {                                                 \
        Error error = {0};                               \
        CHECK(!(call), "accepted; expected '%s'", part); \
        assert_int_equal(error.kind, ERROR_INPUT);       \
        assert_contains(error.message, part);            \
    } while (0)

#define assert_near(value, expected, tolerance)                                        \
    CHECK(fabs((value) - (expected)) <= (tolerance), "%s is %.10g, not %.10g", #value, \
          (double)(value), (double)(expected))

// Runs a test in a new, empty working directory.
int enter_scratch_folder(void **state);
int leave_scratch_folder(void **state);
#define TEST(function) \
    cmocka_unit_test_setup_teardown(function, enter_scratch_folder, leave_scratch_folder)

// The results of these are freed at the end of the test.
void *keep(void *memory);
const char *text_of(const char *format, ...) PRINTF_LIKE(1);
char *read_file(const char *path, int64_t *size);
StringList split_words(const char *text); // at spaces; a tab stands for a space within a word

void write_bytes(const char *path, const void *bytes, size_t size);
void write_text(const char *path, const char *text);
size_t count_files(const char *folder);
void flip_byte(const char *path, int64_t offset); // from the end if negative

// MOXIE_TEST_SEED seeds draw() and every new run, and MOXIE_TEST_KERNELS names the CPU's kernels.
// load_settings() and the moxie processes of a test get these settings before the test's own, which
// therefore win. Each setting is empty unless its variable is set.
int64_t test_seed(void);
const char *test_kernels(void); // NULL for the processor's best
const char *seed_setting(void);
const char *kernels_setting(void);

// An integer in [least, most], which depends only on the counter and the tests' seed.
int64_t draw(uint64_t *counter, int64_t least, int64_t most);
