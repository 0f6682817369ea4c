import pytest

from phantom_jax.core.errors import UserError
from tests.helpers import run_cli


@pytest.mark.parametrize(
    "flag", ["--input", "--model", "--output", "--top", "--weights", "--config.data.layout"]
)
def test_single_valued_flag_rejects_a_second_value(flag):
    with pytest.raises(UserError, match=f"{flag} takes one value, but got '10' and '2'"):
        run_cli("search", f"{flag}=10", flag, "2")
