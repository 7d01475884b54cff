// URLs are relative, so that the page also works under a proxy's prefix.
const [login, key, model, notice, drop, files, results, card] = [
  "login", "key", "model", "notice", "drop", "files", "results", "card",
].map((id) => document.getElementById(id));

const [ROWS_SHOWN, VALUES_SHOWN, SECONDS_PER_RETRY] = [5, 4, 3];
// What to call for each card that failed through no fault of its picture.
const waiting = new Set();

// The server or the key was at fault, so the same picture may work later.
class Outage extends Error {}

async function post(url, body) {
  const secret = key.value.trim();
  if (/[^\x20-\x7e]/.test(secret)) throw wrongKey();
  const headers = secret ? { Authorization: `Bearer ${secret}` } : {};
  const reply = await fetch(url, { method: "POST", headers, body }).catch(() => {
    throw new Outage("The server cannot be reached. Check that it is running.");
  });
  if (reply.status === 401) throw wrongKey();
  const answer = await reply.json().catch(() => null);
  if (reply.ok && answer) return answer;
  if (typeof answer?.error !== "string") {
    // A proxy's limit on uploads. Trying again would send the picture for ever.
    if (reply.status === 413) throw new Error("A proxy in front of the server refused a picture this large.");
    throw new Outage(`Something between this page and the server answered with status ${reply.status}.`);
  }
  throw new (reply.status === 503 ? Outage : Error)(answer.error);
}

function wrongKey() {
  login.hidden = false;
  return new Outage(key.value ? "The server refused that API key." : "Enter the server's API key.");
}

async function listModels() {
  try {
    const [models, chosen] = [await post("v2/repository/index"), model.value];
    model.replaceChildren(...models.map(({ name }) => new Option(name, name, false, name === chosen)));
    model.onchange = () => (notice.textContent = models[model.selectedIndex].reason);
    model.onchange();
    login.hidden = true;
    return true;
  } catch (error) {
    notice.textContent = error.message;
    return false;
  }
}

async function reconnect() {
  if (await (listed = listModels())) for (const retry of [...waiting]) retry();
}

function row(text, figure) {
  const [item, name, value] = ["li", "span", "b"].map((tag) => document.createElement(tag));
  name.textContent = text;
  value.textContent = figure;
  item.append(name, value);
  return item;
}

function shareRow(label, share) {
  const item = row(label, `${(100 * share).toFixed(1)}%`);
  item.style.setProperty("--share", item.lastChild.textContent);
  return item;
}

function maskRow(label, share, colour) {
  const [item, swatch] = [shareRow(label, share), document.createElement("i")];
  swatch.style.background = colour;
  item.prepend(swatch);
  return item;
}

// The overlay darkens what the model's crop left out, which no class has a share of.
function uncoveredNote(shares) {
  const rest = 1 - shares.reduce((sum, share) => sum + share, 0);
  const textContent = `The model's crop leaves out the dark ${(100 * rest).toFixed(1)}% of the picture.`;
  return rest < 0.001 ? [] : [Object.assign(document.createElement("p"), { className: "note", textContent })];
}

function shapeOf(values) {
  return Array.isArray(values) ? [values.length, ...shapeOf(values[0])] : [];
}

// The list under a picture. Which fields an answer has depends on the model's task.
function rows({ labels, probabilities, positives, values, shares, colours, outputs }) {
  const short = (value) => Number(value.toPrecision(6));
  if (shares) return labels.map((label, n) => maskRow(label, shares[n], colours[n]));
  if (outputs) return Object.entries(outputs).map(([name, x]) => row(name, `[${shapeOf(x).join(", ")}]`));
  if (values && labels) return labels.map((label, n) => row(label, short(values[n])));
  if (values) return [row(`${values.slice(0, VALUES_SHOWN).map(short).join(", ")}, …`, `[${values.length}]`)];
  const order = [...labels.keys()].sort((a, b) => probabilities[b] - probabilities[a]);
  return order.slice(0, Math.max(ROWS_SHOWN, positives?.length ?? 0)).map((n, rank) => {
    const item = shareRow(labels[n], probabilities[n]);
    if (positives) item.className = rank < positives.length ? "yes" : "no";
    return item;
  });
}

async function predict(file, article, name) {
  const [view, , about, status, list, hash, button] = article.children;
  const retry = () => predict(file, article, name);
  status.className = "status";
  status.textContent = "Running…";
  button.hidden = true;
  try {
    // A folder arrives as a file that cannot be read.
    const body = await file.arrayBuffer().catch(() => {
      throw new Error("This is a folder, or a file that cannot be read. Drop the pictures themselves.");
    });
    await listed;
    if (!(name ||= model.value)) throw new Outage(notice.textContent);
    about.textContent = name;
    about.hidden = model.length < 2;
    const url = `v1/models/${encodeURIComponent(name)}/predict?overlay=true`;
    const { predictions: [answer], model_hash } = await post(url, body);
    hash.textContent = `Model hash ${model_hash}`;
    hash.hidden = false;
    if (answer.overlay) {
      const src = `data:image/jpeg;base64,${answer.overlay}`;
      view.append(Object.assign(new Image(), { className: "overlay", alt: "The mask", src }));
      list.after(...uncoveredNote(answer.shares));
    }
    list.append(...rows(answer));
    status.remove();
  } catch (error) {
    status.className = "error";
    status.textContent = error.message;
    if (!(error instanceof Outage)) return;
    const once = () => waiting.delete(once) && retry();
    waiting.add(once);
    button.hidden = false;
    button.onclick = () => {
      listed = listModels();
      once();
    };
  }
}

function add(chosen) {
  const articles = [...chosen].map((file) => {
    const article = card.content.firstElementChild.cloneNode(true);
    const [placeholder, picture] = article.firstElementChild.children;
    article.querySelector("h2").textContent = file.name;
    picture.onload = picture.onerror = ({ type }) => {
      picture.hidden = type === "error";
      placeholder.hidden = !picture.hidden;
      URL.revokeObjectURL(picture.src);
    };
    picture.src = URL.createObjectURL(file);
    predict(file, article, model.value);
    return article;
  });
  results.prepend(...articles);
}

let listed = listModels();
login.onsubmit = (event) => {
  event.preventDefault();
  reconnect();
};
// A wrong key waits for the user. Any other outage is tried again by itself.
setInterval(() => login.hidden && (waiting.size || !model.length) && reconnect(), 1000 * SECONDS_PER_RETRY);
files.onchange = () => {
  add(files.files);
  files.value = "";
};
document.addEventListener("paste", (event) => add(event.clipboardData.files));
for (const type of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(type, (event) => {
    event.preventDefault();
    drop.classList.toggle("over", type === "dragover");
    if (type === "drop") add(event.dataTransfer.files);
  });
}
