"""experiment.json: an experiment's inputs, its observed metadata and its status."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field, ValidationError, model_validator

from rlwire.experiment.config.records import Config, HeldOutRecord
from rlwire.experiment.config.validation import Record, Settings
from rlwire.experiment.storage.migration import migrate_manifest
from rlwire.glue.errors import OptionError
from rlwire.glue.loop.plan import PlannedRun, derive_seeds

FORMAT = 3
MANIFEST = "experiment.json"
STUDY_COPY = "study.toml"

Status = Literal["running", "finished", "interrupted", "failed"]

_Seed = Annotated[int, Field(ge=0, lt=2**64)]


class SeedHistory(NamedTuple):
    """What keeps an experiment's seeds apart from those of the data that its agents start from.

    Attributes:
        generation: The number of trainings that came before, through `load`.
        evaluation_key: Changes the evaluation seeds, unless it is 0. It is derived from datasets.
    """

    generation: int = 0
    evaluation_key: int = 0


class Seeds(Record):
    """Each list has one seed for each run. Every configuration uses the same ones."""

    agent: list[_Seed] = []
    environment: list[_Seed] = []
    dynamics: list[_Seed] = []
    evaluation: list[_Seed] = []

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if len({len(seeds) for _, seeds in self}) > 1:
            raise ValueError("each list needs one seed for each run")
        return self

    def extend_to(self, settings: Settings, history: SeedHistory) -> Seeds:
        """Return a copy that has seeds for all of `settings.runs`."""
        new_runs = [
            PlannedRun.from_seed(settings.seed, index, history.generation)
            for index in range(len(self.agent), settings.runs)
        ]
        if key := history.evaluation_key:
            new_runs = [
                replace(run, evaluation_seed=derive_seeds(run.evaluation_seed, (key, 0), 1)[0])
                for run in new_runs
            ]
        extended_lists = {
            name: [*seeds, *(getattr(run, f"{name}_seed") for run in new_runs)]
            for name, seeds in self
        }
        return self.model_copy(update=extended_lists)

    def plan_run(self, run: int) -> PlannedRun:
        """Return the run with index `run`, starting from its seeds."""
        return PlannedRun(
            run, self.agent[run], self.environment[run], self.dynamics[run], self.evaluation[run]
        )


class PendingChanges(Record):
    """Longer or repeated runs that are incomplete, and so have not replaced the stored ones.

    Attributes:
        settings: The settings with the new budget.
        configs: The new version of each affected configuration.
        reruns: The indices of those whose code has changed.
    """

    settings: Settings
    configs: list[Config]
    reruns: list[int] = []


class Manifest(Record):
    """The contents of experiment.json."""

    format: int = FORMAT
    migrated_from: int | None = None  # The format in which it began, if that was another.
    status: Status = "running"
    created: str
    versions: dict[str, str]  # Also of the libraries that user code imported.
    commits: dict[str, str] = {}  # Of the git repositories that hold user code.
    working_directory: str | None = None  # Where `module:Name` and relative paths were resolved.
    settings: Settings
    spawn: bool = False
    study: str | None = None  # The file that it was read from.
    steps_per_second: float | None = None  # Since it was last started or resumed.
    configs: list[Config]
    held_out: list[HeldOutRecord] = []
    parent_digest: str | None = None  # Set if it evaluates the agents of its parent directory.
    pending: PendingChanges | None = None
    seed_generation: int = Field(0, ge=0)  # The trainings that came before, through `load`.
    evaluation_key: int = Field(0, ge=0)  # See `SeedHistory`.
    seeds: Seeds = Seeds()
    # For each configuration whose runs take their own random walks, the runs that have done so.
    sampled_runs: dict[int, list[int]] = {}
    signature: str | None = None  # See `rlwire.experiment.trust`.
    format_2_signed_text: str = Field(default="", exclude=True)  # Only the migration sets it.

    @property
    def seed_history(self) -> SeedHistory:
        """What its seeds depend on, besides the setting `seed`."""
        return SeedHistory(self.seed_generation, self.evaluation_key)

    @property
    def first_format(self) -> int:
        """The format in which the experiment began."""
        return self.migrated_from or self.format


def read_manifest(directory: Path) -> Manifest:
    """Read, migrate and validate the experiment.json in `directory`."""
    path = directory / MANIFEST
    try:
        manifest = _parse_manifest(path)
    except OptionError:
        raise
    except OSError as error:
        raise OptionError(
            f"{directory} is not a results directory: {MANIFEST}: {error.strerror}."
        ) from None
    except ValidationError as error:
        first_error = error.errors()[0]
        location = ".".join(map(str, first_error["loc"]))
        cause = first_error["msg"].removeprefix("Value error, ")
        raise OptionError(f"{path} is damaged at {location}: {cause}.") from None
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise OptionError(f"{path} is damaged, or is not rlwire's: {error}.") from None
    indices = [config.config for config in manifest.configs]
    pending_indices = (
        {config.config for config in manifest.pending.configs} if manifest.pending else set()
    )
    if indices != list(range(len(indices) or 1)) or not pending_indices.issubset(indices):
        raise OptionError(
            f"{path} is damaged: its configurations must be in the order of their numbers, "
            "from 0, with none missing."
        )
    # Seeds are derived from the experiment's, so any that are missing can be derived again.
    seeds = manifest.seeds.extend_to(manifest.settings, manifest.seed_history)
    return manifest.model_copy(update={"seeds": seeds})


def _parse_manifest(path: Path) -> Manifest:
    data = json.loads(path.read_bytes())
    if data["format"] not in range(1, FORMAT + 1):
        raise OptionError(
            f"{path.parent} has format {data['format']}, which needs a newer rlwire. "
            f"This one reads formats 1 to {FORMAT}."
        )
    if data["format"] < FORMAT:
        migrate_manifest(data)
    return Manifest.model_validate(data)
