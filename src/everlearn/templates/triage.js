"use strict";
// Paths and class names are JSON in their attributes, so that every character survives.
const downloadButton = document.getElementById("download");
const nameList = document.getElementById("names");
const knownOptions = [...nameList.options];
const UNCHECKED = "input[data-path]:not(:checked)";
let downloadedContent = formatLabelFile([]);

function getName(section) {
  return section.querySelector(".name").value.trim();
}

function collectLabels() {
  return [...document.querySelectorAll("section.named")].flatMap((section) =>
    [...section.querySelectorAll("input[data-path]:checked")].map((checkbox) => ({
      // The prefix protects a leading space, which a reader strips from each value.
      path: "./" + JSON.parse(checkbox.dataset.path),
      label: getName(section),
    })),
  );
}

function formatLabelFile(labels) {
  return "[\n" + labels.map((entry) => JSON.stringify(entry)).join(",\n") + "\n]\n";
}

function updateStatus() {
  const labels = collectLabels();
  const names = new Set(labels.map((entry) => entry.label));
  downloadButton.disabled = labels.length === 0;
  document.getElementById("status").textContent =
    `Photos labelled: ${labels.length}. Classes: ${names.size}.`;
}

function updateSection(section) {
  section.classList.toggle("named", getName(section) !== "");
  section.querySelector(".split").disabled = !section.querySelector(UNCHECKED);
  updateStatus();
}

// The names that were typed are offered for other groups, which avoids a second spelling.
function updateNameList() {
  const names = new Set([...document.querySelectorAll("section.named")].map(getName));
  knownOptions.forEach((option) => names.delete(option.value));
  nameList.replaceChildren(...[...names].map((name) => new Option("", name)), ...knownOptions);
}

function splitSection(section) {
  const created = section.cloneNode(false);
  const thumbnails = section.querySelector(".thumbnails").cloneNode(false);
  created.append(section.querySelector("header").cloneNode(true), thumbnails);
  created.querySelector(".name").value = "";
  for (const checkbox of section.querySelectorAll(UNCHECKED)) {
    checkbox.checked = true;
    thumbnails.append(checkbox.closest("figure"));
  }
  section.after(created);
  updateSection(section);
  updateSection(created);
  created.querySelector(".name").focus();
  if (!section.querySelector("figure")) section.remove();
}

const main = document.querySelector("main");
main.addEventListener("input", (event) => updateSection(event.target.closest("section")));
main.addEventListener("change", updateNameList);
main.addEventListener("click", ({ target }) => {
  const section = target.closest("section");
  if (target.matches(".suggestion")) {
    section.querySelector(".name").value = JSON.parse(target.dataset.name);
    updateSection(section);
  } else if (target.matches(".split")) {
    splitSection(section);
  }
});
main.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.isComposing && event.target.matches(".name")) {
    const next = event.target.closest("section").nextElementSibling;
    event.preventDefault();
    (next?.querySelector(".name") ?? downloadButton).focus();
    next?.scrollIntoView({ block: "nearest" });
  }
});

downloadButton.addEventListener("click", () => {
  downloadedContent = formatLabelFile(collectLabels());
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([downloadedContent], { type: "application/json" }));
  link.download = downloadButton.dataset.filename;
  link.click();
});
window.addEventListener("beforeunload", (event) => {
  if (formatLabelFile(collectLabels()) !== downloadedContent) event.preventDefault();
});
updateStatus();
