"use strict";
// Drives OpenSeadragon. Overlays are one SVG, whose viewBox follows it in level-0 pixels.
const stage = document.querySelector("#stage");
const overlay = document.querySelector("#overlay");
const controls = document.querySelector("#controls");
const message = document.querySelector("#message");
const { width, height, tileSize, maxLevel, mpp, home } = JSON.parse(stage.dataset.slide);

const viewer = OpenSeadragon({
  element: document.querySelector("#slide"),
  tileSources: {
    width,
    height,
    tileSize,
    maxLevel,
    minLevel: Math.min(Math.log2(tileSize), maxLevel),
    getTileUrl: (level, column, row) => `tiles/${level}/${column}_${row}.jpg`,
  },
  drawer: "canvas",
  showNavigationControl: false,
  maxZoomPixelRatio: 4,
  imageLoaderLimit: 6,
  timeout: 600_000, // The overview of a slide without reduced levels is decoded from level 0.
  animationTime: matchMedia("(prefers-reduced-motion: reduce)").matches ? 0 : 0.5,
  gestureSettingsMouse: { clickToZoom: false, dblClickToZoom: true },
});
viewer.canvas.setAttribute("role", "application");
viewer.canvas.setAttribute("aria-label", "Slide. Arrow keys pan; plus and minus zoom.");

function showRegion([x, y, regionWidth, regionHeight], immediately = false) {
  const { viewport } = viewer;
  viewport.fitBounds(viewport.imageToViewportRectangle(x, y, regionWidth, regionHeight), immediately);
}

function showTile(link, immediately = false) {
  const [x, y, tileWidth, tileHeight] = JSON.parse(link.dataset.box);
  showRegion([x - tileWidth / 4, y - tileHeight / 4, 1.5 * tileWidth, 1.5 * tileHeight], immediately);
  history.replaceState(null, "", link.hash);
  stage.scrollIntoView({ block: "nearest" });
}

function updateOverlay() {
  const box = viewer.viewport.viewportToImageRectangle(viewer.viewport.getBounds(true));
  const slidePxPerCssPx = box.width / stage.clientWidth;
  overlay.setAttribute("viewBox", `${box.x} ${box.y} ${box.width} ${box.height}`);
  overlay.setAttribute("font-size", 14 * slidePxPerCssPx);
  overlay.setAttribute("stroke-width", 3 * slidePxPerCssPx);
  if (mpp) {
    const maxUm = 160 * slidePxPerCssPx * mpp;
    const power = 10 ** Math.floor(Math.log10(maxUm));
    const um = power * [5, 2, 1].find((step) => step === 1 || step * power <= maxUm);
    const ruler = document.querySelector("#ruler");
    ruler.style.width = `${um / mpp / slidePxPerCssPx}px`;
    ruler.textContent = um < 1000 ? `${um} µm` : `${um / 1000} mm`;
  }
}

function applyControls() {
  const { layer, opacity } = controls.elements;
  const selected = layer?.value ?? "";
  for (const element of document.querySelectorAll("[data-layer]")) {
    element.toggleAttribute("hidden", element.dataset.layer !== selected);
  }
  overlay.querySelector("#layers").setAttribute("opacity", opacity?.value ?? 1);
}

const tileLinks = [...document.querySelectorAll("a[data-box]")];
viewer.addHandler("open", () => {
  const link = tileLinks.find(({ hash }) => hash === location.hash);
  if (link) showTile(link, true);
  else showRegion(home, true);
  updateOverlay();
});
viewer.addHandler("update-viewport", updateOverlay);
viewer.addHandler("canvas-key", (event) => {
  const { code } = event.originalEvent;
  // The overlay does not follow OpenSeadragon's rotation and flip.
  event.preventDefaultAction = ["KeyR", "KeyF", "Digit0"].includes(code) || /^[rf]$/i.test(event.originalEvent.key);
  if (code === "Digit0") showRegion(home);
});
viewer.addHandler("tile-load-failed", () => {
  message.textContent = "Part of the slide could not be loaded. Reload the page to see why.";
});
for (const link of tileLinks) {
  link.addEventListener("click", (event) => {
    event.preventDefault();
    showTile(link);
  });
}
for (const button of document.querySelectorAll("[data-zoom]")) {
  button.addEventListener("click", () => viewer.viewport.zoomBy(Number(button.dataset.zoom)).applyConstraints());
}
document.querySelector("#home").addEventListener("click", () => showRegion(home));
controls.addEventListener("input", applyControls);
applyControls();
