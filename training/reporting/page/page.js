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

// What the reader has chosen, which outlasts a redrawing. A trace's `meta` is its run's number.
const hiddenRuns = new Set();
const choices = new WeakMap(); // For each plot: the `type` of its y axis, and its zoom.

function choiceFor(plot) {
  if (!choices.has(plot)) choices.set(plot, {});
  return choices.get(plot);
}

function drawPlot(plot) {
  const { data, layout } = JSON.parse(plot.previousElementSibling.textContent);
  const { type, xaxis, yaxis, points } = choiceFor(plot);
  const names = [...document.querySelectorAll("button[data-run]")].map((e) => e.textContent);
  data.forEach((trace, index) => {
    if (hiddenRuns.has(names[trace.meta])) trace.visible = false;
    Object.assign(trace, points?.[index]);
  });
  if (type) layout.yaxis.type = type;
  if (xaxis) layout.xaxis = { ...layout.xaxis, range: [...xaxis], autorange: false };
  if (yaxis) layout.yaxis = { ...layout.yaxis, range: [...yaxis], autorange: false };
  return Plotly.react(plot, data, { ...layout, template }, config);
}

function noteZoom(plot, change) {
  for (const name of ["xaxis", "yaxis"]) {
    if (Object.keys(change).some((key) => key.startsWith(`${name}.`))) {
      const { autorange, range } = plot.layout[name];
      choiceFor(plot)[name] = autorange ? undefined : [...range];
    }
  }
  plot.dispatchEvent(new Event("zoomed", { bubbles: true }));
}

function makeToggle(button, isPressed, act) {
  button.setAttribute("aria-pressed", isPressed);
  button.addEventListener("click", () => {
    button.setAttribute("aria-pressed", (isPressed = !isPressed));
    act(isPressed);
  });
}

async function drawPage() {
  const plots = [...document.querySelectorAll(".plot")];
  for (const button of document.querySelectorAll("button.scale")) {
    const plot = button.parentElement.querySelector(".plot");
    const choice = choiceFor(plot);
    const isLog = choice.type ? choice.type === "log" : button.ariaPressed === "true";
    makeToggle(button, isLog, (log) => {
      Object.assign(choice, { type: log ? "log" : "linear", yaxis: undefined });
      drawPlot(plot);
    });
  }
  for (const button of document.querySelectorAll("button[data-run]")) {
    makeToggle(button, !hiddenRuns.has(button.textContent), (visible) => {
      hiddenRuns[visible ? "delete" : "add"](button.textContent);
      plots.forEach(drawPlot);
    });
  }
  await Promise.all(plots.map(async (plot) => {
    const isNew = !plot.layout;
    await drawPlot(plot);
    if (isNew) plot.on("plotly_relayout", (change) => noteZoom(plot, change));
  }));
  document.body.dataset.drawn = plots.length;
}

drawPage();
