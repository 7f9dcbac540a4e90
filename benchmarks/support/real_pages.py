"""Two pages that are built on real libraries. The libraries may be cached, and the documents may not.

`/invoice` has Bootstrap, a web font and 30 rows. `/dashboard` also has React and two ECharts charts, which makes 1.4 MB
of static files.
"""

import mimetypes
from pathlib import Path

from benchmarks.support import installation
from tests.support.servers.sites import Reply, Site
from tests.support.system import CHECKOUT

_FOLDER = CHECKOUT / "build/benchmark-pages"
_LIBRARIES = (
    "bootstrap/dist/css/bootstrap.min.css",
    "@fontsource/inter/files/inter-latin-400-normal.woff2",
    "react/umd/react.production.min.js",
    "react-dom/umd/react-dom.production.min.js",
    "echarts/dist/echarts.min.js",
)
_HEAD = """<!doctype html><meta charset="utf-8"><link rel="stylesheet" href="/lib/bootstrap.min.css">
<style>
  @font-face { font-family: Inter; src: url(/lib/inter-latin-400-normal.woff2) }
  body { font-family: Inter }
</style>"""
_CHARGES = "".join(
    f'<tr><td>{n}</td><td>Freight for crate {n}</td><td class="text-end">{n * 41.25:.2f}</td></tr>'
    for n in range(1, 31)
)
_INVOICE = f"""<main class="container"><h1>Invoice 2207</h1><p>Example Shipping, 4 Harbour Road</p>
<table class="table table-striped">
  <thead><tr><th>No.</th><th>Charge</th><th class="text-end">Amount</th></tr></thead><tbody>{_CHARGES}</tbody>
</table></main>"""
_DASHBOARD = """<main class="container"></main>
<script src="/lib/react.production.min.js"></script>
<script src="/lib/react-dom.production.min.js"></script>
<script src="/lib/echarts.min.js"></script>
<script>
  const {createElement: tag, Fragment} = React;
  const tonnes = Array.from({length: 60}, (_, day) => 60 + Math.round(35 * Math.cos(day / 4)));

  function Chart({type}) {
    const box = React.useRef();
    React.useLayoutEffect(() => {
      const series = [{type, data: tonnes}];
      echarts.init(box.current).setOption({series, xAxis: {type: "category"}, yAxis: {}, animation: false});
    }, []);
    return tag("div", {ref: box, className: "col-6", style: {height: 300}});
  }

  const Day = ({day}) => tag("tr", {}, tag("td", {}, `Day ${day + 1}`), tag("td", {}, tonnes[day]));
  const days = Array.from({length: 20}, (_, day) => tag(Day, {day, key: day}));
  const dashboard = tag(Fragment, {},
    tag("h1", {}, "Cargo by day"),
    tag("div", {className: "row"}, tag(Chart, {type: "line"}), tag(Chart, {type: "bar"})),
    tag("table", {className: "table"}, tag("tbody", {}, days)));
  ReactDOM.flushSync(() => ReactDOM.createRoot(document.querySelector("main")).render(dashboard));
</script>"""


def add_to(site: Site) -> None:
    installation.install_from_npm(Path(__file__).with_name("package.json"), _FOLDER)
    for file in (_FOLDER / "node_modules" / name for name in _LIBRARIES):
        content_type = mimetypes.guess_type(file)[0] or "font/woff2"
        headers = {"Cache-Control": "public, max-age=31536000, immutable"}
        site.add(f"/lib/{file.name}", Reply(file.read_bytes(), content_type=content_type, headers=headers))
    for path, body in ("/invoice", _INVOICE), ("/dashboard", _DASHBOARD):
        site.add(path, Reply(_HEAD + body, headers={"Cache-Control": "no-store"}))
