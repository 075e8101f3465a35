"""`promote`: move the alias to a version."""

from rec_spark.errors import RecSparkError
from rec_spark.stages.erased_models import erased_version
from rec_spark.terminal import say
from rec_spark.workspace.context import Context


def promote(context: Context, version: int | str) -> None:
    tracking = context.tracking
    move_alias(context, tracking.alias, str(version), found_at=tracking.version_with(tracking.alias))


def move_alias(context: Context, alias: str, version: str, *, found_at: str | None) -> str:
    """Give the alias to the version, or to its copy without the forgotten ids, and return the one that has it.

    The lock does not hold back MLflow's own clients, so the alias moves only if it is still where it was found.
    """
    tracking = context.tracking
    target = erased_version(context, version)
    if target != version:
        say(f"Version {version} has forgotten ids. Version {target} is the same without them.")
    context.require_lock()
    if (holder := tracking.version_with(alias)) != found_at:
        raise RecSparkError(
            f"The alias {alias} was moved from version {found_at} to {holder} while this command ran, so it stays "
            f"there, and version {target} does not get it. Run the command again."
        )
    tracking.client.set_registered_model_alias(tracking.model_name, alias, target)
    say(f"Version {target} of {tracking.model_name} is now models:/{tracking.model_name}@{alias}.")
    return target
