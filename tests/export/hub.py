"""The stand-in Hub, serving folders as they are at each request."""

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

    def files(self, repository):
        if (folder := self.folders.get(repository)) is None:
            return None
        paths = (path for path in folder.rglob("*") if path.is_file())
        return {str(path.relative_to(folder)): Content([path.read_bytes()]) for path in paths}
