import pytest

from registry import RegistryError


def refused(kind, message, call, *args, **kwargs):
    with pytest.raises(kind, match=message) as caught:
        call(*args, **kwargs)
    assert isinstance(caught.value, RegistryError)
