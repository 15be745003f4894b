"""A `pipe:` environment that is not repeatable and has no snapshots, like a game in a browser.

Each episode has five steps with a reward of -1. Each line of the file named by the option `exits`
makes one process exit in place of the step with that number.
"""

import json
import sys
from pathlib import Path

step_count = 0
position = 0
for line in sys.stdin:
    request = json.loads(line)
    if "open" in request:
        options = request["open"]["options"]
        exits_path = Path(options["exits"])
        exit_step, *later_steps = [*exits_path.read_text().split(), "0"]
        step_count = 0
        response = {"observations": 6, "actions": 2, "options": options}
    elif "reset" in request:
        position = 0
        response = {"observation": 0}
    else:
        step_count += 1
        if step_count == int(exit_step):
            exits_path.write_text(" ".join(later_steps))
            sys.exit(3)
        position += 1
        response = {"observation": position, "reward": -1, "terminated": position == 5}
    print(json.dumps(response), flush=True)
