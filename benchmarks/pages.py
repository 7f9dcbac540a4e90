"""Pages for the benchmarks."""

# For when only the number of jobs matters.
NOTE = "<!doctype html><title>Note</title><h1>Cargo by voyage</h1><script>document.title = Date.now()</script>"

# It costs the browser CPU and nothing else: a script builds, sorts and lays out a table.
TABLE = """<!doctype html><title>Cargo</title><link rel="icon" href="data:,">
<style>
  body { font: 14px sans-serif }
  table { border-collapse: collapse; width: 100% }
  td { border: 1px solid #bbb; padding: 3px 8px }
  tr:nth-child(even) { background: #eef }
</style>
<h1>Cargo by voyage</h1><table></table>
<script>
  const ports = ["Antwerp", "Busan", "Callao", "Durban", "Esbjerg", "Fremantle", "Genoa"];
  const voyages = Array.from({length: 600}, (_, n) => ({n, port: ports[n % 7], tonnes: (n * 7919) % 50021}));
  for (const {n, port, tonnes} of voyages.sort((a, b) => b.tonnes - a.tonnes)) {
    const row = document.querySelector("table").insertRow();
    for (const text of [`V-${n}`, port, tonnes, (tonnes / 4100).toFixed(2), (tonnes * 13.7).toFixed(0)])
      row.insertCell().textContent = text;
  }
</script>"""
