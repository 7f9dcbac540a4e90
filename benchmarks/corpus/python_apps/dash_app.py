"""A Dash app whose callbacks fill two charts and a table. Its argument is the port."""

import sys
import time
from typing import Any

import plotly.express as px
from dash import Dash, Input, Output, dash_table, dcc, html
from plotly.graph_objects import Figure

from benchmarks.corpus import datasets

app = Dash(__name__)
app.layout = html.Div(
    [
        html.H1("Trade dashboard"),
        dcc.Dropdown(["imports", "exports"], "imports", id="direction"),
        dcc.Graph(id="months"),
        dcc.Graph(id="ports"),
        dash_table.DataTable(id="voyages", page_size=12),
    ]
)


@app.callback(Output("months", "figure"), Output("ports", "figure"), Input("direction", "value"))
def draw_charts(direction: str) -> tuple[Figure, Figure]:
    time.sleep(0.3)
    return px.line(datasets.MONTHS, x="month", y=direction), px.bar(datasets.PORTS, x="name", y="tonnes")


@app.callback(Output("voyages", "data"), Input("direction", "value"))
def list_voyages(direction: str) -> list[dict[str, Any]]:
    time.sleep(0.5)
    return datasets.VOYAGES[direction == "exports" :: 2]


if __name__ == "__main__":
    app.run(host="127.0.0.1", port=int(sys.argv[1]), debug=False)
