// Figures are images. A button lies over each marker, and tells what the table holds for it.

const tip = document.querySelector("#tip");
const enlarged = document.querySelector("#enlarged");
const ARROWS = { ArrowRight: 1, ArrowDown: 1, ArrowLeft: -1, ArrowUp: -1 };
const SAME_SPOT_PIXELS = 3;
const MOST_IN_A_TIP = 4;
const PNG_PIXELS_AN_INCH = 200;

function markerText(row, columns) {
  const cells = tableRows[row].cells;
  const values = columns.map((column) => `${headings[column].textContent}: ${cells[column].textContent}`);
  return [cells[0].textContent, ...values.filter((_, at) => cells[columns[at]].textContent)].join("\n");
}

// Markers that hide one another share a tip.
function showTip(marker) {
  const here = marker.getBoundingClientRect();
  const near = (other) =>
    Math.hypot(other.offsetLeft - marker.offsetLeft, other.offsetTop - marker.offsetTop) <= SAME_SPOT_PIXELS;
  const markers = [marker, ...[...marker.parentElement.querySelectorAll(".marker")].filter(near)];
  const texts = [...new Set(markers.map((each) => each.ariaLabel))];
  const more = texts.length > MOST_IN_A_TIP ? [`and ${texts.length - MOST_IN_A_TIP} more`] : [];
  tip.textContent = [...texts.slice(0, MOST_IN_A_TIP), ...more].join("\n\n");
  Object.assign(tip.style, { left: 0, top: 0 });
  tip.togglePopover(true);
  const left = Math.min(here.right, document.documentElement.clientWidth - tip.offsetWidth - 4);
  const top = here.bottom + tip.offsetHeight < innerHeight ? here.bottom : here.top - tip.offsetHeight;
  Object.assign(tip.style, { left: `${Math.max(left, 0)}px`, top: `${Math.max(top, 0)}px` });
}

function hideTip() {
  tip.togglePopover(false);
}

function addMarkers(stage) {
  const markers = JSON.parse(stage.dataset.markers).map(([left, top, row, columns], place) => {
    // A figure is one stop for Tab, and the arrow keys move within it.
    const properties = { type: "button", className: "marker", tabIndex: place ? -1 : 0 };
    const marker = Object.assign(document.createElement("button"), properties, { ariaLabel: markerText(row, columns) });
    Object.assign(marker.style, { left: `${left}%`, top: `${top}%` });
    return marker;
  });
  stage.append(...markers);
  for (const type of ["pointerover", "focusin"]) {
    stage.addEventListener(type, ({ target }) => (target.matches(".marker") ? showTip(target) : hideTip()));
  }
  for (const type of ["mouseleave", "focusout"]) stage.addEventListener(type, hideTip);
  stage.addEventListener("keydown", (event) => {
    if (event.key === "Escape") hideTip();
    if (!(event.key in ARROWS)) return;
    event.preventDefault();
    const next = markers.at((markers.indexOf(event.target) + ARROWS[event.key]) % markers.length);
    [event.target.tabIndex, next.tabIndex] = [-1, 0];
    next.focus();
  });
}

function asPng(image, inches) {
  const canvas = document.createElement("canvas");
  canvas.width = inches * PNG_PIXELS_AN_INCH;
  canvas.height = (canvas.width * image.naturalHeight) / image.naturalWidth;
  canvas.getContext("2d").drawImage(image, 0, 0, canvas.width, canvas.height);
  return canvas.toDataURL("image/png");
}

function enlarge(figure, button) {
  const place = document.createElement("div");
  place.style.height = `${figure.offsetHeight}px`;
  figure.replaceWith(place);
  enlarged.append(figure);
  button.textContent = "Close";
  enlarged.onclose = () => {
    place.replaceWith(figure);
    button.textContent = "Enlarge";
    button.focus();
  };
  enlarged.showModal();
}

for (const figure of document.querySelectorAll("figure")) {
  const stages = figure.querySelectorAll(".stage");
  stages.forEach(addMarkers);
  const toggle = figure.querySelector(".enlarge");
  toggle.addEventListener("click", () => (enlarged.open ? enlarged.close() : enlarge(figure, toggle)));
  for (const button of figure.querySelectorAll(".download")) {
    button.addEventListener("click", () => {
      const image = stages[0].querySelector("img");
      const address = button.value === "svg" ? image.src : asPng(image, stages[0].style.getPropertyValue("--inches"));
      download(`${figure.dataset.name}.${button.value}`, address);
    });
  }
}

// A tip stays with the marker that has the focus while the page moves.
addEventListener("scroll", () => (document.activeElement.matches(".marker") ? showTip(document.activeElement) : hideTip()), true);
