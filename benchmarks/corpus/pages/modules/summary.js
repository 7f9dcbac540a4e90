const h = React.createElement;

export default function Summary() {
  const [totals, setTotals] = React.useState([]);
  React.useEffect(() => {
    fetch("/api/totals").then(response => response.json()).then(setTotals);
  }, []);
  return h("div", {className: "cards"},
    totals.map(({label, value}) => h("div", {className: "card", key: label}, label, h("b", null, value))));
}
