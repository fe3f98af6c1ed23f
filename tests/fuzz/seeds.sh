#!/usr/bin/env bash
# seeds.sh FOLDER PROGRAM: writes sound inputs for each reader, from the fixtures and from runs.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
fixtures=$root/tests/fixtures least=$root/tests/fuzz/least.yaml
mkdir -p "$1"
seeds=$(realpath "$1") program=$(realpath "$2")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

moxie() { "$program" "$@" >log 2>&1 || { cat log >&2; return 1; }; }
seed() { mkdir -p "$seeds/$1" && cat >"$seeds/$1/$2"; }
part() { printf '\n>>> %s\n' "$1" && cat "${2:--}"; }
bundle() { # the files below folder $1 that those paths name
    (cd "$1" && find "${@:2}" -type f ! -name '.*' | sort | while read -r file; do part "${file#./}" "$file"; done)
}

for file in "$root"/recipes/*.yaml "$fixtures"/{run_v1,card_v1}/recipe.yaml; do
    seed recipe "$(cksum <"$file" | tr -d ' ')" <"$file"
done
for name in h100 gb300; do { cat "$least" && part hardware.yaml "$root/hardware/$name.yaml"; } | seed recipe $name; done
{ cat "$least" && part hardware.yaml "$fixtures/hardware_v1.yaml"; } | seed recipe cpu
{
    printf '%s\n' 'extends: tiny.yaml' 'parallel: {pp: &two 2, ep: *two, layout: "Et*2|ttL"}' 'env: {A: "b c"}' \
        'lora: {rank: 2, targets: [attention, mlp]}' 'precision: mxfp8' 'data: {path: [a, b], weights: [1, 2]}'
    part tiny.yaml "$root/recipes/tiny.yaml"
} | seed recipe extends

for file in "$fixtures"/*/config.json; do
    name=$(basename "$(dirname "$file")")
    seed config "$name" <"$file"
done

printf %s 'Et*4|(t*4|)*14tmL' | seed layout published
printf %s 'E(t,t*2)*10|t*30||tm|L' | seed layout nested

moxie train "$least" train.stop_after=1 out=one/run
moxie export one/run plain
moxie export one/run fp8 --precision fp8 --shard-size 1KB
for model in plain fp8; do bundle $model . ! -name 'token*' ! -name 'gen*' | seed safetensors $model; done
part batch.safetensors "$fixtures/glm/batch.safetensors" | seed safetensors batch

ASAN_OPTIONS=detect_leaks=0 moxie launch "$least" --devices 2 train.stop_after=1 out=two/run # MPI has some
for run in one two; do
    rm $run/run/base/token* $run/run/ranks.json
    bundle $run run | seed checkpoint $run
done

bundle "$fixtures/data_v1" tokenizer{,_config}.json | seed tokenizer small
seed tokenizer split <"$fixtures/tokenizers/tokenizer.json"
bundle "$fixtures/tokenizers/kimi" . | seed tokenizer ranks

for name in text chats; do
    part data/a.jsonl "$fixtures/data_v1/$name.jsonl" | seed dataset $name-lines
    gzip <"$fixtures/data_v1/$name.jsonl" | part data/a.jsonl.gz | seed dataset $name-gzip
    for file in "$fixtures/data_v1/$name".{bin,idx,m*}; do part "data/${file##*/}" "$file"; done | seed dataset $name-prepared
done
zstd -q <"$fixtures/data_v1/text.jsonl" | part data/a.jsonl.zst | seed dataset zstd
for file in "$fixtures"/data_v1/text.{bin,idx}; do part "data/${file##*/}" "$file"; done | seed dataset megatron
head -c 900 "$root/README.md" | seed dataset plain
head -c 900 "$root/LICENSE" | iconv -t UTF-16 | seed dataset utf-16

rows() { for _ in {1..12}; do printf '%b' "$1"; done; }
{ echo 'id,text' && rows '1,"a ""quoted"", cell\nof two lines"\n,a 5" nail\n'; } | seed csv documents
{ printf 'sep=;\r\nInstruction;Input;Output\r\n' && rows 'a;;b\r\n'; } | seed csv spreadsheet
{ printf 'question\tanswer\n' && rows 'a\tb\n'; } | part data/a.tsv | seed csv tabs
{ echo '[' && rows '{"text": "a ] in \\"quotes\\"", "b": [{}]},\n' && echo '"a string"]'; } | seed json documents
# The conversation with tools is too long for the reader's sequences, so many short ones come first.
{ echo '[' && rows '{"query": "a", "answer": 1}, {"prompt": "b", "completion": "c"},\n' && cat; } <<'END' | seed json layouts
 {"system": "S", "history": [["a", "b"]], "instruction": "c", "input": "d", "output": "e"},
 {"tools": "[{\"name\": \"f\"}]", "conversations": [{"from": "human", "value": "a"},
  {"from": "function_call", "value": "{\"name\": \"f\", \"arguments\": {}}"}]}]
END

echo '{"prompt": "a", "completion": "b"}' | seed chat completion
seed chat tools <<'END'
{"tools": [{"type": "function", "function": {"name": "f", "strict": true, "parameters": {"x": 1.5}}}], "enable_thinking": true,
 "messages": [{"role": "system", "content": [{"type": "text", "text": "S"}]}, {"role": "user", "content": "U"},
  {"role": "assistant", "content": null, "reasoning_content": "R", "tool_calls": [{"function": {"name": "f", "arguments": "{\"x\": [1]}"}},
   {"name": "g", "arguments": {"y": "z"}}]}, {"role": "tool", "content": "1"}, {"role": "assistant", "content": "<think>T</think>A", "weight": 1}]}
END

seed template released <"$fixtures/tokenizers/released_glm-5.2.jinja"
cat "$root"/src/io/chat/templates/{messages,chatml}.jinja | seed template chatml
for family in glm deepseek; do
    { echo '{% set version = 1 %}' && cat "$root"/src/io/chat/templates/{messages,thinking,$family}.jinja; } | seed template $family
done
seed template builtins <<'END'
{%- set ns = namespace(text='', n=0) %}{% raw %}{{ {% endraw %}{{ strftime_now('%d %b') }}
{%- macro line(m, end='<|im_end|>') %}{{ '<|im_start|>%s\n' % m.role }}{{ m.content | trim }}{{ end }}{% endmacro %}
{%- for name, value in {'a': [1.5, none], 'B': (2 ** 3 // 2, 'é' * 2)} | dictsort %}
  {%- set ns.text = ns.text + '{}={x}'.format(name.title(), x=value | tojson(indent=1)) | indent(2) | e %}
{%- endfor %}
{%- with words = ns.text.split() | map('upper') | reject('in', ['A']) | unique | sort(true) %}
  {%- filter replace('1', '2') %}{{ words[::-1][1:] | join(',') }}{{ '7' | int + range(3) | sum }}{% endfilter %}
{%- endwith %}
{%- for m in messages if m.content.rpartition(' ')[2] is string %}{{ line(m) }}{{ loop.cycle('', ' ') }}{% endfor %}
{{- '<|im_start|>assistant\n' if add_generation_prompt }}
END

for folder in "$fixtures"/card_v1/evidence/*/; do
    item=$(basename "$folder")
    {
        printf '%s\n' 'format: moxie-card' 'version: 1' 'title: A' 'summary: "b"' 'claims: {convergence: false, failed: []}'
        bundle "$fixtures/card_v1" recipe.yaml evidence/setup.json "evidence/$item"
    } | seed card "$item"
done

moxie train tiny data.mock=true train.{steps=4,seq_len=8,global_batch=1} model.num_hidden_layers=2 precision=mxfp8 \
    mxfp8.report_every=2 train.profile=true out=plain-run
sed -i '12,$ { /"step /!d }' plain-run/trace.json
bundle plain-run metrics.jsonl recipe.yaml ranks.json trace.json | seed metrics disk
moxie train "$least" storage=bucket log.flush_seconds=0 out=bucket-run
bundle bucket-run metrics recipe.yaml | seed metrics segments
