"""Small pages that are finished some time after their load event."""

from tests.apps.browser.support import output


def after(site, seconds, reply):
    """Return a handler that responds late."""
    return lambda _: site.closing.wait(seconds) or reply


def app(script, text="Waiting"):
    """Return a page whose script can call `show` with its final text, and `get` for the text at a URL."""
    return f"""<!doctype html><body style=margin:0><div id=a style='height:200px;background:red'>{text}</div><script>
    const show = text => {{ a.textContent = text; a.style.background = "green" }};
    const get = (...args) => fetch(...args).then(response => response.text());
    const sleep = ms => new Promise(done => setTimeout(done, ms));
    {script}</script>"""


def shown(outcome):
    """Return the text that an `app` shows in a content capture."""
    return output(outcome).decode().partition('id="a"')[2].partition(">")[2].partition("</div>")[0]
