"""A script that compiles the grammar on its standard input, and dies if that takes much stack or time.

llguidance bounds neither: a long chain of `$ref`s overflows the stack, and 3 kB of patterns can take minutes.
"""

import resource
import sys
import threading

CPU_SECONDS = 1
STACK_BYTES = 2**20  # Half of the least that the engine's threads get, so what passes here is safe there.

if __name__ == "__main__":
    from llguidance import LLMatcher, LLTokenizer

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS + 1))
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=lambda: LLMatcher(LLTokenizer("byte"), sys.stdin.buffer.read().decode())).start()
