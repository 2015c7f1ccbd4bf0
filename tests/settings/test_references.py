"""References to variables and files, empty variables, and durations."""

import pytest

from batchproc.settings.daemon import load
from batchproc.settings.files import SettingsError


@pytest.fixture(params=["flag", "variable", "file"])
def header(request, tmp_path, monkeypatch):
    monkeypatch.setenv("KEY", " k ")
    monkeypatch.setenv("EMPTY", " ")
    monkeypatch.setenv("NESTED", "${env:KEY}")

    def read(value):
        (config := tmp_path / "config.toml").write_text(f"header = {{ a = '{value}' }}")
        if request.param == "variable":
            monkeypatch.setenv("BATCHPROC_HEADER", f"a={value}")
        flags = {"flag": {"header": [f"a={value}"]}, "file": {"config": str(config)}}
        return dict(load(flags.get(request.param, {})).header)["a"]

    return read


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("Bearer ${env:KEY}", "Bearer k"),
        ("${KEY}${ ENV: KEY }", "kk"),
        ("${env:KEY:-other}", "k"),
        ("${env:EMPTY:-a:b}${UNSET:-c}", "a:bc"),
        ("${env:NESTED}", "${env:KEY}"),
        ("$${env:KEY} $$ $KEY", "${env:KEY} $$ $KEY"),
    ],
)
def test_a_reference_is_replaced(header, written, value):
    assert header(written) == value


@pytest.mark.parametrize(
    ("written", "cause"),
    [
        ("${env:EMPTY}", "EMPTY, which is empty"),
        ("${env:UNSET}", "UNSET, which is not set"),
        ("${file:/no/such", "no closing"),
        ("${vault:key}", "neither"),
        ("${file:/no/such}", "cannot read /no/such"),
        ("${file:/dev/null}", "is empty"),
        ("${file:/dev/zero}", "is over 65,536 characters"),
    ],
)
def test_a_reference_that_gives_nothing_usable_is_an_error(header, written, cause):
    with pytest.raises(SettingsError, match=cause):
        header(written)


@pytest.mark.parametrize("name", ["to", "token", "token_file"])
def test_an_empty_variable_does_not_mean_an_unsafe_default(monkeypatch, name):
    monkeypatch.setenv(f"BATCHPROC_{name.upper()}", " ")
    with pytest.raises(SettingsError, match=f"BATCHPROC_{name.upper()} is empty"):
        load({name: None})


@pytest.mark.parametrize(
    ("written", "millis"),
    [("72h", 259_200_000), (" 1 Min 30 S", 90_000), ("1.5d", 129_600_000), ("250ms", 250), ("1e3", 1000)],
)
def test_a_duration_takes_units(written, millis):
    assert load({"max_age_millis": written}).options.max_age_millis == millis


@pytest.mark.parametrize("written", ["-1h", "h", "1h30", "3 weeks", "0s"])
def test_anything_else_is_no_duration(written):
    with pytest.raises(SettingsError, match="--max-age-millis must be"):
        load({"max_age_millis": written})
