"""Comparing images, PDFs, downloads and JSON values."""

import functools
import io
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFont
from pypdf import PdfWriter
from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject

from apps.rollouts.comparison.output_verdict import compare_with_confirmation
from apps.rollouts.output_diff.compare import compare_samples
from apps.rollouts.output_diff.samples import OutputFile, OutputSample

NOISES = ["clock", "id", "line", "lines", "carousel", "spinner"]
FAULTS = ["font", "image", "tofu", "button", "sideways", "cut", "blank"]
WORDS = ["orders", "were", "shipped", "from", "the", "northern", "depot", "before", "winter", "closed", "roads"]


@functools.cache
def lettering(text, size=14):
    ImageDraw.Draw(mask := Image.new("L", (400, 20))).text((0, 0), text, 255, ImageFont.load_default(size))
    return mask


def page(rng, second=0, noises=(), fault=None):
    lines = rng.randint(1, 4) if "lines" in noises else 1
    picture = Image.new("RGB", (400, 400 + 19 * lines), "white")
    draw = ImageDraw.Draw(picture)

    def write(x, y, text, size=14):
        picture.paste("black", (x, y), lettering(text, size))

    def scribble(x, y, count):
        for word in rng.choices(WORDS, k=count):
            write(x, y, word)
            x += 8 * len(word)

    write(10, 8, "Quarterly report")
    if "clock" in noises:
        write(320, 8, f"{9 + second // 3600:02}:{second // 60 % 60:02}:{second % 60:02}")
    if "id" in noises:
        for at in range(8):
            write(10 + 8 * at, 36, rng.choice("0123456789abcdef"))
    if "spinner" in noises:
        draw.arc((350, 36, 380, 66), angle := rng.randrange(360), angle + 90, "black", 4)
    if "carousel" in noises:
        draw.rectangle((200, 36, 290, 66), rng.choice(["red", "green", "navy", "orange", "purple", "teal", "gray"]))
    for line in range(lines):
        if {"line", "lines"} & set(noises):
            scribble(10, 90 + 19 * line, rng.randint(1, 7))
    left, top = 34 if fault == "sideways" else 10, 140 + 19 * lines + 30 * (fault == "down")
    for line in range(4):
        write(left, top + 20 * line, " ".join(WORDS[line : line + 6]), 16 if fault == "font" else 14)
    if fault == "tofu":
        for at in range(6):
            draw.rectangle((left + 12 * at, top + 92, left + 12 * at + 9, top + 106), outline="black")
    else:
        write(left, top + 90, "Total owed")
    if fault != "image":
        picture.paste(Image.linear_gradient("L").resize((120, 70)), (left, top + 130))
    draw.rectangle((left + 220, top + 150, left + 310, top + 180), "#2a9d4a" if fault == "button" else "#2563eb")
    if fault == "blank":
        picture.paste("white", (0, 0, *picture.size))
    return picture.crop((0, 0, 400, 100)) if fault == "cut" else picture


def shot(picture, kind="png", **options):
    picture.save(data := io.BytesIO(), kind, **{"compress_level": 1, **options})
    return OutputSample({"output": OutputFile(f"image/{kind}", data.getvalue())}, {})


def runs(seed, noises, fault=None, count=8, wrong=8):
    rng = random.Random(seed)
    second, sides = rng.randrange(3400, 3600), ([], [])
    for run in range(count):
        for side, its_fault in zip(sides, (None, fault if run >= count - wrong else None), strict=True):
            second += rng.randint(1, 20)
            side.append(shot(page(rng, second, noises, its_fault)))
    return sides


def differing(baseline, candidate):
    return {found.aspect for found in compare_samples(baseline, candidate).differences if found.differs}


def summary(judged, aspect):
    (found,) = (found for found in judged.differences if found.aspect == aspect)
    return found.summary


def false_alarms(seeds):
    def noises(seed):
        return random.Random(seed).sample(NOISES, 1 + seed % 6)

    return [seed for seed in seeds if differing(*runs(seed, noises(seed), count=4 + seed % 5))]


def test_noisy_pages_do_not_differ_from_themselves():
    assert false_alarms(range(30)) == []


@pytest.mark.acceptance
@pytest.mark.timeout(900)
def test_false_alarms_are_rare_over_many_noisy_pages():
    assert false_alarms(range(400)) == []


@pytest.mark.parametrize("wrong", [2, 8])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_caught_on_a_noisy_page(fault, wrong):
    baseline, candidate = runs(1, NOISES, fault, wrong=wrong)
    judged = compare_samples(baseline, candidate)
    assert any(found.differs for found in judged.differences)
    assert judged.candidate in candidate[-wrong:]


@pytest.mark.parametrize("wrong", [2, 8])
def test_a_layout_that_moves_down_is_caught(wrong):
    assert differing(*runs(1, ["clock", "id"], "down", wrong=wrong)) == {"pixels"}


def test_one_odd_run_is_shown_but_is_no_difference():
    baseline, candidate = runs(1, [], "image", wrong=1)
    assert differing(baseline, candidate) == set()
    assert compare_samples(baseline, candidate).candidate is candidate[-1]


def test_encoders_and_faint_edges_are_no_difference():
    plain = page(None)
    nudged = Image.blend(
        plain, plain.transform(plain.size, Image.Transform.AFFINE, (1, 0, 1, 0, 1, 0), fillcolor="white"), 0.3
    )
    assert differing([shot(plain)] * 4, [shot(nudged.convert("RGBA"), compress_level=9)] * 4) == set()
    assert differing([shot(plain, "jpeg", quality=90)] * 4, [shot(plain, "jpeg", quality=50)] * 4) == set()


def test_lost_transparency_differs():
    clear, white = (shot(Image.new("RGBA", (64, 64), (255, 255, 255, alpha))) for alpha in (0, 255))
    assert differing([clear] * 4, [white] * 4) == {"pixels"}


def test_the_marks_show_what_differs_and_what_varies():
    marked = Image.open(io.BytesIO(compare_samples(*runs(1, ["clock"], "button")).marked["output"].data))
    red, _, blue = marked.getpixel((270, 325))
    assert red > blue + 50
    red, _, blue = marked.getpixel((370, 2))
    assert 255 - 50 < red < blue
    assert marked.getpixel((200, 100)) == (255, 255, 255)


def test_a_picture_that_varies_all_over_tells_nothing():
    samples = [shot(Image.frombytes("L", (64, 64), random.Random(seed).randbytes(4096))) for seed in range(8)]
    assert differing(samples[:4], samples[4:]) == set()
    assert summary(compare_samples(samples[:4], samples[4:]), "pixels").startswith("Nothing can be told")


def test_a_large_picture_is_reduced_and_compared_to_its_end():
    picture = Image.new("L", (1000, 9000), 255)
    before = shot(picture)
    picture.paste(0, (100, 8800, 300, 8900))
    judged = compare_samples([before] * 4, [shot(picture)] * 4)
    assert [found.aspect for found in judged.differences if found.differs] == ["pixels"]
    assert "1/2 of its size" in summary(judged, "pixels")
    assert Image.open(io.BytesIO(judged.marked["output"].data)).size == (500, 4500)


def pdf(*texts, font="Helvetica", created="D:2027"):
    def named(**entries):
        return DictionaryObject({NameObject(f"/{key}"): value for key, value in entries.items()})

    writer = PdfWriter()
    writer.add_metadata({"/CreationDate": created})
    for text in texts:
        sheet = writer.add_blank_page(200, 200)
        face = named(Subtype=NameObject("/Type1"), BaseFont=NameObject(f"/{font}"))
        sheet[NameObject("/Resources")] = named(Font=named(F=face))
        (stream := DecodedStreamObject()).set_data(f"BT /F 9 Tf ({text}) Tj ET".encode())
        sheet.replace_contents(stream)
    writer.write(data := io.BytesIO())
    return OutputSample({"output": OutputFile("application/pdf", data.getvalue())}, {})


@pytest.mark.parametrize(
    ("pages", "font", "aspects"),
    [
        (["Invoice at {}", "Total 42"], "ABCDEF+Helvetica", set()),
        (["Invoice at {}", "Total 43"], "Helvetica", {"text"}),
        (["Invoice at {}"], "Helvetica", {"pages", "text"}),
        (["", ""], "Helvetica", {"text"}),
        (["Invoice at {}", "Total 42"], "Courier", {"fonts"}),
    ],
)
def test_pdfs(pages, font, aspects):
    baseline = [pdf(f"Invoice at 9:0{run}", "Total 42", created=f"D:202{run}") for run in range(8)]
    candidate = [pdf(*(text.format(f"9:1{run}") for text in pages), font=font) for run in range(2)]
    assert differing(baseline, baseline[:6] + candidate) == aspects


def test_a_long_pdf_is_counted_whole_and_read_in_part():
    judged = compare_samples([pdf(*["page"] * 100)] * 4, [pdf(*["page"] * 99)] * 4)
    assert summary(judged, "pages") == "Pages: 99 in candidate runs, 100 in baseline runs."
    assert "only the start" in summary(judged, "text")


@pytest.mark.parametrize("make", [lambda: pdf("text"), lambda: shot(page(None)), lambda: shot(page(None), "jpeg")])
@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_damaged_file_is_a_stated_result(make, kept):
    file = (good := make()).files["output"]
    bad = OutputSample({"output": OutputFile(file.content_type, file.data[: int(len(file.data) * kept)])}, {})
    assert "unreadable" in differing([good] * 4, [good, good, bad, bad])
    assert differing([bad] * 4, [bad] * 4) == set()
    assert summary(compare_samples([bad] * 4, [bad] * 4), "unreadable").startswith("Nothing can be told")


def test_downloads_are_compared_by_presence_type_and_size():
    def download(name="a.zip", kind="application/zip", size=9000):
        return [OutputSample({name: OutputFile(kind, bytes(size))}, {})] * 4

    assert differing(download(), download(size=9500)) == set()
    assert differing(download(), download(size=0)) == {"size"}
    assert differing(download(), download(kind="text/html")) == {"type"}
    assert differing(download(), download("b.zip")) == {"missing"}
    assert differing(download()[:2] + download("b.zip")[:2], download("c.zip")) == set()
    stamped = download("1.zip")[:2] + download("2.zip")[:2]
    assert differing(stamped, download("3.zip", size=0)) == {"size"}
    assert differing(stamped, [OutputSample({}, {})] * 4) == {"missing"}


@pytest.mark.parametrize(
    ("varying", "empty"),
    [
        (lambda at: f"{at}.99", ""),
        (lambda at: list(range(20 + at)), []),
        (lambda at: {"id": at, "rows": list(range(20 + at))}, {"id": 9, "rows": []}),
    ],
)
def test_a_value_that_varies_may_not_become_empty(varying, empty):
    baseline = [OutputSample({}, {"found": varying(at)}) for at in range(8)]
    assert differing(baseline, [OutputSample({}, {"found": empty})] * 8) == {"value"}


@pytest.mark.parametrize(
    ("share", "lost", "blocked"), [(0.05, False, 0), (0.15, False, 0), (0.3, False, 0), (0.15, True, 1)]
)
def test_a_rare_variant_of_a_page_is_not_taken_for_the_candidate_s_doing(share, lost, blocked):
    rng, count = random.Random(6), 0
    for _ in range(1000):
        before, after = (
            [OutputSample({}, {"banner": rng.random() < share, "title": title}) for _ in range(16)]
            for title in ("Orders", "" if lost else "Orders")
        )
        judged = compare_with_confirmation(before[:8], after[:8], is_last=False) or compare_with_confirmation(
            before, after, is_last=False
        )
        count += any(difference.differs for difference in judged.differences)
    assert count / 1000 == pytest.approx(blocked, abs=0.02)


def record(rng, second, **changes):
    value = {
        "title": "Secret orders",
        "id": rng.random(),
        "minute": second // 60,
        "rows": [{"currency": "EUR", "amount": rng.randrange(1000)} for _ in range(rng.randint(1, 30))],
    }
    html = f"<p>Secret report {second}</p><p>{' '.join(rng.choices(WORDS, k=rng.randint(3, 40)))}</p>"
    values = {"record": value | changes, "minute": second // 60, "id": f"{rng.getrandbits(64):x}"}
    return OutputSample({"output": OutputFile("text/html; charset=utf-8", html.encode() + b" filler" * 300)}, values)


def test_noisy_values_and_html_do_not_differ_from_themselves():
    for seed in range(200):
        rng = random.Random(seed)
        samples = [record(rng, seed + 7 * run) for run in range(2 * (4 + seed % 5))]
        assert differing(samples[::2], samples[1::2]) == set(), seed


@pytest.mark.parametrize("change", [{"title": "Secret"}, {"id": "0.5"}, {"rows": [{"currency": "?", "amount": 1}]}])
def test_a_constant_part_of_a_varying_value_is_held_and_never_quoted(change):
    rng = random.Random(1)
    baseline = [record(rng, run) for run in range(8)]
    candidate = [record(rng, run, **(change if run < 2 else {})) for run in range(8)]
    assert differing(baseline, candidate) == {"value"}
    assert "Secret" not in str(compare_samples(baseline, candidate).differences)


@pytest.mark.parametrize(
    ("before", "after", "aspects"),
    [(1, 1.0, set()), (0.3, 0.1 + 0.2, set()), (1, 2, {"value"}), (1, True, {"type", "value"}), ([1], [], {"value"})],
)
def test_constant_values(before, after, aspects):
    assert differing([OutputSample({}, {"v": before})] * 4, [OutputSample({}, {"v": after})] * 4) == aspects


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=5,
)


@given(st.lists(JSON, min_size=2, max_size=6))
def test_values_that_the_baseline_gave_never_differ(values):
    samples = [OutputSample({}, {"v": value}) for value in values]
    assert differing(samples, samples[::-1]) == set()
