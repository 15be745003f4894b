"""Users' code that writes to files, so that a test can see where and when it ran."""

import ctypes
import json
import os
import random
import signal
import subprocess
import threading
import time
from pathlib import Path

import gymnasium as gym
import psutil
from gymnasium import spaces

from rlwire.glue.waiting import wait_until


def append_line(file, text):
    with open(file, "a") as lines:
        lines.write(f"{text}\n")


class Corridor(gym.Env):
    """Five steps, each with a random reward."""

    observation_space = spaces.Discrete(6)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = 0
        self.episodes = getattr(self, "episodes", -1) + 1
        return 0, {}

    def step(self, action):
        self.position += 1
        return self.position, self.np_random.normal(action), self.position == 5, False, {}


class InstanceCountingEnv(Corridor):
    """Logs its process id, and the number of open instances in that process."""

    live_count = 0

    def __init__(self, file: str):
        InstanceCountingEnv.live_count += 1
        append_line(file, f"{os.getpid()} {InstanceCountingEnv.live_count}")

    def close(self):
        InstanceCountingEnv.live_count -= 1


GLOBAL_STATE = {"position": 0}


class DecayingRewardEnv(Corridor):
    """Its rewards fall by 100 after three episodes."""

    def step(self, action):
        position, reward, *rest = super().step(action)
        return position, reward - 100 * (self.episodes >= 3), *rest


class SingletonSimulator(DecayingRewardEnv, InstanceCountingEnv):
    """A simulator that needs a process to itself.

    It has global state, needs the main thread, allows one instance, and changes the working
    directory. The second instance fails to close.
    """

    position = property(
        lambda self: GLOBAL_STATE["position"],
        lambda self, value: GLOBAL_STATE.update(position=value),
    )

    def __init__(self, file: str):
        if InstanceCountingEnv.live_count:
            raise RuntimeError("the simulator is already running")
        super().__init__(file)
        self.instance_number = len(Path(file).read_text().splitlines())
        signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        os.makedirs("elsewhere", exist_ok=True)
        os.chdir("elsewhere")

    def close(self):
        super().close()
        if self.instance_number == 2:
            raise OSError("the simulator has already exited")


class LatencyEnv(Corridor):
    """A step takes 0.3 s, and pays 1 if its action came sooner than that after the reset."""

    def reset(self, **arguments):
        self.reset_time = time.monotonic()
        return super().reset(**arguments)

    def step(self, action):
        is_on_time = time.monotonic() - self.reset_time < 0.3
        time.sleep(0.3)
        return 0, float(is_on_time), True, False, {}


class FailingEnv(Corridor):
    """In its third episode, a run whose seed is in `failure_modes` fails in that way."""

    def __init__(self, failure_modes: dict):
        self.failure_modes = failure_modes

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.failure_mode = self.failure_modes.get(str(seed))
        return super().reset(seed=seed)

    def step(self, action):
        position, reward, *rest = super().step(action)
        failure_mode = self.episodes == 2 and self.failure_mode
        if failure_mode == "raise":
            raise RuntimeError("the solver did not converge")
        if failure_mode == "crash":
            ctypes.string_at(0)
        return position, float("nan") if failure_mode == "nan" else reward, *rest


class EpisodeLoggingEnv(Corridor):
    """Logs each episode to `file`. In episode `at` it blocks, or raises, while `gate` exists."""

    def __init__(self, file: str, gate: str = "", at: int = -1, raises: bool = False):
        self.file = file
        self.gate = gate
        self.at = at
        self.raises = raises

    def reset(self, **arguments):
        result = super().reset(**arguments)
        append_line(self.file, self.episodes)
        time.sleep(0.01)  # Lets the snapshot interval elapse.
        if self.episodes == self.at and os.path.exists(self.gate):
            if self.raises:
                raise RuntimeError("the licence has expired")
            wait_until(lambda: not os.path.exists(self.gate), interval=0.01)
        return result


class HangingEnv(Corridor):
    """Hangs in the third episode of the first run that finds `file` missing."""

    def __init__(self, file: str):
        self.file = Path(file)

    def step(self, action):
        if self.episodes == 2 and not self.file.exists():
            self.file.touch()
            threading.Event().wait()
        return super().step(action)


class LicensedEnv(Corridor):
    """Holds `file` as a lock. The first instance to step waits until another has failed."""

    def __init__(self, file: str):
        self.file = Path(file)
        self.refusal_marker = Path(file + ".refused")
        try:
            self.file.touch(exist_ok=False)
        except FileExistsError:
            self.refusal_marker.touch()
            raise RuntimeError("the licence is in use") from None

    def step(self, action):
        wait_until(self.refusal_marker.exists, interval=0.01)
        return super().step(action)

    def close(self):
        self.file.unlink()


class BarrierEnv(Corridor):
    """Waits until `process_count` processes have taken a step, and logs its thread limit."""

    def __init__(self, directory: str, process_count: int = 2):
        self.directory = Path(directory)
        self.process_count = process_count

    def step(self, action):
        Path(self.directory, str(os.getpid())).write_text(os.environ.get("OMP_NUM_THREADS", ""))
        wait_until(lambda: len(os.listdir(self.directory)) >= self.process_count, interval=0.01)
        return super().step(action)


class DetachedProcessEnv(Corridor):
    """Starts a process in a new session, never ends it, and logs its id to `file`.

    The reward is the number of earlier such processes that are still running.
    """

    def __init__(self, file: str):
        pids = Path(file).read_text().split() if Path(file).exists() else []
        self.survivor_count = sum(psutil.pid_exists(int(pid)) for pid in pids)
        self.process = subprocess.Popen(["sleep", "600"], start_new_session=True)
        self.process.returncode = 0  # Suppresses Popen's warning that it is still running.
        append_line(file, self.process.pid)

    def step(self, action):
        return 0, self.survivor_count, True, False, {}


class UnpicklableEnv(Corridor):
    """Holds a lock, which cannot be pickled."""

    def __init__(self):
        self.lock = threading.Lock()


class BanditAgent:
    """A bandit learner that explores with the global generator."""

    def __init__(self):
        self.means = [0.0, 0.0]
        self.learning = True

    def start(self, observation):
        is_exploring = self.learning and random.random() < 0.3
        self.action = random.randrange(2) if is_exploring else int(self.means[1] > self.means[0])
        return self.action

    def step(self, reward, observation):
        self.end(reward)
        return self.start(observation)

    def end(self, reward):
        self.means[self.action] += 0.1 * self.learning * (reward - self.means[self.action])

    def set_learning(self, learning):
        self.learning = learning

    def get_state(self):
        return json.dumps(self.means).encode()

    def set_state(self, state):
        self.means = json.loads(state)


class LoggingAgent:
    """An agent that truncates its log whenever it is constructed."""

    def __init__(self):
        Path("agent.log").write_text("made\n")

    def start(self, observation):
        return 0

    def step(self, reward, observation):
        return 0

    def end(self, reward):
        append_line("agent.log", reward)

    def values(self, observation):
        return [observation[0], observation[1], 0]

    def get_state(self):
        return b"state"

    def set_state(self, state):
        pass
