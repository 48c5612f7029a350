import os
import tempfile

# Set before anything imports torch or datasets, and inherited by every process that a test starts.
os.environ["HF_DATASETS_CACHE"] = (CACHE := tempfile.TemporaryDirectory(prefix="hf-plm-tests-")).name
os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
from helpers import LLAMA3_VOCABULARY, SMOLLM2
from hypothesis import HealthCheck, settings

from hf_plm import PLMTokenizer

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def llama3():
    return PLMTokenizer(LLAMA3_VOCABULARY)


@pytest.fixture(scope="session")
def smollm2():
    return PLMTokenizer.from_pretrained(SMOLLM2)
