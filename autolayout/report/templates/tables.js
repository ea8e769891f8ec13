// Sorting and filtering. The page is complete without them, so their controls appear only once this runs.
for (const panel of document.querySelectorAll(".layers")) {
  const body = panel.querySelector("tbody");
  const rows = [...body.rows];
  const headers = [...panel.querySelectorAll("th")];
  const search = panel.querySelector("input");
  const collator = new Intl.Collator("en", { numeric: true });
  // Candidates stay out of the search: nearly every layer has one of each layout.
  const words = rows.map((row) =>
    [...row.cells].flatMap((cell) => [...cell.childNodes])
      .filter((node) => node.nodeName !== "DETAILS")
      .map((node) => node.textContent).join(" ").toLowerCase());

  const filter = () => {
    const terms = search.value.toLowerCase().split(/\s+/);
    rows.forEach((row, index) => { row.hidden = !terms.every((term) => words[index].includes(term)); });
    panel.querySelector("output").value = `${rows.filter((row) => !row.hidden).length} of ${rows.length} layers`;
  };

  const sort = (header, column) => {
    const numeric = "number" in header.dataset;
    const current = header.getAttribute("aria-sort");
    const descending = current ? current === "ascending" : numeric && column > 0;
    const sign = descending ? -1 : 1;
    headers.forEach((other) => other.removeAttribute("aria-sort"));
    header.setAttribute("aria-sort", descending ? "descending" : "ascending");
    body.append(...[...rows].sort((first, second) => {
      const a = first.cells[column], b = second.cells[column];
      if (!numeric) return sign * collator.compare(a.textContent, b.textContent);
      // What was not measured is not zero: it goes last in either direction.
      if (!a.dataset.v || !b.dataset.v) return !a.dataset.v - !b.dataset.v;
      return sign * (a.dataset.v - b.dataset.v);
    }));
  };

  headers.forEach((header, column) => {
    const button = document.createElement("button");
    button.append(...header.childNodes);
    header.append(button);
    header.addEventListener("click", () => sort(header, column));
  });
  headers[0].setAttribute("aria-sort", "ascending");
  search.addEventListener("input", filter);
  panel.querySelector(".tools").hidden = false;
  filter();
}
