(() => {
  const WIDTH = 720, LEFT = 90, RIGHT = 650, ROW = 44, CHART = 190;
  const SLIDER_KEYS = /^(Arrow|Page|Home$|End$)/;
  const SHADES = { compute: "#9a9a9a", codec: "#e69f00", latency: "#cc79a7", bytes: "#56b4e9" };
  const sum = (values) => values.reduce((a, b) => a + b, 0);
  const figure = (value) => Number(value.toPrecision(3)).toLocaleString("en");
  const time = (s) =>
    s >= 0.9995 ? `${figure(s)} s` : s >= 1e-3 ? `${figure(s * 1e3)} ms` : `${figure(s * 1e6)} µs`;

  // Labels only ever become text nodes, never markup.
  function add(parent, tag, attributes = {}, text = "") {
    const node = document.createElementNS(
      tag === "svg" ? "http://www.w3.org/2000/svg" : parent.namespaceURI, tag);
    for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
    node.textContent = text;
    return parent.appendChild(node);
  }

  function slider(root, name, choices, start) {
    const label = add(root, "label", { style: "display: flex; gap: 1em; align-items: center" });
    add(label, "span", { style: "width: 6em" }, name);
    const input = add(label, "input", {
      type: "range", min: 0, max: choices.length - 1, value: Math.max(start, 0), "aria-label": name,
      style: "flex: 1; min-width: 0",
    });
    // JupyterLab would take the arrow keys to change cells. All its other shortcuts must get through.
    const keep = (event) => SLIDER_KEYS.test(event.key) && event.target === input && event.stopPropagation();
    input.addEventListener("focus", () => window.addEventListener("keydown", keep, true));
    input.addEventListener("blur", () => window.removeEventListener("keydown", keep, true));
    const shown = add(label, "b", { style: "width: 7em" });
    return () => {
      shown.textContent = choices[input.value];
      input.setAttribute("aria-valuetext", choices[input.value]);
      return Number(input.value);
    };
  }

  // A name has a line to itself, beside its curve's colour, and is squeezed if even that is short.
  function drawName(svg, name, colour, y) {
    add(svg, "line", { x1: LEFT - 28, y1: y - 4, x2: LEFT - 8, y2: y - 4, stroke: colour, "stroke-width": 2.5 });
    const text = add(svg, "text", { x: LEFT, y }, name), room = WIDTH - LEFT;
    if ((text.getComputedTextLength() || 7 * name.length) > room) {
      text.setAttribute("textLength", room);
      text.setAttribute("lengthAdjust", "spacingAndGlyphs");
    }
  }

  function drawBars(svg, grid, steps) {
    const scale = (RIGHT - LEFT) / Math.max(...steps.map(sum));
    grid.parts.forEach((part, k) => {
      add(svg, "rect", { x: LEFT + 110 * k, y: 4, width: 12, height: 12, fill: SHADES[part] });
      add(svg, "text", { x: LEFT + 110 * k + 17, y: 15 }, part);
    });
    steps.forEach((parts, m) => {
      const y = 42 + ROW * m;
      let x = LEFT;
      drawName(svg, grid.methods[m], grid.colours[m], y - 5);
      parts.forEach((seconds, k) => {
        const part = grid.parts[k];
        const bar = add(svg, "rect", { x, y, width: seconds * scale, height: 22, fill: SHADES[part] });
        add(bar, "title", {}, `${part}: ${time(seconds)}`);
        x += seconds * scale;
      });
      add(svg, "text", { x: x + 6, y: y + 16, "font-weight": "bold" }, time(sum(parts)));
    });
  }

  // The axes span the whole grid, so that the curves move with the sliders and the axes do not.
  function drawCurves(svg, grid, top, rank, link) {
    const totals = grid.seconds.flat(2).map(sum).map(Math.log10), speeds = grid.speeds.map(Math.log10);
    const low = Math.floor(Math.min(...totals)), high = Math.max(Math.ceil(Math.max(...totals)), low + 1);
    const x = (k) => LEFT + ((RIGHT - LEFT) * (speeds[k] - speeds[0])) / (speeds.at(-1) - speeds[0] || 1);
    const y = (seconds) => top + (CHART * (high - Math.log10(seconds))) / (high - low);
    const rule = (x1, y1, x2, y2, opacity) =>
      add(svg, "line", { x1, y1, x2, y2, stroke: "currentColor", opacity });
    for (let power = low; power <= high; power++) {
      const level = y(10 ** power);
      rule(LEFT, level, RIGHT, level, 0.15);
      add(svg, "text", { x: LEFT - 8, y: level + 4, "text-anchor": "end" }, time(10 ** power));
    }
    speeds.forEach((power, k) => {
      if (Math.abs(power - Math.round(power)) > 1e-9) return;
      rule(x(k), top, x(k), top + CHART, 0.15);
      add(svg, "text", { x: x(k), y: top + CHART + 20, "text-anchor": "middle" }, grid.links[k]);
    });
    const upright = `translate(16 ${top + CHART / 2}) rotate(-90)`;
    add(svg, "text", { transform: upright, "text-anchor": "middle" }, "Step time (model)");
    rule(x(link), top, x(link), top + CHART, 0.6);
    grid.seconds.forEach((method, m) => {
      const heights = method[rank].map(sum).map(y), stroke = grid.colours[m];
      const line = { fill: "none", stroke, "stroke-width": 2.5 };
      add(svg, "polyline", { points: heights.map((h, k) => `${x(k)},${h}`).join(" "), ...line });
      add(svg, "circle", { cx: x(link), cy: heights[link], r: 5, fill: stroke });
    });
  }

  function verdict(grid, steps) {
    return steps.map((parts, m) => {
      const gain = sum(steps[0]) / sum(parts), most = grid.parts[parts.indexOf(Math.max(...parts))];
      const speed = m ? `, ${figure(gain)} times the speed of ${grid.methods[0]}` : "";
      return `${grid.methods[m]} takes ${time(sum(parts))}${speed}; its largest part is ${most}.`;
    }).join(" ");
  }

  // As a page of its own in an iframe, the chart takes whatever height the words leave it.
  function fillFrame(root, svg) {
    if (window === window.top || root.parentElement !== document.body) return;
    Object.assign(root.style, { display: "flex", flexDirection: "column", height: "calc(100vh - 16px)" });
    Object.assign(svg.style, { flex: "0 1 auto", minHeight: "200px" });
    root.querySelectorAll("p").forEach((words) => (words.style.margin = "0.3em 0"));
  }

  function start(root) {
    const grid = JSON.parse(root.dataset.grid);
    root.removeAttribute("data-grid");
    root.style.maxWidth = `${WIDTH + 80}px`;
    const still = root.querySelector("img");
    add(root, "p", { style: "font-weight: bold" }, "Model: where a training step goes");
    const link = slider(root, "Link speed", grid.links, grid.speeds.indexOf(1));
    const rank = slider(root, "Ranks", grid.ranks.map((n) => n.toLocaleString("en")), grid.ranks.indexOf(8));
    const top = 46 + ROW * grid.methods.length;
    const svg = add(root, "svg", {
      viewBox: `0 0 ${WIDTH} ${top + CHART + 28}`, role: "img", "aria-label": still?.alt ?? "",
      fill: "currentColor", "font-size": 13, style: "width: 100%; height: auto; margin-top: 0.6em",
    });
    const words = add(root, "p", { "aria-live": "polite", style: "overflow-wrap: anywhere" });
    add(root, "p", { style: "font-size: 85%; opacity: 0.75" }, grid.notes);
    const draw = () => {
      const r = rank(), k = link(), steps = grid.seconds.map((method) => method[r][k]);
      svg.replaceChildren();
      drawBars(svg, grid, steps);
      drawCurves(svg, grid, top, r, k);
      words.textContent = verdict(grid, steps);
    };
    root.addEventListener("input", draw);
    draw();
    still?.remove();
    fillFrame(root, svg);
  }

  // Some front ends run an output's script away from its markup.
  const own = document.currentScript?.closest(".collab-step-model[data-grid]");
  (own ? [own] : document.querySelectorAll(".collab-step-model[data-grid]")).forEach(start);
})();
