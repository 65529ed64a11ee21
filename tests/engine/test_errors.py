import pickle

from vl_engine import StartupError


def test_a_startup_error_quotes_no_credentials():
    error = pickle.loads(pickle.dumps(StartupError("s3://ID:SECRET@bucket/model has no config.json.")))
    assert str(error) == "s3://bucket/model has no config.json." and "SECRET" not in repr(error)
