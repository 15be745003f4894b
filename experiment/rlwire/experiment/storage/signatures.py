"""Signs manifests, so that rlwire can tell its user's results directories from anyone else's."""

import json
from pathlib import Path
from typing import Any

from rlwire.experiment.config.components import ROLES
from rlwire.experiment.config.records import ComponentRecord
from rlwire.experiment.config.specs import BuiltinSpec, may_name_code
from rlwire.experiment.storage.manifest import FORMAT, Manifest
from rlwire.glue import signing
from rlwire.glue.errors import OptionError
from rlwire.glue.interfaces import Role
from rlwire.glue.options import parse_options


def compute_signature(manifest: Manifest) -> str:
    """Return this user's signature of `manifest`."""
    return signing.sign(_encode_signed_fields(manifest))


def has_own_signature(manifest: Manifest) -> bool:
    """Return whether this user's rlwire wrote `manifest`, and it has not been edited since."""
    if not manifest.signature:
        return False
    if manifest.format == FORMAT:
        return signing.is_signed(_encode_signed_fields(manifest), manifest.signature)
    return _has_own_format_2_signature(manifest, manifest.signature)


def create_trust_error(directory: Path, risk: str, flag: str = "--trust") -> OptionError:
    """Return the error for an unsigned `directory` whose use has `risk`, which `flag` accepts."""
    return OptionError(
        f"{directory} was not written by your rlwire, or was edited, "
        f"and using it would {risk}. Add {flag} if you know where it came from."
    )


def _encode_signed_fields(manifest: Manifest) -> bytes:
    # Defaults are left out, so that a later release can add fields. Seeds are only numbers.
    text = manifest.model_dump_json(exclude={"signature", "seeds"}, exclude_defaults=True)
    return json.dumps(json.loads(text), sort_keys=True).encode()


def _has_own_format_2_signature(manifest: Manifest, signature: str) -> bool:
    """That signature covers only specs and user-specified options, so no other may name code."""
    if any(
        may_name_code(_select_unspecified_values(getattr(config, role), role))
        for config in manifest.configs
        for role in ROLES
    ):
        return False
    return signing.is_signed(manifest.format_2_signed_text.encode(), signature)


def _select_unspecified_values(record: ComponentRecord, role: Role) -> list[Any]:
    """Return the option values that the user did not specify, but that rlwire may apply."""
    options = list(parse_options(record.pinned).items())
    if isinstance(record.to_local_component(role).spec, BuiltinSpec):
        options += (record.options or {}).items()  # Replays and saved agents are built from these.
    specified = parse_options(record.given)
    return [value for name, value in options if value != specified.get(name)]
