"""What `--quick` runs of the tests that spend their time compiling. Without it, every case runs."""

from collections import defaultdict

# How many cases of each test, spread evenly over its parameters.
CASES = {}


def left_out(items):
    cases, dropped = defaultdict(list), set()
    for item in items:
        if not item.get_closest_marker("gpu"):
            cases[item.path.stem.removeprefix("test_"), item.originalname.removeprefix("test_")].append(item)
    for (module, test), found in cases.items():
        count = min(CASES.get(module, {}).get(test, len(found)), len(found))
        kept = {found[(2 * n + 1) * len(found) // (2 * count)] for n in range(count)}
        dropped |= set(found) - kept
    return dropped
