"""Settle how the ingested tables spell their ids."""

from collections import defaultdict

from rec_spark.config.columns import names_of
from rec_spark.datasets.ingested import IngestedTables, join_key_names
from rec_spark.lake.ids import IdForm, IdSurvey, could_have_form, survey_ids, text_columns
from rec_spark.terminal import say, warn

_ROWS_WORTH_A_LOOK_FIRST = 200_000
_MESSAGES = {"integer": 'In {}, an id such as "7.0" is read as 7.', "boolean": 'In {}, "True" is read as true.'}


def settle_id_forms(stored: IngestedTables) -> dict[str, IdForm]:
    """Return the form of each id column that has one. A column has the same form in every source."""
    config = stored.context.config
    id_columns = names_of(config.required_columns(stored.columns()), kinds=("id", "ids", "key"))
    names = list(dict.fromkeys([*id_columns, *join_key_names(config)]))
    surveys: dict[str, IdSurvey] = defaultdict(IdSurvey)
    for role, source in stored.ingested.sources.items():
        present = text_columns(stored.table(role), names)
        if source.rows > _ROWS_WORTH_A_LOOK_FIRST:
            present = could_have_form(stored.in_tasks(role, present), present)
        for name, survey in survey_ids(stored.in_tasks(role, present), present).items():
            surveys[name] += survey

    for name, survey in surveys.items():
        if survey.form in _MESSAGES:
            say(_MESSAGES[survey.form].format(name))
        if survey.missing > survey.rows / 2:
            warn(
                f"{name} is NA, null or the like in {survey.missing / survey.rows:.0%} of the rows, and each such word "
                f"counts as one id. If it means that the id is missing, empty those cells, or leave the rows out with "
                "data.where."
            )
    return {name: survey.form for name, survey in surveys.items() if survey.form}
