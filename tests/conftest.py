import gc
import os
import tempfile

# Set before anything imports torch or datasets, and inherited by every process that a test starts.
os.environ["HF_DATASETS_CACHE"] = (CACHE := tempfile.TemporaryDirectory(prefix="hf-plm-tests-")).name
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_configure(config):
    runs_tests = hasattr(config, "workerinput") or not getattr(config.option, "numprocesses", None)
    if runs_tests:  # xdist's controller is spared the imports.
        gc.disable()
        config.pluginmanager.import_plugin("shared_fixtures")


def pytest_collection_finish():
    # The imports made a million lasting objects, and every training run ends with a collection that would scan them.
    gc.freeze()
    gc.enable()
