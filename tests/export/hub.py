"""The stand-in Hub, serving folders as they are at each request."""

from huggingface_hub import constants

from benchmarks.common import stand_in_hub
from benchmarks.common.stand_in_hub import COMMIT, GATED_REPOSITORY, Content

__all__ = ["COMMIT", "GATED_REPOSITORY", "REPOSITORY", "StandInHub"]

REPOSITORY = "someone/wan"


class StandInHub(stand_in_hub.StandInHub):
    def __init__(self, folder):
        self.folders = {REPOSITORY: folder}
        self.folder = folder
        super().__init__({})

    @property
    def downloads(self):
        return [transfer.name for transfer in self.transfers]

    def take_the_hubs_place(self, monkeypatch, cache):
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, self.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", self.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setenv("no_proxy", "*")

    def files(self, repository):
        if (folder := self.folders.get(repository)) is None:
            return None
        paths = (path for path in folder.rglob("*") if path.is_file())
        return {str(path.relative_to(folder)): Content([path.read_bytes()]) for path in paths}
