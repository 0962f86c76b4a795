// The engine has computed every step of every choice, and this only picks the one to show.
// Without it, all steps of the first choice show at once.
// The address says which step that is: #3, or with choices #3&window=4.
const all = selector => [...document.querySelectorAll(selector)];
const [nav, main, back, next, step, place] =
  ["nav", "main", "#back", "#next", "#step", "#place"].map(selector => all(selector)[0]);
const selects = all("nav select"), last = +step.max;

const settings = () => String(new URLSearchParams(selects.map(each => [each.name, each.value])));

function show(wanted) {
  const n = Math.min(Math.max(wanted || 1, 1), last), id = [n, settings()].filter(Boolean).join("&");
  const section = document.getElementById(id), focused = document.activeElement;
  const isAnotherStep = !place.textContent.startsWith(`${n} of`);
  for (const each of all("[data-settings]")) each.hidden = each.dataset.settings != settings();
  for (const each of all("section")) each.hidden = each != section;
  // A button that is really disabled would lose the focus.
  [step.value, back.ariaDisabled, next.ariaDisabled] = [n, n == 1, n == last];
  place.textContent = `${n} of ${last}`;
  if (main.contains(focused) && focused.closest("[hidden]"))
    section.querySelector("a").focus({preventScroll: true});
  // After a new choice the reader stays where they were, to see what it changed.
  const below = main.getBoundingClientRect().top - nav.getBoundingClientRect().bottom;
  if (isAnotherStep && below < 0) scrollBy(0, below);
  return `#${id}`;
}

function go(wanted) {
  const address = show(wanted);
  if (address != shown) history.pushState(null, "", shown = address);
}

function followAddress() {
  const asked = new URLSearchParams(location.hash.slice(1));
  for (const select of selects) {
    const options = [...select.options], named = options.find(o => o.value == asked.get(select.name));
    (named || options.find(option => option.defaultSelected)).selected = true;
  }
  shown = show(parseInt(location.hash.slice(1)));
}

let shown;  // the address of the latest entry in the browser's history
back.onclick = () => go(+step.value - 1);
next.onclick = () => go(+step.value + 1);
step.oninput = () => show(+step.value);
for (const control of [step, ...selects]) control.onchange = () => go(+step.value);
onkeydown = event => {
  const wanted = {ArrowLeft: +step.value - 1, ArrowRight: +step.value + 1, Home: 1, End: last}[event.key];
  const isTaken = event.target.matches("select, .overflows");  // those have a use for the arrows
  if (wanted === undefined || isTaken || event.altKey || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  go(wanted);
};
onpopstate = followAddress;
history.scrollRestoration = "manual";

// A phone hides its scroll bars, so whatever is too wide says so.
const watcher = new ResizeObserver(entries => entries.forEach(({target}) =>
  target.classList.toggle("overflows", target.scrollWidth > target.clientWidth)));
all(".scroll").forEach(each => watcher.observe(each));

nav.hidden = false;
followAddress();
