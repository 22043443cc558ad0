// The answer browser.

const PAGE_SIZE = 10;
const { total: answerCount, answers } = JSON.parse(document.getElementById("data").textContent);
const form = document.getElementById("filters");
const selects = [...form.querySelectorAll("select")];
const compareNatural = new Intl.Collator("en", { numeric: true }).compare;
const formatNumber = (value) => value.toLocaleString("en");
let pageIndex = 0;

// Strings are appended as text nodes, so markup in a response is never parsed.
function buildElement(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

function renderAnswer(answer) {
  const metadata = [answer.task, answer.arm, `length ${answer.length_name}`, answer.question_type];
  if ("evidence_age" in answer) metadata.push(`evidence age ${formatNumber(answer.evidence_age)}`);
  metadata.push(`${answer.episode} / ${answer.question_id}`);
  const verdict = answer.outcome + ("score" in answer ? ` (score ${+answer.score.toFixed(3)})` : "");
  const fields = [
    ["Question", answer.question],
    ["Gold", answer.gold],
    ["Response", answer.response || ("score" in answer ? "(empty)" : "")],
    ["Finish reason", answer.finish_reason === "stop" ? "" : answer.finish_reason],
    ["Verdict", verdict],
    ["Judge", answer.judge_reply],
    ["Error", answer.error],
  ].filter(([, text]) => text);
  const collapsedFields = [
    ["Raw reply", answer.raw_reply],
    ["What the memory recalled", answer.recalled],
    ["Notes", answer.notes],
  ].filter(([, text]) => text);
  const node = buildElement(
    "article",
    "answer",
    buildElement("p", "note", metadata.join(" | ")),
    buildElement(
      "dl",
      "",
      ...fields.flatMap(([name, text]) => [buildElement("dt", "", name), buildElement("dd", "", text)]),
    ),
    ...collapsedFields.map(([name, text]) =>
      buildElement("details", "", buildElement("summary", "", name), buildElement("pre", "", text)),
    ),
  );
  node.dataset.outcome = answer.outcome;
  return node;
}

function filterAnswers() {
  const activeSelects = selects.filter((select) => select.selectedIndex > 0);
  const query = form.elements.text.value.toLowerCase();
  const searchFields = ["question", "gold", "response", "raw_reply", "recalled", "notes", "question_id"];
  return answers.filter(
    (answer) =>
      activeSelects.every((select) => answer[select.name] === select.value) &&
      searchFields.some((name) => (answer[name] ?? "").toLowerCase().includes(query)),
  );
}

function showPage(requestedIndex) {
  pageIndex = requestedIndex;
  const matches = filterAnswers();
  const startIndex = pageIndex * PAGE_SIZE;
  const pageAnswers = matches.slice(startIndex, startIndex + PAGE_SIZE);
  document.getElementById("answers").replaceChildren(...pageAnswers.map(renderAnswer));
  document.getElementById("count").textContent = matches.length
    ? `${formatNumber(startIndex + 1)} to ${formatNumber(startIndex + pageAnswers.length)} ` +
      `of ${formatNumber(matches.length)} answers`
    : "No answers match.";
  document.getElementById("previous").disabled = pageIndex === 0;
  document.getElementById("next").disabled = startIndex + PAGE_SIZE >= matches.length;
}

// Sort by arm last, so that the answers to one question are adjacent.
answers.sort(
  (left, right) =>
    compareNatural(left.task, right.task) ||
    left.length - right.length ||
    compareNatural(left.episode, right.episode) ||
    compareNatural(left.question_id, right.question_id) ||
    compareNatural(left.arm, right.arm),
);
for (const select of selects) {
  const values = [...new Set(answers.map((answer) => answer[select.name]))];
  if (select.name !== "length_name") values.sort(compareNatural);
  select.append(new Option("all", ""), ...values.map((value) => new Option(value, value)));
}
if (answers.length < answerCount) {
  const notice = document.getElementById("sample");
  notice.hidden = false;
  notice.textContent =
    `The browser shows a sample of ${formatNumber(answers.length)} of the ${formatNumber(answerCount)} answers, ` +
    "drawn evenly from each arm, length, type and outcome, so its counts are not rates. " +
    "Tables and figures use every answer, and memspan export writes them all.";
}
form.addEventListener("input", () => showPage(0));
form.addEventListener("submit", (event) => event.preventDefault());
document.getElementById("previous").addEventListener("click", () => showPage(pageIndex - 1));
document.getElementById("next").addEventListener("click", () => showPage(pageIndex + 1));
showPage(0);
