"""A stored model runs the code that was stored with it, whatever has become of the user's own files."""

import importlib
import shutil
import sys

import numpy as np
import pyarrow as pa
import pytest

from rec_spark import RecSparkError
from rec_spark.bundle.code import pack_code, source_files, stored_class
from rec_spark.bundle.manifest import Bundle, Weights
from rec_spark.bundle.tensors import write_tensors
from rec_spark.config.features import Features
from rec_spark.config.load import parse_config
from rec_spark.config.model import ModelOptions, parse_options
from rec_spark.features.fitted import FILE_NAME, FittedFeatures, NumericFeature
from rec_spark.recommenders.fitting.warm_start import architecture_differences
from rec_spark.serving.runtime import Runtime
from rec_spark.serving.scorer import Scorer
from rec_spark.testing.jobs import make_job, train_here
from rec_spark.training.job import JOB

PRICE = FittedFeatures(ids=(), numeric=(NumericFeature(name="price"),))
NETWORK = """
from rec_spark.models import ModelOptions, Network
{top}

class Settings(ModelOptions):
    {option}: float = 1.0

class Net(Network):
    Options = Settings

    def forward(self, embeddings, numeric):
        {inside}
        return numeric[:, 0] * {factor} * self.options.{option}
"""
# Each way to reach a constant: the import at the top of the module, the one within `forward`, and the expression.
IMPORTS = {
    "absolute": ("import shop.parts.constants", "", "shop.parts.constants.FACTOR"),
    "renamed": ("import shop.parts.constants as renamed", "", "renamed.FACTOR"),
    "from": ("from shop.parts.constants import FACTOR", "", "FACTOR"),
    "relative": ("from .parts import constants", "", "constants.FACTOR"),
    "in a function": ("", "from shop.parts import constants", "constants.FACTOR"),
    "by name": ("import importlib.util", "", "importlib.import_module('shop.parts.constants').FACTOR"),
}


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """Write the user's files, first on the path, and forget their imported modules, as a reload would."""

    def forget():
        for name in [name for name in sys.modules if name.partition(".")[0] in ("shop", "shop_net", "shop_helper")]:
            del sys.modules[name]
        importlib.invalidate_caches()

    def write(files):
        shutil.rmtree(tmp_path / "user")
        for name, text in files.items():
            (tmp_path / "user" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "user" / name).write_text(text)
        forget()

    (tmp_path / "user").mkdir()
    monkeypatch.syspath_prepend(tmp_path / "user")
    yield write
    forget()


def single_file(factor, *, option="scale", top=""):
    return {"shop_net.py": NETWORK.format(top=top, inside="", factor=factor, option=option)}


def package(factor, way):
    top, inside, expression = IMPORTS[way]
    # `parts` has no __init__.py, so it is a namespace package.
    return {
        "shop/__init__.py": "from shop.network import Net",
        "shop/network.py": NETWORK.format(top=top, inside=inside, factor=expression, option="scale"),
        "shop/parts/constants.py": f"FACTOR = {factor}",
    }


def store(folder, model_type, **options):
    PRICE.write(str(folder / "features" / FILE_NAME))
    model = parse_options({"type": model_type, **options}).model_dump(mode="json")
    Weights(model=model, step=0).write(str(folder / "weights/manifest.json"))
    write_tensors(str(folder / "weights/dense.safetensors"), {})
    pack_code(source_files(model_type), str(folder / "code"))
    return Bundle(**{name: str(folder / name) for name in ("features", "weights", "code")})


def logit_at_1(scorer):
    return scorer.logits({"price": pa.array([1.0])}).item()


@pytest.mark.parametrize("model_type", ["shop_net.Net", "shop_net:Net"])
def test_two_versions_of_a_file_keep_their_own_code_and_options(tmp_path, edit, model_type):
    edit(single_file(2, option="scale"))
    first = store(tmp_path / "first", model_type, scale=10)
    edit(single_file(-3, option="gain"))
    second = store(tmp_path / "second", model_type, gain=100)

    scorers = [Scorer(bundle, Runtime()) for bundle in (first, second)]

    assert list(map(logit_at_1, scorers)) == [20, -300]


@pytest.mark.parametrize("way", IMPORTS)
def test_two_versions_of_a_package_import_their_own_modules_even_after_their_folders_are_gone(tmp_path, edit, way):
    edit(package(2, way))
    first = store(tmp_path / "first", "shop.Net")
    edit(package(-3, way))
    second = store(tmp_path / "second", "shop.network.Net")
    edit(package(7, way))
    assert importlib.import_module("shop.parts.constants").FACTOR == 7

    scorers = [Scorer(bundle, Runtime()) for bundle in (first, second)]
    for bundle in (first, second):
        shutil.rmtree(bundle.code)

    assert list(map(logit_at_1, scorers)) == [2, -3]


@pytest.mark.parametrize("way", IMPORTS)
def test_only_the_modules_that_the_network_imports_are_stored(edit, way):
    edit(package(2, way) | {"shop/settings.py": "PASSWORD = 'hunter2'", "shop/parts/unused.py": ""})
    importlib.import_module("shop.settings")

    assert list(source_files("shop.network.Net")) == ["shop/__init__.py", "shop/network.py", "shop/parts/constants.py"]


def test_loading_a_model_does_not_hide_the_users_module_or_write_beside_the_stored_code(tmp_path, edit):
    edit(single_file(4))
    bundle = store(tmp_path, "shop_net.Net")
    edit(single_file(4, option="gain"))

    Scorer(bundle, Runtime())

    assert parse_options({"type": "shop_net.Net", "gain": 5}).gain == 5
    assert [path.name for path in (tmp_path / "code").rglob("*")] == ["shop_net.py"]


@pytest.mark.parametrize("model_type", ["shop_net.Net", "shop_net:Net"])
def test_stored_code_that_lacks_a_dependency_is_refused_with_its_name(tmp_path, edit, model_type):
    edit(single_file(1, top="import shop_helper") | {"shop_helper.py": ""})
    bundle = store(tmp_path, model_type)
    edit({"other.py": ""})

    with pytest.raises(RecSparkError, match="cannot be imported: No module named 'shop_helper'"):
        Scorer(bundle, Runtime())


def test_the_users_module_does_not_stand_in_for_stored_code_that_is_gone(tmp_path, edit):
    edit(single_file(1))

    with pytest.raises(RecSparkError, match=r"The code of shop_net\.Net is missing"):
        stored_class("shop_net.Net", str(tmp_path / "gone"))


LINEAR = """
import torch
from rec_spark.models import Network

class Net(Network):
    def __init__(self, options, features):
        super().__init__(options, features)
        self.table = self.add_table("user", width={width})
        self.{layer} = torch.nn.Parameter(torch.zeros(1))

    def forward(self, embeddings, numeric):
        return embeddings[self.table].sum(1) * 0 + self.{layer} * 0 + {logit}
"""


def test_a_rank_trains_the_jobs_code_and_not_the_edited_module(tmp_path, edit):
    edit({"shop_net.py": LINEAR.format(width=4, layer="bias", logit=0)})
    job = make_job(tmp_path / "run", model={"type": "shop_net.Net"}, epochs=1)
    pack_code(source_files("shop_net.Net"), str(tmp_path / "code"))
    job.model_copy(update={"code": str(tmp_path / "code")}).write(str(tmp_path / "run" / JOB))
    edit({"shop_net.py": LINEAR.format(width=4, layer="bias", logit=5)})
    importlib.import_module("shop_net")

    assert train_here(tmp_path / "run").metrics["log_loss"] == pytest.approx(np.log(2))


def test_a_warm_start_of_an_edited_class_names_the_weights_that_do_not_fit(tmp_path, edit):
    edit({"shop_net.py": LINEAR.format(width=4, layer="bias", logit=0)})
    make_job(tmp_path / "first", model={"type": "shop_net.Net"}, epochs=1)
    parent = tmp_path / "first" / train_here(tmp_path / "first").weights
    edit({"shop_net.py": LINEAR.format(width=8, layer="offset", logit=0)})
    make_job(tmp_path / "second", model={"type": "shop_net.Net"}, warm_start=parent)

    with pytest.raises(RecSparkError, match=r"another architecture: the weights .*bias.*table0.*offset"):
        train_here(tmp_path / "second")


class TodaysOptions(ModelOptions):
    gain: float = 1.0


@pytest.mark.parametrize(
    ("earlier", "today", "expected"),
    [
        ({"scale": 0.5}, {}, ["model.scale was 0.5, and is no longer an option"]),
        ({}, {"gain": 2}, ["model.gain was not an option, and is 2.0"]),
        ({"gain": "high"}, {}, ["model.gain was high, and is 1.0"]),
        ({"type": "removed.Net"}, {}, ["model.type was removed.Net, and is shop.Net"]),
        ({"dropout": 0.5}, {"gain": 1}, []),
    ],
)
def test_options_of_an_earlier_version_of_a_class_are_compared_without_that_class(earlier, today, expected):
    stored = ModelOptions(type="shop.Net").model_dump(mode="json") | earlier
    options = TodaysOptions(type="shop.Net", **today)
    config = parse_config(
        {
            "name": "a",
            "features": {"categorical": ["a", "b"]},
            "model": {"type": "two_tower", "query": ["a"], "candidate": ["b"]},
        }
    )

    assert architecture_differences(stored, PRICE, options, config, Features(numeric=["price"])) == expected
