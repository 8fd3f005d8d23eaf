const body = document.querySelector("#points tbody");
const headings = [...document.querySelectorAll("#points th")];
const collator = new Intl.Collator("en", { numeric: true });

function sortBy(column) {
  const heading = headings[column];
  const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  headings.forEach((other) => other.removeAttribute("aria-sort"));
  heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const rows = [...body.rows].sort((first, second) => {
    const [one, other] = [first.cells[column], second.cells[column]];
    // What was not measured goes last in both directions.
    if (!one.textContent || !other.textContent) return !one.textContent - !other.textContent;
    if ("value" in one.dataset) return sign * (one.dataset.value - other.dataset.value);
    return sign * collator.compare(one.textContent, other.textContent);
  });
  body.replaceChildren(...rows);
}

headings.forEach((heading, column) => heading.addEventListener("click", () => sortBy(column)));

document.querySelector("#filter").addEventListener("input", (event) => {
  const words = event.target.value.toLowerCase().split(/\s+/);
  for (const row of body.rows) {
    const text = [...row.cells].map((cell) => cell.textContent.toLowerCase()).join(" ");
    row.hidden = !words.every((word) => text.includes(word));
  }
});
