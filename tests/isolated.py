"""Loading a model where nothing of the training stack can be imported."""

import json
import os
import subprocess
import sys

_SCRIPT = """
import json, sys
for name in ("pyspark", "py4j", "delta", "torchrec", "fbgemm_gpu", "lightning", "petastorm"):
    sys.modules[name] = None
# An editable install is found through a finder or an entry of the path.
sys.meta_path[:] = [finder for finder in sys.meta_path if "editable" not in repr(finder).lower()]
sys.path[:] = [entry for entry in sys.path if entry != sys.argv[3]]
import importlib.util
assert importlib.util.find_spec("rec_spark") is None

import mlflow
scores = mlflow.pyfunc.load_model(sys.argv[1]).predict(json.loads(sys.argv[2]))
assert sys.modules["rec_spark"].__file__.startswith(sys.argv[1])
print(json.dumps(scores))
"""


def predict_in_isolation(model_folder, request, elsewhere):
    checkout = os.path.dirname(os.path.dirname(__file__))
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    command = [sys.executable, "-c", _SCRIPT, model_folder, json.dumps(request), checkout]
    done = subprocess.run(command, cwd=elsewhere, env=environment, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])
