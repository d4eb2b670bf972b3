"""Python runs this in each process that a test starts. Most of those live for little longer than their imports."""

import atexit
import gc
import sys

# Only the tests need these, so users lack them. Finding them, diffusers would take twice as long to import.
sys.modules.update(dict.fromkeys(["bitsandbytes", "peft", "scipy"]))

gc.set_threshold(200_000)  # Imports make a million objects and hardly any garbage.
atexit.register(gc.freeze)  # Nor need Python look through them as it exits.
