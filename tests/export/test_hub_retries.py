"""Listings and headers, read by the real client from a stand-in that fails at first."""

import json

import numpy as np
import pytest
from huggingface_hub import HfApi, constants
from safetensors.numpy import save_file

from export.checkpoints import hub
from tests.export.hub import COMMIT, REPOSITORY, StandInHub
from thor_trt import Error

FILE = "model.safetensors"


class FlakyHub(StandInHub):
    """Meets each request with the next of `faults`: a status, "hang up", or None for none."""

    def __init__(self, folder):
        super().__init__(folder)
        self.faults, self.requests = [], 0

        class Handler(self.RequestHandlerClass):
            def do_GET(self):
                self.server.requests += 1
                fault = self.server.faults.pop(0) if self.server.faults else None
                if fault is None:
                    super().do_GET()
                elif fault != "hang up":
                    self.send_error(fault)

        self.RequestHandlerClass = Handler


@pytest.fixture
def server(tmp_path, monkeypatch):
    tensors = {f"layer.{i}.weight": np.zeros((1, 2), np.float32) for i in range(2000)}
    save_file(tensors, tmp_path / FILE, {"format": "pt"})  # Its header takes two requests.
    with FlakyHub(tmp_path) as server:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(hub, "_FIRST_WAIT_SECONDS", 0)
        monkeypatch.setenv("no_proxy", "*")
        yield server
        server.shutdown()


@pytest.mark.parametrize("fault", [429, 503, "hang up"])
def test_every_request_outlasts_a_passing_fault(server, fault):
    server.faults = [fault, fault, None] * 3
    repository = hub.open_hub(REPOSITORY, None)
    header = repository.safetensors_header(FILE)
    assert server.requests == 9
    assert repository.sizes == {FILE: (server.folder / FILE).stat().st_size}
    theirs = HfApi(server.url).parse_safetensors_file_metadata(REPOSITORY, FILE, revision=COMMIT)
    assert header.pop("__metadata__") == theirs.metadata
    assert header == {
        key: {"dtype": x.dtype, "shape": x.shape, "data_offsets": list(x.data_offsets)}
        for key, x in theirs.tensors.items()
    }


def test_a_lasting_fault_ends_and_a_typo_is_not_retried(server):
    with pytest.raises(Error, match="no such repository"):
        hub.open_hub("someone/typo", None)
    assert server.requests == 1
    server.faults = [503] * 10
    with pytest.raises(Error, match=r"503.*Check the network"):
        hub.open_hub(REPOSITORY, None)
    assert server.requests == 1 + 4


def with_length(header):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text


@pytest.mark.parametrize(
    "content", [b"", b"version https://git-lfs", with_length([]), with_length({"x": {}})]
)
def test_another_kind_of_file_is_named(server, content):
    (server.folder / FILE).write_bytes(content)
    with pytest.raises(Error, match="not a safetensors file"):
        hub.open_hub(REPOSITORY, None).safetensors_header(FILE)
