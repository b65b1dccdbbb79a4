"""Looking into loader states, and the ways in which users store them."""

import io
import json
import tempfile
import warnings

import torch
import torch.distributed.checkpoint as dcp
import yaml


def as_version_2(state):
    """The same place as version 2 has it: plain values, without a checksum."""
    contents = json.loads(state["stages"].partition(" ")[2])
    return {"version": 2, "step": state["step"], "history": {}} | contents


def by_json(state, loader):
    loader.load_state_dict(json.loads(json.dumps(state, sort_keys=True, indent=2)))


def by_yaml(state, loader):
    loader.load_state_dict(yaml.safe_load(yaml.safe_dump(state)))


def by_torch_save(state, loader):
    torch.save(state, file := io.BytesIO())
    loader.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))


def by_distributed_checkpoint(state, loader):
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        dcp.save({"loader": state}, checkpoint_id=folder, no_dist=True)
        dcp.load({"loader": loader}, checkpoint_id=folder, no_dist=True)


STORES = [by_json, by_yaml, by_torch_save, by_distributed_checkpoint]
