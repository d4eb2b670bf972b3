"""A byte-level BPE tokenizer in Qwen's format, in which every known word is one token."""

from itertools import pairwise

from tokenizers.pre_tokenizers import ByteLevel
from transformers import Qwen2Tokenizer

from training.prompts import NOUNS, VERBS
from training.scenes import COLOURS

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>"]
CHAT_TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role + '\\n' + turn.content }}<|im_end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>{{ 'assistant\\n' }}{% endif %}"
)
# Words of the chat turns, of the duration and resolution sentences and of the action caption.
LINE_STARTS = "A An The This a an the user assistant cinematography framing actions time description duration fps"
LINE_STARTS += " resolution aspect _ratio -person"
MID_SENTENCE = "The This video image is not seconds long and of FPS resolution captured from a first perspective"
MID_SENTENCE += " looking at the scene"
SPACE = "\u0120"  # The byte-level spelling of a leading space.


def known_words() -> list[str]:
    phrases = [*COLOURS, *(phrase for table in (NOUNS, VERBS) for group in table.values() for phrase in group)]
    spaced = " ".join([*phrases, MID_SENTENCE]).split()
    return [SPACE + word for word in spaced] + [*COLOURS, *LINE_STARTS.split()]


def build_tokenizer() -> Qwen2Tokenizer:
    """Merge word by word. Later merges rank lower, so they never split a word that is already whole."""
    merges: list[tuple[str, str]] = []
    for word in known_words():
        pieces = list(word)
        while len(pieces) > 1:
            pairs = list(pairwise(pieces))
            known = [pair for pair in merges if pair in pairs]
            if not known:
                merges.append(pairs[0])
            at = pairs.index(known[0]) if known else 0
            pieces[at : at + 2] = ["".join(pairs[at])]
    tokens = dict.fromkeys([*sorted(ByteLevel.alphabet()), *map("".join, merges), *SPECIAL_TOKENS])
    return Qwen2Tokenizer(
        vocab={token: index for index, token in enumerate(tokens)},
        merges=merges,
        unk_token=None,
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        extra_special_tokens=SPECIAL_TOKENS[1:],
        chat_template=CHAT_TEMPLATE,
    )
