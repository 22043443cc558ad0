// The embedded files: downloads, the remaining rows of long tables, and figures that are not inline.

const PNG_DOTS_PER_INCH = 300;
const MAX_CANVAS_PIXELS = 16_000_000; // Safari's limit
const MEDIA_TYPES = { svg: "image/svg+xml", pdf: "application/pdf", csv: "text/csv" };
const compressedFiles = JSON.parse(document.getElementById("files").textContent);

// Returns a Blob, or null if the file was omitted to keep the page within its size limit.
async function loadFile(path) {
  if (!(path in compressedFiles)) return null;
  const bytes = Uint8Array.from(atob(compressedFiles[path]), (character) => character.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  const type = MEDIA_TYPES[path.split(".").pop()] ?? "application/octet-stream";
  return new Blob([await new Response(stream).arrayBuffer()], { type });
}

async function loadJson(path) {
  const blob = await loadFile(path);
  return blob && JSON.parse(await blob.text());
}

async function rasteriseImage(source) {
  const image = new Image();
  image.src = source.getAttribute("href");
  await image.decode();
  const [width, height] = ["width", "height"].map((name) => Number(source.getAttribute(name)));
  const scale = Math.min(PNG_DOTS_PER_INCH / 72, Math.sqrt(MAX_CANVAS_PIXELS / (width * height)));
  const canvas = Object.assign(document.createElement("canvas"), { width: width * scale, height: height * scale });
  canvas.getContext("2d").drawImage(image, 0, 0, canvas.width, canvas.height);
  return new Promise((resolve) => canvas.toBlob(resolve));
}

async function prepareDownload(link) {
  const source = link.closest("figure")?.querySelector("image");
  const isPng = link.download.endsWith(".png");
  const blob = await loadFile(link.dataset.file.replace(/\.png$/, ".svg"));
  if (!blob) {
    link.replaceWith(`(${link.textContent} is too large for this page; see ${link.dataset.file})`);
  } else if (isPng) {
    link.href = "#";
    link.addEventListener("click", async (event) => {
      event.preventDefault();
      const href = URL.createObjectURL(await rasteriseImage(source));
      Object.assign(document.createElement("a"), { href, download: link.download }).click();
    });
  } else {
    link.href = URL.createObjectURL(blob);
    if (link.download.endsWith(".svg") && !source.hasAttribute("href")) source.setAttribute("href", link.href);
  }
}

async function showAllRows(button) {
  const rows = await loadJson(button.dataset.rows);
  if (!rows) return button.replaceWith("The remaining rows are too many for this page; see the table's CSV file.");
  const region = button.parentElement.previousElementSibling;
  const tableBody = region.querySelector("tbody");
  for (const [heading, ...cells] of rows) {
    const headingCell = Object.assign(buildElement("th", "", heading), { scope: "row" });
    tableBody.append(buildElement("tr", "", headingCell, ...cells.map((cell) => buildElement("td", "", cell))));
  }
  region.focus({ preventScroll: true });
  button.remove();
}

async function copyText(button) {
  const source = document.getElementById(button.dataset.copy);
  getSelection().selectAllChildren(source);
  try {
    await navigator.clipboard.writeText(source.textContent);
    button.nextElementSibling.textContent = "Copied.";
  } catch {
    button.nextElementSibling.textContent = "The browser refused access to the clipboard. Copy the selected text.";
  }
}

document.querySelectorAll("a[data-file]").forEach(prepareDownload);
for (const button of document.querySelectorAll("[data-rows]")) {
  button.addEventListener("click", () => showAllRows(button), { once: true });
}
for (const button of document.querySelectorAll("[data-copy]")) {
  button.addEventListener("click", () => copyText(button));
}
