const axis = { gridcolor: "#edf0f4", zeroline: false, title: { standoff: 8 } };
const template = {
  layout: {
    font: { family: getComputedStyle(document.querySelector(".leaffold")).fontFamily, size: 11, color: "#52606d" },
    colorway: ["#1f7a6d", "#d9822b", "#3b6fb6", "#a4508b", "#7a8b2b", "#c94f4f", "#5f6b7a", "#2aa5c7"],
    // Fixed, since automatic margins and a legend that wraps can push each other back and forth.
    margin: { l: 66, r: 12, t: 8, b: 42 },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
    bargap: 0.08,
    xaxis: axis,
    yaxis: axis,
  },
};
for (const element of document.querySelectorAll(".chart")) {
  const { data, layout } = JSON.parse(element.dataset.figure);
  Plotly.newPlot(element, data, { ...layout, template }, { displayModeBar: false, responsive: true, typesetMath: false });
}
