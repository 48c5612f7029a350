import gc
import os
import tempfile

import pytest

# Set before anything imports torch or datasets, and inherited by every process that a test starts.
os.environ["HF_DATASETS_CACHE"] = (CACHE := tempfile.TemporaryDirectory(prefix="hf-plm-tests-")).name
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_configure(config):
    runs_tests = hasattr(config, "workerinput") or not getattr(config.option, "numprocesses", None)
    if runs_tests:  # xdist's controller is spared the imports.
        gc.disable()
        config.pluginmanager.import_plugin("shared_fixtures")


@pytest.fixture(scope="module", autouse=True)
def freeze_lasting_objects():
    """Imports make a million objects, and every training run ends with a collection that would scan them."""
    if gc.isenabled():
        gc.collect()
    gc.freeze()
    gc.enable()
