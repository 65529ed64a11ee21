"""Loads adapters on a fleet, as its operator does."""

import httpx

from testbed.adapter_files import random_adapter
from vl_serve.http.keys import ADMIN_KEY_VARIABLE

ENVIRONMENT = {ADMIN_KEY_VARIABLE: "admin"}


def change(fleet, verb, **body):
    options = {"headers": {"authorization": "Bearer admin"}, "timeout": 120, "trust_env": False}
    response = httpx.post(f"{fleet.url}/v1/{verb}_lora_adapter", json=body, **options)
    assert response.status_code == 200, response.text


def load(fleet, folder, checkpoint, seed):
    """Writes an adapter over what is in the folder, and serves it under the folder's name."""
    random_adapter(folder, checkpoint, seed)
    change(fleet, "load", lora_name=folder.name, lora_path=str(folder), load_inplace=True)
