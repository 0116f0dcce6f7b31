#!/usr/bin/env bash
# Starts each target's corpus with valid inputs, from which mutation gets much further than from nothing.
set -euo pipefail
cd "$(dirname "$0")"
mkdir -p corpus/{cache_entry,checkpoint,gguf,receipt,tool_calls}

for folder in ../testdata/{models,packed}/*/; do
    seed=corpus/checkpoint/$(basename "$folder") weights=$folder/model.safetensors
    cp "$folder/config.json" "$seed-random"
    [ -f "$weights" ] || continue
    header=$(($(od -An -N8 -tu8 "$weights")))
    {
        cat "$folder/config.json"
        printf '\0%s\0%d' "$(head -c $((8 + header)) "$weights" | tail -c +9)" $(($(wc -c <"$weights") - 8 - header))
    } >"$seed"
done

# Only the headers matter, and the target supplies the rest.
for file in ../testdata/gguf/{families,tokenizers}/*.gguf; do
    head -c 12000 "$file" >"corpus/gguf/$(basename "$file")"
done
for file in ../testdata/gguf/vision/*/mmproj-*.gguf; do
    head -c 12000 "$file" >"corpus/gguf/$(basename "$(dirname "$file")")-mmproj"
done

{
    printf 'verbatim prompt cache\n\2\0\0\0'
    head -c 64 /dev/zero
} >corpus/cache_entry/zeros

cp replies/* ../testdata/receipts/llama.json corpus/receipt/
index=0
for format in null '{"regex":"[a-z]+x?"}' '{"choice":["a","b"]}' '{"lark":"start: \\"a\\"+"}' \
    '{"json_schema":{"type":"array","items":{"type":"integer","minimum":1}}}'; do
    tool='{"name":"f","parameters":{"type":"object","properties":{"s":{"type":"string"}}},"strict":true}'
    rules="{\"opening\":\"may_think\",\"thinking_budget\":4,\"format\":$format,\"tools\":[$tool],"
    rules+='"tool_choice":"auto","single_call":false}'
    sed "s/\"rules\":null/\"rules\":$rules/; s/\"token_ids\":\[/&97,97,/; s/\"end_token_ids\":\[/&36/" \
        ../testdata/receipts/llama.json >"corpus/receipt/rules-$index"
    index=$((index + 1))
done

arguments='{"s": "aé", "n": -1.5e3, "o": {"a": [true, null]}}'
printf '4<think>x</think><tool_call>{"name": "f", "arguments": %s}</tool_call>' "$arguments" >corpus/tool_calls/tagged
printf '1{"name": "f", "parameters": %s}' "$arguments" >corpus/tool_calls/bare
printf ':x</think><tool_call>\n<function=f>\n<parameter=s>\na\n</parameter>\n<parameter=o>\n{"a": 1}\n</parameter>\n%b' \
    '</function>\n</tool_call>' >corpus/tool_calls/xml
printf '7<|channel>thought\nx<channel|><|tool_call>call:f{s:<|"|>a<|"|>,o:{a:[1,true]}}<tool_call|>' >corpus/tool_calls/gemma
printf 'U<|channel|>analysis<|message|>x<|end|><|start|>assistant to=functions.f<|channel|>commentary<|message|>%s' \
    "$arguments" >corpus/tool_calls/harmony
printf 'V[THINK]x[/THINK][TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]%s' "$arguments" >corpus/tool_calls/mistral
printf 'W[TOOL_CALLS][{"name": "f", "arguments": %s}, {"name": "f"}]' "$arguments" >corpus/tool_calls/mistral-list
