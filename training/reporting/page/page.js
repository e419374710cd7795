// Draws each chart from the JSON beside it, and works the buttons.
"use strict";

const axis = {
  automargin: true,
  minorloglabels: "complete",
  gridcolor: "#edf0f4",
  zeroline: false,
  title: { standoff: 4, font: { size: 11.5 } },
};
const template = {
  layout: {
    font: { family: getComputedStyle(document.body).fontFamily, size: 11.5, color: "#5b6676" },
    margin: { l: 44, r: 12, t: 26, b: 24 },
    xaxis: { ...axis, showgrid: false, showline: true, linecolor: "#cfd6df", exponentformat: "SI",
             ticks: "outside", ticklen: 4, tickcolor: "#cfd6df" },
    yaxis: { ...axis, tickformat: ",~g", hoverformat: ",~g", nticks: 5, ticklabelstandoff: 4 },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", bgcolor: "transparent",
              itemclick: false, itemdoubleclick: false },
    showlegend: true,
    hovermode: "closest",
    hoverlabel: { bgcolor: "white", font: { color: "#1c2430" }, align: "left" },
    modebar: { bgcolor: "white" },
  },
};
// The buttons are listed because Plotly's own choice includes one that uploads the chart.
const config = {
  responsive: true,
  displaylogo: false,
  showTips: false,
  modeBarButtons: [["zoom2d", "pan2d", "resetScale2d", "toImage"]],
};

function onToggle(button, act) {
  button.addEventListener("click", () => {
    const pressed = button.getAttribute("aria-pressed") !== "true";
    button.setAttribute("aria-pressed", pressed);
    act(pressed);
  });
}

const plots = [...document.querySelectorAll(".plot")];
const drawings = plots.map(async (plot) => {
  const { data, layout } = JSON.parse(plot.previousElementSibling.textContent);
  await Plotly.newPlot(plot, data, { ...layout, template }, config);
});
Promise.all(drawings).then(() => (document.body.dataset.drawn = plots.length));

for (const button of document.querySelectorAll("button.scale")) {
  const plot = button.parentElement.querySelector(".plot");
  onToggle(button, (log) =>
    Plotly.relayout(plot, { "yaxis.type": log ? "log" : "linear", "yaxis.autorange": true }));
}

// A trace's `meta` is the number of its run.
for (const button of document.querySelectorAll("button[data-run]")) {
  const run = Number(button.dataset.run);
  onToggle(button, (visible) => {
    for (const plot of plots) {
      const traces = plot.data.flatMap((trace, index) => (trace.meta === run ? [index] : []));
      if (traces.length) Plotly.restyle(plot, { visible }, traces);
    }
  });
}
