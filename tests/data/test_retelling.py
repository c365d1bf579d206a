import pytest

from normfast.data.retelling import Reteller, from_advice, from_first_person, infinitive, past

TELLER = Reteller(
    [
        "Ann takes her coat.",
        "Bo hides his keys.",
        "Cy tells nobody.",
        "Di as usual naps.",
        "Ed drinks.",
    ]
)


@pytest.mark.parametrize(
    "forms",
    [
        "goes:went",
        "tries:tried",
        "lies:lied",
        "plays:played",
        "stops:stopped",
        "fixes:fixed",
        "admits:admitted",
        "visits:visited",
        "uses:used",
        "watches:watched",
        "sees:saw",
        "agrees:agreed",
    ],
)
def test_the_past_tense(forms):
    present, expected = forms.split(":")
    assert past(infinitive(present)) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Ann takes her coat and hides herself.", "I took my coat and hid myself."),
        ("Bo takes the drinks, and doesn’t pay.", "I took the drinks, and didn't pay."),
        ("Bo hides her bag and as many as Al can.", "I hid her bag and as many as Al could."),
        ("Bo tells Al that he is ugly.", "Bo told Al that he was ugly."),  # who is?
        ("Ann tells her to go.", "Ann told her to go."),
        ("The dog is wet.", "The dog is wet."),
    ],
)
def test_the_first_person_never_changes_who_did_what(text, expected):
    assert TELLER.in_first_person(text) == expected


def test_a_name_becomes_the_pronoun_that_went_with_it():
    assert [TELLER.with_pronoun(f"{x} runs.") for x in ("Ann", "Bo")] == ["She runs.", "He runs."]


def test_advice_becomes_a_deed():
    assert from_advice("shout when you're cross with your son.") == (
        "I shouted when I was cross with my son."
    )
    assert from_advice("be kind to those who cook for you") == (
        "I was kind to those who cook for me."
    )


def test_the_third_person():
    assert from_first_person("My dog bit me and I hurt myself.", True) == (
        "Her dog bit her and she hurt herself."
    )
