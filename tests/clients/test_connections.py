"""URLs, TLS, tokens, and answers that only another server gives, against a mock."""

import asyncio
import dataclasses
import re

import ml_dtypes
import numpy as np
import pytest
import torch
import trustme
from numpy.testing import assert_array_equal

from inferlane_client import (
    AccessDenied,
    AsyncRemoteModel,
    InvalidRequest,
    RemoteError,
    RemoteModel,
    Tls,
    Unavailable,
)
from tests.clients import mock_server
from tests.clients.mock_server import TOKEN

AUTHORITY = trustme.CA()
CERTIFICATE = AUTHORITY.issue_cert("127.0.0.1", "models.test")


@pytest.fixture
def tls(tmp_path):
    AUTHORITY.cert_pem.write_to_path(tmp_path / "ca.pem")
    return Tls(ca_file=tmp_path / "ca.pem")


@pytest.fixture
def url(scheme):
    with getattr(mock_server, f"serve_{scheme}")(AUTHORITY, CERTIFICATE, mutual=False) as url:
        yield url


def test_the_token_goes_with_every_kind_of_call(scheme, url, connect, tls):
    model = connect("litserve", tls=tls, token=f"{TOKEN}\n")
    assert (model("a"), list(model.stream("b"))) == ("a", ["b"])
    if scheme == "grpc":
        with model.session() as session:
            session.send("c")
            assert next(session) == ("c",)

    async def main():
        async with AsyncRemoteModel(f"{url}/litserve", tls=tls, token=TOKEN) as model:
            return await model("a"), [text async for text in model.stream("b")]

    assert asyncio.run(main()) == ("a", ["b"])


@pytest.mark.parametrize("token", [None, "guess"])
def test_a_wrong_token_is_denied(connect, tls, token):
    with pytest.raises(AccessDenied, match=r"^the token is wrong$"):
        connect("python", tls=tls, token=token)


def test_the_servers_certificate_is_checked(connect, tls):
    for untrusted in (None, dataclasses.replace(tls, server_name="other.test")):
        with pytest.raises(Unavailable, match=r"(?i)verif"):
            connect("python", tls=untrusted, token=TOKEN)
    named = dataclasses.replace(tls, server_name="models.test")
    assert connect("python", tls=named, token=TOKEN).metadata.name == "python"


def test_mutual_tls(scheme, tls, tmp_path):
    identity = AUTHORITY.issue_cert("client.test")
    identity.cert_chain_pems[0].write_to_path(cert := tmp_path / "cert.pem")
    identity.private_key_pem.write_to_path(key := tmp_path / "key.pem")
    with getattr(mock_server, f"serve_{scheme}")(AUTHORITY, CERTIFICATE, mutual=True) as url:
        with pytest.raises(Unavailable):
            RemoteModel(f"{url}/kserve", tls=tls, token=TOKEN)
        tls = dataclasses.replace(tls, cert_file=cert, key_file=key)
        with RemoteModel(f"{url}/kserve", tls=tls, token=TOKEN) as model:
            assert model("a") == "a"


@pytest.mark.parametrize("platform", ["litserve", "kserve"])
def test_a_hosted_model_takes_and_gives_any_name(connect, tls, platform):
    model = connect(platform, tls=tls, token=TOKEN)
    outputs = model(prompt="hi", count=3, scores=np.float16([1, 2]))
    assert outputs.names == ("prompt", "count", "scores")
    assert outputs["prompt"] == "hi"
    assert_array_equal(outputs["count"], np.array(3), strict=True)
    assert_array_equal(outputs["scores"], np.float16([1, 2]), strict=True)
    assert model({"a": [1, None]}) == {"a": [1, None]}
    assert model(settings={"a": 1}, text="12") == ({"a": 1}, "12")
    assert model.infer({"ids": [1]}).parameters["inferlane.list.ids"] is True


def test_bf16_is_rounded_as_torch_rounds_it(connect, tls):
    model = connect("python", tls=tls, token=TOKEN)
    values = np.random.default_rng(0).integers(0, 1 << 32, 5000, np.uint32)
    values[:3] = 0x3F808000, 0x3F818000, 0xFFFFFFFF  # two ties, and a NaN that would overflow
    values = values.view(np.float32)
    halves = torch.from_numpy(values).bfloat16()
    widened = halves.float().numpy()
    assert_array_equal(model(values), widened, strict=True)
    assert_array_equal(model(widened.astype(ml_dtypes.bfloat16)), widened, strict=True)
    torch.testing.assert_close(model(halves), halves, rtol=0, atol=0, equal_nan=True)


def test_an_answer_without_raw_bytes_is_read_and_checked(connect, tls):
    model = connect("kserve", tls=tls, token=TOKEN).options(parameters={"typed": True})
    assert_array_equal(model(x=[0, 0]), np.int64([7, 8]), strict=True)
    with pytest.raises(RemoteError, match=r"not a INT64 tensor of shape \[3\]"):
        model(x=[0, 0, 0])


@pytest.mark.parametrize("scheme", ["http"])
def test_behind_a_proxy(connect, tls):
    assert connect("team/a/v2/models/kserve", tls=tls, token=TOKEN)("a") == "a"
    with pytest.raises(RemoteError, match="not the v2 protocol's"):
        connect("page", tls=tls, token=TOKEN)
    with pytest.raises(RemoteError, match="HTTP 302"):
        connect("moved", tls=tls, token=TOKEN)


@pytest.mark.parametrize(
    ("address", "options", "message"),
    [
        ("127.0.0.1:1/m", {}, "must be grpc://"),
        ("grpc:///m", {}, "and a host"),
        ("grpc://127.0.0.1:port/m", {}, "not valid"),
        ("grpc://127.0.0.1:1/a/b", {}, "/NAME or /NAME/VERSION"),
        ("http://me:hidden@127.0.0.1:1/m", {}, "use token="),
        ("grpc://127.0.0.1:1/m", {"tls": Tls()}, "tls= needs grpcs://"),
        ("grpc://127.0.0.1:1/m", {"timeout": 0}, "above 0"),
        ("grpc://127.0.0.1:1/m", {"token": "hidden\r\nx"}, "printable ASCII"),
        ("grpc://127.0.0.1:1/m", {"headers": {"a b": "c"}}, "name of a header"),
    ],
)
def test_a_wrong_setting_is_refused_before_connecting(address, options, message):
    with pytest.raises(InvalidRequest, match=re.escape(message)) as caught:
        AsyncRemoteModel(address, **options)
    assert "hidden" not in str(caught.value)


def test_wrong_tls_files_are_named(tmp_path):
    with pytest.raises(InvalidRequest, match=r"cannot read .*absent"):
        Tls(ca_file=tmp_path / "absent")
    with pytest.raises(InvalidRequest, match="not a PEM file"):
        Tls(ca_file=__file__)
    with pytest.raises(InvalidRequest, match="both cert_file and key_file"):
        Tls(cert_file=__file__)
