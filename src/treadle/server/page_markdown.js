// Turns Markdown into DOM nodes. The text only ever becomes text nodes, never markup.
// The time is linear: nesting and columns have limits, and no pattern rescans what it has passed.
const MAX_DEPTH = 12; // of lists and quotes, and of emphasis. Deeper markers stay as text
const MAX_COLUMNS = 64;
const LINK_SCHEMES = ["http:", "https:", "mailto:"];

const FENCE = /^( *)(`{3,}(?!`)(?=[^`]*$)|~{3,})/;
const HEADING = /^ {0,3}(#{1,6}) /;
const QUOTE = /^ {0,3}> ?/;
const LIST_ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)])(?: {1,4}|$)/;
const INLINE_TOKEN = /\\[!-/:-@[-`{-~]|`+|\*+|_+|~+|!?\[|\]|<?\bhttps?:\/\/[^\s<>`*[\]]+>?/g;
const LINK_TARGET = /\(((?:[^\s()]|\([^\s()]*\)){0,2000})(?: "[^"()]*")?\)/y;

// Return a new element with these children, each of which is a node or a text.
function element(tag, children = [], properties = {}) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children) node.append(child);
  return node;
}

// Return the block elements of a Markdown text.
function renderMarkdown(text) {
  return renderBlocks(text.split(/\r\n?|\n/), 0);
}

function renderBlocks(lines, depth) {
  const blocks = [];
  for (let start = 0; start < lines.length; ) {
    if (lines[start].trim()) {
      const [block, end] = (findReader(lines, start, depth) ?? readParagraph)(lines, start, depth);
      blocks.push(block);
      start = end;
    } else start++;
  }
  return blocks;
}

// Return the function that reads the block which starts at a line, unless that is a paragraph.
// Each returns the block's element, and the index of the line after it.
function findReader(lines, index, depth) {
  const line = lines[index];
  if (FENCE.test(line)) return readCode;
  if (HEADING.test(line)) return readHeading;
  if (isRule(line)) return () => [element("hr"), index + 1];
  if (depth < MAX_DEPTH && QUOTE.test(line)) return readQuote;
  if (depth < MAX_DEPTH && LIST_ITEM.test(line)) return readList;
  if (line.includes("|") && isTableRule(lines[index + 1] ?? "", splitRow(line).length)) return readTable;
}

// Return the index of the first line from `start` on that fails a test.
function skipLines(lines, start, test) {
  while (start < lines.length && test(lines[start], start)) start++;
  return start;
}

function isRule(line) {
  return /^(-{3,}|\*{3,}|_{3,})$/.test(line.replaceAll(" ", ""));
}

function indentOf(line) {
  return line.search(/[^ ]|$/);
}

function dedent(line, width) {
  return line.slice(Math.min(indentOf(line), width));
}

function readParagraph(lines, start, depth) {
  const end = skipLines(lines, start + 1, (line, index) => line.trim() && !findReader(lines, index, depth));
  return [element("p", renderInline(lines.slice(start, end).join("\n"))), end];
}

function readHeading(lines, start) {
  const [marker, hashes] = HEADING.exec(lines[start]);
  const tag = `h${Math.min(hashes.length + 1, 6)}`; // the page has the only h1
  return [element(tag, renderInline(lines[start].slice(marker.length))), start + 1];
}

// A block that is never closed runs to the end, as one does while it streams.
function readCode(lines, start) {
  const [, indent, fence] = FENCE.exec(lines[start]);
  const isClosing = (line) => line.startsWith(fence) && !line.replaceAll(fence[0], "");
  const end = skipLines(lines, start + 1, (line) => !isClosing(line.trim()));
  const code = lines.slice(start + 1, end).map((line) => dedent(line, indent.length));
  return [element("pre", [element("code", [code.join("\n")])]), end + 1];
}

function readQuote(lines, start, depth) {
  const end = skipLines(lines, start, (line) => QUOTE.test(line));
  const inner = lines.slice(start, end).map((line) => line.replace(QUOTE, ""));
  return [element("blockquote", renderBlocks(inner, depth + 1)), end];
}

// An item holds the lines that are indented beyond its marker, since models indent as they please.
function readList(lines, start, depth) {
  const number = LIST_ITEM.exec(lines[start])[2];
  const list = number ? element("ol", [], { start: Number(number) }) : element("ul");
  while (start < lines.length && !isRule(lines[start])) {
    const match = LIST_ITEM.exec(lines[start]);
    if (!match || Boolean(match[2]) !== Boolean(number)) break;
    const [marker, indent] = match;
    const isInside = (line) => !line.trim() || line[0] === "\t" || indentOf(line) > indent.length + 1;
    const end = skipLines(lines, start + 1, isInside);
    const rest = lines.slice(start + 1, end).map((line) => (line[0] === "\t" ? line.slice(1) : dedent(line, marker.length)));
    list.append(element("li", renderBlocks([lines[start].slice(marker.length)].concat(rest), depth + 1)));
    start = end;
  }
  return [list, start];
}

function splitRow(line) {
  const cells = line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/);
  return cells.map((cell) => cell.trim().replaceAll("\\|", "|"));
}

function isTableRule(line, numColumns) {
  const cells = splitRow(line);
  return cells.length === numColumns && numColumns <= MAX_COLUMNS && cells.every((cell) => /^:?-+:?$/.test(cell));
}

function readTable(lines, start) {
  const alignments = splitRow(lines[start + 1]).map((rule) => (rule.endsWith(":") ? (rule[0] === ":" ? "center" : "right") : ""));
  const renderRow = (line, tag) =>
    element("tr", splitRow(line).map((cell, column) => element(tag, renderInline(cell), { className: alignments[column] ?? "" })));
  const end = skipLines(lines, start + 2, (line) => line.includes("|"));
  const head = element("thead", [renderRow(lines[start], "th")]);
  const body = element("tbody", lines.slice(start + 2, end).map((line) => renderRow(line, "td")));
  return [element("table", [head, body]), end];
}

// Return a link, or null if the address is not absolute or its scheme is not known to be safe.
function createLink(address) {
  if (!URL.canParse(address) || !LINK_SCHEMES.includes(new URL(address).protocol)) return null;
  const { href } = new URL(address);
  return element("a", [], { href, title: href, target: "_blank", rel: "noopener noreferrer" });
}

// Return where each run of backticks is closed, by where it starts: at the next of the same length.
function pairBackticks(text) {
  const closers = new Map(), latest = new Map();
  for (const { 0: run, index } of text.matchAll(/`+/g)) {
    if (latest.has(run.length)) closers.set(latest.get(run.length), index);
    latest.set(run.length, index);
  }
  return closers;
}

// Return the nodes and texts of a paragraph, with its code, emphasis and links. An image is a link.
function renderInline(text) {
  const closers = pairBackticks(text);
  const spans = [{ marker: "", nodes: [] }]; // those that are open, outermost first
  const add = (node) => {
    const { nodes } = spans.at(-1);
    if (typeof node === "string" && typeof nodes.at(-1) === "string") nodes[nodes.length - 1] += node;
    else if (node) nodes.push(node);
  };
  const open = (marker) => (spans.length > MAX_DEPTH ? add(marker) : spans.push({ marker, nodes: [] }));
  // Turn the spans inside this one, which were never closed, back into text.
  const unwindTo = (index) => {
    for (const { marker, nodes } of spans.splice(index + 1)) [marker].concat(nodes).forEach(add);
  };

  function addEmphasis(run, before = " ", after = " ") {
    const isInWord = (character) => run[0] === "_" && /[\p{L}\p{N}]/u.test(character);
    while (run && /\S/.test(before) && !isInWord(after)) {
      const index = spans.findLastIndex(({ marker }) => marker[0] === run[0]);
      // The ** in *a**b**c* opens a span, and does not close one.
      if (index < 0 || (/[\p{L}\p{N}]/u.test(after) && spans[index].marker.length + run.length === 3)) break;
      unwindTo(index);
      const { marker, nodes } = spans.pop();
      const width = Math.min(marker.length, run.length, 2);
      if (marker.length > width) open(marker.slice(width));
      add(element(run[0] === "~" ? "del" : width === 2 ? "strong" : "em", nodes));
      run = run.slice(width);
    }
    const isProduct = /[\d)]/.test(before) && /[\d(]/.test(after); // as in 2*3*4
    if (run && /\S/.test(after) && !isInWord(before) && !isProduct) open(run);
    else add(run);
  }

  // Close a link at the bracket before `end`, and return where the text goes on.
  function closeLink(end) {
    const index = spans.findLastIndex(({ marker }) => marker.endsWith("["));
    LINK_TARGET.lastIndex = end;
    const target = index > 0 && LINK_TARGET.exec(text);
    const link = target && createLink(target[1]);
    if (!link) {
      if (index > 0) unwindTo(index - 1);
      add("]");
      return end;
    }
    unwindTo(index);
    const { nodes } = spans.pop();
    for (const node of nodes.length ? nodes : [link.href]) link.append(node);
    add(link);
    return end + target[0].length;
  }

  // Link an address without the punctuation after it, and return the length that it takes up.
  function addAddress(token) {
    const isBracketed = token[0] === "<" && token.endsWith(">");
    let length = token.length;
    const punctuation = `.,:;!?'"_~>${token.includes("(") ? "" : ")"}`;
    while (!isBracketed && punctuation.includes(token[length - 1])) length--;
    const address = isBracketed ? token.slice(1, -1) : token.slice(0, length);
    const link = !spans.some(({ marker }) => marker.endsWith("[")) && createLink(address);
    if (link) link.append(address);
    add(link || token.slice(0, length));
    return length;
  }

  let position = 0;
  for (let match; (INLINE_TOKEN.lastIndex = position), (match = INLINE_TOKEN.exec(text)); ) {
    const { 0: token, index } = match;
    add(text.slice(position, index));
    position = index + token.length;
    if (token[0] === "\\") add(token[1]);
    else if (closers.has(index)) {
      add(element("code", [text.slice(position, closers.get(index))]));
      position = closers.get(index) + token.length;
    } else if (/^(\*{1,3}|_{1,3}|~~)$/.test(token)) addEmphasis(token, text[index - 1], text[position]);
    else if (token.endsWith("[")) open(token);
    else if (token === "]") position = closeLink(position);
    else if (token.includes("://")) position = index + addAddress(token);
    else add(token);
  }
  add(text.slice(position));
  unwindTo(0);
  return spans[0].nodes;
}
