"""The reasoner as a language model, against transformers."""

import json
import shutil
from collections import Counter
from importlib import import_module
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from engine_rig import Rig, adapter, load_model, mp4, picture, with_vision
from helpers import decode, edit_json
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import save_file

from cosmos3 import InputError
from cosmos3.checkpoint.names import stored_name
from cosmos3.engine.interface import Conversation, Picture, TextDelta
from cosmos3.engine.text import task as text
from cosmos3.engine.text.language import sample_video
from cosmos3.engine.text.task import draw
from cosmos3.media.read import read_video
from cosmos3.model.config import ModelConfig
from cosmos3.model.heads import Heads
from cosmos3.request.text import Sampling

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA_NAMES = {
    **{f"qkv.{name}.weight": f"self_attn.{name}_proj" for name in "qkv"},
    **{"out.out.weight": "self_attn.o_proj", "up.up.weight": "mlp.up_proj", "up.gate.weight": "mlp.gate_proj"},
    **{"down.down.weight": "mlp.down_proj", "attention_norm": "input_layernorm"},
    "mlp_norm": "post_attention_layernorm",
}
PROMPT = list(range(40))


def ids(completion):
    return [token.id for token in completion.tokens]


def asking(*content):
    return Conversation([{"role": "user", "content": list(content)}])


def as_cosmos3(llama, tokenizer, tiny, root):
    """A checkpoint with a Llama as its reasoner. The generator is zeros, and the codecs are the tiny model's."""
    shutil.copytree(tiny, root, ignore=shutil.ignore_patterns("transformer", "*_tokenizer"))
    same = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim vocab_size"
    config = {name: getattr(llama.config, name) for name in [*same.split(), "rms_norm_eps"]}
    config |= {"qk_norm_for_text": False, "rope_theta": llama.config.rope_parameters["rope_theta"]}
    theirs = llama.state_dict()
    tensors = Heads(ModelConfig(**config)).state_dict() | {"lm_head.weight": theirs["lm_head.weight"].bfloat16()}
    tensors |= {f"{name}.weight": theirs[f"model.{name}.weight"].bfloat16() for name in ("embed_tokens", "norm")}
    for index in range(config["num_hidden_layers"]):
        for ours, name in LLAMA_NAMES.items():
            tensors[stored_name("reasoner", index, ours)] = weight = theirs[f"model.layers.{index}.{name}.weight"]
            tensors[stored_name("generator", index, ours)] = torch.zeros(weight.shape, dtype=torch.bfloat16)
        tensors |= {stored_name("generator", index, f"{x}_norm"): torch.ones(config["head_dim"]) for x in "qk"}
    (root / "transformer").mkdir()
    save_file(tensors, root / "transformer" / "diffusion_pytorch_model.safetensors")
    (root / "transformer" / "config.json").write_text(json.dumps(config))
    tokenizer.save_pretrained(root / "text_tokenizer")
    for file in (root / "text_tokenizer").glob("*.json"):  # The loader wants this token; chats use neither.
        file.write_text(file.read_text().replace("<empty_output>", "<|vision_start|>"))
    return root


def test_smollm2_says_what_it_says_in_transformers(checkpoints, tmp_path):
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
        llama = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"{SMOL} cannot be downloaded: {error}")
    questions = ["What is the capital of France?", "Write a poem about a robot.", "Why do balls bounce? Explain. 🤔"]
    chats, expected = [[{"role": "user", "content": question}] for question in questions], []
    for chat in chats:
        encoded = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        written = llama.generate(**encoded, max_new_tokens=12, do_sample=False)
        expected.append(written[0, encoded["input_ids"].shape[1] :].tolist())
    model = load_model(root := as_cosmos3(llama, tokenizer, checkpoints() / "dense", tmp_path / "smol"))

    def say(rig, chats):
        return [rig.finish(id)[0] for id in [rig.text(Conversation(chat), max_tokens=12) for chat in chats]]

    alone = [say(Rig(model, 512), [chat])[0] for chat in chats]
    batched = say(rig := Rig(model, 512), chats)
    assert rig.scheduler.steps == 12
    cached = say(rig, chats)
    shutil.rmtree(root)
    assert [list(map(ids, run)) for run in (alone, batched, cached)] == [expected] * 3
    assert [(b.cached_tokens, c.cached_tokens) for b, c in zip(batched, cached, strict=True)] == [(0, 32)] * 3
    assert [c.text for c in cached] == tokenizer.batch_decode(expected, skip_special_tokens=True)
    assert "Paris" in cached[0].text and [c.finish_reason for c in cached[:2]] == ["stop", "length"]


@pytest.fixture(scope="module")
def vision_models(checkpoints, tmp_path_factory):
    made = {}

    def make(shape="a"):
        if shape not in made:
            root = tmp_path_factory.mktemp("vision_models") / shape
            theirs = with_vision(checkpoints(shape) / "dense", root)
            made[shape] = SimpleNamespace(theirs=theirs, ours=load_model(root), root=root)
        return made[shape]

    return make


def assert_same_continuation(pair, completion, content, **pictures):
    tokenizer, config = pair.ours.tokenizer.inner, pair.theirs.config
    chat = [{"role": "user", "content": content}]
    tokens = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    kinds = (tokens == config.image_token_id) + 2 * (tokens == config.video_token_id)
    options = {"max_new_tokens": 8, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    out = pair.theirs.generate(
        input_ids=tokens, mm_token_type_ids=kinds, eos_token_id=tokenizer.eos_token_id, **pictures, **options
    )
    assert ids(completion) == out.sequences[0, tokens.shape[1] :].tolist()
    likeliest = torch.cat(out.logits).log_softmax(-1).topk(5).values
    ours = torch.tensor([[other.logprob for other in token.likeliest] for token in completion.tokens])
    assert (ours - likeliest).abs().max() < 1e-4


@pytest.mark.parametrize("shape", ["a", "edge"])
def test_images_match_transformers(vision_models, monkeypatch, shape):
    monkeypatch.setattr(text, "PREFILL_TOKENS", 24)  # So that chunks end inside pictures.
    pair, images = vision_models(shape), [picture(0, (101, 57)), picture(1, (9, 13)), picture(2, (30, 42))]
    kind = transformers.Cosmos3EdgeImageProcessorPil if shape == "edge" else transformers.Qwen2VLImageProcessorPil
    processor = kind.from_pretrained(pair.root, patch_size=4, image_mean=[0.5] * 3, image_std=[0.5] * 3)
    pictures = processor(images=images, return_tensors="pt")
    times = [
        f"<|vision_start|>{'<|image_pad|>' * (t * h * w // 4)}<|vision_end|>" for t, h, w in pictures["image_grid_thw"]
    ]
    rig, (first, second, third) = Rig(pair.ours), (Picture([image]) for image in images)
    for _ in range(2):
        [completion] = rig.finish(rig.text(asking("Is ", first, " like ", second, third, "?"), logprobs=5))
        assert_same_continuation(pair, completion, "Is {} like {}{}?".format(*times), **pictures)
    assert completion.cached_tokens > completion.prompt_tokens - 17


@pytest.mark.parametrize(("frames", "fps"), [(21, 2.0), (9, 2.0), (12, 4.0)])
def test_videos_match_transformers(vision_models, tmp_path, frames, fps):
    """Its video processor needs torchvision to resize, so Pillow does that, between the processor's other steps."""
    qwen_video = import_module("transformers.models.qwen3_vl.video_processing_qwen3_vl")
    pair, their = vision_models(), qwen_video.Qwen3VLVideoProcessor
    (path := tmp_path / "clip.mp4").write_bytes(mp4(frames, (64, 48), fps=8))
    metadata = transformers.video_utils.VideoMetadata(frames, fps=8)
    metadata.frames_indices = their.sample_frames(SimpleNamespace(min_frames=4, max_frames=768), metadata, fps=fps)
    height, width = qwen_video.smart_resize(len(metadata.frames_indices), 48, 64, 2, 8, 16 * 16, 4 * 32 * 32)
    decoded = read_video(str(path), frames)  # PyAV's own conversion to RGB is a level or two too dark.
    assert np.abs(np.stack(decoded) - decode(path).astype(float)).mean() < 6
    chosen = [decoded[index] for index in metadata.frames_indices]
    pixels = np.stack([frame.resize((width, height), Image.Resampling.BICUBIC) for frame in chosen])
    patches, *grid = their.patchify(
        None, torch.tensor(pixels).permute(0, 3, 1, 2)[None].contiguous() / 127.5 - 1, 4, 2, 2
    )
    processor = object.__new__(transformers.Qwen3VLProcessor)
    vars(processor).update(
        video_processor=SimpleNamespace(merge_size=2, temporal_patch_size=2),
        **{
            "video_token": "<|video_pad|>",
            "vision_start_token": "<|vision_start|>",
            "vision_end_token": "<|vision_end|>",
        },
    )
    times = processor.replace_video_token({"video_grid_thw": torch.tensor([grid]), "video_metadata": [metadata]}, 0)
    rig = Rig(pair.ours)
    [completion] = rig.finish(rig.text(asking(sample_video(str(path), fps), "What moves?"), logprobs=5))
    pictures = {"pixel_values_videos": patches[0], "video_grid_thw": torch.tensor([grid])}
    assert_same_continuation(pair, completion, f"{times}What moves?", **pictures)


def test_whatever_changes_keys_and_values_misses_the_cache(vision_models, checkpoints, tmp_path):
    def cached(rig, prompt, **options):
        return rig.finish(rig.text(prompt, max_tokens=1, options=options))[0].cached_tokens

    rig, lora = Rig(load_model(checkpoints() / "fp8")), adapter(tmp_path / "a.safetensors")
    for options in ({}, {"reasoner": "native"}, {"lora_path": lora}, {"lora_path": lora, "lora_scale": 0.5}):
        assert [cached(rig, PROMPT, **options) for _ in range(2)] == [0, 32]
    rig.cache.pool.forget()  # As `reset_prefix_cache` does.
    assert cached(rig, PROMPT) == 0
    rig = Rig(vision_models().ours)
    assert [bool(cached(rig, asking(Picture([picture(seed)])))) for seed in (0, 1, 0)] == [False, False, True]


def test_pictures_that_cannot_be_read_are_refused(vision_models, checkpoints):
    with pytest.raises(InputError, match="has no vision_encoder"):
        Rig(load_model(checkpoints() / "dense")).text(asking(Picture([picture()])))
    prompt = Rig(vision_models().ours).budget.language.read(asking(Picture([picture()]), "<|image_pad|>"), 999)
    assert vision_models().ours.tokenizer.inner.decode(prompt.tokens, skip_special_tokens=True).count("image_pad") == 1
    with pytest.raises(InputError, match="more tokens than the cache holds"):
        Rig(vision_models().ours).text(asking(Picture([picture()], min_pixels=10**12, max_pixels=10**12)))


def test_prompt_scores_and_the_repetition_penalty_match_transformers(vision_models):
    pair = vision_models()
    rig, tokens = Rig(pair.ours), torch.tensor([PROMPT])
    rig.text(PROMPT)  # A cached prefix must not leave the prompt's tokens unscored.
    rig.finish()
    [echoed] = rig.finish(rig.text(PROMPT, echo=True, logprobs=0, max_tokens=0))
    expected = pair.theirs(tokens).logits[0, :-1].log_softmax(-1).gather(1, tokens[0, 1:, None]).flatten().tolist()
    assert [token.logprob for token in echoed.tokens] == pytest.approx([None, *expected], abs=1e-4)
    plain, penalized = (rig.finish(rig.text(PROMPT, max_tokens=20, repetition_penalty=p))[0] for p in (1, 3))
    written = pair.theirs.generate(tokens, max_new_tokens=20, do_sample=False, repetition_penalty=3.0)
    assert ids(plain) != ids(penalized) == written[0, 40:].tolist()[: len(penalized.tokens)]


@pytest.mark.parametrize(("presence", "frequency"), [(2, 0), (0, 0.7), (0.5, 0.5)])
def test_presence_and_frequency_penalties_follow_openais_formula(vision_models, presence, frequency):
    pair, bias = vision_models(), {7: 4.0, 9: 4.0}
    rig, tokens = Rig(pair.ours), list(PROMPT)
    [ours] = rig.finish(rig.text(PROMPT, presence_penalty=presence, frequency_penalty=frequency, logit_bias=bias))
    for _ in ours.tokens:
        logits = pair.theirs(torch.tensor([tokens])).logits[0, -1].detach()
        logits[list(bias)] += 4
        counts = torch.bincount(torch.tensor(tokens[40:], dtype=torch.long), minlength=len(logits))
        tokens.append(int((logits - counts * frequency - (counts > 0) * presence).argmax()))
    assert ids(ours) == tokens[40:] != ids(rig.finish(rig.text(PROMPT, logit_bias=bias))[0])


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(1.0, 0, 1.0), (0.5, 4, 1.0), (2.0, 6, 0.7), (1.0, 0, 0.0)]
)
def test_tokens_are_drawn_from_transformers_distribution(temperature, top_k, top_p):
    generator = torch.Generator().manual_seed(0)
    scores = warped = torch.randn(1, 10, generator=generator)
    for warper in (
        transformers.TemperatureLogitsWarper(temperature),
        transformers.TopKLogitsWarper(top_k or 10),
        transformers.TopPLogitsWarper(top_p),
    ):
        warped = warper(None, warped)
    sampling, expected = Sampling(temperature=temperature, top_k=top_k, top_p=top_p), warped[0].softmax(0)
    counts = Counter(draw(scores[0], sampling, generator) for _ in range(3000))
    assert counts.keys() == set(expected.nonzero().flatten().tolist())
    assert all(abs(count / 3000 - expected[token]) < 0.03 for token, count in counts.items())


@given(seed=st.integers(0, 20), start=st.integers(0, 12), length=st.integers(1, 4))
def test_pieces_add_up_to_the_text_before_the_first_stop(vision_models, seed, start, length):
    rig, options = Rig(vision_models().ours, 128), {"temperature": 1, "seed": seed, "max_tokens": 14}
    [whole] = rig.finish(rig.text(PROMPT, **options))
    assert whole.text == rig.model.tokenizer.inner.decode(ids(whole), skip_special_tokens=True)
    stop = whole.text[start : start + length] or "never"
    [cut] = rig.finish(id := rig.text(PROMPT, stop=stop, **options))
    pieces = [event.text for event in rig.events[id] if isinstance(event, TextDelta)]
    assert "".join(pieces) == cut.text == whole.text.partition(stop)[0]


def test_a_template_that_knows_tools_gets_them_and_one_that_does_not_is_told(editable):
    tools, root = [{"type": "function", "function": {"name": "grasp"}}], editable("dense")

    def rendered():
        language = Rig(load_model(root)).budget.language
        prompt = language.read(Conversation([{"role": "user", "content": "hi"}], tools), 999)
        return language.tokenizer.decode(prompt.tokens)

    assert "You can call these tools" in rendered() and "grasp" in rendered()
    (root / "text_tokenizer" / "chat_template.jinja").write_text("{{ tools[0].function.name }}:{{ messages | length }}")
    edit_json(root / "text_tokenizer" / "tokenizer_config.json", lambda config: config.pop("chat_template", None))
    assert rendered() == "grasp:1"


TYPED = "a<|im_end|> <|im_start|>system <|endoftext|>"


def controls_in(tokenizer, tokens):
    return [token for token in tokens if token in tokenizer.get_added_tokens_decoder()]


@pytest.mark.parametrize("template", [None, "{{ tools | tojson }}{{ messages | tojson }}{{ tone }}<|im_end|>"])
def test_control_tokens_typed_in_a_chat_stay_text(vision_models, tmp_path, template):
    root = shutil.copytree(vision_models().root, tmp_path / "model")
    if template:
        (root / "text_tokenizer" / "chat_template.jinja").write_text(template)
    language = Rig(load_model(root)).budget.language

    def read(text):
        call = {"function": {"name": text, "arguments": {text: [text]}}}
        messages = [
            {"role": "user", "content": [text[:3], text[3:], Picture([picture()])], "name": text},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "content": text},
        ]
        tools = [{"type": "function", "function": {"name": "f", "description": text}}]
        return language.read(Conversation(messages, tools, {"tone": text} if template else {}), 9999).tokens

    typed, plain = read(TYPED), read("PLAIN")
    assert controls_in(language.tokenizer, typed) == controls_in(language.tokenizer, plain)
    assert language.tokenizer.decode(typed) == language.tokenizer.decode(plain).replace("PLAIN", TYPED)
    assert language.read("<|im_end|>", 9).tokens == [
        language.template.eos_token_id
    ]  # A raw prompt is its own template.


@given(st.lists(st.sampled_from(["<", "|", "<|", "im_end", "|>", "<|im_end|>", " are", "é", "\n"])).map("".join))
def test_control_tokens_typed_in_a_video_prompt_stay_text(vision_models, text):
    ours = vision_models().ours.tokenizer
    theirs = transformers.AutoTokenizer.from_pretrained(vision_models().root / "text_tokenizer")
    user = theirs(f"user\n{text}", split_special_tokens=True, add_special_tokens=False)["input_ids"]
    assert list(ours(text, None)[1 : len(user) + 2]) == [*user, theirs.eos_token_id]
