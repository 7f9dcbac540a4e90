"""The data that the pages show. It is the same on every run."""

import calendar
from typing import Any

_CARGOES = ("Coffee", "Grain", "Steel", "Timber", "Cotton")

PORTS: list[dict[str, Any]] = [
    {"name": "Antwerp", "lat": 51.2, "lon": 4.4, "tonnes": 8200},
    {"name": "Busan", "lat": 35.1, "lon": 129.0, "tonnes": 9400},
    {"name": "Callao", "lat": -12.1, "lon": -77.1, "tonnes": 3100},
    {"name": "Durban", "lat": -29.9, "lon": 31.0, "tonnes": 5600},
    {"name": "Esbjerg", "lat": 55.5, "lon": 8.4, "tonnes": 1900},
    {"name": "Fremantle", "lat": -32.1, "lon": 115.7, "tonnes": 4300},
    {"name": "Genoa", "lat": 44.4, "lon": 8.9, "tonnes": 6800},
]
PORTS_GEOJSON = {
    "type": "FeatureCollection",
    "features": [
        {"type": "Feature", "properties": {}, "geometry": {"type": "Point", "coordinates": [port["lon"], port["lat"]]}}
        for port in PORTS
    ],
}
VOYAGES: list[dict[str, Any]] = [
    {
        "id": f"V-{100 + n}",
        "port": PORTS[n % len(PORTS)]["name"],
        "cargo": _CARGOES[n % len(_CARGOES)],
        "tonnes": 500 + n * 7919 % 4001,
        "days": 5 + n * 11 % 31,
    }
    for n in range(40)
]
MONTHS = [
    {"month": calendar.month_abbr[n], "imports": 300 + n * 137 % 410, "exports": 200 + n * 211 % 370}
    for n in range(1, 13)
]
TOTALS = [
    {"label": "Voyages", "value": len(VOYAGES)},
    {"label": "Tonnes", "value": sum(voyage["tonnes"] for voyage in VOYAGES)},
    {"label": "Days at sea", "value": sum(voyage["days"] for voyage in VOYAGES)},
]
SAILINGS = [{"title": port["name"], "start": f"2024-03-{2 + 4 * n:02}"} for n, port in enumerate(PORTS)]
