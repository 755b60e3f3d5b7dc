"use strict";
// Filters the index. sessionStorage keeps the search while the user visits the linked pages.
const form = document.querySelector("form[role=search]");
const { search, group } = form.elements;
const sections = [...document.querySelectorAll(".group")];
const storageKey = `stainline:${new URL(".", location).pathname}`;
const normalise = (text) => text.normalize("NFKC").toLowerCase().trim();
const rows = sections.flatMap((section) =>
  [...section.querySelectorAll("tbody tr")].map((row) => ({
    row,
    section,
    names: normalise([...row.querySelectorAll("bdi")].map((name) => name.textContent).join("\n")),
  })),
);

function applyFilter() {
  const text = normalise(search.value);
  for (const { row, section, names } of rows) {
    row.hidden = !names.includes(text) || !["", section.id].includes(group.value);
  }
  const isFiltered = Boolean(text || group.value);
  for (const section of sections) {
    section.hidden = isFiltered && !section.querySelector("tbody tr:not([hidden])");
  }
  const visibleCount = rows.filter(({ row }) => !row.hidden).length;
  document.querySelector("#matches").textContent = isFiltered
    ? `Showing ${visibleCount} of ${rows.length} cases.`
    : "";
  accessStorage(() => sessionStorage.setItem(storageKey, JSON.stringify([search.value, group.value])));
}

function accessStorage(action) {
  try {
    action();
  } catch {
    // A browser may deny storage to a local file. The filter works without it.
  }
}

accessStorage(() => {
  [search.value, group.value] = JSON.parse(sessionStorage.getItem(storageKey)) ?? ["", ""];
});
form.hidden = false;
form.addEventListener("input", applyFilter);
form.addEventListener("change", applyFilter);
form.addEventListener("submit", (event) => event.preventDefault());
document.querySelector(".groups").addEventListener("click", () => {
  form.reset();
  applyFilter();
});
applyFilter();
