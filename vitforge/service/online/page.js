// URLs are relative, so that the page also works under a proxy's prefix.
const [login, key, model, notice, drop, files, results, card] = [
  "login", "key", "model", "notice", "drop", "files", "results", "card",
].map((id) => document.getElementById(id));

async function post(url, body) {
  const headers = key.value ? { Authorization: `Bearer ${key.value.trim()}` } : {};
  const reply = await fetch(url, { method: "POST", headers, body });
  if (reply.status === 401) {
    login.hidden = false;
    throw new Error("Enter the server's API key.");
  }
  const answer = await reply.json();
  if (!reply.ok) throw new Error(answer.error);
  return answer;
}

async function listModels() {
  try {
    const models = await post("v2/repository/index");
    model.replaceChildren(...models.map(({ name }) => new Option(name, name)));
    model.onchange = () => (notice.textContent = models[model.selectedIndex].reason);
    model.onchange();
    login.hidden = true;
  } catch (error) {
    notice.textContent = error.message;
  }
}

function classRow({ label, probability }) {
  const [row, name, share] = ["li", "span", "b"].map((tag) => document.createElement(tag));
  name.textContent = label;
  share.textContent = `${(100 * probability).toFixed(1)}%`;
  row.style.setProperty("--share", share.textContent);
  row.append(name, share);
  return row;
}

async function classify(file, article) {
  const [picture, title, status, classes] = article.children;
  title.textContent = file.name;
  picture.onload = picture.onerror = ({ type }) => {
    picture.hidden = type === "error";
    URL.revokeObjectURL(picture.src);
  };
  picture.src = URL.createObjectURL(file);
  try {
    await listed;
    if (!model.value) throw new Error(notice.textContent);
    const answer = await post(`v1/models/${encodeURIComponent(model.value)}/classify`, file);
    classes.append(...answer.predictions[0].map(classRow));
    status.remove();
  } catch (error) {
    status.className = "error";
    status.textContent = error.message;
  }
}

function add(chosen) {
  const articles = [...chosen].map(() => card.content.firstElementChild.cloneNode(true));
  results.prepend(...articles);
  articles.forEach((article, index) => classify(chosen[index], article));
}

let listed = listModels();
login.onsubmit = (event) => {
  event.preventDefault();
  listed = listModels();
};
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
