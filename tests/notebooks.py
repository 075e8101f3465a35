"""Running a notebook. Only what Databricks itself gives it is stood in for."""

import json
import runpy
from types import SimpleNamespace

import pytest


def run_notebook(path, spark, *, volumes_root, source, settings):
    """Return its `result`, and what it displayed last."""
    assert path.read_text().startswith("# Databricks notebook source\n")
    text = json.dumps(settings | {"train.max_steps": 3, "train.refit": False})
    text = text.replace("{volume}", str(volumes_root / "spark_catalog/default/rec_spark"))
    values = {"catalog": "spark_catalog", "volumes_root": str(volumes_root), "source": source, "settings": text}
    widgets = SimpleNamespace(text=lambda name, default, *_: values.setdefault(name, default), get=values.get)
    shown = []
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(path.parent)
        given = {"dbutils": SimpleNamespace(widgets=widgets), "spark": spark, "display": shown.append}
        return runpy.run_path(str(path), given)["result"], shown[-1]
