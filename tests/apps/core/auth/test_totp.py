"""Reading a TOTP seed, and choosing a code."""

import base64

import pytest
from django_otp import oath
from hypothesis import given
from hypothesis import strategies as st

from apps.core.auth import totp

SEED = "KRUGKIDTMVSWIIDPMYQHI2DFEA"


@pytest.mark.parametrize(
    "text",
    [
        SEED,
        f"{SEED}======",
        f"\ufeff {SEED.lower()}\r\n",
        "krug kidt mvsw iidp myqh i2df ea",
        "KRUG-KIDT-MVSW-IIDP\nMYQH\xa0I2DF\u200bEA",
        f"otpauth://totp/Shop:buyer%40shop.example?secret={SEED}&issuer=Shop",
        f" OTPAUTH://TOTP/Shop%20%231:a#b?issuer=Another+name&amp;Secret={SEED.lower()}%3D%3D&algorithm=sha-1\n",
        f"otpauth://totp?secret={SEED}&digits=6&period=30&algorithm=&image=https%3A%2F%2Fshop.example%2Flogo.png",
    ],
)
def test_a_seed_is_read_in_the_forms_that_people_paste(text):
    assert totp.parse_seed(text) == totp.Seed(SEED)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("123 456", "looks like one code"),
        ("3132333435363738393031323334353637383930", "the digits 2 to 7"),
        (f"{SEED[:-1]}ß", "the digits 2 to 7"),
        (SEED[:15], "at least 16 characters"),
        (f"otpauth://hotp/Shop?secret={SEED}&counter=1", "must start with otpauth://totp/"),
        (f"otpauth-migration://offline?data={SEED}", "must start with otpauth://totp/"),
        ("otpauth://totp/Shop?issuer=Shop", "no `secret`"),
        (f"otpauth://totp/Shop?secret={SEED}&algorithm=MD5", "`algorithm` must be"),
        (f"otpauth://totp/Shop?secret={SEED}&digits=5", "`digits` must be a whole number from 6 to 8"),
        (f"otpauth://totp/Shop?secret={SEED}&period=0", "`period` must be"),
    ],
)
def test_other_text_is_refused_with_the_reason_and_is_not_quoted(text, reason):
    with pytest.raises(totp.InvalidSeed, match=reason) as refusal:
        totp.parse_secret("otp", text)
    assert "`otp`" in str(refusal.value)
    assert SEED[:8] not in str(refusal.value)


@pytest.mark.parametrize(
    ("algorithm", "length", "code"), [("SHA1", 20, "07081804"), ("SHA256", 32, "68084774"), ("SHA512", 64, "25091201")]
)
def test_codes_match_the_values_in_rfc_6238(algorithm, length, code):
    secret = base64.b32encode((b"1234567890" * 7)[:length]).decode()
    seed = totp.parse_seed(f"otpauth://totp/x?secret={secret}&algorithm={algorithm}&digits=8")
    assert seed.generate_code(1111111109) == code


@given(st.binary(min_size=10, max_size=64), st.integers(0, 2**33), st.integers(1, 120), st.sampled_from([6, 8]))
def test_codes_match_django_otp(key, at, period_s, digits):
    secret = base64.b32encode(key).decode().rstrip("=")
    theirs = oath.TOTP(key, period_s, digits=digits)
    theirs.time = at
    seed = totp.parse_seed(f"otpauth://totp/x?secret={secret}&period={period_s}&digits={digits}")
    assert seed.generate_code(at) == f"{theirs.token():0{digits}}"


def test_a_last_character_that_makes_no_byte_is_ignored():
    assert totp.parse_seed(SEED[:17]).generate_code(0) == totp.parse_seed(SEED[:16]).generate_code(0)


@pytest.mark.parametrize(
    ("now", "used_until", "expected"),
    [
        (60, 0, (60, 90, 0)),
        (84.5, 60, (60, 90, 0)),
        (85.5, 0, (90, 120, 4.5)),
        (61, 90, (90, 120, 29)),
        (90, 90, (90, 120, 0)),
        (61, 70, (90, 120, 29)),  # an earlier seed had another period
    ],
)
def test_the_next_code_is_unused_and_not_in_its_last_seconds(now, used_until, expected):
    assert totp.find_next_period(30, now, used_until) == totp.CodePeriod(*expected)
