"""Programs that speak the line protocol, written from its reference. They do not import rlwire.

    fake_programs.py walk|learner|script [PORT]

With a port they connect to it, and otherwise they use standard input and output.
"""

import json
import os
import random
import socket
import sys
import time
from pathlib import Path


def get_rng_state(rng):
    return list(rng.getstate()[1])


def set_rng_state(rng, state):
    rng.setstate((3, tuple(state), None))


class Walk:
    """Cells 1 to 5. Moves are -1, 0 and 1, and one in four has no effect. Cell 1 forbids -1."""

    def open_run(self, request):
        self.rng = random.Random(request["seed"])
        self.cell = 1
        defaults = {"cost": 1, "replicas": 0, "kill_marker": ""}
        self.options = {
            name: request["options"].get(name, default) for name, default in defaults.items()
        }
        return {
            "observations": {"count": 5, "start": 1},
            "actions": {"count": 3, "start": -1},
            "options": self.options,
            "capabilities": ["message", "frame", "snapshot", "reseed", "reset_options"],
            "repeatable": True,
        }

    def handle_request(self, request):
        match request:
            case {"reset": True}:
                self.cell = request.get("options", {}).get("cell", 1)
            case {"action": move}:
                self.wait_for_replicas()
                self.kill_first_replica()
                self.cell = max(self.cell + move * (self.rng.random() < 0.75), 1)
            case {"message": text}:
                return {"message": f"{text} {os.getpid()}"}
            case {"frame": True}:
                return {"frame": [[[self.cell, 0, 255]] * 3] * 2}
            case {"snapshot": True}:
                return {"snapshot": [self.cell, get_rng_state(self.rng)]}
            case {"restore": [cell, rng_state]}:
                self.cell = cell
                set_rng_state(self.rng, rng_state)
                return {}
            case {"reseed": seed}:
                self.rng.seed(seed)
                return {}
        return {
            "observation": self.cell,
            "reward": -self.options["cost"] if "action" in request else 0,
            "terminated": self.cell == 5,
            "info": {"cell": self.cell, "action_mask": [int(self.cell > 1), 1, 1]},
        }

    def wait_for_replicas(self):
        """Block until as many processes as the option `replicas` are in a run."""
        if self.options["replicas"]:
            Path(f"replica-{os.getpid()}").touch()
            while len(list(Path().glob("replica-*"))) < self.options["replicas"]:
                time.sleep(0.01)

    def kill_first_replica(self):
        """The first process to reach cell 3 creates the directory `kill_marker` and is killed."""
        if self.options["kill_marker"] and self.cell == 3:
            try:
                os.mkdir(self.options["kill_marker"])
            except FileExistsError:
                return
            os.kill(os.getpid(), 9)


class Learner:
    """An epsilon-greedy bandit over the allowed actions, which ignores its observations."""

    def open_run(self, request):
        if not isinstance(request["actions"], int):
            return {"error": "it needs Discrete actions."}
        self.rng = random.Random(request["seed"])
        self.is_learning = True
        self.values = [0.0] * request["actions"]
        self.action = 0
        capabilities = ["learning", "state", "values", "snapshot"]
        return {"capabilities": capabilities, "repeatable": True, "wants_info": True}

    def handle_request(self, request):
        match request:
            case {"observation": _}:
                return self.take_step(request)
            case {"learning": is_learning}:
                self.is_learning = is_learning
            case {"set_state": values}:
                self.values = values
            case {"get_state": True}:
                return {"state": self.values}
            case {"values": observations}:
                return {"values": [self.values] * len(observations)}
            case {"snapshot": True}:
                return {"snapshot": [self.values, self.action, get_rng_state(self.rng)]}
            case {"restore": [values, action, rng_state]}:
                self.values = values
                self.action = action
                set_rng_state(self.rng, rng_state)
        return {}

    def take_step(self, request):
        if self.is_learning and not request.get("first"):
            self.values[self.action] += 0.5 * (request["reward"] - self.values[self.action])
        mask = request.get("action_mask", [1] * len(self.values))
        allowed_actions = [action for action, is_allowed in enumerate(mask) if is_allowed]
        self.action = max(allowed_actions, key=self.values.__getitem__)
        if self.is_learning and self.rng.random() < 0.5:
            self.action = self.rng.choice(allowed_actions)
        return {"action": self.action, "log": {"observed_cell": request["info"].get("cell", 7)}}


class Scheduled(Learner):
    """Takes its last action in the first half of its step budget, and then its first action."""

    def open_run(self, request):
        self.step_budget = request["run"]["steps"]
        return super().open_run(request)

    def take_step(self, request):
        self.values[0] += 1  # Counts the steps, in a list that the snapshot includes.
        is_first_half = self.values[0] < self.step_budget / 2
        return {"action": len(self.values) - 1 if is_first_half else 0}


def run_script(requests, responses):
    """Write one item of script.json for each request, and log the requests.

    An integer is an exit status, and a text that ends with "unflushed" is not flushed.
    """
    with open("requests.log", "w", buffering=1) as log:
        for text in json.loads(Path("script.json").read_text()):
            log.write(requests.readline())
            if isinstance(text, int):
                print("scripted failure", file=sys.stderr)
                sys.exit(text)
            responses.write(text.removesuffix("unflushed"))
            if not text.endswith("unflushed"):
                responses.flush()
        log.write(requests.read())


def main(name, port=None):
    if port:
        connection = socket.create_connection(("127.0.0.1", int(port)))
        requests = connection.makefile("r")
        responses = connection.makefile("w")
    else:
        requests = sys.stdin
        # PYTHONUNBUFFERED would make sys.stdout flush every write.
        responses = open(1, "w", encoding="utf-8", closefd=False)  # noqa: SIM115
    if name == "script":
        run_script(requests, responses)
    else:
        component = {"walk": Walk, "learner": Learner, "scheduled": Scheduled}[name]()
        for request in map(json.loads, requests):
            if "open" in request:
                response = component.open_run(request["open"])
            else:
                response = component.handle_request(request)
            print(json.dumps(response), file=responses, flush=True)
    responses.flush()


if __name__ == "__main__":
    main(*sys.argv[1:])
