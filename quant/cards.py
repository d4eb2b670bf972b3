"""A run can be planned and priced for a GPU that is not in this machine, by naming its card.

Give the name to `cosmos3 doctor --gpu`, or as `--device` in a dry run. The plan then uses that card's memory and
formats, and `--max-memory` sets another size. Case, spaces and hyphens in a name are ignored.

| Kind | Names |
|---|---|
| RTX 30 and 40 | `rtx3060`, `rtx3090`, `rtx4060ti`, `rtx4070`, `rtx4080`, `rtx4090` |
| RTX 50 and PRO | `rtx5070`, `rtx5080`, `rtx5090`, `rtxpro6000` |
| Data centre | `l4`, `l40s`, `a100`, `h20`, `h100`, `h100nvl`, `h200`, `h200nvl`, `b200`, `b300` |
| Memory shared with the CPU | `jetsonorin`, `jetsonthor`, `dgxspark` |

The plan leaves 4% of a card's memory to its driver, or 8 GB of shared memory to the system. **The cards' rates are
nominal peaks, which we have not checked on any card.** A GPU that is present is priced by the name that torch reports.
A Ti, a Super or a laptop's GPU that is not listed counts as the plain card of its number.
"""

import re
from typing import NamedTuple

from cosmos3.errors import InputError

DRIVER_SHARE = 0.04  # Of a card's memory: what its driver and a desktop keep.
SYSTEM_BYTES = 8 * 10**9  # Of shared memory: what the system and Python keep.


class Card(NamedTuple):
    """The rates are nominal peaks without sparsity, in TFLOP/s. A format that it cannot multiply in has 0."""

    name: str  # As torch reports it, less the words that cards of its kind differ in.
    gibibytes: float
    capability: tuple[int, int]
    bfloat16: float
    fp8: float
    int8: float
    fp4: float
    bandwidth: float  # In GB/s.
    shares_memory: bool = False  # With the CPU.

    def __str__(self) -> str:
        return self.name

    @property
    def usable_bytes(self) -> int:
        total = self.gibibytes * 2**30
        return int(total - SYSTEM_BYTES if self.shares_memory else total * (1 - DRIVER_SHARE))


# fmt: off
CARDS = {
    #                  name            GiB   sm       BF16  FP8   INT8  FP4    GB/s
    "rtx3060":    Card("RTX 3060",     12,   (8, 6),  25,   0,    102,  0,     360),
    "rtx3090":    Card("RTX 3090",     24,   (8, 6),  71,   0,    284,  0,     936),
    "rtx4060ti":  Card("RTX 4060 Ti",  16,   (8, 9),  44,   88,   177,  0,     288),
    "rtx4070":    Card("RTX 4070",     12,   (8, 9),  58,   117,  233,  0,     504),
    "rtx4080":    Card("RTX 4080",     16,   (8, 9),  97,   195,  390,  0,     717),
    "rtx4090":    Card("RTX 4090",     24,   (8, 9),  165,  330,  661,  0,     1008),
    "rtx5070":    Card("RTX 5070",     12,   (12, 0), 62,   123,  247,  494,   672),
    "rtx5080":    Card("RTX 5080",     16,   (12, 0), 113,  225,  450,  900,   960),
    "rtx5090":    Card("RTX 5090",     32,   (12, 0), 210,  419,  838,  1676,  1792),
    "rtxpro6000": Card("RTX PRO 6000", 96,   (12, 0), 504,  1008, 1008, 2015,  1792),
    "l4":         Card("L4",           22.5, (8, 9),  121,  242,  242,  0,     300),
    "l40s":       Card("L40S",         45,   (8, 9),  362,  733,  733,  0,     864),
    "a100":       Card("A100",         80,   (8, 0),  312,  0,    624,  0,     2039),
    "h20":        Card("H20",          96,   (9, 0),  148,  296,  296,  0,     4000),
    "h100":       Card("H100",         80,   (9, 0),  989,  1979, 1979, 0,     3350),
    "h100nvl":    Card("H100 NVL",     94,   (9, 0),  835,  1671, 1671, 0,     3900),
    "h200":       Card("H200",         140,  (9, 0),  989,  1979, 1979, 0,     4800),
    "h200nvl":    Card("H200 NVL",     140,  (9, 0),  835,  1671, 1671, 0,     4800),
    "b200":       Card("B200",         179,  (10, 0), 2250, 4500, 4500, 9000,  7700),
    "b300":       Card("B300",         268,  (10, 3), 2250, 4500, 150,  14000, 7700),
    "jetsonorin": Card("Orin",         61,   (8, 7),  43,   0,    85,   0,     205, shares_memory=True),
    "jetsonthor": Card("Thor",         122,  (11, 0), 258,  517,  517,  1035,  273, shares_memory=True),
    "dgxspark":   Card("GB10",         119,  (12, 1), 125,  250,  250,  500,   273, shares_memory=True),
}
# fmt: on


def card_named(name: str, field: str, also: str = "") -> Card:
    """`RTX 4090` and `rtx-4090` name it too. `also` lists what else the field takes."""
    key = re.sub(r"^(nvidia)?(geforce)?", "", re.sub(r"[\s_-]", "", name.lower()))
    if key not in CARDS:
        raise InputError(f"{field} is {name!r}. Use {also}one of {', '.join(CARDS)}. --max-memory sets another size.")
    return CARDS[key]


def nearest_card(reported: str) -> Card | None:
    """For the name that torch reports. A Ti, a Super or a laptop's GPU counts as the plain card of its number."""
    matches = [card for card in CARDS.values() if re.search(rf"\b{card.name}\b", reported)]
    return max(matches, key=lambda card: len(card.name), default=None)
