import subprocess
import sys
from pathlib import Path

import pytest

from rec_spark import RecSparkError
from rec_spark.cli import main
from rec_spark.config.load import load_config, parse_config, parse_overrides
from tests.configs import ratings_config

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"train.epoch": 3}, "train: there is no key 'epoch'. Did you mean 'epochs'?"),
        ({"lable": {}}, "there is no key 'lable'. Did you mean 'label'?"),
        ({"model.type": "two_towers"}, "Did you mean 'two_tower'?"),
        ({"model.type": "als"}, "rows with a label are linear, lightgbm, two_tower, and not 'als'"),
        ({"model.type": "xgboost"}, "there is no type 'xgboost'. Choose auto, trending"),
        ({"train.batch": 8}, "Did you mean 'batch_size'?"),
        ({"train.gpus": 8}, "there is no key 'gpus'. The keys are"),
        ({"model.type": "nowhere.Model"}, "cannot import the type 'nowhere.Model'"),
        ({"model.type": "pathlib.Path"}, "not a subclass of rec_spark.models.Network"),
        ({"model.query": ["userID"]}, "model.query names 'userID', but the features are userId, movieId. Did you"),
        ({"model.candidate": ["userId"]}, "features names movieId, which the model would not read"),
        ({"model.cross_rank": 4}, "model: there is no key 'cross_rank'"),
        ({"model.dim": 10}, "model.dim: Input should be a multiple of 4"),
        ({"model.loss": "listnet"}, "Set label.group"),
        ({"features.numeric": ["rating"]}, "'rating' is the label"),
        ({"features.numeric": ["userId"]}, "features names userId more than once"),
        ({"features.crosses": [["userId"]]}, "a cross needs two columns or more"),
        ({"features.categorical": [{"column": "a", "hash_buckets": 9, "min_count": 2}]}, "keeps no vocabulary"),
        ({"split.fractions": [0.7, 0.2, 0.2]}, "fractions must add up to 1"),
        ({"split": {"method": "time", "test": "a week"}}, "'a week' is not a duration"),
        ({"split.test": 2}, "durations for `time`, or numbers of rows for `last_n`"),
        ({"data.header": False}, "needs `columns`"),
        ({"data.encoding": "klingon"}, "'klingon' is not an encoding"),
        ({"name": "../up"}, "must start with a letter or digit"),
        ({"mlflow.alias": "latest"}, "MLflow refuses the alias"),
        ({"train.monitor": "ndcg@10"}, "the metrics are log_loss, auroc"),
        ({"train.sharding": {"user": "column_wise"}}, "train.sharding names 'user'"),
        ({"train.accumulate_grad_batches": 4}, "gradients cannot be accumulated"),
        ({"train.gradient_clip_val": 1}, "gradients cannot be clipped"),
        ({"train.precision": "float16"}, "float16 needs loss scaling"),
        ({"train.embedding_optimizer": "adam"}, "no fused Adam on the CPU"),
        ({"name.first": "a"}, "name is not a section"),
    ],
)
def test_a_mistake_is_named_with_its_key(tmp_path, overrides, message):
    with pytest.raises(RecSparkError) as raised:
        parse_config(ratings_config(tmp_path, "ratings.csv"), overrides)

    assert message in str(raised.value)


def test_set_reads_yaml_values_but_leaves_separators_and_conditions_as_text():
    assignments = [
        "train.epochs=3",
        "model.layers=[8, 4]",
        "data.separator=|",
        "data.where=a = 'b: c'",
        "train.patience=null",
    ]

    assert list(parse_overrides(assignments).values()) == [3, [8, 4], "|", "a = 'b: c'", None]


def test_a_glob_skips_the_label_and_columns_that_have_their_own_entry(tmp_path):
    features = {"categorical": [{"column": "*", "min_count": 5}, {"column": "c2", "dim": 8}]}
    config = parse_config(ratings_config(tmp_path, features=features, model={"type": "dcn"}))

    expanded = config.features_among(["c1", "c2", "rating", "c3"]).categorical

    assert [(entry.name, entry.min_count) for entry in expanded] == [("c1", 5), ("c3", 5), ("c2", None)]


def test_broken_yaml_gives_its_line_and_a_failing_status(tmp_path, capsys):
    (tmp_path / "conf.yaml").write_text("name: a\nlabel: {column: b\nmodel: c\n")

    assert main(["run", str(tmp_path / "conf.yaml")]) == 1
    assert "line 3 is not valid YAML" in capsys.readouterr().err


def test_a_config_is_checked_before_any_heavy_library_is_imported():
    script = (
        "import sys; from rec_spark.cli import main;"
        "assert main(['run', 'conf/two_tower.yaml', '--set', 'train.epoch=1']) == 1;"
        "print([name for name in ('torch', 'pyspark', 'mlflow', 'pandas', 'pyarrow') if name in sys.modules])"
    )

    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True).stdout == "[]\n"


@pytest.mark.parametrize("path", sorted((ROOT / "conf").glob("*.yaml")), ids=lambda path: path.name)
def test_a_shipped_config_is_valid(path):
    assert load_config(path).variants()
