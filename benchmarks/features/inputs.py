"""Generate the pages and files of the `features` benchmark from a seed, so that a new seed gives new inputs."""

import io
import random
from collections.abc import Callable

from PIL import Image

from tests.support.servers.sites import Reply, Site

_STYLE = """<!doctype html><meta charset="utf-8"><title>Field notes</title><style>
  body { font: 15px/1.5 serif; margin: 24px }
  section { height: 960px; break-before: page }
  section:first-of-type { break-before: auto }
  td { border-bottom: 1px solid #999; padding: 2px 12px }
  .note { background: #f4ecd8; border-radius: 6px; padding: 8px }
</style>"""
_FORM = """<p><input id="name"> <select id="kind"><option>fern<option>moss<option>reed</select>
<button id="add" onclick="count.textContent++">Add</button> <output id="count">0</output>
<input id="file" type="file" multiple onchange="count.textContent = [...files].reduce((sum, f) => sum + f.size, 0)">"""
_STORAGE = """<script>
  for (let n = localStorage.length; n < %d; n++) localStorage[`draft-${n}`] = crypto.randomUUID().repeat(8);
  localStorage["draft-0"] = Date.now();
  document.cookie = `visit=${Date.now()}; max-age=86400`;
</script>"""


class Inputs:
    """The methods that return a URL also add its page to a site."""

    def __init__(self, site: Site, https_site: Site, seed: int) -> None:
        self._site, self._https_site, self._random = site, https_site, random.Random(seed)
        self._vocabulary = [self._make_word() for _ in range(3000)]

    def html(self, sections: int, extra: str = "") -> str:
        """Return an article. Each section is 1,000 px high on the screen, and one page of a PDF."""
        return _STYLE + extra + "".join(self._make_section() for _ in range(sections))

    def article(self, sections: int, extra: str = "") -> str:
        return self._add(self._site, self.html(sections, extra))

    def https_article(self, sections: int) -> str:
        return self._add(self._https_site, self.html(sections))

    def protected_article(self, sections: int) -> str:
        html, challenge = self.html(sections), Reply("", 401, headers={"WWW-Authenticate": 'Basic realm="notes"'})
        return self._add(self._site, lambda visit: html if "Authorization" in visit.headers else challenge)

    def gallery(self, images: int) -> str:
        urls = [self._add(self._site, Reply(self.image(), content_type="image/png")) for _ in range(images)]
        return self.article(1, "".join(f'<img src="{url}">' for url in urls))

    def form(self, extra: str = "") -> str:
        return self.article(1, _FORM + extra)

    def page_with_storage(self, entries: int) -> str:
        return self.article(1, _STORAGE % entries)

    def page_with_download(self, megabytes: int) -> str:
        headers = {"Content-Disposition": "attachment; filename=samples.bin"}
        file = Reply(self.data(megabytes), content_type="application/octet-stream", headers=headers)
        return self.article(1, f'<a id="samples" href="{self._add(self._site, file)}">Samples</a>')

    def data(self, megabytes: int) -> bytes:
        return self._random.randbytes(megabytes * 1_000_000)

    def image(self) -> bytes:
        file = io.BytesIO()
        Image.frombytes("RGB", (96, 96), self._random.randbytes(3 * 96 * 96)).save(file, "PNG")
        return file.getvalue()

    def words(self, count: int) -> str:
        return " ".join(self._random.choices(self._vocabulary, k=count))

    def _make_word(self) -> str:
        pick = self._random.choice
        return "".join(pick("bdfgklmnprstv") + pick("aeiou") for _ in range(self._random.randint(1, 4)))

    def _make_section(self) -> str:
        words, number = self.words, self._random.randrange
        text = "".join(f"<p>{words(25)} <em>{words(2)}</em> <a href='#top'>{words(2)}</a> {words(20)}" for _ in "abc")
        items = "".join(f"<li>{words(6)}" for _ in range(4))
        rows = "".join(f"<tr><td>{words(2)}<td>{number(9999)}<td>{words(3)}<td>{number(99)}%" for _ in range(12))
        note = f'<p class="note">{words(15)}</p>'
        return f"<section><h2>{words(3)}</h2>{text}<ul>{items}</ul><table>{rows}</table>{note}</section>"

    def _add(self, site: Site, page: str | Reply | Callable[..., str | Reply]) -> str:
        return site.add(f"/{len(site.pages)}", page)
