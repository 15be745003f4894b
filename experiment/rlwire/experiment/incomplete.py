"""The error of an experiment in which some runs did not finish."""

from collections.abc import Sequence
from pathlib import Path

from rlwire.experiment.config.inputs import ConfigInput
from rlwire.experiment.recorder import RunFailure
from rlwire.experiment.storage.results import Results
from rlwire.experiment.storage.writer import ResultsWriter
from rlwire.glue.errors import RlwireError, UserCodeError, format_count, format_sentence


class IncompleteError(RlwireError):
    """Some runs did not finish. `results` has those that did, and `results.failures` the causes."""

    def __init__(self, message: str, results: Results) -> None:
        super().__init__(message)
        self.results = results


def describe_failures(
    failures: Sequence[RunFailure],
    configs: Sequence[ConfigInput],
    writer: ResultsWriter,
    directory: Path,
    resume_command: str,
) -> str:
    """Return the first failure's cause, the counts of runs, and the command that continues."""
    first_failure = failures[0]
    sentences = [format_sentence(first_failure.error)]
    if len(configs) > 1:
        failed_count = len({failure.config for failure in failures})
        sentences[:0] = [
            f"{failed_count} of {len(configs)} configurations failed.",
            f"The first was {configs[first_failure.config].label}:",
        ]
    if first_failure.run is not None:
        sentences.append(f"That was {first_failure.format_location()}.")
    if writer.failed:
        failures_directory = directory / "failures"
        sentences.append(
            f"{format_count(len(writer.failed), 'run')} failed: see {failures_directory}."
        )
    sentences.append(f"{format_count(len(writer.finished), 'run')} finished and kept.")
    if not isinstance(first_failure.error, UserCodeError):
        sentences.append("To continue:")
    elif any(config == first_failure.config for config, _ in writer.finished):
        sentences.append("After a fix, add --rerun-changed or --accept-changes to this command.")
        sentences.append("To retry the same code, with --debug to inspect it:")
    else:
        sentences.append("After a fix, or with --debug to inspect it:")
    return " ".join([*sentences, resume_command])
