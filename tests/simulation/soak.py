"""Run the model test over many seeds, each a scenario and a schedule of its own."""

import argparse
import collections
import random
import re
import sys
import time
import traceback

from mesh_model import LARGEST_CHOICE, VERBS, Command, Scenario, run


def scenario_for(seed):
    rng = random.Random(seed)
    # Leaving some verbs out altogether gives the rest runs in which they go deep.
    share = rng.choice([0.2, 0.4, 0.8])
    kept = {verb: rng.random() < (0.7 if verb == "kill" else share) for verb in VERBS}
    verbs = [verb for verb in VERBS if kept[verb]] or VERBS
    commands = [
        Command(rng.choice(verbs), *(rng.randint(0, LARGEST_CHOICE) for _ in range(3)))
        for _ in range(rng.randint(2, 12))
    ]
    return Scenario(rng.choice([None, 1, 2, 2, 3]), rng.random() < 0.3, commands)


def failure_of(scenario, seed):
    try:
        run(scenario, seed)
    except Exception as error:
        return error
    return None


def kind_of(error):
    """The same for failures that are probably one fault."""
    while isinstance(error, ExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    lines = [line.strip("| ") for line in str(error).splitlines()] or [""]
    inner = next((line for line in lines[1:] if re.match(r"\w+Error\b", line)), "")
    frames = traceback.extract_tb(error.__traceback__)
    text = re.sub(r"\[.*?\]+|\w+=[\w/]+,? ?|[0-9a-f]{8,}|\d+", "", f"{lines[0][:150]} {inner}")
    return f"{type(error).__name__} in {frames[-1].name}: {text[:160]}"


def shrink(scenario, seed, error):
    """Drop commands for as long as some schedule still fails in the same way."""
    at = len(scenario.commands)
    while (at := at - 1) >= 0:
        shorter = scenario._replace(commands=scenario.commands[:at] + scenario.commands[at + 1 :])
        for other in range(seed, seed + 5):
            if (found := failure_of(shorter, other)) and kind_of(found) == kind_of(error):
                scenario, seed, error = shorter, other, found
                break
    return error


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=100_000)
    options = parser.parse_args()
    kinds = collections.Counter()
    for seed in range(options.first, options.first + options.count):
        scenario = scenario_for(seed)
        if error := failure_of(scenario, seed):
            kinds[kind := kind_of(error)] += 1
            if kinds[kind] == 1:
                print(f"=== seed {seed}: {kind}")
                traceback.print_exception(shrink(scenario, seed, error), file=sys.stdout)
                sys.stdout.flush()
    for kind, count in kinds.most_common():
        print(f"{count:6} {kind}")
    print(f"{options.count} schedules, {kinds.total()} failed, {time.process_time():.0f} s of CPU")
    return bool(kinds)


if __name__ == "__main__":
    sys.exit(main())
