"""`refresh`: register the champion again, with what it carries brought up to the ingested rows."""

from rec_spark.errors import RecSparkError
from rec_spark.family import CanRevise
from rec_spark.stages.promote import move_alias
from rec_spark.stages.versions import add_version, run_for
from rec_spark.workspace import layout
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import new_id
from rec_spark.workspace.model_copies import model_with_alias


def refresh(context: Context, family: CanRevise) -> str:
    """Return the new version, which takes the alias. Its weights are the champion's, so there is no gate to pass."""
    tracking = context.tracking
    champion = model_with_alias(context, tracking.alias)
    if champion is None:
        raise RecSparkError(
            f"There is no model at models:/{tracking.model_name}@{tracking.alias}. Has `rec-spark register` run?"
        )
    bundle = family.with_carried(champion.bundle(context), context.path(layout.CARRIED, new_id()))
    serving = context.config.shareable(exclude_unset=True).get("serving")
    settings = {key: value for key, value in champion.settings.items() if key != "serving"} | (
        {"serving": serving} if serving else {}
    )
    context.require_lock()
    version = add_version(
        context,
        bundle,
        family.interface_of(bundle),
        lineage=champion.lineage,
        settings=settings,
        run_id=run_for(context, "refresh", champion),
        tags={"refreshed_from": champion.version},
    )
    return move_alias(context, tracking.alias, version, found_at=champion.version)
