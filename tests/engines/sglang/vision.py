"""Tiny vision wrappers with the files of their processors, and prompts with an image for them."""

import base64
import io
import json
from collections.abc import Callable
from dataclasses import dataclass

import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from tests.tiny_models import tiny_config, tiny_tokenizer

SIDE, PATCH = 64, 8  # an image is 4 by 4 tokens
FIRST = 259  # the first token that the tokenizer lacks
_TOWER = {"hidden_size": 32, "intermediate_size": 32, "patch_size": PATCH}
_LAYERS = {**_TOWER, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": SIDE}
_PLAIN = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}


@dataclass(frozen=True)
class Wrapper:
    config: dict
    tokens: dict  # by the tokenizer's name for each; they are numbered from FIRST
    processor: dict
    placeholder: str = ""
    expanded: tuple = ()  # the image's tokens
    inputs: Callable | None = None  # the model's, from pixels [3, SIDE, SIDE] and the tokens


def _qwen_inputs(pixels, ids):
    patches = pixels.expand(2, -1, -1, -1).reshape(2, 3, 4, 2, PATCH, 4, 2, PATCH).permute(2, 5, 3, 6, 1, 0, 4, 7)
    kinds = (ids == FIRST).int()
    return {
        "pixel_values": patches.reshape(64, -1),
        "image_grid_thw": torch.tensor([[1, 8, 8]]),
        "mm_token_type_ids": kinds,
    }


def _qwen(**tower):
    names = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
    tower |= {"depth": 1, "num_heads": 2, "out_hidden_size": 64, "num_position_embeddings": 64}
    sizes = {"patch_size": PATCH, "size": {"shortest_edge": SIDE**2, "longest_edge": SIDE**2}, **_PLAIN}
    return Wrapper(
        {"vision_config": _TOWER | tower, **{f"{name}_token_id": at for at, name in enumerate(names, FIRST)}},
        {f"{name}_token": f"<|{text}|>" for name, text in names.items()},
        {"processor_class": "Qwen3VLProcessor", "image_processor_type": "Qwen2VLImageProcessor", **sizes},
        "<|vision_start|><|image_pad|><|vision_end|>",
        (FIRST + 2, *[FIRST] * 16, FIRST + 3),
        _qwen_inputs,
    )


WRAPPERS = {
    "qwen3_vl": _qwen(deepstack_visual_indexes=[0]),
    "qwen3_5": _qwen(deepstack_visual_indexes=[]),
    "mistral3": Wrapper(
        {"vision_config": {"model_type": "pixtral", "head_dim": 16, **_LAYERS}, "image_token_index": FIRST},
        {"image_token": "[IMG]", "image_break_token": "[IMG_BREAK]", "image_end_token": "[IMG_END]"},
        {"processor_class": "PixtralProcessor", "image_processor_type": "PixtralImageProcessor", **_PLAIN}
        | {"patch_size": PATCH, "size": {"longest_edge": SIDE}},
        "[IMG]",
        (*[*[FIRST] * 4, FIRST + 1] * 3, *[FIRST] * 4, FIRST + 2),
        lambda pixels, _: {"pixel_values": pixels[None], "image_sizes": torch.tensor([[SIDE, SIDE]])},
    ),
    "gemma3": Wrapper(
        {"vision_config": _LAYERS | {"vision_use_head": False}, "mm_tokens_per_image": 16}
        | {f"{name}_token_index": at for at, name in enumerate(("image", "boi", "eoi"), FIRST)},
        {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
        {"processor_class": "Gemma3Processor", "image_processor_type": "Gemma3ImageProcessor", "image_seq_length": 16}
        | {"size": {"height": SIDE, "width": SIDE}},
        "<start_of_image>",
    ),
    "llama4": Wrapper({"vision_config": _LAYERS | {"intermediate_size": 128}}, {}, {}),
}


def save_wrapper(folder, kind, text_kind, **text):
    wrapper, tokenizer = WRAPPERS[kind], tiny_tokenizer()
    text = tiny_config(text_kind, vocab_size=FIRST + 5, **text).to_dict()
    config = transformers.AutoConfig.for_model(
        kind, text_config=text, tie_word_embeddings=kind == "gemma3", **wrapper.config
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = transformers.AutoModelForImageTextToText.from_config(config).eval()
        for weight in model.parameters():
            if weight.ndim > 1:  # so that an image shows in the answer
                torch.nn.init.normal_(weight, std=0.1)
    model.save_pretrained(folder)
    if kind == "gemma3":  # SGLang knows only the released checkpoints' names
        weights = load_file(path := folder / "model.safetensors")
        save_file({name.replace("tower.", "tower.vision_model."): x.clone() for name, x in weights.items()}, path)
    tokenizer.add_tokens(list(wrapper.tokens.values()), special_tokens=True)
    tokenizer.save_pretrained(folder)
    own = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(own | wrapper.tokens))
    for name in ("preprocessor_config", "video_preprocessor_config", "processor_config") if wrapper.processor else ():
        (folder / f"{name}.json").write_text(json.dumps(wrapper.processor))
    return model


def picture(kind, seed):
    """A prompt of 690 tokens with an image in its sink: its tokens, the request's fields and the model's inputs."""
    wrapper, tokenizer, file = WRAPPERS[kind], tiny_tokenizer(), io.BytesIO()
    pixels = torch.randint(256, (SIDE, SIDE, 3), generator=torch.Generator().manual_seed(seed), dtype=torch.uint8)
    Image.fromarray(pixels.numpy()).save(file, "PNG")
    letters = torch.randint(97, 123, (686 - len(wrapper.expanded),), generator=torch.Generator().manual_seed(0))
    before, after = "Look", bytes(letters.tolist()).decode()
    tokens = [*tokenizer.encode(before), *wrapper.expanded, *tokenizer.encode(after)]
    fields = {"input_ids": None, "text": before + wrapper.placeholder + after}
    fields["image_data"] = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    return tokens, fields, lambda ids: wrapper.inputs(pixels.permute(2, 0, 1) / 127.5 - 1, ids)
