// Shows a point's value on hover or focus. A plot is one tab stop, and the arrow keys select its points.

const MAX_HOVER_DISTANCE = 20; // in typographic points, as are all coordinates of a plot
const COINCIDENT_DISTANCE = 1;
const MAX_COINCIDENT_POINTS = 6;
const tooltip = document.getElementById("tooltip");
const highlight = document.createElementNS("http://www.w3.org/2000/svg", "circle");
highlight.setAttribute("r", 5);

function showTooltip(plot, point, text) {
  highlight.setAttribute("cx", point.x);
  highlight.setAttribute("cy", point.y);
  plot.append(highlight);
  tooltip.textContent = text;
  const { x, y } = new DOMPoint(point.x, point.y).matrixTransform(plot.getScreenCTM());
  const left = Math.min(x - tooltip.offsetWidth / 2, document.documentElement.clientWidth - tooltip.offsetWidth - 8);
  const fitsBelow = y + 14 + tooltip.offsetHeight < innerHeight;
  tooltip.style.left = `${scrollX + Math.max(left, 8)}px`;
  tooltip.style.top = `${scrollY + (fitsBelow ? y + 14 : y - 14 - tooltip.offsetHeight)}px`;
}

function hideTooltip() {
  highlight.remove();
  tooltip.textContent = "";
}

function showNearestPoints(plot, points, event) {
  const pointer = new DOMPoint(event.clientX, event.clientY).matrixTransform(plot.getScreenCTM().inverse());
  const getDistance = (from, to) => Math.hypot(from.x - to.x, from.y - to.y);
  const nearest = points.reduce((best, point) => (getDistance(point, pointer) < getDistance(best, pointer) ? point : best));
  if (getDistance(nearest, pointer) > MAX_HOVER_DISTANCE) return hideTooltip();
  const texts = points.filter((point) => getDistance(point, nearest) < COINCIDENT_DISTANCE).map((point) => point.text);
  const omittedCount = texts.splice(MAX_COINCIDENT_POINTS).length;
  if (omittedCount) texts.push(`and ${omittedCount} more; use the arrow keys`);
  showTooltip(plot, nearest, texts.join("\n\n"));
}

// Returns the index of the first point of the previous (-1) or next (1) arm. An arm's name is its text's first line.
function findAdjacentArm(points, index, direction) {
  const arms = points.map((point) => point.text.split("\n")[0]);
  const uniqueArms = [...new Set(arms)];
  return arms.indexOf(uniqueArms.at((uniqueArms.indexOf(arms[index]) + direction) % uniqueArms.length));
}

function attachTooltips(plot, points) {
  let selectedIndex = 0;
  function selectPoint(index) {
    selectedIndex = (index + points.length) % points.length;
    const point = points[selectedIndex];
    showTooltip(plot, point, point.text);
    highlight.scrollIntoView({ block: "nearest", inline: "nearest" });
    showTooltip(plot, point, point.text); // scrolling a wide plot moves the point
  }
  const keyActions = {
    ArrowRight: () => selectPoint(selectedIndex + 1),
    ArrowLeft: () => selectPoint(selectedIndex - 1),
    ArrowDown: () => selectPoint(findAdjacentArm(points, selectedIndex, 1)),
    ArrowUp: () => selectPoint(findAdjacentArm(points, selectedIndex, -1)),
    Home: () => selectPoint(0),
    End: () => selectPoint(-1),
    Escape: hideTooltip,
  };
  plot.setAttribute("tabindex", 0);
  plot.setAttribute("role", "application"); // so that screen readers pass the arrow keys on
  plot.setAttribute("aria-describedby", "plot-help");
  plot.addEventListener("focus", () => plot.matches(":focus-visible") && selectPoint(selectedIndex));
  plot.addEventListener("blur", () => plot.contains(highlight) && hideTooltip());
  plot.addEventListener("pointerleave", (event) => event.pointerType === "mouse" && hideTooltip());
  for (const type of ["pointermove", "click"]) {
    plot.addEventListener(type, (event) => showNearestPoints(plot, points, event));
  }
  plot.addEventListener("keydown", (event) => {
    if (!(event.key in keyActions) || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    keyActions[event.key]();
  });
}

document.querySelectorAll("figure").forEach(async (figure) => {
  const pointsByPlot = (await loadJson(`tooltips/${figure.dataset.name}`)) ?? [];
  const plots = figure.querySelectorAll(".panels svg");
  pointsByPlot.forEach((points, index) => points.length && attachTooltips(plots[index], points));
});
