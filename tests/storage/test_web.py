"""Reading from web servers of every quality, and from a model hub."""

import json
import os
import re
import time
from pathlib import Path

import numpy as np
import pytest

import bundle
from tests.support.emulators import Web
from tests.support.oracles import need
from tests.support.samples import assert_same

NAMES = ["m", "m.pt", "m.safetensors"]


@pytest.fixture(autouse=True)
def client():
    need("aiohttp")


def state(value):
    return {"a": np.full(100, value), "b": np.full(100, value)}


@pytest.mark.parametrize("age", [0, 100])
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "features",
    [
        ("ranges", "length", "etag"),
        ("ranges", "length", "date"),
        ("ranges", "length"),
        ("length", "etag"),
        (),
    ],
    ids=str,
)
def test_two_versions_are_never_mixed(here, features, name, age):
    bundle.save(name, state(1))
    for path in here.iterdir():
        os.utime(path, (time.time() - age,) * 2)
    with Web(here, features) as web, bundle.open(f"{web.url}/{name}") as source:
        assert_same(source["a"], state(1)["a"])
        bundle.save(name, state(2))
        try:
            assert_same(source["b"], state(1)["b"])
        except bundle.BundleError as error:
            assert "overwritten" in str(error)
        assert_same(bundle.load(f"{web.url}/{name}"), state(2))


@pytest.mark.parametrize("name", [*NAMES, "m.index"])
def test_a_query_stays_at_the_end(here, name):
    bundle.save(name.removesuffix(".index"), state(1))
    with Web(here) as web:
        assert_same(bundle.load(f"{web.url}/{name}?download=true"), state(1))
        assert all(request.endswith("?download=true") for request in web.requests)


@pytest.mark.parametrize("name", [*NAMES, "m.index"])
def test_a_server_that_denies_what_is_absent(here, name):
    bundle.save(name.removesuffix(".index"), state(1))
    with Web(here) as web:
        web.answer = lambda path: None if Path(path[1:]).is_file() else 403
        assert_same(bundle.load(f"{web.url}/{name}"), state(1))
        with pytest.raises(PermissionError):
            bundle.load(f"{web.url}/other")


@pytest.mark.parametrize(
    ("status", "error", "text"), [(503, OSError, "503.*m.pt"), (410, bundle.BundleError, "removed")]
)
def test_only_a_file_that_is_gone_is_called_so(here, status, error, text):
    bundle.save("m.pt", state(1))
    with Web(here) as web, bundle.open(f"{web.url}/m.pt") as source:
        web.answer = lambda _: status
        with pytest.raises(error, match=text):
            source["a"]


def test_a_hub_repository_is_read_at_one_commit(here, monkeypatch):
    monkeypatch.setattr(need("huggingface_hub.constants"), "HF_HUB_OFFLINE", False)
    commits = ["1" * 40, "2" * 40]
    for value, commit in enumerate(commits):
        bundle.save(f"org/repo/resolve/{commit}/model.safetensors", state(value))
    size, head = os.path.getsize(f"org/repo/resolve/{commit}/model.safetensors"), commits[:1]

    def answer(path):
        if match := re.match(r"/api/models/org/repo/tree/(\w+)(\?|$)", path):
            return 200, json.dumps(
                [{"type": "file", "path": "model.safetensors", "size": size, "oid": match[1]}]
            )
        if re.fullmatch(r"/api/models/org/repo(/revision/\w+)?(\?.*)?", path):
            return 200, json.dumps({"id": "org/repo", "sha": head[0]})
        return None

    with Web(here) as web:
        web.answer, options = answer, {"endpoint": web.url, "token": False, "skip_instance_cache": True}
        source = bundle.open("hf://org/repo/model.safetensors", storage_options=options)
        head[0], lookups = commits[1], sum(request.startswith("/api") for request in web.requests)
        assert_same(dict(source), state(0))
        assert sum(request.startswith("/api") for request in web.requests) == lookups <= 4
        assert_same(bundle.load("hf://org/repo/model.safetensors", storage_options=options), state(1))


def test_a_run_is_found_with_no_listing_and_cannot_be_written(here):
    need("aiohttp")
    with bundle.CheckpointManager("run") as manager:
        manager.save(1, state(1)), manager.save(2, state(2))
    with Web(here) as web:
        assert bundle.CheckpointManager(f"{web.url}/run").restore().step == 2
        assert_same(bundle.load(f"{web.url}/run"), state(2))
        with pytest.raises(OSError, match="only be read"):
            bundle.save(f"{web.url}/m", state(1))


def test_a_503_is_tried_again_and_no_secret_is_shown(here, cli):
    bundle.save("m.safetensors", {"w": np.ones(2)})
    with Web(here) as web:
        answers = [503, 503]
        web.answer = lambda _: answers and answers.pop()
        assert bundle.load(f"{web.url}/m.safetensors")["w"].all() and not answers
        for status in (403, 404):
            web.answer = lambda _, status=status: status
            url = web.url.replace("://", "://me:SECRET@") + "/m.safetensors?signature=SECRET"
            message = cli("ls", url, exits=1).stderr
            assert "m.safetensors" in message and "SECRET" not in message
