// Tooltips for the charts. The page is complete without this script. Tooltips are built from text
// nodes, so a name is never parsed as HTML.
"use strict";

const readout = document.body.appendChild(document.createElement("div"));
readout.className = "readout";
readout.hidden = true;

function element(tag, text, className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

function figure(value) {
  const isTiny = value !== 0 && Math.abs(value) < 1e-4;
  return isTiny ? value.toExponential(3) : value.toLocaleString("en", { maximumSignificantDigits: 6 });
}

// Shows a tooltip that follows the pointer over `plot`. `describe` takes the pointer's x and y in
// the plot, from 0 to 1, and returns the tooltip's rows.
function follow(plot, describe, leave = () => {}) {
  const show = (event) => {
    const frame = plot.parentNode.getBoundingClientRect(), style = getComputedStyle(plot.parentNode);
    const share = (offset, size) => Math.min(Math.max(offset / size.baseVal.value, 0), 0.99999);
    readout.replaceChildren(...describe(
      share(event.clientX - frame.left - parseFloat(style.paddingLeft), plot.width),
      share(event.clientY - frame.top - parseFloat(style.paddingTop), plot.height)));
    readout.hidden = !readout.firstChild;
    readout.style.left = "0";
    const { width, height } = readout.getBoundingClientRect();
    const beside = (at, size, limit) => `${Math.max(4, at + 16 + size < limit ? at + 16 : at - 16 - size)}px`;
    readout.style.left = beside(event.clientX, width, document.documentElement.clientWidth);
    readout.style.top = beside(event.clientY, height, innerHeight);
  };
  plot.addEventListener("pointermove", show);
  plot.addEventListener("pointerdown", show);
  plot.addEventListener("pointerleave", () => {
    readout.hidden = true;
    leave();
  });
}

function readPoint(text) {
  const numbers = text.split(" ").map(Number);
  const [first, last, mean, min, max] = numbers.length > 2 ? numbers : [numbers[0], ...numbers];
  return { first, last, mean, min, max, x: (first + last) / 2 };
}

function nearest(points, x) {
  return points.reduce((a, b) => (Math.abs(b.x - x) < Math.abs(a.x - x) ? b : a));
}

function followLines(plot) {
  const [left, right] = plot.dataset.x.split(" ").map(Number);
  const xName = plot.querySelector(".name").textContent;
  const groups = [...plot.querySelectorAll("[data-values]")].filter((group) => group.dataset.values);
  const cursor = document.createElementNS(plot.namespaceURI, "line");
  cursor.setAttribute("class", "cursor");
  cursor.setAttribute("y2", "100%");
  const where = (p) => (p.first < p.last ? `${xName}s ${figure(p.first)}–${figure(p.last)}` : `${xName} ${figure(p.first)}`);
  if (!groups.length) return;
  follow(plot, (across) => {
    const x = left + across * (right - left);
    const points = groups.map((group) => nearest(group.dataset.values.split(",").map(readPoint), x));
    const best = nearest(points, x);
    for (const end of ["x1", "x2"]) cursor.setAttribute(end, `${(100 * (best.x - left)) / (right - left)}%`);
    plot.append(cursor);
    return [element("b", where(best)), ...points.map((point, i) => {
      const row = element("div", ""), remarks = [];
      if (point.min < point.max) remarks.push(`${figure(point.min)} to ${figure(point.max)}`);
      if (where(point) !== where(best)) remarks.push(`at ${where(point)}`);
      row.append(element("span", "● ", groups[i].classList[0]), `${groups[i].dataset.name} `,
        element("b", figure(point.mean)), element("small", ` ${remarks.join(", ")}`));
      return row;
    })];
  }, () => cursor.remove());
}

function followCells(plot) {
  const layers = plot.dataset.layers.split(","), percents = plot.dataset.percents.split(",");
  const experts = percents.length / layers.length;
  follow(plot, (across, down) => {
    const row = Math.floor(down * layers.length), expert = Math.floor(across * experts);
    return [element("b", `layer ${layers[row]}, expert ${expert}`),
      element("div", `${(percents[row * experts + expert] / 100).toFixed(2)} × the mean load`)];
  });
}

// Pointing at a name in a legend dims the other lines.
function isolateOnHover(item) {
  const dim = (on) => {
    for (const part of item.closest("figure").querySelectorAll("[data-line]"))
      part.classList.toggle("dimmed", on && part.dataset.line !== item.dataset.line);
  };
  item.addEventListener("pointerenter", () => dim(true));
  item.addEventListener("pointerleave", () => dim(false));
}

document.querySelectorAll(".chart .plot").forEach(followLines);
document.querySelectorAll(".heat .plot").forEach(followCells);
document.querySelectorAll("li[data-line]").forEach(isolateOnHover);
addEventListener("beforeprint", () => document.querySelectorAll("details").forEach((d) => (d.open = true)));
