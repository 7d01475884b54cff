import pytest

from tests.support.serving import running
from vitforge.errors import InputError
from vitforge.service.online.access import Access

GUARDED = ("/v2", "/metrics", "/v2/models/pets", "/v2/models/stats", "/nothing")


@pytest.mark.parametrize("address", ["0.0.0.0", "::", "192.0.2.1"])
def test_other_addresses_need_a_key_or_no_auth(address, monkeypatch):
    monkeypatch.setenv("VITFORGE_API_KEY", " \n")
    with pytest.raises(InputError, match=r"VITFORGE_API_KEY.*--no-auth"):
        Access(address, no_auth=False)
    Access(address, no_auth=True)
    monkeypatch.setenv("VITFORGE_API_KEY", "secret")
    Access(address, no_auth=False)
    with pytest.raises(InputError, match="Drop one"):
        Access(address, no_auth=True)


def test_key_guards_all_but_health_and_the_page(pets, files, monkeypatch):
    monkeypatch.setenv("VITFORGE_API_KEY", "secret\n")
    with running({"pets": pets}) as client:
        for headers in ({}, {"Authorization": "Bearer secre"}, {"X-API-Key": "sécret"}):
            assert {client(path, None, headers).status for path in GUARDED} == {401}
            assert client("/v1/models/pets/classify", files[0], headers).status == 401
        for headers in ({"Authorization": "bearer secret"}, {"X-API-Key": "secret"}):
            assert client("/v1/models/pets/classify", files[0], headers).status == 200
        assert {client(path).status for path in ("/", "/v2/health/live", "/v2/health/ready")} == {
            200
        }


def test_without_a_key_other_sites_pages_are_refused(client, pets):
    foreign = [{"Host": "example.com"}, {"Origin": "http://example.com"}, {"Host": "["}]
    assert {client("/v2", None, headers).status for headers in foreign} == {403}
    own = [{"Origin": client.url}, {"Host": "localhost:1"}, {"Host": "[::1]:8000"}]
    assert {client("/v2", None, headers).status for headers in own} == {200}
    with running({"pets": pets}, no_auth=True) as proxied:
        assert proxied("/v2", None, foreign[0]).status == 200
