"""What the scenes are called, and which prompts training never sees."""

import itertools
import random
from dataclasses import dataclass

from training.scenes import COLOURS, MOTIONS, SHAPES

NOUNS = {"ball": ("ball", "circle"), "square": ("square", "box"), "triangle": ("triangle",)}
VERBS = {
    "left": ("moves left", "slides left", "moves to the left", "slides to the left"),
    "right": ("moves right", "slides right", "moves to the right", "slides to the right"),
    "up": ("moves up", "rises", "floats up"),
    "down": ("moves down", "falls", "falls down", "drops to the floor"),
    "bounce": ("bounces", "bounces on the floor", "falls and bounces"),
}


@dataclass(frozen=True)
class Label:
    colour: str
    shape: str
    motion: str

    @property
    def held_out(self) -> bool:
        """A fifth of the labels, spread so that each colour and shape lacks one motion."""
        return (list(COLOURS).index(self.colour) + SHAPES.index(self.shape) + MOTIONS.index(self.motion)) % 5 == 3

    def prompts(self) -> list[str]:
        articles = ("An" if self.colour[0] in "aeiou" else "A", "The")
        words = itertools.product(articles, NOUNS[self.shape], VERBS[self.motion])
        return [f"{article} {self.colour} {noun} {verb}." for article, noun, verb in words]


LABELS = [Label(*words) for words in itertools.product(COLOURS, SHAPES, MOTIONS)]
TRAINING_LABELS = [label for label in LABELS if not label.held_out]


def held_out_prompts() -> list[tuple[str, Label]]:
    """Every prompt of every held-out label, in a fixed order in which any prefix covers the labels evenly."""
    rng = random.Random(0)
    labels = [label for label in LABELS if label.held_out]
    rng.shuffle(labels)
    columns = [[(prompt, label) for prompt in rng.sample(label.prompts(), len(label.prompts()))] for label in labels]
    return [entry for row in itertools.zip_longest(*columns) for entry in row if entry is not None]


def casual(prompt: str, rng: random.Random) -> str:
    """The prompt as a person might type it: perhaps no article or dot, other capitals, or a word we do not know."""
    words = prompt.removesuffix(".").split()
    if rng.random() < 0.15:
        unknown = "".join(rng.choices("aaabcdeeefghiiklmnooprrsstuwy", k=rng.randint(3, 7)))
        words.insert(rng.randint(1, len(words)), unknown)
    if rng.random() < 0.1 and words[0] not in COLOURS:
        words = words[1:]
    text = " ".join(words) + ("." if rng.random() < 0.7 else "")
    return rng.choices([text, text.lower(), text.title(), text[0].upper() + text[1:]], [12, 4, 1, 3])[0]
