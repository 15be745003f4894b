"""Assembles work items from a configuration, its seeds, its saved agents and its snapshots."""

import secrets
from collections.abc import Sequence
from dataclasses import replace

from rlwire.experiment.config.inputs import ConfigInput
from rlwire.experiment.config.specs import Spec
from rlwire.experiment.manifest_builder import ManifestBuilder
from rlwire.experiment.pretraining import Pretraining
from rlwire.experiment.storage.writer import ResultsWriter
from rlwire.experiment.trust import TrustPolicy
from rlwire.experiment.work_item import Operation, WorkItem
from rlwire.glue import signing
from rlwire.glue.loop.plan import Plan, PlannedRun


class WorkItemBuilder:
    """Makes every work item of an experiment, and checks trust on each finished one.

    Args:
        manifest_builder: Supplies the settings, the seeds and which saved agents are loaded.
        pretraining: The saved agents and the datasets that runs start from.
        trust: The policy for the results directory.
        snapshot_seconds: The interval between snapshots.
    """

    def __init__(
        self,
        manifest_builder: ManifestBuilder,
        pretraining: Pretraining,
        trust: TrustPolicy,
        snapshot_seconds: float,
    ) -> None:
        self._manifest_builder = manifest_builder
        self._pretraining = pretraining
        self._trust = trust
        self._snapshot_seconds = snapshot_seconds

    def build_item(
        self,
        operation: Operation,
        config: ConfigInput,
        runs: Sequence[int],
        specs: Sequence[Spec] = (),
        writer: ResultsWriter | None = None,
        worker_index: int = 0,
    ) -> WorkItem:
        """Return a work item that is ready to execute.

        Args:
            operation: What the executor is to do.
            config: The configuration.
            runs: The indices of the runs.
            specs: The chosen replica of each component. The default is the first of each.
            writer: Supplies snapshots and agents' directories. Without it, runs have neither.
            worker_index: The worker that executes the item.
        """
        settings = self._manifest_builder.settings
        plan = Plan(
            runs=[self._plan_run(config, run, writer) for run in runs],
            agent_options=config.agent.options,
            environment_options=config.environment.options,
            budget=config.budget.to_loop_budget(),
            checkpoints=settings.checkpoints,
            evaluation_episodes=settings.evaluate,
            evaluate_every=settings.evaluate_every or 0,
            evaluate_steps=settings.evaluate_steps or 0,
            evaluate_only=settings.evaluate_only,
            save_agents=settings.save_agents,
            record=settings.record,
            snapshot_seconds=self._snapshot_seconds if writer else 0.0,
            dataset=self._pretraining.get_dataset(config),
            log_steps=settings.log_every if isinstance(settings.log_every, int) else 0,
            log_episodes=settings.log_every == "episode",
            num_envs=settings.training_copy_count,
        )
        components = list(config.components)
        for position, spec in enumerate(specs):
            if components[position].replicas:
                components[position] = replace(components[position], spec=spec)
        *agents, environment = components
        item = WorkItem(
            operation, tuple(agents), environment, plan, self._create_lease(worker_index)
        )
        self._trust.check_components(item.components)
        return item

    def _create_lease(self, worker_index: int) -> str:
        """The worker's id is equal on `resume`. Other users cannot derive it from the results."""
        created = self._manifest_builder.stored.created
        worker_id = signing.sign(f"rlwire worker {worker_index} of {created}".encode())
        return f"{worker_id} {secrets.token_hex(8)}"

    def _plan_run(self, config: ConfigInput, run: int, writer: ResultsWriter | None) -> PlannedRun:
        planned_run = self._manifest_builder.seeds.plan_run(run)
        loaded = self._manifest_builder.metadata[config.index].loaded
        if loaded and (states := self._pretraining.get_states(config)):
            planned_run = states.add_state(planned_run, loaded.config)
        if not writer:
            return planned_run
        snapshot = writer.snapshots.read((config.index, run))
        return replace(
            planned_run,
            snapshot=snapshot.data if snapshot else None,
            folder=writer.get_agent_directory(config.index, run),
        )
