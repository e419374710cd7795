// Keeps the page of `fitrig watch` current, and fetches every step of a stretch that is zoomed in on.
"use strict";

const MILLISECONDS_BETWEEN_LOOKS = 2000;
let version = "";
let isDragging = false;
document.addEventListener("pointerdown", () => (isDragging = true), true);
for (const name of ["pointerup", "pointercancel"]) {
  document.addEventListener(name, () => (isDragging = false), true);
}

async function fetchSteps(plot) {
  const choice = choiceFor(plot);
  const range = choice.xaxis;
  const { data } = JSON.parse(plot.previousElementSibling.textContent);
  const points = await Promise.all(data.map(async ({ key, meta }) => {
    if (!range || key === undefined) return undefined;
    const asked = new URLSearchParams({ run: meta, key, from: range[0], to: range[1] });
    const answer = await fetch(`steps?${asked}`);
    return answer.ok ? answer.json() : undefined;
  }));
  if (choice.xaxis === range) choice.points = points; // Else the reader has zoomed again.
}

document.addEventListener("zoomed", async ({ target }) => {
  await fetchSteps(target);
  drawPlot(target);
});

function plotsByTitle(main) {
  const title = (plot) =>
    [plot.closest("section")?.querySelector("h2"), plot.closest(".card").querySelector("h3")]
      .map((heading) => heading?.textContent).join("\n");
  return new Map([...main.querySelectorAll(".plot")].map((plot) => [title(plot), plot]));
}

// The plots' own elements move into the new page, and so keep what the reader has chosen.
async function show(html) {
  const old = document.querySelector("main");
  const main = new DOMParser().parseFromString(html, "text/html").querySelector("main");
  const drawn = plotsByTitle(old);
  const scrolled = [...old.querySelectorAll(".scroll")].map((e) => [e.scrollLeft, e.scrollTop]);
  const { scrollX, scrollY } = window;
  old.after(main);
  for (const [title, plot] of plotsByTitle(main)) {
    if (drawn.has(title)) plot.replaceWith(drawn.get(title));
    drawn.delete(title);
  }
  drawn.forEach((plot) => Plotly.purge(plot));
  old.remove();
  main.querySelectorAll(".scroll").forEach((each, at) => each.scrollTo(...(scrolled[at] ?? [0, 0])));
  window.scrollTo(scrollX, scrollY);
  await Promise.all([...main.querySelectorAll(".plot")].map(fetchSteps));
  await drawPage();
}

const trouble = Object.assign(document.createElement("p"), { className: "notice grave trouble" });

async function look() {
  try {
    const answer = await fetch(`main?${new URLSearchParams({ version })}`);
    const text = await answer.text();
    if (!answer.ok) throw new Error(text);
    trouble.remove();
    if (text && !isDragging && getSelection().isCollapsed) {
      version = answer.headers.get("X-Version");
      await show(text);
    }
  } catch (error) {
    const why = error instanceof TypeError ? "fitrig watch does not answer." : error.message;
    trouble.textContent = `This page is not current: ${why}`;
    document.body.append(trouble);
  }
  setTimeout(look, MILLISECONDS_BETWEEN_LOOKS);
}

setTimeout(look, MILLISECONDS_BETWEEN_LOOKS);
