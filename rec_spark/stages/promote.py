"""`promote`: move the alias to a version."""

from rec_spark.terminal import say
from rec_spark.workspace.context import Context


def promote(context: Context, version: int | str) -> None:
    tracking = context.tracking
    context.require_lock()
    tracking.client.set_registered_model_alias(tracking.model_name, tracking.alias, str(version))
    say(f"Version {version} of {tracking.model_name} is now models:/{tracking.model_name}@{tracking.alias}.")
