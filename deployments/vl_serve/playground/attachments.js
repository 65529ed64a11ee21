// The files that wait in the composer. Each keeps its elements for as long as it is there, and so the user's typing.

const attachments = new Map(); // each picture's `node`, and its `refresh` for when the server has seen it

const attached = () => [...attachments.keys()];

function attachment(picture) {
  const input = element("input", { placeholder: "All, or 1-3,7", autocomplete: "off" });
  input.setAttribute("form", "composer"); // so that Enter sends, unless the pages are not valid
  const label = element("span");
  const field = element("label", { hidden: true }, label, input);
  const { node, show } = tile(picture, (pages) => setPages((input.value = asRuns(pages))));
  const setPages = (typed) => {
    picture.pages = typed;
    const advice = `Choose ${pageWord(picture)}s from 1 to ${picture.pageCount}, such as 2 or 1-2.`;
    input.setCustomValidity(chosenRuns(picture) ? "" : advice);
    show(0);
  };
  input.oninput = () => setPages(input.value);
  const refresh = () => {
    if (!field.hidden || !hasPages(picture)) return show();
    field.hidden = false;
    label.textContent = `${capitalised(pageWord(picture))}s, of ${picture.pageCount}`;
    setPages((input.value = picture.pages ?? ""));
  };
  const onclick = () => {
    detach([picture]);
    $("question").focus();
  };
  const remove = element("button", { type: "button", className: "remove", ariaLabel: `Remove ${picture.name}`, onclick }, "×");
  refresh();
  return { node: element("div", { className: "attachment" }, node, field, remove), refresh };
}

function attach(pictures) {
  for (const picture of pictures.filter((each) => !attachments.has(each))) {
    attachments.set(picture, attachment(picture));
    $("attached").append(attachments.get(picture).node);
  }
}

function detach(pictures) {
  for (const picture of pictures) {
    attachments.get(picture)?.node.remove();
    attachments.delete(picture);
  }
}

// A file that the server refuses is taken out. One that it could not be asked about, as without a key, stays for later.
async function identifyAttached() {
  const problems = [];
  for (const picture of attached()) {
    try {
      await identify(picture);
      attachments.get(picture)?.refresh();
    } catch (error) {
      if (!attachments.has(picture)) continue;
      if (error.status === 400) detach([picture]);
      if (!problems.includes(error.message)) problems.push(error.message);
      notify(problems.join("\n"));
    }
  }
}

function attachFiles(files) {
  notify("");
  $("question").focus();
  attach([...files].map(readPicture));
  identifyAttached();
}
