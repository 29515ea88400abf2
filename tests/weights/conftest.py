import pytest

from ds4serve.errors import UserError


@pytest.fixture
def refusal():
    """Calls a function that must fail with a one-line UserError, and gives that line."""

    def message_of(function, *arguments):
        with pytest.raises(UserError) as caught:
            function(*arguments)
        assert str(caught.value).isprintable()
        return str(caught.value)

    return message_of
