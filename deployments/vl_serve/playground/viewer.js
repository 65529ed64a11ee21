// Shows a file: as a tile in the composer or in a sent question, and enlarged.

const TURN_DELAY_MS = 150; // each page is drawn by the server, so those that the user only passes are not asked for

// One page at a time, of the list that `pages` gives. `picture` and `controls` are for the caller to place.
function pageView(picture, pages, onTurn = () => {}) {
  const image = element("img", { alt: picture.name, hidden: true });
  const stand = element("span", { className: "unseen" }, picture.name);
  const turner = (step, sign, word) =>
    element("button", { type: "button", className: "turner", onclick: () => view.turn(step), ariaLabel: `${word} page` }, sign);
  const [back, forth, caption] = [turner(-1, "‹", "Previous"), turner(1, "›", "Next"), element("span", { className: "quiet" })];
  let at = 0;
  let timer;
  const load = async (page) => {
    const [url, problem] = await previewOf(picture, page).then((url) => [url], (error) => [null, error.message]);
    if (page !== view.page) return;
    image.hidden = !url;
    if (url) Object.assign(image, { src: url, ariaBusy: "false" });
    Object.assign(stand, { hidden: Boolean(url), textContent: problem ?? picture.name, title: problem ?? "" });
  };
  const view = {
    picture: [image, stand],
    controls: element("div", { className: "pager" }, back, caption, forth),
    turn: (step) => view.show(at + step),
    show(index = at) {
      const list = pages();
      if (!picture.kind || !list.length) return;
      at = Math.max(Math.min(index, list.length - 1), 0);
      const isNew = view.page !== list[at];
      view.page = list[at];
      back.hidden = forth.hidden = list.length < 2;
      [back.ariaDisabled, forth.ariaDisabled] = [String(at === 0), String(at === list.length - 1)];
      if (hasPages(picture)) caption.textContent = `${pageWord(picture)} ${view.page} of ${picture.pageCount}`;
      else if (picture.kind === "video") caption.textContent = `video, ${Number(picture.seconds.toFixed(1))} s`;
      if (isNew) image.ariaBusy = "true";
      clearTimeout(timer);
      timer = setTimeout(load, picture.previews.has(view.page) ? 0 : TURN_DELAY_MS, view.page);
      onTurn(view.page);
    },
  };
  return view;
}

function openViewer(title, content, controls = [], turn = () => {}) {
  const close = element("button", { type: "button", autofocus: true, onclick: () => viewer.close() }, "Close");
  const stage = element("div", { className: "stage" }, ...content);
  const viewer = element("dialog", { ariaLabel: title }, element("div", { className: "tools" }, element("b", {}, title), ...controls, close), stage);
  viewer.onclick = ({ target }) => {
    if (target === viewer) viewer.close();
    else if (target.closest("img, svg")) stage.classList.toggle("zoomed");
  };
  viewer.onkeydown = ({ key }) => {
    if (key === "ArrowLeft" || key === "ArrowRight") turn(key === "ArrowLeft" ? -1 : 1);
  };
  viewer.onclose = () => viewer.remove();
  document.body.appendChild(viewer).showModal();
}

// With `choose`, which takes a list of pages, all the file's pages are offered. Otherwise only the chosen ones are.
function enlarge(picture, page, choose) {
  const all = Array.from({ length: picture.pageCount }, (_, index) => index + 1);
  const pages = choose ? all : chosenPages(picture);
  const box = element("input", { type: "checkbox" });
  const view = pageView(picture, () => pages, (shown) => {
    const chosen = chosenPages(picture);
    box.checked = chosen.includes(shown);
    box.disabled = box.checked && chosen.every((each) => each === shown);
  });
  box.onchange = () => {
    const others = chosenPages(picture).filter((each) => each !== view.page);
    choose(box.checked ? [...others, view.page].sort((a, b) => a - b) : others);
    view.show();
  };
  view.show(pages.indexOf(page));
  const chooser = choose && hasPages(picture) ? [element("label", {}, box, ` Send this ${pageWord(picture)}`)] : [];
  openViewer(picture.name, picture.kind === "video" ? [player(picture, view)] : view.picture, [view.controls, ...chooser], view.turn);
}

// A browser plays an animation only as an image. Of a video that it cannot play at all, the first frame is shown.
function player(picture, view) {
  const { name, url, file } = picture;
  picture.address ??= URL.createObjectURL(file);
  const animation = element("img", { alt: name, onerror: () => animation.replaceWith(...view.picture) });
  const video = element("video", { src: picture.address, controls: true, autoplay: true, muted: true, loop: true });
  video.onerror = () => video.replaceWith(Object.assign(animation, { src: url }));
  return video;
}

function tile(picture, choose) {
  const view = pageView(picture, () => chosenPages(picture));
  const onclick = () => picture.kind && enlarge(picture, view.page, choose);
  const button = element("button", { type: "button", className: "thumbnail", title: picture.name, ariaLabel: `Enlarge ${picture.name}`, onclick }, ...view.picture);
  view.show();
  return { node: element("div", { className: "tile" }, button, view.controls), show: view.show };
}

function sentTile(picture) {
  const { node } = tile(picture);
  const pages = chosenPages(picture);
  if (pages.length > 1) node.append(element("span", { className: "quiet" }, `sent: ${asRuns(pages)}`));
  return node;
}
