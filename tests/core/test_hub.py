"""`plan` against a Hub on the loopback interface. The client reads its variables once, so each case is a process."""

import json
import os
import subprocess
import sys
import threading
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import yaml

from smartpad_llamafactory.keys import read_facts

TOKEN = "hf_madeUpForThisTest"
FILES = {
    "config.json": {"num_attention_heads": 40},
    "tokenizer_config.json": {"eos_token": "</s>"},
    "tokenizer.json": {"model": {"vocab": {"</s>": 0, "<spare>": 1}}},
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, name = self.server, self.path.rpartition("/")[2]
        if "/resolve/" not in self.path:  # The client also asks for things that are no files.
            self.send_error(404)
            return
        hub.requests.append((self.path, self.headers["Authorization"]))
        if hub.fault == "hangs":
            hub.closing.wait()
        elif hub.fault == "hangs up":
            pass
        elif hub.fault or self.headers["Authorization"] != f"Bearer {TOKEN}":
            self.send_error(hub.fault or 401)
        else:
            body = json.dumps(FILES.get(name)).encode()
            self.send_response(200 if name in FILES else 404)
            headers = {"X-Repo-Commit": "a" * 40, "ETag": sha1(body).hexdigest(), "Content-Length": len(body)}
            for key, value in {**headers, **({} if name in FILES else {"X-Error-Code": "EntryNotFound"})}.items():
                self.send_header(key, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.fault, server.closing = [], None, threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.closing.set()
        server.shutdown()


@pytest.fixture
def plan(hub, tmp_path):
    def run(variables=None, **keys):
        (tmp_path / "c.yaml").write_text(yaml.safe_dump({"smartpad": {"pad_token": "<spare>"}, **keys}))
        environment = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path / "home")}
        environment |= {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1", **(variables or {})}
        command = [
            sys.executable,
            "-c",
            "from smartpad_plugin.cli.main import main; main()",
            "plan",
            "c.yaml",
            "--json",
        ]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=60)
        assert done.returncode == 0, done.stderr
        assert TOKEN not in done.stdout + done.stderr
        return json.loads(done.stdout)

    return run


def test_every_read_has_the_hosts_token_revision_and_cache(hub, plan, tmp_path):
    keys = {"model_name_or_path": "org/private", "model_revision": "v2", "cache_dir": str(tmp_path / "cache")}
    assert plan(**keys)["pad_to_multiple_of"] == 8
    hub.requests.clear()
    assert plan(**keys, hf_hub_token=TOKEN)["pad_to_multiple_of"] == 40
    assert {(path.rpartition("/")[0], token) for path, token in hub.requests} == {
        ("/org/private/resolve/v2", f"Bearer {TOKEN}")
    }
    assert {path.name for path in (tmp_path / "cache").glob("*/snapshots/*/*")} == set(FILES)


def test_axolotls_revision_holds_for_the_tokenizer_too(hub, plan):
    planned = plan({"HF_TOKEN": TOKEN}, base_model="org/private", revision_of_model="v2", smartpad={})
    assert planned["pad_token"] == "</s>"
    assert {path.rpartition("/")[0] for path, _ in hub.requests} == {"/org/private/resolve/v2"}


@pytest.mark.parametrize("fault", ["hangs", "hangs up", 503, 429])
def test_a_hub_that_does_not_answer_is_asked_once(hub, plan, fault):
    hub.fault = fault
    assert "nor to be had from the Hub" in plan(model_name_or_path="org/name")["reasons"][0]
    assert len(hub.requests) == 1


def test_a_model_from_another_hub_is_not_looked_for_on_this_one(hub, plan):
    plan({"USE_MODELSCOPE_HUB": "1"}, model_name_or_path="org/name")
    assert hub.requests == []


def test_printed_facts_do_not_show_the_token():
    facts = read_facts({"model_name_or_path": "/none", "hf_hub_token": TOKEN}, {})
    assert facts.hub.token == TOKEN
    assert TOKEN not in repr(facts)
