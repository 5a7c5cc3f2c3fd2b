"""Named in SGLANG_EXTERNAL_MODEL_PACKAGE, this keeps SGLang from importing hundreds of models at each start."""

from sglang.srt.model_executor import model_runner

# With fewer KV heads than ranks, SGLang replicates them on GPUs but pads them on a CPU. The tests want the GPUs' way.
model_runner.adjust_config_with_unaligned_cpu_tp = lambda model_config, *_: model_config
