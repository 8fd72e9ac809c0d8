"""What is sent to S3, for the rules of AWS and R2 that SeaweedFS does not enforce."""

import base64
import hashlib

import numpy as np
import pytest

import bundle
from bundle._storage import resolve
from tests.support.samples import assert_same
from tests.support.servers import Proxy

LARGE = {"w": np.arange(3 << 20, dtype=np.float64)}


@pytest.fixture
def sent(s3_server, monkeypatch):
    """Each request's operation and parameters. `sent.intercept` may raise in the server's place."""
    from aiobotocore.client import AioBaseClient

    class Requests(list):
        def intercept(self, operation, parameters):
            pass

        def of(self, operation):
            return [parameters for name, parameters in self if name == operation]

    requests, call = Requests(), AioBaseClient._make_api_call

    async def recorded(client, operation, parameters):
        requests.append((operation, {k: len(v) if k == "Body" else v for k, v in parameters.items()}))
        if requests.intercept(operation, parameters) == "twice":
            await call(client, operation, parameters)
        response = await call(client, operation, parameters)
        if (
            operation == "UploadPart" and "ChecksumAlgorithm" in parameters
        ):  # AWS answers so; SeaweedFS does not.
            response["ChecksumSHA256"] = base64.b64encode(
                hashlib.sha256(parameters["Body"]).digest()
            ).decode()
        return response

    monkeypatch.setattr(AioBaseClient, "_make_api_call", recorded)
    return requests


def refusal(status, code):
    from botocore.exceptions import ClientError

    return ClientError(
        {"Error": {"Code": code, "Message": code}, "ResponseMetadata": {"HTTPStatusCode": status}}, ""
    )


def save_twice(server, **options):
    prefix = resolve(f"{server.folder()}/m", server.options | options)
    for state in (LARGE, {"w": LARGE["w"] + 1}):
        bundle.save(prefix, state)
    assert_same(bundle.load(prefix), state)
    assert sorted(prefix.folder.names()) == ["m.data-00000-of-00001", "m.index"]


def test_a_customers_key_is_sent_for_a_copys_source_too(s3_server, sent):
    key = {"SSECustomerAlgorithm": "AES256", "SSECustomerKey": "k" * 32}
    save_twice(s3_server, s3_additional_kwargs=key)
    assert sent.of("CopyObject")[0]["CopySourceSSECustomerKey"] == "k" * 32


def test_a_lower_case_acl_and_each_parts_checksum_are_sent(s3_server, sent):
    save_twice(s3_server, s3_additional_kwargs={"acl": "private", "ChecksumAlgorithm": "SHA256"})
    assert {
        own["ACL"] for name in ("PutObject", "CreateMultipartUpload", "CopyObject") for own in sent.of(name)
    } == {"private"}
    assert all(
        "ChecksumSHA256" in part for part in sent.of("CompleteMultipartUpload")[0]["MultipartUpload"]["Parts"]
    )


def test_parts_keep_one_size_when_asked(s3_server, sent, monkeypatch):
    monkeypatch.setattr("bundle._storage.backends.remote._PARTS_PER_DOUBLING", 1)
    save_twice(s3_server, fixed_upload_size=True, default_block_size=6 << 20)
    assert {own["Body"] for own in sent.of("UploadPart")} == {6 << 20}
    sent.clear()
    with pytest.raises(OSError, match="10000 parts"):
        options = s3_server.options | {"fixed_upload_size": True, "default_block_size": 1000}
        bundle.save(f"{s3_server.folder()}/m", LARGE, storage_options=options)
    assert not sent.of("UploadPart")


def test_an_access_points_name_keeps_its_slash(s3_server):
    point = "arn:aws:s3:us-east-1:123456789012:accesspoint/models"
    location = resolve(f"s3://{point}/run/m", s3_server.options)
    assert location.storage.address(location.path) == {"Bucket": point, "Key": "run/m"}


def test_a_server_that_has_no_conditions(s3_server, sent):
    def intercept(operation, parameters):
        if operation != "GetObject" and {"IfMatch", "IfNoneMatch"} & set(parameters):
            raise refusal(501, "NotImplemented")

    sent.intercept = intercept
    save_twice(s3_server)


def test_a_request_that_is_sent_twice_is_no_conflict(s3_server, sent):
    sent.intercept = lambda operation, _: operation in ("PutObject", "CopyObject") and "twice"
    save_twice(s3_server)


@pytest.mark.parametrize("name", ["m.pt", "m.safetensors", "m.index", "m"])
def test_reading_needs_no_right_to_list(s3_server, sent, name):
    folder = resolve(s3_server.folder(), s3_server.options)
    bundle.save(folder / name.removesuffix(".index"), state := {"w": np.ones(3)})
    present = folder.names()

    def intercept(_, parameters):
        if parameters.get("Key", "").rpartition("/")[2] not in present:
            raise refusal(403, "AccessDenied")

    sent.intercept = intercept
    assert_same(bundle.load(folder / name), state)


def test_few_requests_wait_on_one_another(s3_server):
    state = {f"t{n}": np.full(1000, n) for n in range(28)} | {"step": 1}
    with Proxy(s3_server) as s3:
        folder, options = s3.folder(), {"storage_options": s3.options}

        def requests(action):
            s3.requests.clear()
            action()
            return len(s3.requests)

        with bundle.CheckpointManager(folder, keep_every=2, blocking=True, **options) as manager:
            counts = [requests(lambda step=step: manager.save(step, state)) for step in range(60)]
        assert max(counts) <= 12 and counts[10:12] == counts[-2:]
        with bundle.CheckpointManager(folder, keep_every=2, blocking=True, **options) as manager:
            assert requests(lambda: manager.save(60, state)) <= 20
        assert requests(lambda: bundle.open(f"{folder}/ckpt-0", **options)) <= 3
        assert requests(lambda: bundle.load(f"{folder}/ckpt-0", **options)) <= 5


@pytest.mark.parametrize("drops_conditions", [False, True])
def test_of_two_writers_only_one_succeeds(s3_server, sent, monkeypatch, drops_conditions):
    def intercept(_, parameters):
        for name in ("IfMatch", "IfNoneMatch") if drops_conditions else ():
            parameters.pop(name, None)

    monkeypatch.setattr("bundle._storage.backends.s3._heeding", {})
    sent.intercept, prefix = intercept, resolve(f"{s3_server.folder()}/m", s3_server.options)
    first, second = bundle.BundleWriter(prefix), bundle.BundleWriter(prefix)
    first.add("w", np.ones(2)), second.add("w", np.zeros(2))
    first.finish()
    with pytest.raises(bundle.BundleError):
        second.finish()
    assert bundle.load(prefix)["w"].all() and len(prefix.folder.names()) == 2


def test_an_empty_upload_never_waits_for_leave_to_send_its_body(s3_server, sent):
    file = resolve(f"{s3_server.folder()}/empty", s3_server.options)
    file.write(b"", durable=True)
    with pytest.raises(bundle.BundleError):
        file.storage.create_if(file.path, None).finish()
    assert sent.of("PutObject") and not any("Body" in own for own in sent.of("PutObject"))
