"""The names that trainers give to a linear and to its adapter's tensors."""

import re

KEY = re.compile(
    r"(?:base_model\.model\.)?(?:transformer\.)?(?P<module>.+?)[._]"
    r"(?:(?:(?P<down>lora_A|lora[._]down)|(?P<up>lora_B|lora[._]up))(?:(?:\.\w+)?\.weight)?|(?<=\.)alpha)"
)
# Of PEFT, diffusers, ComfyUI, kohya and musubi, LyCORIS, NVIDIA's framework, and torch's own wrappers.
PREFIXES = re.compile(
    r"^((base_model|transformer|diffusion_model|lora|unet|lycoris|net|language_model|model|module)_)+"
)
WRAPPERS = re.compile(r"_(orig_mod|checkpoint_wrapped_module|fsdp_wrapped_module)\.")
IN_FRAMEWORK = {
    **{f"to_{part}": f"{part}_proj" for part in "qkv"},
    **{f"add_{part}_proj": f"{part}_proj_moe_gen" for part in "qkv"},
    "to_out": "o_proj",
    "to_add_out": "o_proj_moe_gen",
    "proj_in": "vae2llm",
    "proj_out": "llm2vae",
    "audio_proj_in": "sound2llm",
    "audio_proj_out": "llm2sound",
    "linear_1": "mlp.0",
    "linear_2": "mlp.2",
}


def plain(module: str) -> str:
    """Without prefixes, and with underscores for dots: kohya writes them so, which cannot be undone."""
    return PREFIXES.sub("", WRAPPERS.sub("", module).replace(".", "_"))


def framework_name(stored: str) -> str:
    parent, dot, leaf = stored.rpartition(".")
    return parent + dot + IN_FRAMEWORK.get(leaf, leaf)
