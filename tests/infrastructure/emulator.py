"""gcp-storage-emulator with the generations that TensorStore relies on: python -m THIS HOST:PORT

Cloud Storage gives an object's generation with each download, and answers 412 where
`ifGenerationMatch` names another one, with 0 for an object that does not exist.
"""

import functools
import sys
from http.server import HTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

from gcp_storage_emulator.exceptions import NotFound
from gcp_storage_emulator.handlers.buckets import create_bucket
from gcp_storage_emulator.server import RequestHandler
from gcp_storage_emulator.storage import Storage


class Handler(RequestHandler):
    generation = "0"

    def parse_request(self):
        if not super().parse_request():
            return False
        url = urlsplit(self.path)
        query = {key: value for key, (value, *_) in parse_qs(url.query).items()}
        name = query.get("name") or unquote(url.path.partition("/o/")[2])
        try:
            self.generation = self.storage.get_file_obj("bucket", name)["generation"]
        except NotFound:
            self.generation = "0"
        if query.get("ifGenerationMatch", self.generation) == self.generation:
            return True
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_error(412)
        return False

    def end_headers(self):
        if self.command == "GET":
            self.send_header("x-goog-generation", self.generation)
        super().end_headers()

    def log_message(self, template, *values):
        print(template % values, flush=True)


if __name__ == "__main__":
    host, port = sys.argv[1].split(":")
    create_bucket("bucket", storage := Storage(use_memory_fs=True))
    HTTPServer.request_queue_size = 1024  # It answers one at a time, and clients ask many at once.
    HTTPServer((host, int(port)), functools.partial(Handler, storage)).serve_forever()
