#!/usr/bin/env bash
# Repeats docs/scoreboard.md on a machine with one NVIDIA GPU, after `pip install ".[vllm,eval]"`.
#   scripts/scoreboard.sh [math] [tasks] [lookups] [serve]      default: all four. An interrupted `eval` resumes.
#
#   MODEL        trained weights, for math, tasks and lookups
#   SHAPES       a model of which `serve` needs only the config and the tokenizer
#   DATA         a folder with aime25.jsonl, math500.jsonl and humaneval.jsonl, in place of Hugging Face's
#   VLLM_FLAGS   for every server. On a card of more than 80 GiB, --gpu-memory-utilization can give `serve` as much
#   OUT_FOLDER   where the results go
#   MORE_TASKS, MORE_LOOKUPS, MORE_SERVE    further flags, such as "--seeds 5". `math` takes MORE_TASKS
set -euo pipefail
model=${MODEL:-HuggingFaceTB/SmolLM3-3B}
out=${OUT_FOLDER:-oscar-eval/scoreboard}
mkdir -p "$out"

evaluate() {
  oscar-kv eval "$@" --model "$model" --engine vllm --vllm-args "${VLLM_FLAGS:-}" \
    --method bf16 --method fp8 --method refined --method paper
}

# A run sends all its tasks at once, so MATH-500, whose throughput is published, has a run of its own.
tasks() {
  local folder=$1 data=() task
  shift
  for task in ${DATA:+"$@"}; do data+=(--data "$task=$DATA/$task.jsonl"); done
  evaluate "$@" "${data[@]}" --temperature 0.6 --top-k 0 --max-tokens 8192 -o "$out/$folder" ${MORE_TASKS:-}
}

bench() {
  oscar-kv bench serve "${SHAPES:-Qwen/Qwen3-8B}" --engine vllm --random-weights "$@" ${MORE_SERVE:-} ${VLLM_FLAGS:-}
}

for stage in ${*:-math tasks lookups serve}; do
  case $stage in
    math) tasks math math500 ;;
    tasks) tasks tasks aime25 humaneval ;;
    lookups)
      evaluate lookups --lengths 32K --limit 800 --seeds 2 -o "$out/lookups-32k" ${MORE_LOOKUPS:-}
      evaluate lookups --lengths 64K --limit 400 -o "$out/lookups-64k" ${MORE_LOOKUPS:-}
      ;;
    serve)
      bench --seconds 40 --traffic agents | tee "$out/agents.txt"  # one round of prefills, where they do not fit
      bench --seconds 20 --traffic reasoning --traffic chats | tee "$out/serve.txt"
      ;;
    *) echo "There is no stage '$stage'. Use math, tasks, lookups or serve." >&2 && exit 2 ;;
  esac
done
