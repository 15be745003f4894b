"""A results directory may come from anyone, so what it names runs only if it is trusted.

Owning the files proves nothing, since an unpacked download belongs to whoever unpacked it.
rlwire therefore signs each manifest that it writes, with a key that stays on the machine.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from rlwire.experiment.config.components import Component
from rlwire.experiment.config.specs import BuiltinSpec
from rlwire.experiment.storage.manifest import Manifest
from rlwire.experiment.storage.signatures import (
    compute_signature,
    create_trust_error,
    has_own_signature,
)
from rlwire.experiment.storage.snapshots import SnapshotStore
from rlwire.glue.errors import OptionError


def sign_manifest(manifest: Manifest) -> Manifest:
    """Return a copy of `manifest` that carries this user's signature."""
    return manifest.model_copy(update={"signature": compute_signature(manifest)})


def describe_risk(component: Component) -> str:
    """Return what opening `component` would do that needs trust, or "" if nothing does."""
    risks = (spec.describe_risk(component.options) for spec in component.specs)
    return next(filter(None, risks), "")


def admit_snapshots(snapshots: SnapshotStore, components: Iterable[Component], trust: bool) -> None:
    """Let `snapshots` return other users' snapshots if that is safe, or if `trust` is set.

    Built-in components read plain arrays from a snapshot. Any other may unpickle it.
    """
    snapshots.accept_foreign = trust or all(
        isinstance(component.spec, BuiltinSpec) and not describe_risk(component)
        for component in components
    )
    if not snapshots.accept_foreign and any(map(snapshots.is_foreign, snapshots.list_runs())):
        raise OptionError(
            "the results hold snapshots that your rlwire did not write, and loading one can run "
            "any code. Add --trust if you know where they came from, or delete snapshots/."
        )


@dataclass(frozen=True)
class TrustPolicy:
    """Decides whether the components that a results directory names may be opened.

    Attributes:
        untrusted_directory: The directory, if it is neither signed nor trusted by a flag.
    """

    untrusted_directory: Path | None = None

    @classmethod
    def for_directory(cls, directory: Path, manifest: Manifest, trust: bool) -> TrustPolicy:
        """Return the policy for stored results. `trust` is the value of `--trust`."""
        return cls(None if trust or has_own_signature(manifest) else directory)

    def check_components(self, components: Iterable[Component]) -> None:
        """Raise OptionError if one of `components` needs trust that the directory lacks."""
        if self.untrusted_directory is None:
            return
        for component in components:
            if risk := describe_risk(component):
                raise create_trust_error(self.untrusted_directory, risk)
