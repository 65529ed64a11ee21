// The files of a question. Each is a `picture`, which has a `name` and the `url` that is sent. Once the server has seen
// it, it has a `kind`, a `pageCount` and, if it is a video, `seconds`. `pages` is what the user typed to choose some.

const TAKES_VIDEO = document.body.dataset.takesVideo === "true";

const hasPages = (picture) => picture.pageCount > 1;
const pageWord = (picture) => (picture.kind === "animation" ? "frame" : "page");
const capitalised = (text) => text[0].toUpperCase() + text.slice(1);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

// The first and the last page of each run that the user typed, or nothing if they are not pages of the file.
function chosenRuns({ pages = "", pageCount = 1 }) {
  const typed = pages.replace(/\s*[-–]\s*/g, "-").split(/[\s,;]+/).filter(Boolean);
  if (!typed.length || /^all$/i.test(typed.join())) return [[1, pageCount]];
  const runs = typed.map((run) => {
    const [, first, dash, last] = /^(\d+)(-)?(\d*)$/.exec(run) ?? [];
    return [Number(first), Number(dash ? last || pageCount : first)];
  });
  return runs.every(([first, last]) => 1 <= first && first <= last && last <= pageCount) ? runs : undefined;
}

function chosenPages(picture) {
  return (chosenRuns(picture) ?? []).flatMap(([first, last]) => Array.from({ length: last - first + 1 }, (_, at) => first + at));
}

function asRuns(pages) {
  const runs = [];
  for (const page of pages) {
    if (runs.at(-1)?.[1] === page - 1) runs.at(-1)[1] = page;
    else runs.push([page, page]);
  }
  return runs.map(([first, last]) => (first === last ? first : `${first}-${last}`)).join(",");
}

// One entry for each image or video that the model gets: a `name`, the `picture`, and which `page` of it.
function pagesOf(picture) {
  const name = (page) => (hasPages(picture) ? `${picture.name}, ${pageWord(picture)} ${page}` : picture.name);
  return chosenPages(picture).map((page) => ({ name: name(page), picture, page }));
}

// The part of a message, and the path within it by which the server's errors name the file.
function contentPart(picture) {
  const { name, url, kind } = picture;
  if (kind === "video") return [{ type: "video_url", video_url: { url } }, "video_url"];
  if (!hasPages(picture)) return [{ type: "image_url", image_url: { url } }, "image_url"];
  return [{ type: "file", file: { filename: name, file_data: url, pages: asRuns(chosenPages(picture)) } }, "file.file_data"];
}

function readPicture(file) {
  const picture = { name: file.name, file };
  picture.read = new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve((picture.url = reader.result));
    reader.onerror = () => reject(new Refusal(`“${file.name}” cannot be read.`, 400));
    reader.readAsDataURL(file);
  });
  return picture;
}

// Browsers cannot show PDF, HEIC or TIFF as an image, and ignore some orientations, so the server draws what the model
// will see. The result is its data URL, or null if it is too large to draw. A failure is not remembered.
function previewOf(picture, page) {
  const load = async () => {
    try {
      await picture.read;
      const { url, kind, page_count, seconds } = await (await call("playground/preview", { file: picture.url, page })).json();
      if (kind === "animation") picture.pages ??= "1";
      Object.assign(picture, { kind, pageCount: page_count, seconds });
      return url;
    } catch (error) {
      picture.previews.delete(page);
      if (error.status === 413) throw new Refusal(`“${picture.name}” is too large for this server.`, 400);
      throw new Refusal(inOwnWords(error, new Map([["file", `“${picture.name}”`]])), error.status);
    }
  };
  picture.previews ??= new Map();
  if (!picture.previews.has(page)) picture.previews.set(page, load());
  return picture.previews.get(page);
}

// Has the server say what kind of file it is.
async function identify(picture) {
  if (!picture.kind) await previewOf(picture, 1);
}
