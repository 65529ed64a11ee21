// What is shown under an answer: its regions, its sizes and its times.

const STAGES = {
  fetch: "fetch",
  queue: "queue",
  preprocess: "decode and resize",
  encoder: "encoder",
  prefill: "prefill",
  generation: "generation",
};

const FEW = 4; // a longer list is folded
const ENDINGS = { length: ", cut off at the limit", repetition: ", stopped in a loop" };

function markedPicture({ name, picture, page }, [width, height], regions) {
  const size = Math.max(height / 17, width / 50) / (regions.length > FEW ? 3 : 1);
  const marked = svg("svg", { class: regions.length > FEW ? "marked crowded" : "marked", viewBox: `0 0 ${width} ${height}`, role: "img" });
  marked.ariaLabel = `${name}, with the answer's regions`;
  previewOf(picture, page).then(
    (href) => href && marked.prepend(svg("image", { href, width, height, preserveAspectRatio: "none" })),
    (error) => notify(error.message),
  );
  for (const { kind, label, coordinates } of regions) {
    const [x, y, right, bottom] = coordinates;
    const outlines = {
      point: () => svg("circle", { class: "region", cx: x, cy: y, r: size / 2 }),
      box: () => svg("polygon", { class: "region", points: [x, y, right, y, right, bottom, x, bottom] }),
      quad: () => svg("polygon", { class: "region", points: coordinates }),
    };
    marked.append(outlines[kind]());
    if (label) marked.append(svg("text", { x, y: Math.max(y - size / 3, size), "font-size": size }, label));
  }
  return marked;
}

function folded(className, summary, lines) {
  const list = element("ul", { className }, ...lines.map((line) => element("li", {}, line)));
  return lines.length > FEW ? element("details", {}, element("summary", {}, summary), list) : list;
}

function coordinatesOf({ kind, label, coordinates, time }) {
  const corners = coordinates.flatMap((x, index) => (index % 2 ? [] : `(${x}, ${coordinates[index + 1]})`));
  return `${label ? `${label}: ` : ""}${kind} ${corners.join(kind === "box" ? " to " : ", ")}${time == null ? "" : ` at ${time} s`}`;
}

// A region comes once for each picture and page, unless the answer says which one it means.
function regionsFigure(pictures, { media, regions }, text) {
  const marked = [...new Set(regions.map((region) => region.media_index))].filter((index) => index !== null);
  if (!marked.length) return element("p", { className: "quiet" }, "To see these regions drawn, ask about fewer pictures at once.");
  const isKnown = marked.length < pictures.length || /img_idx|<page_break>/.test(text);
  const figure = element("figure", { className: "regions" });
  const drawing = element("div");
  const show = (index) => {
    const own = regions.filter((region) => region.media_index === index);
    const size = media[index].original_size;
    const draw = () => markedPicture(pictures[index], size, own);
    const onclick = () => openViewer(pictures[index].name, [draw()]);
    const onFrame = pictures[index].picture.kind === "video" ? ", and drawn on its first frame" : "";
    drawing.replaceChildren(
      element("button", { type: "button", className: "thumbnail", ariaLabel: "Enlarge the regions", onclick }, draw()),
      element("p", { className: "quiet" }, `In pixels of the original, ${size.join("×")}${onFrame}:`),
      folded("coordinates", counted(own.length, "region"), own.map(coordinatesOf)),
    );
  };
  if (pictures.length > 1) {
    const options = marked.map((index) => element("option", { value: index }, `Picture ${index + 1}: ${pictures[index].name}`));
    if (!isKnown) options.unshift(element("option", { disabled: true, selected: true }, "Choose a picture"));
    const choice = element("select", { onchange: () => show(Number(choice.value)) }, ...options);
    figure.append(element("label", {}, isKnown ? "The regions of:" : "The answer has regions, but does not say in which picture.", choice));
  }
  figure.append(drawing);
  if (isKnown || pictures.length === 1) show(marked[0]);
  return figure;
}

function facts(pictures, { media, usage, finish_reason }) {
  const lines = media.map((item, index) => {
    const sizes = `${item.original_size.join("×")} seen at ${item.resized_size.join("×")}`;
    return `${pictures[index].name}: ${sizes}, ${item.tokens} tokens, cache ${item.cached ? "hit" : "miss"}`;
  });
  const tokens = media.reduce((sum, item) => sum + item.tokens, 0);
  const hits = media.filter((item) => item.cached).length;
  const summary = `${counted(media.length, "picture")}, ${counted(tokens, "token")}, ${counted(hits, "cache hit")}`;
  const cached = usage.prompt_tokens_details.cached_tokens;
  const cut = ENDINGS[finish_reason] ?? "";
  const total = `${usage.prompt_tokens} prompt tokens (${cached} cached), ${usage.completion_tokens} in the answer${cut}`;
  return element("div", { className: "facts" }, folded("media", summary, lines), total);
}

function timeline(timings) {
  const bar = element("div", { className: "bar" });
  const legend = element("div", { className: "stages" });
  for (const [className, name] of Object.entries(STAGES)) {
    const milliseconds = timings[className] * 1000;
    bar.appendChild(element("span", { className })).style.flexGrow = milliseconds;
    legend.append(element("span", { className }, `${name} ${milliseconds.toFixed(milliseconds < 10 ? 1 : 0)} ms`));
  }
  return [bar, legend];
}

function copyButton(body) {
  const button = element("button", { className: "copy", type: "button" }, "Copy as curl");
  button.onclick = async () => {
    if (!navigator.clipboard) {
      // Browsers offer the clipboard only to https and localhost.
      const text = element("textarea", { className: "copy", value: asCurl(body), readOnly: true, cols: 60 });
      button.replaceWith(text);
      return text.select();
    }
    await navigator.clipboard.writeText(asCurl(body));
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy as curl"), 1500);
  };
  return button;
}
