// Tests that stored runs keep their tokens. The expected checksums come from a build whose chat
// formats were written in C, as the first release's were.
#include "base/json.h"
#include "base/random.h"
#include "support/conversations.h"
#include "support/process.h"

// draw() follows the tests' seed, but these conversations must never change.
static size_t pick(uint64_t *counter, size_t choices) {
    return random_bits(1, (*counter)++) % choices;
}

static const char *random_text(uint64_t *counter) {
    static const char *const WORDS[] = {
        "the",     " ",        "\\n",        "\\u3000",    "天",   "<",  "<think>",
        "[gMASK]", "<|user|>", "<｜User｜>", "<|im_end|>", "\\\\", "and"};
    const char *text = "";
    for (size_t n = pick(counter, 6); n; n--)
        text = text_of("%s%s", text, WORDS[pick(counter, COUNT_OF(WORDS))]);
    return text;
}

static const char *random_reply(uint64_t *counter, bool may_reason, bool calls) {
    const size_t form = may_reason ? pick(counter, 4) : 0, weight = pick(counter, 5) > 0;
    const char *reasoning = random_text(counter), *answer = random_text(counter),
               *argument = random_text(counter);
    return text_of(
        "{'role': 'assistant', 'weight': %zu, 'reasoning_content': '%s', "
        "'content': '%s%s', 'tool_calls': [%s]}",
        weight, form == 2 ? reasoning : "",
        form == 3 ? text_of("<think>%s</think>", reasoning) : "", answer,
        calls ? text_of(CALL("{'x': '%s', 'y': [0.1, 1e16]}") "," CALL("'{\\'z\\':1}'"), argument)
              : "");
}

static void write_conversations(const char *name) {
    const bool is_deepseek = *name == 'd', may_call = strcmp(name, "deepseek-v3.2") != 0,
               may_reason = strcmp(name, "deepseek-v3") != 0;
    FILE *file = fopen("chats.jsonl", "w");
    uint64_t counter = 0;
    for (int line = 0; line < 100; line++) {
        const char *messages = text_of(USER("%s"), random_text(&counter));
        for (size_t turns = 1 + pick(&counter, 4), called = 0; turns; turns--) {
            if (!pick(&counter, 6))
                messages = text_of("%s," SAY("system", "%s"), messages, random_text(&counter));
            const bool calls = may_call && !pick(&counter, 3);
            messages =
                text_of("%s,%s", messages,
                        random_reply(&counter, may_reason && !(is_deepseek && called), calls));
            if (pick(&counter, 8) && (turns > 1 || pick(&counter, 2)))
                messages = text_of("%s," SAY("%s", "%s"), messages,
                                   (called = calls) ? "tool" : "user", random_text(&counter));
        }
        const char *tools = !is_deepseek && pick(&counter, 2) ? TOOLS : "'id': 1";
        fprintf(file, "%s\n", double_quoted(text_of(LINE_WITH("%s", "%s"), tools, messages)));
    }
    fclose(file);
}

static void each_format_gives_the_tokens_and_masks_that_it_always_gave(void **state) {
    static const char *const EXPECTED[][3] = {
        {"glm-5", "772d5d09bd95950f", "7758b74cca53342c"},
        {"glm-5.1", "fe65e1c754cc19f7", "b931f825c2a4694e"},
        {"glm-5.2", "fc7e08a4a0fb5283", "743c14810c94b36a"},
        {"deepseek-v3", "8369649543a80245", "69e282146e628775"},
        {"deepseek-v3.1", "dbc57a8aebd72d20", "4f0737518eea0f52"},
        {"deepseek-v3.2", "94648d5b024c5f4f", "8a124545e02f29c2"},
        {"chatml", "998eab6fe6ab44cc", "596e076f32038de0"}};
    write_tokenizer("bpe", GLM_SPECIALS " <|im_start|> <|im_end|> " DEEPSEEK_SPECIALS THINKING);
    for (size_t i = 0; i < COUNT_OF(EXPECTED); i++) {
        const char *name = EXPECTED[i][0];
        write_conversations(name);
        run_moxie(0,
                  "data data.path=chats.jsonl data.tokenizer=bpe data.version=1 data.chat=%s "
                  "data.cache=cache train.seq_len=4096 model.vocab_size=300 --out out",
                  name);
        json_t *sidecar, *sums;
        assert_ok(sidecar = json_object_read("out.moxie.json", 1 << 20, &error));
        sums = json_object_get(sidecar, "checksums");
        assert_string_equal(json_get_string(sums, "bin"), EXPECTED[i][1]);
        assert_string_equal(json_get_string(sums, "mask"), EXPECTED[i][2]);
        json_decref(sidecar);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(each_format_gives_the_tokens_and_masks_that_it_always_gave)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
