// The conversation, and the page's controls.

const SETTING_NAMES = { temperature: "Temperature", max_tokens: "“Most tokens in an answer”" };

let model;
let turns = []; // the conversation so far; each has a role, words and pictures
let running; // the AbortController of the answer in progress
let sample; // the question and the picture of the sample that was picked last

async function loadModel() {
  try {
    model = (await (await call("v1/models")).json()).data[0].id;
    $("model").textContent = model === "demo" ? "demo: a tiny model that knows only drawn shapes" : model;
    notify("");
    identifyAttached();
  } catch (error) {
    notify(error.message);
  }
}

function allTurns(question) {
  const system = $("system").value ? [{ role: "system", words: $("system").value, pictures: [] }] : [];
  return [...system, ...turns, question];
}

function allPages(conversation) {
  return conversation.flatMap((turn) => turn.pictures).flatMap(pagesOf);
}

function request(conversation) {
  const number = (id) => ($(id).value === "" ? undefined : Number($(id).value));
  const message = ({ role, words, pictures }) => {
    const parts = pictures.map((picture) => contentPart(picture)[0]);
    return { role, content: parts.length ? [...parts, { type: "text", text: words }] : words };
  };
  const pictures = allPages(conversation);
  return {
    model,
    messages: conversation.map(message),
    temperature: number("temperature"),
    max_tokens: number("max-tokens"),
    mm_processor_kwargs: number("max-pixels") && { max_pixels: number("max-pixels") },
    stream: true,
    stream_options: { include_usage: true },
    return_regions: true,
    regions_media_index: pictures.length > 1 ? [...pictures.keys()] : undefined,
    return_timings: true,
  };
}

function fieldNames(conversation) {
  const files = conversation.flatMap(({ pictures }, turn) =>
    pictures.map((picture, part) => [
      `messages[${turn}].content[${part}].${contentPart(picture)[1]}`,
      `“${picture.name}”`,
    ]),
  );
  return new Map([...files, ...Object.entries(SETTING_NAMES)]);
}

// Follows an answer as it grows, unless the user has scrolled away. What is added under `anchor` never pushes it out.
function keepingInView(anchor, change) {
  const chat = $("chat");
  const following = chat.scrollHeight - chat.scrollTop - chat.clientHeight < 60;
  change();
  if (!following) return;
  const { top, bottom } = anchor.getBoundingClientRect();
  const firstKept = Math.max(top, bottom - chat.clientHeight / 2) - chat.getBoundingClientRect().top;
  chat.scrollTop += firstKept - 20;
}

// Send stays where it is, so that the second click of a double click cannot land on Stop.
function setRunning(controller) {
  const stopHadFocus = document.activeElement === $("stop");
  running = controller;
  $("send").ariaDisabled = String(Boolean(controller));
  $("stop").hidden = !controller;
  if (controller || stopHadFocus) $("question").focus();
}

// An answer's text. It is drawn at most once a frame, as Markdown or as the model wrote it.
function answerText() {
  const node = element("div", { className: "text" });
  let raw = false;
  let frame;
  const text = {
    node,
    source: "",
    draw() {
      frame = cancelAnimationFrame(frame);
      node.replaceChildren(raw ? element("p", {}, text.source) : markdown(text.source));
    },
    append(more) {
      text.source += more;
      frame ??= requestAnimationFrame(() => keepingInView(node, text.draw));
    },
    rawButton() {
      const button = element("button", { className: "small", type: "button" }, "Show as written");
      button.onclick = () => {
        raw = !raw;
        button.textContent = raw ? "Show formatted" : "Show as written";
        text.draw();
      };
      return button;
    },
  };
  return text;
}

async function send() {
  const question = { role: "user", words: $("question").value, pictures: attached() };
  if (running || !(question.words.trim() || question.pictures.length)) return $("question").focus();
  const history = turns;
  const conversation = allTurns(question);
  let body = request(conversation);

  const text = answerText();
  const thoughts = element("p");
  const reasoning = element("details", { className: "reasoning", hidden: true }, element("summary", {}, "Reasoning"), thoughts);
  const card = element("div", { className: "turn assistant" }, reasoning, text.node);
  const thumbnails = element("div", { className: "tiles" }, ...question.pictures.map(sentTile));
  const asked = element("div", { className: "turn user" }, thumbnails);
  if (question.words) asked.append(element("p", { className: "text" }, question.words));
  $("welcome").hidden = true;
  notify("");
  $("chat").append(asked, card);
  $("chat").scrollTop = $("chat").scrollHeight;
  $("question").value = "";
  detach(question.pictures);

  const controller = new AbortController();
  setRunning(controller);
  const details = [];
  try {
    // A file may be sent before the server has seen it.
    const unknown = question.pictures.filter((picture) => !picture.kind);
    const stopped = new Promise((_, reject) => (controller.signal.onabort = reject));
    await Promise.race([Promise.all(unknown.map(identify)), stopped]);
    if (unknown.length) thumbnails.replaceChildren(...question.pictures.map(sentTile));
    body = request(conversation);
    const answer = {};
    for await (const { choices: [choice], ...rest } of events(await call("v1/chat/completions", body, controller.signal))) {
      Object.assign(answer, rest, choice);
      if (choice?.delta.reasoning) {
        keepingInView(reasoning, () => {
          if (reasoning.hidden) Object.assign(reasoning, { hidden: false, open: true });
          thoughts.append(choice.delta.reasoning);
        });
      }
      if (choice?.delta.content) {
        if (!text.source) reasoning.open = false;
        text.append(choice.delta.content);
      }
    }
    if (answer.regions.length) details.push(regionsFigure(allPages(conversation), answer, text.source));
    details.push(facts(allPages(conversation), answer), ...timeline(answer.timings));
  } catch (error) {
    const message = controller.signal.aborted ? "Stopped." : inOwnWords(error, fieldNames(conversation), question.pictures);
    details.push(element("p", { className: "error" }, message));
  }
  if (text.source) {
    history.push(question, { role: "assistant", words: text.source, pictures: [] });
    details.push(text.rawButton());
  } else {
    // An unanswered question is no part of the conversation. Its files go back to the composer, and so do its words,
    // unless the user has typed others.
    text.node.remove();
    thumbnails.replaceChildren();
    asked.classList.add("unanswered");
    asked.append(element("p", { className: "quiet" }, `Left out of the chat.${question.pictures.length ? " Its files are attached again below." : ""}`));
    if (history === turns) {
      $("question").value ||= question.words;
      const since = attached();
      detach(since);
      attach([...question.pictures, ...since]);
    }
  }
  const anchor = text.source && !details[0].matches(".error") ? text.node : details[0];
  keepingInView(anchor, () => {
    text.draw();
    card.append(...details, copyButton(body));
  });
  if (!text.source) $("chat").scrollTop += anchor.getBoundingClientRect().top - $("chat").getBoundingClientRect().top - 20;
  setRunning(undefined);
}

function newChat() {
  running?.abort();
  turns = [];
  $("chat").replaceChildren($("welcome"));
  $("welcome").hidden = false;
  $("question").focus();
}

function pickSample(words, picture) {
  const typed = $("question").value.trim() && $("question").value !== sample?.words;
  const losses = [
    (turns.length || running) && "this chat",
    (typed || attached().some((each) => each !== sample?.picture)) && "the question that you have not sent",
  ].filter(Boolean);
  if (losses.length && !confirm(`A sample starts a new chat, and erases ${losses.join(" and ")}. Go on?`)) return;
  sample = { words, picture };
  newChat();
  detach(attached());
  attach([picture]);
  $("question").value = words;
}

for (const [name, words, shapes] of SAMPLES) {
  const url = draw(shapes);
  const previews = new Map([[1, Promise.resolve(url)]]);
  const onclick = () => pickSample(words, { name: `the sample ${name}`, url, kind: "image", pageCount: 1, previews });
  $("samples").append(element("button", { type: "button", onclick }, element("img", { src: url, alt: "" }), name));
}

$("composer").onsubmit = (event) => {
  event.preventDefault();
  send();
};
$("question").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("composer").requestSubmit();
};
$("stop").onclick = () => running?.abort();
$("new-chat").onclick = newChat;
$("key").onchange = loadModel;
$("show-settings").onclick = () => {
  $("show-settings").ariaExpanded = String(document.body.classList.toggle("with-settings"));
};
// A field that is out of sight could not show what is wrong with it.
$("settings").addEventListener("invalid", () => document.body.classList.add("with-settings"), true);
$("attach").onclick = () => $("files").click();
$("files").onchange = () => {
  attachFiles($("files").files);
  $("files").value = "";
};
document.onpaste = (event) => {
  if (!event.clipboardData.files.length) return;
  event.preventDefault();
  attachFiles(event.clipboardData.files);
};
document.ondragover = (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  document.body.classList.add("dragging");
};
document.ondragleave = () => document.body.classList.remove("dragging");
document.ondrop = (event) => {
  document.body.classList.remove("dragging");
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  attachFiles(event.dataTransfer.files);
};
if (TAKES_VIDEO) $("files").accept += ",video/*,.mkv";
$("welcome").textContent = `Drop or paste ${TAKES_VIDEO ? "a picture, a PDF or a video" : "a picture or a PDF"}, or pick a sample, and ask about it.`;
loadModel();
