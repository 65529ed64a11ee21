// Calls to the server, and its errors in the page's own terms.

class Refusal extends Error {
  constructor(message, status, param) {
    super(message);
    Object.assign(this, { status, param });
  }
}

function askForKey(message) {
  $("key-row").hidden = false;
  return new Refusal(message, 401);
}

async function call(path, body, signal) {
  const headers = { "Content-Type": "application/json" };
  const key = $("key").value.trim();
  if (/[^ -~]/.test(key)) throw askForKey("The API key holds a character that no key has. Check what was pasted.");
  if (key) headers.Authorization = `Bearer ${key}`;
  const options = body ? { method: "POST", body: JSON.stringify(body) } : {};
  const response = await fetch(path, { ...options, headers, signal }).catch(() => {
    throw new Error("The server cannot be reached. Check that it is running, and try again.");
  });
  if (response.ok) return response;
  if (response.status === 401) {
    throw askForKey(key ? "The server does not accept this API key." : "This server needs an API key. Enter it below.");
  }
  const { error } = await response.json().catch(() => ({}));
  if (response.status === 413) throw new Refusal(TOO_LARGE, 413);
  if (error?.code === "model_not_found") throw new Refusal("The server has another model now. Reload this page.", 404);
  throw new Refusal(error?.message ?? `The server answered ${response.status}. Try again.`, response.status, error?.param);
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part; !(part = await reader.read().catch(() => ({ done: true }))).done; ) {
    const blocks = (rest + part.value).split("\n\n");
    rest = blocks.pop();
    for (const block of blocks.filter((block) => block.startsWith("data: "))) {
      const data = block.slice("data: ".length);
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Refusal(chunk.error.message, 200, chunk.error.param);
      yield chunk;
    }
  }
  throw new Error("The connection closed before the answer was complete.");
}

const TOO_LARGE = "The files are too large for this server. Send fewer or smaller ones, or start a new chat.";

// The server's advice is for programs. These refusals are said again, with what to do on this page.
const REFUSALS = [
  [/maximum context length is (\d+) tokens.* has (?:over )?(\d+) tokens/, (limit, size, pictures) => {
    const fewerPixels = "lower “Most pixels in a picture” in Settings";
    const advice = pictures.some(hasPages) ? `Choose fewer pages in a file's Pages field, ${fewerPixels}`
      : pictures.length ? `Remove a file, ${fewerPixels}` : "Shorten the question";
    return `This chat is too long: it needs ${size} tokens or more, and the model takes ${limit}. ${advice}, or start a new chat.`;
  }],
  [/At most (\d+) image.*limit_mm_per_prompt/, (limit) =>
    `A chat may hold ${counted(Number(limit), "picture")}, and each page counts as one. Choose fewer pages, remove a file, or start a new chat.`],
  [/At most (\d+) video.*limit_mm_per_prompt/, (limit) => `A chat may hold ${counted(Number(limit), "video")}. Remove one, or start a new chat.`],
  [/max_media_bytes/, () => TOO_LARGE],
  [/^In mm_processor_kwargs.* at most (\d+)/, (limit) => `“Most pixels in a picture” in Settings must be at most ${limit}.`],
  [/^mm_processor_kwargs.*max_pixels (must .*)/, (rule) => `“Most pixels in a picture” in Settings ${rule}`],
];

// The server names a field by its path in the request, and a limit by its setting. `names` has what the user calls
// each field, and `pictures` are the question's.
function inOwnWords({ message, param }, names, pictures = []) {
  for (const [pattern, say] of REFUSALS) {
    const match = pattern.exec(message);
    if (match) return say(...match.slice(1), pictures);
  }
  const plain = message.replace(/ \([a-z]+(_[a-z]+)+\)/g, "");
  return names.has(param) ? plain.replace(new RegExp(`\\b${param.replace(/[.[\]]/g, "\\$&")}(?!\\w)`), () => names.get(param)) : plain;
}

// The body goes through a here-document, since a picture is longer than a command's arguments may be.
function asCurl(body) {
  const url = new URL("v1/chat/completions", location.href).href.replaceAll("'", "%27");
  const key = $("key").value ? ' -H "Authorization: Bearer $VL_SERVE_API_KEY"' : "";
  const command = `curl -N '${url}' -H 'Content-Type: application/json'${key} --data-binary @-`;
  return `${command} <<'EOF'\n${JSON.stringify(body)}\nEOF\n`;
}
