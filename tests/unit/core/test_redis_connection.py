"""Tests of the Redis connection string. No test connects."""

import pytest

from dujour.core.errors import UsageError
from dujour.core.redis_connection import connect_redis


@pytest.mark.parametrize("password", ["first,secret", "first,secret=1"])
def test_password_with_comma_is_refused_without_revealing_it(monkeypatch, password):
    monkeypatch.setenv("REDIS_PASSWORD", password)

    with pytest.raises(UsageError, match="cannot contain a comma") as raised:
        connect_redis("127.0.0.1:6379,password=${REDIS_PASSWORD}", 1)

    assert "secret" not in str(raised.value)


def test_password_may_escape_a_comma():
    client = connect_redis(r'127.0.0.1:6379,password="one\u002ctwo"', 1)

    assert client.get_connection_kwargs()["password"] == "one,two"
