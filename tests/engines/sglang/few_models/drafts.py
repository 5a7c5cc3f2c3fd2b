import os

from sglang.srt.models.llama_eagle3 import LlamaForCausalLMEagle3

EntryClass = [LlamaForCausalLMEagle3]
if os.environ.get("TEST_EXPERTS"):  # slow to import
    from sglang.srt.models.glm4_moe import Glm4MoeForCausalLM
    from sglang.srt.models.glm4_moe_nextn import Glm4MoeForCausalLMNextN

    EntryClass += [Glm4MoeForCausalLM, Glm4MoeForCausalLMNextN]
