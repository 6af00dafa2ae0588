import os
import sys
from unittest.mock import patch

import pytest
from support.trackers import keep_local

keep_local()


@pytest.fixture(scope="session")
def database(tmp_path_factory):
    """MLflow takes seconds to make one, so tests share it."""
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/mlflow.db"


@pytest.fixture
def trackers(database, tmp_path, monkeypatch):
    """Both clients are set up by their environment variables, for this test alone."""
    monkeypatch.chdir(tmp_path)
    with patch.dict(os.environ):
        keep_local(tmp_path)
        os.environ["MLFLOW_TRACKING_URI"] = database
        os.environ["MLFLOW_EXPERIMENT_NAME"] = tmp_path.name
        yield
        if "wandb" in sys.modules:
            sys.modules["wandb"].teardown()  # it reads its variables once, and has a process
