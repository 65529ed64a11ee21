// Markdown as elements. HTML stays text, a link shows its address and cannot be followed, and no image is loaded.

const FENCE = /^\s*(`{3,}|~{3,})[^`]*$/;
const HEADING = /^ {0,3}(#{1,6}) (.*)$/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)([-*+]|\d{1,9}[.)]) +/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[ |:-]+$/;
const MOST_NESTED = 8;
// Each span has a greatest length, so that a text of unclosed marks takes linear time.
const INLINE = new RegExp(
  [
    /\\(?<escaped>[*_`|#~])/,
    /(?<ticks>`{1,3})(?<code>[^`].{0,1000}?)\k<ticks>/,
    /!?\[(?<label>[^[\]\n]{0,300})\]\((?<address>[^()\s]{1,2000})\)/,
    /(?<![\w*])(?<stars>\*{1,3})(?<starred>[^\s*](?:.{0,1000}?[^\s*])??)\k<stars>(?!\*)/,
    /(?<!\w)_(?<underlined>[^\s_](?:[^_\n]{0,1000}[^\s_])?)_(?!\w)/,
    /~~(?<struck>[^~\n]{1,1000})~~/,
  ].map((pattern) => pattern.source).join("|"),
  "g",
);

function inline(text, depth = 0) {
  if (depth > MOST_NESTED) return [text];
  const inner = (part) => inline(part, depth + 1);
  const nodes = new DocumentFragment();
  let end = 0;
  for (const match of text.matchAll(INLINE)) {
    const { escaped, code, label, address, stars, starred, underlined, struck } = match.groups;
    nodes.append(text.slice(end, match.index));
    end = match.index + match[0].length;
    if (escaped) nodes.append(escaped);
    else if (code) nodes.append(element("code", {}, code));
    else if (address) nodes.append(...inner(label), element("span", { className: "quiet" }, ` (${address})`));
    else if (struck) nodes.append(element("s", {}, ...inner(struck)));
    else {
      const content = inner(starred ?? underlined);
      const slanted = stars === "**" ? content : [element("em", {}, ...content)];
      nodes.append(...(stars?.length > 1 ? [element("strong", {}, ...slanted)] : slanted));
    }
  }
  nodes.append(text.slice(end));
  return [nodes];
}

function table([head, , ...body]) {
  const cells = (line) => line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/, 1000);
  const row = (tag) => (line) => element("tr", {}, ...cells(line).map((cell) => element(tag, {}, ...inline(cell.trim()))));
  return element("div", { className: "wide" }, element("table", {}, row("th")(head), ...body.map(row("td"))));
}

function blocks(lines, depth) {
  const nodes = new DocumentFragment();
  const nests = depth < MOST_NESTED;
  let at = 0;
  const take = (belongs) => {
    const start = at;
    while (at < lines.length && belongs(lines[at])) at++;
    return lines.slice(start, at);
  };
  const atTable = () => lines[at].includes("|") && TABLE_RULE.test(lines[at + 1] ?? "");
  const atBlock = () => atTable() || [FENCE, HEADING, RULE, QUOTE, ITEM].some((start) => start.test(lines[at]));

  while (at < lines.length) {
    const line = lines[at];
    let match;
    if (!line.trim()) at++;
    else if ((match = FENCE.exec(line))) {
      at++;
      const code = take((next) => !next.trim().startsWith(match[1]));
      nodes.append(element("pre", {}, element("code", {}, code.join("\n"))));
      at++;
    } else if ((match = HEADING.exec(line))) {
      nodes.append(element(`h${Math.min(match[1].length + 2, 6)}`, {}, ...inline(match[2])));
      at++;
    } else if (RULE.test(line)) {
      nodes.append(element("hr"));
      at++;
    } else if (nests && QUOTE.test(line)) {
      const quoted = take((next) => QUOTE.test(next)).map((next) => next.replace(QUOTE, ""));
      nodes.append(element("blockquote", {}, blocks(quoted, depth + 1)));
    } else if (nests && (match = ITEM.exec(line))) {
      const [marker, indent, number] = [match[0], match[1].length, parseInt(match[2])];
      at++;
      const rest = take((next) => !next.trim() || next.search(/\S/) > indent + 1);
      const own = [line.slice(marker.length), ...rest.map((next) => next.slice(Math.min(next.search(/\S|$/), marker.length)))];
      const tag = isNaN(number) ? "ul" : "ol";
      if (nodes.lastChild?.localName !== tag) nodes.append(element(tag));
      nodes.lastChild.append(element("li", isNaN(number) ? {} : { value: number }, blocks(own, depth + 1)));
    } else if (atTable()) {
      nodes.append(table(take((next) => next.includes("|"))));
    } else {
      at++;
      nodes.append(element("p", {}, ...inline([line, ...take((next) => next.trim() && !atBlock())].join("\n"))));
    }
  }
  return nodes;
}

function markdown(text) {
  // An answer that is bare JSON is data, and its stars and underscores are its own.
  if (/^\s*(\{\s*"|\[\s*[{"[])/.test(text)) return element("pre", {}, element("code", {}, text));
  // DocTags are shown as they are, with a line for each element of the page.
  if (/^\s*(<doctag>|(<\w+>)+<loc_\d)/.test(text)) {
    const lines = text.replace(/>(?=<(?!loc_)\w+><loc_\d)/g, ">\n");
    return element("pre", {}, element("code", {}, lines.trim()));
  }
  return blocks(text.split(/\r?\n/), 0);
}
