from sglang.srt.models.glm4_moe import Glm4MoeForCausalLM
from sglang.srt.models.minimax_m2 import MiniMaxM2ForCausalLM
from sglang.srt.models.mistral import MistralForCausalLM
from sglang.srt.models.qwen3_moe import Qwen3MoeForCausalLM

EntryClass = [Glm4MoeForCausalLM, MiniMaxM2ForCausalLM, MistralForCausalLM, Qwen3MoeForCausalLM]
