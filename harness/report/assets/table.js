// The table of points: sorting, filtering and export. Its state lives in the page's address.

const data = JSON.parse(document.querySelector("#data").textContent);
const tableBody = document.querySelector("#points tbody");
const tableRows = [...tableBody.rows];
const headings = [...document.querySelectorAll("#points thead th")];
const filterBox = document.querySelector("#filter");
const menus = [...document.querySelectorAll("#points select")];
const collator = new Intl.Collator("en", { numeric: true });

let sort = ""; // a column's name, after a minus if the largest comes first
let shownRows = [];

function sortedRows() {
  const column = sort.replace(/^-/, "");
  const sign = sort.startsWith("-") ? -1 : 1;
  const order = tableRows.map((_, row) => row);
  for (const heading of headings) {
    heading.ariaSort = heading.dataset.column !== column ? null : sign > 0 ? "ascending" : "descending";
  }
  if (!Object.hasOwn(data.values, column)) return order;
  return order.sort((first, second) => {
    const [one, other] = [data.values[column][first], data.values[column][second]];
    // What was not measured goes last in both directions.
    if (one === null || other === null) return (one === null) - (other === null);
    return sign * (typeof one === "number" ? one - other : collator.compare(one, other));
  });
}

function menuTerm(menu) {
  return termsOf(filterBox.value).find((term) => term.startsWith(`${menu.dataset.column}=`));
}

function updateTable() {
  let [passes, problem] = [() => false, ""];
  try {
    passes = compileFilter(filterBox.value, data);
  } catch (error) {
    if (!(error instanceof FilterError)) throw error;
    problem = error.message;
  }
  const order = sortedRows();
  shownRows = order.filter(passes);
  const shown = new Set(shownRows);
  tableRows.forEach((element, row) => (element.hidden = !shown.has(row)));
  tableBody.replaceChildren(...order.map((row) => tableRows[row]));
  document.querySelector("#count").textContent = `${shown.size} of ${tableRows.length} points. ${problem}`.trim();
  for (const menu of menus) {
    const [chosen] = valuesOf(menuTerm(menu)?.slice(menu.dataset.column.length + 1) ?? "");
    menu.value = chosen ?? "";
  }
}

function changeTable() {
  updateTable();
  const address = new URL(location);
  address.search = new URLSearchParams(Object.entries({ filter: filterBox.value, sort }).filter(([, text]) => text));
  history.replaceState(null, "", address);
}

function readAddress() {
  const state = new URLSearchParams(location.search);
  [filterBox.value, sort] = [state.get("filter") ?? "", state.get("sort") ?? ""];
  updateTable();
}

function download(name, address) {
  Object.assign(document.createElement("a"), { download: name, href: address }).click();
}

for (const heading of headings) {
  heading.addEventListener("click", () => {
    sort = sort === heading.dataset.column ? `-${sort}` : heading.dataset.column;
    changeTable();
  });
}

for (const menu of menus) {
  menu.addEventListener("change", () => {
    const others = termsOf(filterBox.value).filter((term) => term !== menuTerm(menu));
    const value = /[\s,<>=]/.test(menu.value) ? `"${menu.value.replaceAll('"', "")}"` : menu.value;
    filterBox.value = [...others, ...(value ? [`${menu.dataset.column}=${value}`] : [])].join(" ");
    changeTable();
  });
}

filterBox.addEventListener("input", changeTable);
addEventListener("popstate", readAddress);

document.querySelector("#export").addEventListener("click", () => {
  const lines = [data.csv.header, ...shownRows.map((row) => data.csv.lines[row]), ""];
  download("points.csv", URL.createObjectURL(new Blob([lines.join("\n")], { type: "text/csv" })));
});

// What takes the keyboard's focus is scrolled clear of the pinned header and column.
if (headings.length) {
  new ResizeObserver(() => {
    const { offsetHeight, offsetWidth } = headings[0];
    tableBody.closest(".long").style.scrollPadding = `${offsetHeight + 4}px 0 0 ${offsetWidth + 4}px`;
  }).observe(headings[0]);
}

readAddress();
