"""Runs an algorithm's own `learn` as a training script, so that it trains as it does standalone."""

import functools
import warnings
from typing import Any, override

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.type_aliases import TrainFrequencyUnit

from rlwire.agents.user_code.constructor import detect_capabilities
from rlwire.agents.user_code.sb3 import snapshots
from rlwire.agents.user_code.sb3.copies import CopiesVecEnv
from rlwire.agents.user_code.sb3.model import MetricLogger, SpaceAdapter, resolve_model_arguments
from rlwire.agents.user_code.sb3.values import compute_values
from rlwire.agents.user_code.script import EvaluatedScriptAgent
from rlwire.agents.user_code.script_copies import ScriptCopies
from rlwire.glue.errors import Diverged, OptionError, format_error
from rlwire.glue.interfaces import Capability, SnapshotSupport
from rlwire.glue.options import OptionTexts
from rlwire.glue.spaces import Layout, Space
from rlwire.glue.user_code.constructor import Supplies, UserConstructor

_UNLIMITED_STEPS = 2**62
_INITIAL_RATE_OPTION = "exploration_initial_eps"
# These are not options. Logs go to the results, from which `--tensorboard` exports them.
_RESERVED_PARAMETERS = ("env", "seed", "tensorboard_log", "_init_setup_model")
# These determine how weights map to actions, so they must match those of a saved agent.
_NETWORK_DEFAULTS: dict[str, Any] = {"policy": None, "policy_kwargs": {}, "use_sde": False}


class Sb3Constructor(UserConstructor):
    """Constructs an `Sb3Agent`. The options are the algorithm's parameters."""

    def __init__(self, algorithm: Any, name: str) -> None:
        super().__init__(algorithm, name, _RESERVED_PARAMETERS, {"policy": "auto"})

    @override
    def get_capabilities(self) -> frozenset[Capability]:
        return detect_capabilities(Sb3Agent, self.name) | {Capability.VECTOR}

    @override
    def make(self, options: OptionTexts, supplies: Supplies) -> Sb3Agent:
        return Sb3Agent(self, options, supplies)


class Sb3Agent(EvaluatedScriptAgent):
    """One run of a Stable-Baselines3 algorithm.

    Attributes:
        option_texts: The user-specified options, including those of a loaded agent.
    """

    snapshot_support = SnapshotSupport.ANY_STEP

    def __init__(
        self, constructor: UserConstructor, options: OptionTexts, supplies: Supplies
    ) -> None:
        super().__init__(constructor.name, supplies)
        self._constructor = constructor
        self._user_options = self.option_texts = dict(options)
        self._seed = supplies["seed"]()
        self._logger = MetricLogger(supplies["log"]())
        self._adapter = SpaceAdapter(self.env)
        self._model_env: Any
        if self._copy_count == 1:
            self._model_env = snapshots.RolloutRecorder(self._adapter)
            self._recorders = [self._model_env]
        else:
            copies = ScriptCopies(self.env, self._copy_count, self._name)
            self._recorders = [
                snapshots.RolloutRecorder(SpaceAdapter(member)) for member in copies.members
            ]
            self._model_env = CopiesVecEnv(copies, self._recorders, self._adapter)
        self._is_pretrained = False
        self._rollout_start: dict[str, Any] | None = None
        self._rollout_start_to_restore: dict[str, Any] | None = None
        self.model = self._build_model()
        self.train = self._run_learn
        self.set_policy(self._predict_action)

    def values(self, observation: Any) -> Any:
        """Return the value of each action for DQN, and otherwise one value of the state."""
        policy = self.model.policy
        tensor, _ = policy.obs_to_tensor(self._adapter.convert_observation(observation))
        policy.set_training_mode(False)
        with torch.no_grad():
            return compute_values(policy, tensor)[0].cpu().numpy()

    def get_state(self) -> bytes:
        """Serialize the networks, optimizers and options, but not the replay buffer."""
        return snapshots.serialize_tensors(
            {
                **self._get_weights(),
                "algorithm": self._name,
                # The device belongs to the machine that trained the agent.
                "options": {
                    key: text for key, text in self.option_texts.items() if key != "device"
                },
                "action_space": _format_action_space(self.env.action_space),
                "exploration_rate": getattr(self.model, "exploration_rate", None),
            }
        )

    def set_state(self, state: bytes) -> None:
        """Load the result of `get_state`. A state from version 0.2.0 holds only the weights."""
        saved = snapshots.deserialize_tensors(state)
        required = {
            "algorithm": self._name,
            "action_space": _format_action_space(self.env.action_space),
        }
        for key, expected in required.items():
            if saved.get(key, expected) != expected:
                raise OptionError(
                    f"the saved agent has {key} {saved[key]:.200}, expected {expected:.200}."
                )
        if "options" in saved:
            self._apply_saved_options(saved["options"])
        self._set_weights(saved)
        self._is_pretrained = True
        model = self.model
        if hasattr(model, "exploration_rate"):
            saved_rate_text = saved.get("options", {}).get(_INITIAL_RATE_OPTION)
            if self._user_options.get(_INITIAL_RATE_OPTION) in (None, saved_rate_text):
                rate = saved.get("exploration_rate", model.exploration_final_eps)
                model.exploration_schedule.start = rate
            model.exploration_rate = model.exploration_schedule.start

    def get_snapshot(self) -> bytes:
        """Serialize all that `learn` needs to continue, including the replay buffer."""
        contents = {
            **self._get_weights(),
            "rollout_start": self._rollout_start,
            "step_budget": self._step_budget,
        }
        if self._rollout_start:
            layout = Layout(self._adapter.observation_space)
            contents |= {
                "replay_buffer": snapshots.get_replay_buffer_tensors(self.model),
                "observations": [
                    snapshots.encode_values(layout, each.observations) for each in self._recorders
                ],
                "results": [list(map(tuple, each.results)) for each in self._recorders],
                "pending_action": self._get_pending_action(),
                "step_count": self._step_count,
                "lost_step_count": self._lost_step_count,
                "episode_steps": self.env.episode_steps,
            }
        return snapshots.serialize_tensors(contents)

    def set_snapshot(self, snapshot: bytes) -> None:
        """Call `learn` again, and replay the rollout during which `snapshot` was taken."""
        saved = snapshots.deserialize_tensors(snapshot)
        if self._has_exploration_schedule() and saved["step_budget"] != self._step_budget:
            raise OptionError(
                f"{self._name} schedules exploration over the step budget, which was "
                f"{saved['step_budget']:,} and is {self._step_budget:,} in this run."
            )
        self._discard_script()
        self._set_weights(saved)
        self._rollout_start = None
        self._step_count = 0
        if saved["rollout_start"]:
            self._replay_rollout(saved)

    @override
    def cleanup(self) -> None:
        super().cleanup()
        # With a budget of episodes, the number of steps is known only at the end.
        if self._step_count and not (self._step_budget or self.model._n_updates):
            warnings.warn(self._describe_missing_update(self._step_count), stacklevel=1)

    def _build_model(self) -> Any:
        arguments = self._resolve_arguments(self.option_texts)
        try:
            model = self._constructor.target(env=self._model_env, seed=self._seed, **arguments)
        except (AssertionError, NotImplementedError) as error:  # The library's input checks.
            raise OptionError(f"{self._name} rejects this task or its options: {error}") from None
        model.set_logger(self._logger)
        model.collect_rollouts = functools.partial(self._collect_rollout, model.collect_rollouts)
        return model

    def _resolve_arguments(self, options: OptionTexts) -> dict[str, Any]:
        keywords = self._constructor.convert_options(options)
        return resolve_model_arguments(keywords, self._adapter.observation_space)

    def _apply_saved_options(self, saved_options: dict[str, str]) -> None:
        merged = saved_options | self._user_options
        saved_arguments = self._resolve_arguments(saved_options)
        arguments = self._resolve_arguments(merged)
        for key, default in _NETWORK_DEFAULTS.items():
            saved_value = saved_arguments.get(key) or default
            value = arguments.get(key) or default
            if saved_value != value:
                raise OptionError(
                    f"the saved agent has {key}={saved_value}, but this run has {key}={value}. "
                    f"Omit {key} to use the saved value."
                )
        if merged != self.option_texts:
            self.option_texts = merged
            self.model = self._build_model()

    def _run_learn(self) -> None:
        if not self._step_budget and self._has_exploration_schedule():
            raise OptionError(
                f"{self._name} reduces its exploration rate over the step budget, so it needs "
                "--steps, and would otherwise act at random throughout."
            )
        if 0 < self._step_budget < self._get_first_update_step():
            raise OptionError(self._describe_missing_update(self._step_budget))
        try:
            self.model.learn(self._step_budget or _UNLIMITED_STEPS)
        except ValueError:  # PyTorch's distributions reject NaN.
            if all(weights.isfinite().all() for weights in self.model.policy.parameters()):
                raise
            raise Diverged from None

    def _collect_rollout(self, collect: Any, *arguments: Any, **keywords: Any) -> Any:
        """Wrap the model's `collect_rollouts`, to record the state in which each one starts."""
        if self._rollout_start_to_restore:
            snapshots.restore_rollout_start(self.model, self._rollout_start_to_restore)
            self._rollout_start_to_restore = None
        self._rollout_start = snapshots.capture_rollout_start(self.model)
        for recorder in self._recorders:
            recorder.begin_rollout()
        if self._is_pretrained and "learning_starts" in keywords:
            keywords["learning_starts"] = 0  # Refill the buffer by the policy, not at random.
        return collect(*arguments, **keywords)

    def _replay_rollout(self, saved: dict[str, Any]) -> None:
        snapshots.restore_replay_buffer(self.model, saved["replay_buffer"])
        layout = Layout(self._adapter.observation_space)
        for recorder, tensors, results in zip(
            self._recorders, saved["observations"], saved["results"], strict=True
        ):
            observations = snapshots.decode_values(layout, tensors)
            recorder.start_replay(observations, [snapshots.EnvResult(*item) for item in results])
        self._rollout_start_to_restore = saved["rollout_start"]
        self.env.in_episode = saved["pending_action"] is not None
        self._script.switch()  # It returns at the first call that was not recorded.
        if (action := self._get_pending_action()) != saved["pending_action"]:
            raise OptionError(
                f"{self._name} chose the action {action!s:.80} when its rollout was replayed, "
                f"expected {saved['pending_action']!s:.80}."
            )
        # The replay repeats any update of DQN's target network.
        self.model.policy.load_state_dict(saved["parameters"]["policy"])
        self.env.episode_steps = saved["episode_steps"]
        self._step_count = saved["step_count"]
        self._lost_step_count = saved["lost_step_count"]
        self._observation = self._adapter.restore_observation(observations[-1])

    def _get_pending_action(self) -> Any:
        """Return each copy's action that `learn` waits for, or None if it waits for a reset."""
        actions = [np.asarray(recorder.last_action).tolist() for recorder in self._recorders]
        return actions if self.env.in_episode else None

    def _predict_action(self, observation: Any) -> Any:
        model_observation = self._adapter.convert_observation(observation)
        action, _ = self.model.predict(model_observation, deterministic=True)
        return self._adapter.convert_action(action)

    def _get_weights(self) -> dict[str, Any]:
        entropy_weight = getattr(self.model, "log_ent_coef", None)
        return {"parameters": self.model.get_parameters(), "entropy": entropy_weight}

    def _set_weights(self, saved: dict[str, Any]) -> None:
        try:
            self.model.set_parameters(saved["parameters"])
        except (RuntimeError, ValueError) as error:
            raise OptionError(
                f"the saved weights do not match this task and these options: "
                f"{format_error(error):.400}"
            ) from None
        if saved["entropy"] is not None:
            with torch.no_grad():
                self.model.log_ent_coef.copy_(saved["entropy"])

    def _has_exploration_schedule(self) -> bool:
        schedule = getattr(self.model, "exploration_schedule", None)
        return schedule is not None and schedule.start != schedule.end

    def _get_first_update_step(self) -> int:
        """Return the minimum number of steps after which the model has trained once."""
        if hasattr(self.model, "rollout_buffer"):
            return int(self.model.n_steps * self._copy_count)
        frequency, unit = self.model.train_freq
        interval = self._copy_count * (frequency if unit == TrainFrequencyUnit.STEP else 1)
        return int((self.model.learning_starts // interval + 1) * interval)

    def _describe_missing_update(self, step_count: int) -> str:
        if hasattr(self.model, "rollout_buffer"):
            settings = f"n_steps={self.model.n_steps}"
        else:
            frequency, unit = self.model.train_freq
            settings = (
                f"learning_starts={self.model.learning_starts} and "
                f"train_freq={frequency} {unit.value}s"
            )
        if self._copy_count > 1:
            settings += f" for each of {self._copy_count} copies"
        return (
            f"{self._name} does not train in a run of {step_count:,} steps: with {settings}, its "
            f"first update needs at least {self._get_first_update_step():,}. Raise the budget, or "
            "set a lower value with -A."
        )


def _format_action_space(space: Space) -> str:
    """Return text that is equal for two spaces only if actions have the same meaning in both."""
    if isinstance(space, spaces.Box):  # The model computes in float32.
        low, high = (
            ", ".join(map(str, bound.astype(np.float32).flat)) for bound in (space.low, space.high)
        )
        return f"Box(low=[{low}], high=[{high}])"
    return str(space)
