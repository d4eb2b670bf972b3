"""Whether `cosmos3 evaluate` ranks the sample policies in tiny-sim as the true simulator does.

Both runs give a policy the same scenes and seeds, and in both it sees pictures alone.
"""

import argparse
import csv
import random
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

import cosmos3
from cosmos3.tools.evaluate.episodes import policy_seed
from cosmos3.tools.evaluate.report import as_text
from samples.reach import task
from training.scenes import COLOURS, HIGHEST, LOWEST, SHAPES, Scene, push, render

TABLE = Path(task.__file__).with_name("scenes.csv")
POLICIES = {"good": task.good, "middling": task.middling, "random": task.random}
SCENES, STEPS, CHUNK = 50, 4, 4


def picture(colour: str, shape: str, position: torch.Tensor) -> np.ndarray:
    return (255 * render(Scene(colour, shape, position[None]))[0]).round().byte().permute(1, 2, 0).numpy()


def draw_scenes() -> None:
    """Each picture starts four scenes, one for each wall."""
    rng, rows = random.Random("reach"), list[list[Any]]()
    for index in range(-(-SCENES // 4)):
        colour, shape = list(COLOURS)[index % len(COLOURS)], SHAPES[index % len(SHAPES)]
        x, y = (rng.randint(int(low) + 10, int(high) - 10) for low, high in zip(LOWEST, HIGHEST, strict=True))
        image = f"{colour}_{shape}.png"
        Image.fromarray(picture(colour, shape, torch.tensor([x, y]))).save(TABLE.with_name(image), optimize=True)
        goals = {"left": (LOWEST[0], y), "right": (HIGHEST[0], y), "up": (x, LOWEST[1]), "down": (x, HIGHEST[1])}
        for motion, goal in goals.items():
            prompt = f"The {colour} {shape} moves {motion}."
            rows.append([f"{colour}_{shape}_{motion}", prompt, image, len(rows), x, y, *map(int, goal)])
    header = ["name", "prompt", "image", "seed", "extra.x", "extra.y", "extra.goal_x", "extra.goal_y"]
    with TABLE.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([header, *rows[:SCENES]])


def truly_succeeds(policy: Callable[[task.Observation], np.ndarray], row: dict[str, str]) -> bool:
    colour, shape, _ = row["name"].split("_")
    extra = {name.removeprefix("extra."): float(value) for name, value in row.items() if name.startswith("extra.")}
    position = torch.tensor([extra["x"], extra["y"]])
    observation = {"observation/image": picture(colour, shape, position), "extra": extra}
    for step in range(STEPS):
        action = policy(observation | {"seed": policy_seed(row["name"], int(row["seed"]), step * CHUNK)})
        position = push(position, torch.tensor(action, dtype=torch.float32).expand(CHUNK, 2))[-1]
        observation["observation/image"] = picture(colour, shape, position)
        if task.reached(observation):
            return True
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draw", action="store_true", help="first make the table and its pictures anew")
    parser.add_argument("--num-envs", type=int, default=16)
    parser.add_argument("-o", "--output", type=Path, help="keep the evaluation here")
    args = parser.parse_args()
    if args.draw:
        draw_scenes()
    rows = list(csv.DictReader(TABLE.read_text().splitlines()))
    truth = {name: {row["name"]: truly_succeeds(policy, row) for row in rows} for name, policy in POLICIES.items()}
    real = {name: sum(verdicts.values()) / len(rows) for name, verdicts in truth.items()}
    settings = {"success": task.reached, "max_episode_steps": STEPS, "num_envs": args.num_envs, "real": real}
    pipe = cosmos3.Cosmos3Pipeline.from_pretrained("tiny-sim")
    start = time.process_time()
    with tempfile.TemporaryDirectory() as scratch:
        results = cosmos3.evaluate(POLICIES, TABLE, args.output or scratch, model=pipe, **settings)
    episodes = results["episodes"]
    agreed = sum(episode["is_success"] == truth[episode["policy"]][episode["scene"]] for episode in episodes)
    print(as_text(results))
    print(f"{agreed} of {len(episodes)} episodes end as the true ones do. {time.process_time() - start:.0f} CPU s.")


if __name__ == "__main__":
    main()
