export const byId = (id) => document.getElementById(id);

/** Children that are strings become text nodes, so nothing that users wrote is ever read as markup. */
export function element(tag, properties = {}, ...children) {
  const { style, ...others } = properties;
  const node = Object.assign(document.createElement(tag), others);
  Object.assign(node.style, style);
  node.append(...children.flat().filter(Boolean));
  return node;
}

export const dim = (text) => element("p", { className: "dim" }, text);

export function facts(pairs) {
  const known = pairs.filter(([, value]) => value);
  return element("dl", {}, known.flatMap(([name, value]) => [element("dt", {}, name), element("dd", {}, value)]));
}

let toastTimer;

export function toast(message) {
  const node = byId("toast");
  node.textContent = message;
  node.togglePopover(false); // shown anew, it lies above any dialog
  node.togglePopover(true);
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => node.togglePopover(false), 4000);
}

/** An event handler whose failure is shown to the user. */
export const action = (work) => async (event) => {
  if (event?.type === "submit") event.preventDefault();
  try {
    await work(event);
  } catch (error) {
    if (error.status !== 401) toast(error.message);
  }
};
