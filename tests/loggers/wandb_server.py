"""A stand-in on loopback for as much of wandb's server as a run and an agent need."""

import gzip
import json
import select
import threading
from collections import defaultdict
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

API_KEY = "0123456789abcdef" * 2 + "01234567"


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.bodies, self.runs, self.histories = [], {}, defaultdict(list)
        self.trials = []  # the run ids and parameters that an agent is still to be given
        self.down = False
        self.seconds_for_rows = 0.0  # as on a slow link: they are lost if the sender gives up

    @property
    def rows(self):
        return [row for name in list(self.histories) for row in self.rows_of(name)]

    def rows_of(self, name):
        return [json.loads(line) for line in self.histories[name]]

    def environment(self, home, key=API_KEY):
        return {
            **{"HOME": str(home), "NETRC": str(home / "netrc"), "WANDB_CONFIG_DIR": str(home)},
            **{"WANDB_MODE": "online", "WANDB_BASE_URL": self.url, "WANDB_API_KEY": key},
            "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL": self.url,
        }

    def query(self, operation, variables):
        project = {"id": "p", "name": "trainkeel", "entity": {"id": "e", "name": "team"}}
        name = variables.get("name") or variables.get("id")
        if operation == "UpsertBucket":
            run = self.runs.setdefault(name, {})
            run |= {key: value for key, value in variables.items() if value}
            bucket = {"id": name, "name": name, "displayName": run.get("displayName")}
            project["name"] = run.get("project", "trainkeel")
            return {"upsertBucket": {"bucket": bucket | {"project": project}}}
        if operation == "RunResumeStatus":
            bucket = name in self.runs and {
                **{"id": name, "name": name, "config": self.runs[name].get("config", "{}")},
                **{"logLineCount": 0, "eventsLineCount": 0, "eventsTail": "[]"},
                **{"summaryMetrics": "{}", "wandbConfig": '{"t": 1}'},
                "historyLineCount": len(self.histories[name]),
                "historyTail": json.dumps(self.histories[name][-1:]),
            }
            return {"model": project | {"bucket": bucket or None}}
        if operation == "CreateRunFiles":
            files = [{"name": n, "uploadUrl": f"{self.url}/upload"} for n in variables["files"]]
            return {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": files}}
        if "specs" in variables:
            return {"project": {"sweep": {"config": "program: train.py", "runs": {"edges": []}}}}
        if "host" in variables:
            return {"createAgent": {"agent": {"id": "agent"}}}
        if "runState" in variables:
            is_idle = self.trials and not json.loads(variables["runState"])
            return {
                "agentHeartbeat": {"commands": json.dumps([self.next_trial()] if is_idle else [])}
            }
        return {"viewer": {"id": "v", "entity": "team", "username": "user"}}

    def next_trial(self):
        name, parameters = self.trials.pop(0)
        self.runs.setdefault(name, {})
        args = {key: {"value": value} for key, value in parameters.items()}
        return {"type": "run", "run_id": name, "program": "train.py", "args": args}

    def stream(self, name, files):
        if lines := files.get("wandb-history.jsonl"):
            start, content = lines["offset"], lines["content"]
            self.histories[name][start : start + len(content)] = content
        return {}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        self.server.bodies.append(body)
        answer = {}
        if self.server.down:
            return self.send_error(503)
        delay = self.server.seconds_for_rows if b"wandb-history" in body else 0
        if delay and select.select([self.connection], [], [], delay)[0]:
            return None
        if self.path.endswith("graphql"):
            asked = json.loads(body)
            data = self.server.query(asked.get("operationName"), asked.get("variables") or {})
            answer = {"data": data}
        elif self.path.endswith("file_stream"):
            answer = self.server.stream(
                self.path.split("/")[-2], json.loads(body).get("files") or {}
            )
        content = json.dumps(answer).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_PUT = do_POST

    def log_message(self, *args):
        pass


@contextmanager
def serving():
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
