"""A source behind a token, which is as careless with it as a client library can be."""

import logging
import os

from tests.samples.sources import Blobs


class Guarded(Blobs):
    def __init__(self, token, url=None, fail=False):
        super().__init__()
        assert token == os.environ["SERVER_EXPECTS"], "the wrong token"
        assert url is None or url.endswith(f"/{token}")
        logging.getLogger(__name__).warning("Signing in with %s", token)
        print("Using", token, flush=True)
        self.token, self.fail, self.batches = token, fail, 0

    def __getitems__(self, indices):
        self.batches += 1
        if self.fail and self.batches > 8:  # past those of the start
            raise PermissionError(f"the server refused {self.token!r}")
        return super().__getitems__(indices)
