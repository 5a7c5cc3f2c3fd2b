#!/usr/bin/env bash
# Repeats docs/scoreboard.md on a machine with one NVIDIA GPU, after `pip install ".[vllm,eval]"`.
#   scripts/scoreboard.sh [tasks] [lookups] [serve]      default: all three. An interrupted `eval` resumes.
#
#   MODEL        trained weights, for tasks and lookups
#   SHAPES       a model of which `serve` needs only the config and the tokenizer
#   DATA         a folder with aime25.jsonl, math500.jsonl and humaneval.jsonl, in place of Hugging Face's
#   VLLM_FLAGS   for every server. On a card of more than 80 GiB, --gpu-memory-utilization can give `serve` as much
#   OUT_FOLDER   where the results go
#   MORE_TASKS, MORE_LOOKUPS, MORE_SERVE    further flags for each command, such as "--seeds 5"
set -euo pipefail
model=${MODEL:-HuggingFaceTB/SmolLM3-3B}
out=${OUT_FOLDER:-oscar-eval/scoreboard}
mkdir -p "$out"

evaluate() {
  oscar-kv eval "$@" --model "$model" --engine vllm --vllm-args "${VLLM_FLAGS:-}" \
    --method bf16 --method fp8 --method refined --method paper
}

bench() {
  oscar-kv bench serve "${SHAPES:-Qwen/Qwen3-8B}" --engine vllm --random-weights "$@" ${MORE_SERVE:-} ${VLLM_FLAGS:-}
}

for stage in ${*:-tasks lookups serve}; do
  case $stage in
    tasks)
      data=()
      for task in ${DATA:+aime25 math500 humaneval}; do data+=(--data "$task=$DATA/$task.jsonl"); done
      evaluate aime25 math500 humaneval "${data[@]}" --temperature 0.6 --top-k 0 --max-tokens 8192 \
        -o "$out/tasks" ${MORE_TASKS:-}
      ;;
    lookups)
      evaluate lookups --lengths 32K --limit 800 --seeds 2 -o "$out/lookups-32k" ${MORE_LOOKUPS:-}
      evaluate lookups --lengths 64K --limit 400 -o "$out/lookups-64k" ${MORE_LOOKUPS:-}
      ;;
    serve)
      bench --seconds 40 --traffic agents | tee "$out/agents.txt"  # one round of prefills, where they do not fit
      bench --seconds 20 --traffic reasoning --traffic chats | tee "$out/serve.txt"
      ;;
    *) echo "There is no stage '$stage'. Use tasks, lookups or serve." >&2 && exit 2 ;;
  esac
done
